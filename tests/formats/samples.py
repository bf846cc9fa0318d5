"""Writes the sample files of the current format versions: ``python -m tests.formats.samples FORMAT ...``.

Name the formats whose version is new: profile, recording, notebook, sampler, pickle or unpadded. The files of a
released version are never written again.
"""

import dataclasses
import json
import pickle
import re
import sys
import typing
from enum import StrEnum
from pathlib import Path

import nbclient
import nbformat
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.recording import file
from jupyter_rnnprof.recording.manifest import Manifest
from jupyter_rnnprof.recording.recorder import Recorder
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.codec import field_defaults, stored_fields
from jupyter_rnnprof.results.ranks import Origin, Ranks
from jupyter_rnnprof.results.result import Result
from jupyter_rnnprof.session import Session
from jupyter_rnnprof.speedup import patch, sampler
from jupyter_rnnprof.unpadding import unpad
from jupyter_rnnprof.views.document import stored

FOLDER = Path(__file__).parent
BATCHES = [[[9, 4, 2], [5, 5, 1], [12, 3, 7]], [[3, 2, 2], [14, 6, 1], [4, 8, 8]]]  # By rank, then step.
PACKED_MACS, PADDED_MACS = 2 * 4 * 3 * (2 + 3), 6 * 4  # For one step of one row: the LSTM, and the head.
ROW_LENGTHS = [1 + 7 * row % 23 for row in range(40)]
SAMPLERS = {"batch_size": {"batch_size": 4}, "max_tokens": {"max_tokens": 50, "rank": 1, "world_size": 2}}
CELLS = (
    "%load_ext jupyter_rnnprof\nimport torch\n\nfrom tests.formats.samples import BATCHES, Tagger\n\nmodel = Tagger()",
    "%%rnnprof\nfor lengths in BATCHES[0]:\n"
    "    model(torch.randn(max(lengths), len(lengths), 2), torch.tensor(lengths)).sum().backward()",
)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 3, bidirectional=True), nn.Linear(6, 4)

    def forward(self, x, lengths):
        output, _ = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return self.head(pad_packed_sequence(output)[0])


class DenseTagger(Tagger):
    """Its reverse direction reads the padding."""

    def forward(self, x, lengths):
        return self.head(self.rnn(x)[0])


# The listings keep the name that a class had when it was first stored.
FIRST_NAMES = {"Result": "Record"}


def fields_of(root):
    """A line for each stored field of the dataclass and of those inside it, with its type and its default."""
    lines, pending, seen = [], [root], set()
    while pending:
        kind = pending.pop()
        pending += typing.get_args(kind)
        if dataclasses.is_dataclass(kind) and kind not in seen:
            seen.add(kind)
            defaults = field_defaults(kind)
            for name, hint in stored_fields(kind).items():
                pending.append(hint)
                lines.append(
                    f"{_spelled(kind)}.{name}: {_spelled(hint)}" + f" = {defaults.get(name)!r}" * (name in defaults)
                )
    return "\n".join(sorted(lines)) + "\n"


def _spelled(hint):
    """The same in every version of Python, and wherever a class is defined."""
    parts = typing.get_args(hint)
    if isinstance(hint, type) and issubclass(hint, StrEnum):
        return " | ".join(hint)
    if type(None) in parts:
        return " | ".join("None" if part is type(None) else _spelled(part) for part in parts)
    if parts:
        return f"{typing.get_origin(hint).__name__}[{', '.join(map(_spelled, parts))}]"
    name = re.sub("^Ellipsis$", "...", getattr(hint, "__name__", repr(hint)))
    return FIRST_NAMES.get(name, name)


def profile(batches, recorder=None, kind=Tagger):
    model = kind()
    with rp.Profile(Session(recorder)) as run:
        for lengths in batches:
            model(torch.randn(max(lengths), len(lengths), 2), torch.tensor(lengths)).square().sum().backward()
    run.compare(budget=1.0)
    run._session.calibrate()
    return run._session.checked_result()


def write_recording():
    recorder = Recorder(FOLDER / f"recording-v{file.VERSION}.safetensors")
    recorder.save(profile(BATCHES[0], recorder))
    (FOLDER / f"recording-v{file.VERSION}.fields").write_text(fields_of(Manifest))


def write_profile():
    results = [profile(batches) for batches in BATCHES]
    storage.save(results[0], FOLDER / f"profile-v{storage.VERSION}.json")
    storage.save(profile(BATCHES[0], kind=DenseTagger), FOLDER / f"leak-v{storage.VERSION}.json")
    (folder := FOLDER / f"ranks-v{storage.VERSION}").mkdir(exist_ok=True)
    for rank, result in enumerate(results):
        results[rank] = dataclasses.replace(result, ranks=Ranks(3, Origin(rank, "sample", "node", 1e9, 1e9 + 5)))
        storage.save(results[rank], folder / f"rank-{rank:05d}.json")
    storage.save(merge(results), FOLDER / f"merged-v{storage.VERSION}.json")
    (FOLDER / f"profile-v{storage.VERSION}.fields").write_text(fields_of(Result))


def write_notebook():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    options = {"store_widget_state": False, "record_timing": False}
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": FOLDER.parents[1]}}, **options).execute()
    nbformat.write(notebook, FOLDER / f"notebook-v{stored.VERSION}.ipynb")


def write_sampler():
    """Each state is from two batches into epoch 3, and comes with the batches that were left."""
    saved = {}
    for name, options in SAMPLERS.items():
        source = rp.BucketBatchSampler(ROW_LENGTHS, seed=5, **options)
        source.set_epoch(3)
        batches = list(source)
        saved[name] = {"state": source.state_dict(consumed=2), "rest": batches[2:]}
    (FOLDER / f"sampler-v{sampler._STATE_VERSION}.json").write_text(json.dumps(saved) + "\n")


def recurrent_layers():
    """Their weights are a closed form, so that a test can make them again."""
    layers = nn.ModuleList([nn.LSTM(2, 3, bidirectional=True), nn.GRU(2, 3, 2), nn.RNN(2, 3, nonlinearity="relu")])
    for weight in layers.parameters():
        weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight).clone()
    return layers


def write_pickle():
    pickled = pickle.dumps(rp.accelerate(recurrent_layers()))
    (FOLDER / f"accelerated-v{patch._PICKLE_VERSION}.pickle").write_bytes(pickled)


def write_unpadded():
    (FOLDER / f"unpadded-v{unpad._PICKLE_VERSION}.pickle").write_bytes(pickle.dumps(rp.unpad(position_wise_layers())))


def position_wise_layers():
    layers = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 2))
    for weight in layers.parameters():
        weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight).clone()
    return layers


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[f"write_{name}"]()
