"""Predicted MACs against the count from really running the predicted batches."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.lengths.batching import plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.predict.what_if import what_if
from tests.benchmark.machine import Clock

ROWS = torch.randint(12, 90, (18,), generator=torch.Generator().manual_seed(0)).tolist()
SEEN = [[31, 20, 14], [17, 40, 25]]


class Tagger(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.rnn, self.head, self.pack = nn.LSTM(8, 6, batch_first=True, bidirectional=True), nn.Linear(12, 5), pack

    def forward(self, x, lengths):
        if not self.pack:
            return self.head(self.rnn(x)[0])
        out, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(pad_packed_sequence(out, batch_first=True, total_length=x.size(1))[0])


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(8, 7, 5, 2), nn.ReLU(), nn.Conv1d(7, 6, 3, 3, padding=1))
        self.rnn = nn.GRU(6, 4, batch_first=True)

    def forward(self, x, lengths):
        steps = ((lengths - 5) // 2) // 3 + 1
        x = self.front(x.transpose(1, 2)).transpose(1, 2)
        return self.rnn(pack_padded_sequence(x, steps, batch_first=True, enforce_sorted=False))[1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(8, 8, 3, 2, padding=1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, x, lengths):
        x = self.front(x.transpose(1, 2)).transpose(1, 2)
        return self.layer(x, src_key_padding_mask=torch.arange(x.size(1)) >= (lengths[:, None] + 1) // 2)


def train(model, batches, width=None):
    inputs = [pad_sequence([torch.randn(n, 8) for n in batch], batch_first=True) for batch in batches]
    inputs = [nn.functional.pad(x, (0, 0, 0, (width or x.size(1)) - x.size(1))) for x in inputs]
    with rp.profile() as run:
        for x, batch in zip(inputs, batches, strict=True):
            model(x, torch.tensor(batch)).sum().backward()
    return run


def chunks(rows):
    return [rows[start : start + 8] for start in range(0, len(rows), 8)]


def counts(run):
    return run.forward.macs, run.forward.useful_macs, run.backward.macs


@pytest.fixture
def checked(short_reach):
    """Gives a run's result once its formulas have been tried past 101 steps."""
    return lambda run: run._session.calibrate(budget=0.01) or run._result


@pytest.mark.parametrize("build", [lambda: Tagger(False), lambda: Tagger(True), Speech, Attention])
def test_predicted_macs_are_those_of_the_real_batches(build, checked):
    model = build()
    result = checked(train(model, SEEN))
    cut = [min(n, 57) for n in ROWS]
    for options, batches, width in [
        ({"batching": "sorted"}, chunks(sorted(ROWS)), None),
        ({"batching": "sorted", "max_length": 57}, chunks(sorted(cut)), None),
        ({"batching": "fixed", "max_length": 101}, chunks(ROWS), 101),
        ({"batching": "bucketed"}, [[ROWS[i] for i in batch] for batch in rp.BucketBatchSampler(ROWS, 8)], None),
    ]:
        found = what_if(result, ROWS, 8, **options)
        real = train(model, batches, width)
        assert (found.macs, found.backward_macs, found.exact) == (real.forward.macs, real.backward.macs, True), options
    assert found.useful_macs == train(model, [[n] for n in ROWS]).forward.macs


@pytest.mark.parametrize(("pack", "variant"), [(False, "packed"), (True, "dense")])
def test_the_other_variant_is_predicted_without_running_it(pack, variant):
    found = what_if(train(Tagger(pack), SEEN)._result, ROWS, 8, "sorted", way=variant)
    assert (found.macs, found.useful_macs, found.backward_macs) == counts(train(Tagger(not pack), chunks(sorted(ROWS))))


def test_an_accelerated_models_macs_are_those_of_packed_layers():
    model = rp.accelerate(Tagger(True))
    found, real = what_if(train(model, SEEN)._result, ROWS, 8, "sorted"), train(model, chunks(sorted(ROWS)))
    assert (found.macs, found.useful_macs, found.backward_macs) == counts(real)
    assert counts(real) == counts(train(Tagger(True), chunks(sorted(ROWS))))


def test_a_calibrated_profile_predicts_time_and_times_the_policies(monkeypatch):
    def price(lengths, width):
        return 1e-3 + 2e-5 * len(lengths) * width

    def seconds(batches):
        return sum(price(batch, max(batch)) for batch in batches)

    clock = Clock(monkeypatch)

    class Priced(nn.Linear):
        def forward(self, x, lengths):
            clock.advance(price(lengths, x.size(1)))
            return super().forward(x)

    run = train(Priced(8, 5), chunks(ROWS))
    once, tenfold = (run.what_if(ROWS * times, 9, "fixed") for times in (1, 10))
    assert 0 < once.interval[0] <= once.seconds <= once.interval[1]
    assert tenfold.seconds == pytest.approx(10 * once.seconds)
    assert once.seconds == pytest.approx(2 * price([0] * 9, max(ROWS)), rel=0.01)

    # With half of the cell's time outside the model, a policy gains on the other half alone.
    result = replace(run._result, timing=replace(run.timing, wall=2.0, forward=0.5, backward=0.5, loading=1.0))
    gains = {option.name: option.gain for option in verdict(result).options}
    samplers = {
        "bucket": {"batch_size": 8},
        "token-budget": {"max_tokens": plan_epoch(Lengths.from_rows(ROWS), "token-budget", 8).max_tokens},
    }
    batches = {
        name: [[ROWS[i] for i in batch] for batch in rp.BucketBatchSampler(ROWS, **samplers[name])] for name in samplers
    }
    for name, after in {**batches, "sort": chunks(sorted(ROWS))}.items():
        assert gains[name] == pytest.approx(2 / (1 + seconds(after) / seconds(chunks(ROWS))), rel=0.01), name
        assert gains[name] > 1.05


class Capped(Tagger):
    def forward(self, x, lengths):
        return super().forward(x[:, :100], lengths)


@pytest.mark.usefixtures("short_reach")
def test_a_cost_that_changes_past_the_profiled_rows_is_unknown_there():
    run = train(Capped(False), SEEN)
    unchecked = what_if(run._result, [300] * 4, 4, "sorted")
    assert (unchecked.exact, "extrapolated" in unchecked.notes[0]) == (False, True)
    run._session.calibrate(budget=0.05)
    assert run.what_if([300] * 4, 4, "sorted").macs is None
    assert run.what_if([80] * 4, 4, "sorted").macs == train(Capped(False), [[80] * 4]).forward.macs


def test_a_model_called_twice_in_each_step_costs_twice_as_much():
    model = Tagger(False)
    with rp.profile() as run:
        for batch in SEEN:
            x, lengths = torch.randn(len(batch), max(batch), 8), torch.tensor(batch)
            (model(x, lengths) - model(x, lengths)).sum().backward()
    assert [step.macs for step in run._result.steps] == [2 * train(model, [batch]).forward.macs for batch in SEEN]
    assert what_if(run._result, [20] * 6, 3, "sorted").macs == 2 * train(model, [[20] * 3] * 2).forward.macs
