"""What users read is in plain words: tokens or frames for positions, steps for the loop, and no markup."""

import dataclasses
import re
from collections.abc import Mapping

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.diff.changes import diff
from jupyter_rnnprof.views import diff as diff_view
from jupyter_rnnprof.views.document.blocks import Code
from jupyter_rnnprof.views.panel import sections
from tests.formats.samples import FOLDER
from tests.profiling import FEATURES, HIDDEN, LENGTHS, Dense, Tagger, floats, ids, is_real

BANNED = re.compile(
    r"`|\bways?\b(?!=)|ceiling|iteration"
    r"|\b(real|padded|padding|of|of the|lost|per second of) steps\b|steps(/s| lost| a second| per second| that are)"
    r"|\(steps\)|× [\d,]+ steps|(to|past|loses|cuts|on [\d,]+ of|from [\d,]+ of) [\d,]+ steps",
    re.IGNORECASE,
)
ABOUT_THE_LOOP = re.compile(r"number of steps|ran from \d+ to \d+ steps")
NOT_SHOWN = {"name", "id", "value", "sets", "shown_when", "saved", "grid"}  # Of controls and blocks.


def texts(item):
    """All the words in a part of a document, but for code."""
    if isinstance(item, str):
        yield item
    elif isinstance(item, Mapping):
        yield from texts(list(item.values()))
    elif isinstance(item, list | tuple):
        for each in item:
            yield from texts(each)
    elif dataclasses.is_dataclass(item) and not isinstance(item, Code):
        yield from texts([value for name, value in vars(item).items() if name not in NOT_SHOWN])


def banned_in(*shown):
    plain = (ABOUT_THE_LOOP.sub("", " ".join(text.split())) for text in texts(shown))
    return sorted({text[max(0, m.start() - 40) : m.end() + 20] for text in plain for m in BANNED.finditer(text)})


def everything(run):
    """Its panel, with the sliders at a cut and under a budget, its text, and its difference from itself."""
    document, explorer = sections.build(run._result, lambda *_: None)
    start = {name: control.value for name, control in document.controls().items()}
    moves = [{"max_length": 3}, {"batching": "token-budget", "distribution": "squad", "max_length": 0}]
    updates = [explorer.update(start | move) for move in moves]
    reprs = [run, run.verdict(), run.compare(), run.what_if("librispeech", max_length=900), run.diff(run)]
    return [document, updates, list(map(repr, reprs)), diff_view.document(diff(run._result, run._result)), run.notes]


class Backwards(nn.Module):
    """It leaks, and its mask and its lengths can disagree."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(FEATURES, HIDDEN, batch_first=True, bidirectional=True)

    def forward(self, x, lengths, mask=None):
        return self.rnn(x)[0]


def tagging():
    model = Tagger()
    for lengths in (LENGTHS, (3, 30, 5, 2), (8, 1, 1, 4)):
        model(ids(lengths, max(lengths))).sum().backward()
    with torch.no_grad():
        model(ids())


def listening():
    model = Backwards()
    model(floats(), torch.tensor(LENGTHS)).sum().backward()
    model(floats(fill=None), torch.tensor(LENGTHS), is_real((9, 9, 1, 1)))


def blind():
    Dense()(floats(fill=None))


@pytest.mark.parametrize(("cell", "unit"), [(tagging, "tokens"), (listening, "frames"), (blind, "frames")])
def test_a_profile_is_put_in_plain_words(cell, unit, monkeypatch):
    monkeypatch.setattr(sections, "store", lambda document, *_, **__: document)
    with rp.profile() as run:
        cell()
    run._session.measure(0.1)
    shown = everything(run)
    assert banned_in(shown) == []
    assert f"Maximum length ({unit})" in texts(shown)
    assert [text for text in texts(shown[0]) if re.search(r"real positions/s|of (the )?positions\b", text, re.I)] == []


def test_a_merge_of_ranks_and_the_commands_are_too(capsys, monkeypatch):
    monkeypatch.setattr(sections, "store", lambda document, *_, **__: document)
    assert main(["lengths", "ud-ewt", "--max-length", "20"]) == 0
    assert main(["replay", str(FOLDER / "recording-v1.safetensors"), "--budget", "0.1"]) == 0
    assert main(["inspect", str(FOLDER / "recording-v1.safetensors")]) == 0
    assert banned_in(capsys.readouterr().out, everything(rp.load(FOLDER / "merged-v1.json"))) == []


def test_the_check_finds_each_kind_of_fault():
    faults = ["the mask `m`", "timed both ways", "FLOP ceiling", "2 iterations", "44% of the steps", "9k steps/s"]
    assert len(banned_in(faults)) == len(faults)
    assert banned_in("Pass way= for 12 steps, always.") == []
