"""Padding that lies across the axis which the layers take for time."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests import oracle
from tests.profiling import FEATURES, HIDDEN, LENGTHS, WORDS, floats, ids, is_real

SORTED = tuple(sorted(LENGTHS, reverse=True))
EVIDENCE = {
    "padding_idx": lambda: (ids(), {}),
    "left": lambda: (ids(left=True), {}),
    "tail": lambda: (torch.randn(4, 9, FEATURES) * is_real()[..., None], {}),
    "mask": lambda: (floats(fill=None), {"mask": is_real()}),
    "lengths": lambda: (floats(fill=None), {"lengths": torch.tensor(LENGTHS)}),
}


class Encoder(nn.Module):
    def __init__(self, batch_first, attends=False):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
        self.attends = attends
        if attends:
            self.layer = nn.TransformerEncoderLayer(FEATURES, 2, HIDDEN, 0.0, batch_first=batch_first)
        else:
            self.layer = nn.LSTM(FEATURES, HIDDEN, batch_first=batch_first)

    def forward(self, x, mask=None, lengths=None):
        output = self.layer(x if x.is_floating_point() else self.embed(x))
        return output if self.attends else output[0]


def lengths_read(run):
    groups = run._session._watcher.ledger.groups.values()
    return [entry.axes[0].lengths for group in groups for entry in group.entries]


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("evidence", "attends"), [*((name, False) for name in EVIDENCE), ("padding_idx", True)])
def test_the_rows_follow_the_data(evidence, attends, time_major):
    model, (x, named) = Encoder(batch_first=time_major, attends=attends), EVIDENCE[evidence]()

    def laid_out(tensor):
        return tensor.transpose(0, 1) if time_major and tensor.dim() > 1 else tensor

    with rp.profile(rerun=False) as run:
        model(laid_out(x), **{name: laid_out(value) for name, value in named.items()}).sum().backward()
    rows = [laid_out(x[row : row + 1, :length]) for row, length in enumerate(LENGTHS)]
    alone = oracle.count_alone(model, lambda row: model(row).sum().backward(), rows)
    assert lengths_read(run) == [LENGTHS]
    assert run.forward.useful_macs in (alone.forward.total(), *[None] * attends)
    assert run.backward.useful_macs in (alone.backward.total(), *[None] * attends)


def test_a_sorted_batch_follows_the_earlier_batches():
    model = Encoder(batch_first=False)
    with rp.profile(rerun=False) as run:
        model(ids())
        model(ids(SORTED))
    assert lengths_read(run) == [LENGTHS, SORTED]


@pytest.mark.parametrize("stray", [[], [(2, 2)], [(0, 0), (2, 1), (0, 3)]])
def test_a_sorted_time_major_batch_follows_the_layer(stray):
    batch = ids(SORTED)
    for row, position in stray:
        batch[row, position] = 0
    with rp.profile(rerun=False) as run:
        Encoder(batch_first=False)(batch.T)
    assert lengths_read(run) == [SORTED]


def test_given_lengths_agree_with_a_sorted_batch():
    with rp.profile(lengths=SORTED, rerun=False) as run:
        Encoder(batch_first=False)(ids(SORTED))
    assert lengths_read(run) == [SORTED]
    assert not any("disagree" in note for note in run.notes)
