import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_rnnprof.benchmark import scheduler
from jupyter_rnnprof.benchmark.budget import BudgetTimer
from jupyter_rnnprof.benchmark.workload import is_ragged, resized
from jupyter_rnnprof.results.batch import Batch
from tests.benchmark.machine import Clock, Priced

SPEECH = Batch(tuple(range(700, 1601, 60)), 1600)


def per_position(seconds):
    return lambda lengths, width: seconds * len(lengths) * width


def estimates(workloads, weights, budget=3.0):
    timer = BudgetTimer(budget)
    tasks = [scheduler.Task(workload, weights) for workload in workloads]
    scheduler.climb(tasks, timer, len(tasks))
    scheduler.run(tasks, timer)
    return [task.estimate() for task in tasks]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.floats(-8, -3), st.floats(-8, -3), st.integers(2, 300), st.integers(2, 5000), st.sampled_from([0.5, 3, 20]))
def test_the_budget_holds_and_the_interval_holds_the_truth(first, second, rows, width, budget):
    batch = Batch((width, *[max(1, width // 2)] * (rows - 1)), width)
    with pytest.MonkeyPatch.context() as patch:
        clock = Clock(patch)
        found = estimates([Priced(clock, per_position(10**power)) for power in (first, second)], {batch: 2}, budget)
    assert clock.now <= 1.5 * budget
    for power, estimate in zip((first, second), found, strict=True):
        assert estimate is None or estimate.seconds == pytest.approx(2 * rows * width * 10**power)
        assert estimate is None or estimate.low < 2 * rows * width * 10**power < estimate.high
        assert estimate is not None or 3 * rows * 10 ** max(first, second) > budget / 20

    # Now each run takes up to a tenth longer, so the truth is its mean. A call also costs as much as one position more.
    def cost(lengths, width):
        return 10**first * len(lengths) * (width + 1)

    with pytest.MonkeyPatch.context() as patch:
        clock = Clock(patch, noise=0.1)
        (estimate,) = estimates([Priced(clock, cost)], {batch: 2}, budget)
    assert clock.now <= 1.5 * budget
    if estimate is not None:
        assert estimate.low <= 2 * 1.05 * cost(batch.lengths, width) <= estimate.high
        assert estimate.extrapolated or estimate.runs < 5 or estimate.high / estimate.low < 1.15


def test_the_budget_goes_on_one_real_run_where_it_fits(monkeypatch):
    clock = Clock(monkeypatch)
    slow, quick = Priced(clock, per_position(1.9 / SPEECH.padded_positions)), Priced(clock, per_position(1e-6))
    found = estimates([slow, quick], {SPEECH: 1})
    assert slow.timed.count(SPEECH) == 1
    assert [estimate.extrapolated for estimate in found] == [False, False]
    assert found[1].runs >= 5
    assert clock.now <= 3


def test_only_the_slow_workload_is_shortened_and_it_keeps_its_rows(monkeypatch):
    clock = Clock(monkeypatch)
    slow, quick = Priced(clock, per_position(30 / SPEECH.padded_positions)), Priced(clock, per_position(1e-6))
    cut, whole = estimates([slow, quick], {SPEECH: 1})
    assert cut.shortened == (slow.timed[-1].width, 1600)
    assert len(slow.timed[-1].lengths) == len(SPEECH.lengths)
    assert cut.high / cut.low > 1.5 > whole.high / whole.low
    assert whole.shortened is None


def test_a_quadratic_backward_is_foreseen(monkeypatch):
    class Packed(Priced):
        def gradient_seconds(self, batch):
            return 1e-6 * batch.real_positions * batch.width

    clock = Clock(monkeypatch)
    workload = Packed(clock, lambda lengths, width: 1e-6 * (sum(lengths) + 100 * len(lengths)) * width)
    (estimate,) = estimates([workload], {SPEECH: 1})
    assert clock.now <= 3
    assert estimate.seconds == pytest.approx(workload.cost(SPEECH.lengths, 1600), rel=0.01)


def test_a_machine_that_slows_down_does_not_favour_either_workload(monkeypatch):
    clock = Clock(monkeypatch)
    workloads = [Priced(clock, lambda lengths, width: 1e-6 * len(lengths) * width * (1 + clock.now)) for _ in range(2)]
    first, second = estimates(workloads, {SPEECH: 1})
    assert first.seconds == pytest.approx(second.seconds, rel=0.03)


def test_the_first_run_of_a_shape_is_left_out_and_reported(monkeypatch):
    met = set()

    def cost(lengths, width):
        new = (lengths, width) not in met
        met.add((lengths, width))
        return 0.003 if new else 0.001

    (estimate,) = estimates([Priced(Clock(monkeypatch), cost)], {Batch((n, 9), n): 1 for n in (20, 30, 40)})
    # The climb has already run the middle batch.
    assert (estimate.seconds, estimate.first_run_extra) == pytest.approx((0.003, 0.004))


def test_a_few_batches_stand_for_many_without_mixing_even_and_ragged_ones(monkeypatch):
    def cost(lengths, width):
        return 1e-4 * width * (5 if len(set(lengths)) > 1 else 1)

    weights = {Batch((width, width - width % 2), width): 3 for width in range(20, 84)}
    (estimate,) = estimates([Priced(Clock(monkeypatch), cost)], weights)
    assert estimate.batches < len(weights)
    assert estimate.seconds == pytest.approx(sum(3 * cost(batch.lengths, batch.width) for batch in weights))


def test_a_workload_may_refuse_short_or_small_batches(monkeypatch):
    def cost(lengths, width):
        if width < 50 or len(lengths) != len(SPEECH.lengths):
            raise RuntimeError("no")
        return 1e-5 * width

    (estimate,) = estimates([Priced(Clock(monkeypatch), cost)], {SPEECH: 1})
    assert estimate.seconds == pytest.approx(0.016)


@pytest.mark.parametrize(("lengths", "width"), [*itertools.product([(100, 99), (100, 1, 50), (70, 70)], [2, 7, 300])])
def test_a_resized_batch_stays_ragged_or_even(lengths, width):
    batch = resized(Batch(lengths, 100), width)
    assert (len(batch.lengths), batch.width, is_ragged(batch)) == (len(lengths), width, len(set(lengths)) > 1)
    assert 1 <= min(batch.lengths) <= max(batch.lengths) <= width
