"""Useful MACs and formulas for models whose cost is not simply so much a position."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import jupyter_rnnprof as rp
from tests.profiling import (
    FEATURES,
    HIDDEN,
    LENGTHS,
    LSTM_MACS,
    POSITIONS,
    ROWS,
    WIDTH,
    Dense,
    Tagger,
    by_name,
    floats,
    ids,
    profiled,
)

LONG = (97, 40, 61, 23)


def alone(model, x, lengths):
    """Each row at its own length, counted as a run of its own."""
    return sum(profiled(model, x[row : row + 1, :n], [n]).forward.macs for row, n in enumerate(lengths))


def evaluate(formula, lengths, width):
    sums = {"N": sum(lengths), "Q": sum(n * n for n in lengths)}
    return eval(formula, {"B": len(lengths), "T": width, "M": max(lengths), "L": lengths, **sums})


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(FEATURES, 4, 5, 2, 2), nn.MaxPool1d(3), nn.Conv1d(4, 4, 3))
        self.up = nn.ConvTranspose1d(4, 4, 4, 2)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.rnn = nn.GRU(4, 3, batch_first=True)
        self.head = nn.Linear(3, 2)

    def forward(self, x, lengths):
        x = self.up(self.front(x.transpose(1, 2))).transpose(1, 2)
        return self.head(self.rnn(self.attention(x, x, x)[0])[0].flatten(0, 1))


class Resolutions(nn.Module):
    """One layer at three time scales."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(FEATURES, FEATURES, 3))

    def forward(self, x, lengths):
        x = x.transpose(1, 2)
        for stride in (1, 2, 2):
            x = functional.conv1d(x, self.weight, stride=stride, padding=1)
        return x


class Spectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3, stride=2)
        self.head = nn.Linear(4, 3)

    def forward(self, x, lengths):
        return self.head(self.conv(x[:, None]).transpose(1, 2).flatten(2))


class Decodes(nn.Module):
    """Attends to all that it has so far, at every position."""

    def forward(self, x, lengths):
        return torch.stack([(x[:, :t] @ x[:, :t].mT).sum() for t in range(1, x.size(1) + 1)])


@pytest.mark.parametrize("cls", [Speech, Resolutions, Spectrogram, Decodes])
def test_formulas_hold_at_other_lengths_through_strides_pooling_and_attention(cls):
    model, x = cls(), floats(LONG, 100, fill=None)
    run = profiled(model, x, list(LONG))
    assert run.forward.useful_macs == alone(model, x, LONG)
    other = (143, 58, 31)
    again = by_name(profiled(model, floats(other, 150, fill=None), list(other)))
    for layer in run.layers:
        assert round(evaluate(layer.formula, other, 150)) == again[layer.name].forward.macs
        if layer.shape is not None:
            assert evaluate(layer.shape, other, 150) == again[layer.name].output_shape


def test_a_stride_of_hundreds_is_found_in_a_few_probes():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Sequential(nn.Conv1d(1, 2, 10, 5), nn.Conv1d(2, 2, 8, 8), nn.Conv1d(2, 2, 9, 8))

        def forward(self, wave, lengths):
            return self.front(wave[:, None])

    model, x, lengths = Waves(), torch.randn(3, 16000), (16000, 9001, 3210)
    run = profiled(model, x, list(lengths))
    assert run.forward.useful_macs == alone(model, x, lengths)
    assert "//320" in run.layers[-1].formula


def test_a_dense_layer_behind_a_stride_is_compared_at_its_own_lengths():
    run = profiled(Speech(), floats(LONG, 100, fill=None), list(LONG))
    ((call,),) = (layer.calls for layer in run._session._analysis.recurrent)
    assert call.lengths == tuple(2 * ((n + 1) // 2 // 3 - 2) + 2 for n in LONG)


def test_a_model_that_cuts_long_rows_has_its_rows_run_alone():
    class Cuts(Dense):
        def forward(self, x, lengths):
            return self.rnn(x[:, :50])[0]

    layer = profiled(Cuts(), floats(LONG, 100, fill=None), list(LONG)).layers[1]
    assert (layer.forward.useful_macs, layer.formula) == (sum(min(n, 50) for n in LONG) * LSTM_MACS, None)


def test_a_model_that_takes_only_one_batch_size():
    class Rigid(Dense):
        def forward(self, x):
            return self.rnn(x, (torch.zeros(1, ROWS, HIDDEN),) * 2)[0]

    assert profiled(Rigid(), floats()).forward.useful_macs == POSITIONS * LSTM_MACS


def test_a_model_that_takes_only_one_width_still_has_its_per_position_layers_counted():
    class Flattens(Dense):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(WIDTH * HIDDEN, 2)

        def forward(self, x):
            return self.head(self.rnn(x)[0].flatten(1))

    assert by_name(profiled(Flattens(), floats()))["model.rnn"].forward.useful_macs == POSITIONS * LSTM_MACS


def test_a_cost_that_depends_on_chance_is_unknown_and_says_why():
    class Gambles(nn.Module):
        def forward(self, x, lengths):
            return [x[:, 1:] @ x[:, 1:].mT for _ in range(random.randint(1, 9))]

    random.seed(0)
    run = profiled(Gambles(), floats(), LENGTHS)
    assert (run.forward.useful_macs, run.layers[0].formula) == (None, None)
    assert "the waste of model is not" in run.notes[0]


@pytest.mark.usefixtures("short_reach")
def test_training_and_evaluation_in_one_cell():
    model = Tagger()
    with rp.profile() as run:
        for _ in range(3):
            model.train()(ids()).sum().backward()
        with torch.no_grad():
            model.eval()(ids((5, 1), 5))
    assert by_name(run)["model.rnn"].forward.useful_macs == (3 * POSITIONS + 6) * LSTM_MACS
    assert run._result.training
    run._session.calibrate(budget=0.01)  # No time is asked for.
    assert run.what_if(LENGTHS, ROWS, "sorted").backward_macs == run.backward.macs // 3
