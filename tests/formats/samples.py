"""Writes the sample files of the current format versions: ``python -m tests.formats.samples``.

Run it once for each new version. The files of a released version are never written again.
"""

import dataclasses
import re
import typing
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.ranks_merge import merge
from jupyter_rnnprof.capture.options import Options
from jupyter_rnnprof.records import storage
from jupyter_rnnprof.records.codec import field_defaults, stored_fields
from jupyter_rnnprof.records.ranks import Origin, Ranks
from jupyter_rnnprof.records.record import Record
from jupyter_rnnprof.replay.recording import file
from jupyter_rnnprof.replay.recording.manifest import Manifest
from jupyter_rnnprof.replay.recording.recorder import Recorder

FOLDER = Path(__file__).parent
BATCHES = [[[9, 4, 2], [5, 5, 1], [12, 3, 7]], [[3, 2, 2], [14, 6, 1], [4, 8, 8]]]  # By rank, then step.
PACKED_MACS, PADDED_MACS = 2 * 4 * 3 * (2 + 3), 6 * 4  # For one step of one row: the LSTM, and the head.


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 3, bidirectional=True), nn.Linear(6, 4)

    def forward(self, x, lengths):
        output, _ = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return self.head(pad_packed_sequence(output)[0])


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
                    f"{kind.__name__}.{name}: {_spelled(hint)}" + f" = {defaults.get(name)!r}" * (name in defaults)
                )
    return "\n".join(sorted(lines)) + "\n"


def _spelled(hint):
    """The same in every version of Python, and wherever a class is defined."""
    parts = typing.get_args(hint)
    if type(None) in parts:
        return " | ".join("None" if part is type(None) else _spelled(part) for part in parts)
    if parts:
        return f"{typing.get_origin(hint).__name__}[{', '.join(map(_spelled, parts))}]"
    return re.sub("^Ellipsis$", "...", getattr(hint, "__name__", repr(hint)))


def profile(batches, recorder):
    model = Tagger()
    with recorder, rp.Profile(Options(on_step=recorder.on_step)) as run:
        for lengths in batches:
            model(torch.randn(max(lengths), len(lengths), 2), torch.tensor(lengths)).square().sum().backward()
    run.compare(budget=1.0)
    run._calibrate()
    return run._record


def main():
    torch.manual_seed(0)
    recorders = [Recorder(FOLDER / f"recording-v{file.VERSION}.safetensors") for _ in BATCHES]
    records = [profile(batches, recorder) for batches, recorder in zip(BATCHES, recorders, strict=True)]
    recorders[0].save(records[0])
    storage.save(records[0], FOLDER / f"profile-v{storage.VERSION}.json")
    (folder := FOLDER / f"ranks-v{storage.VERSION}").mkdir(exist_ok=True)
    for rank, record in enumerate(records):
        records[rank] = dataclasses.replace(record, ranks=Ranks(3, Origin(rank, "sample", "node", 1e9, 1e9 + 5)))
        storage.save(records[rank], folder / f"rank-{rank:05d}.json")
    storage.save(merge(records), FOLDER / f"merged-v{storage.VERSION}.json")
    (FOLDER / f"profile-v{storage.VERSION}.fields").write_text(fields_of(Record))
    (FOLDER / f"recording-v{file.VERSION}.fields").write_text(fields_of(Manifest))


if __name__ == "__main__":
    main()
