import gc
import math

import numpy as np
import pytest
import torch

from jupyter_rnnprof.benchmark.budget import BudgetTimer, median_interval
from jupyter_rnnprof.support.errors import InputError
from tests.benchmark.machine import Clock


@pytest.mark.parametrize("budget", [0, -1, math.nan, math.inf, "3", None, True])
def test_a_budget_must_be_a_positive_time(budget):
    with pytest.raises(InputError, match="positive number of seconds"):
        BudgetTimer(budget)


def test_numpy_numbers_are_budgets():
    assert BudgetTimer(np.float32(2)).budget == BudgetTimer(np.int64(2)).budget == 2.0


def test_a_gpu_run_counts_its_own_queued_work_and_no_earlier_work(monkeypatch):
    clock, queue = Clock(monkeypatch), [5.0]

    def synchronize(device):
        assert device == torch.device("cuda:1")
        while queue:
            clock.advance(queue.pop())

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    assert BudgetTimer(9).time(lambda: queue.append(2.0), torch.device("cuda:1")) == 2.0


def test_an_interrupt_leaves_garbage_collection_on():
    def step():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        BudgetTimer(1).time(step, torch.device("cpu"))
    assert gc.isenabled()


@pytest.mark.parametrize("count", [5, 8, 12, 20])
def test_the_interval_holds_the_true_median(count):
    runs = np.random.default_rng(0).lognormal(0, 0.5, (1000, count))
    held = [low <= 1 <= high for _, low, high in map(median_interval, runs.tolist())]
    assert np.mean(held) > 0.92


def test_a_slow_spell_does_not_move_the_median_or_its_interval():
    assert median_interval([1.0] * 18 + [9.0] * 2) == pytest.approx((1, 1 / 1.03, 1.03))


def test_one_run_gets_a_wide_interval():
    assert median_interval([1.0]) == pytest.approx((1, 1 / 1.2, 1.2))
