"""Trials of real models whose time is a formula, so that every gain can be worked out."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import jupyter_rnnprof as rp
from jupyter_rnnprof import trials
from jupyter_rnnprof.results.comparison import Comparison
from tests.benchmark.machine import Clock
from tests.profiling import FEATURES, floats

pytestmark = pytest.mark.usefixtures("short_reach")
ROWS = [[30, 4, 9, 5], [3, 28, 8, 6], [7, 10, 29, 4], [5, 31, 3, 6]]
LAUNCH, POSITION = 1e-2, 5e-4


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(trials, "_thread_counts", lambda result: [])
    return Clock(monkeypatch)


def priced(clock, price, body=None):
    class Priced(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = body or nn.Linear(FEATURES, 4), nn.Linear(4, 3)

        def forward(self, x, lengths=None):
            clock.advance(price(self, x))
            return self.head(self.body(x))

    return Priced()


def by_position(model, x):
    return LAUNCH + POSITION * x.size(0) * x.size(1)


def profile(model, batches=ROWS, backward=True, **fields):
    """All of the cell's time is the model's, and a batch is quick."""
    with rp.profile() as run:
        for rows in batches:
            output = model(floats(rows, max(rows)), torch.tensor(rows)) if isinstance(rows, list) else model(rows)
            if backward:
                output.sum().backward()
    timing = replace(run.timing, wall=0.01, forward=0.01, backward=0.0, loading=0.0, optimizer=0.0)
    run._session._result = replace(run._result, timing=timing, **fields)
    return run


def seconds(batches):
    return sum(LAUNCH + POSITION * len(rows) * max(rows) for rows in batches)


def test_a_trial_times_the_cells_own_rows_and_leaves_the_model_alone(clock, tmp_path):
    model = priced(clock, by_position)
    run, state = profile(model), copy.deepcopy(model.state_dict())
    rows = sorted(length for batch in ROWS for length in batch)
    after = [rows[start : start + 4] for start in range(0, 16, 4)]
    trial = run.trial("sort")
    assert trial.gain == pytest.approx(seconds(ROWS) / seconds(after))
    assert trial.interval[0] < trial.gain < trial.interval[1]
    assert trial.waste == pytest.approx(1 - sum(rows) / sum(4 * max(batch) for batch in after))
    assert trial.same_results is True
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)

    option = next(option for option in run.verdict().options if option.name == "sort")
    assert (option.gain, option.basis) == (trial.gain, "measured")
    run.save(tmp_path / "run.json")
    loaded = rp.load(tmp_path / "run.json")
    assert loaded.trial(option) == replace(trial, sentence=loaded.trial(option).sentence)
    for wrong, message in [
        ("bucket", "no model"),
        ("quick", "not an option.*'sort'"),
        ("leave", "cannot be"),
        (3, "int"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded.trial(wrong)
    with pytest.raises(ValueError, match="budget"):
        run.trial("sort", budget=0)


class Pooled(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(1)


class Normed(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.norm = nn.BatchNorm1d(sizes[1])

    def forward(self, x):
        return self.norm(super().forward(x)[:, 0])


@pytest.mark.parametrize("body", [Pooled, Normed])
def test_results_that_follow_the_padding_or_the_other_rows_are_not_called_the_same(clock, body):
    assert profile(priced(clock, by_position, body(FEATURES, 4))).trial("bucket").same_results is False


@pytest.mark.parametrize(("bidirectional", "same"), [(False, True), (True, False)])
def test_packing_is_tried_on_the_whole_model(clock, monkeypatch, bidirectional, same):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(FEATURES, 4, batch_first=True, bidirectional=bidirectional)

        def forward(self, x, lengths):
            return self.rnn(x)[0]

    def forward(layer, x, state=None, stock=nn.GRU.forward):
        clock.advance(POSITION * (len(x.data) if isinstance(x, PackedSequence) else x.size(0) * x.size(1)))
        return stock(layer, x, state)

    run = profile(Recurrent())
    monkeypatch.setattr(nn.GRU, "forward", forward)
    run._session._end_child()
    run._session._calibrated = run._session._explored = True
    run._session._result = replace(run._result, comparison=Comparison("Not timed."))
    trial = run.trial("pack")
    assert trial.gain == pytest.approx(sum(4 * max(rows) for rows in ROWS) / sum(map(sum, ROWS)))
    assert trial.same_results is same


WINDOWS = torch.randn(64, 12, FEATURES).split(2)


def test_without_padding_a_model_bound_by_launches_is_given_a_larger_batch(clock):
    with torch.no_grad():
        found = profile(priced(clock, lambda model, x: LAUNCH + 1e-4 * len(x)), WINDOWS, backward=False).verdict()
    assert (found.advised.name, found.advised.basis) == ("batch-size", "measured")
    assert found.advised.gain == pytest.approx(16 * (LAUNCH + 2e-4) / (LAUNCH + 32e-4))
    assert found.sentence.startswith("No padding was found. Raise the batch size to 32")


def test_training_keeps_its_batch_size_for_a_small_gain(clock):
    found = profile(priced(clock, lambda model, x: LAUNCH + 2e-2 * len(x)), WINDOWS).verdict()
    assert [option.name for option in found.options] == ["leave"]


def test_unused_gradients_and_the_thread_count_are_tried_alone_and_then_together(clock, monkeypatch):
    other = torch.get_num_threads() + 1
    monkeypatch.setattr(trials, "_thread_counts", lambda result: [other])

    def price(model, x):
        return 1e-2 * len(x) * (1.5 if torch.is_grad_enabled() else 1) / (2 if torch.get_num_threads() == other else 1)

    found = profile(priced(clock, price), WINDOWS, backward=False).verdict()
    gains = {option.name: option.gain for option in found.options}
    assert [gains[name] for name in ("no-grad", "threads", "no-grad+threads")] == pytest.approx([1.5, 2, 3])
    assert found.advised.name == "no-grad+threads"
    assert torch.get_num_threads() == other - 1


def test_weights_that_no_optimiser_updates_are_frozen_together_with_the_padding_plan(clock):
    model = priced(clock, lambda model, x: by_position(model, x) * (3 if model.body.weight.requires_grad else 1))
    run = profile(model)
    run._session._result = replace(run._result, loop=replace(run._result.loop, unstepped=("model.body",)))
    found = run.verdict()
    alone = {option.name: option.gain for option in found.options}
    assert (alone["freeze"], found.advised.name) == (pytest.approx(3), "bucket+freeze")
    assert found.advised.gain == pytest.approx(3 * alone["bucket"], rel=0.02)
    assert model.body.weight.requires_grad


def test_a_change_that_alters_the_outputs_is_caught(clock, monkeypatch):
    class Sloppy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.get_num_threads()

    monkeypatch.setattr(trials, "_thread_counts", lambda result: [torch.get_num_threads() + 1])
    run = profile(priced(clock, lambda model, x: 1e-2 * len(x), Sloppy(FEATURES, 4)), WINDOWS)
    assert run.trial("threads").same_results is False
