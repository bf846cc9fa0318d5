"""A clock with a budget."""

import math
import numbers
import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Self

import torch

from ..support.clocks import contention_since, queued_seconds
from ..support.errors import InputError
from ..support.garbage import gc_paused

Progress = Callable[[float], None] | None

# The least half-width of an interval, by the number of runs. A few runs can agree by chance, and however many there
# are, the machine's speed drifts by a few percent.
_LEAST_SPREAD = {1: 0.2, 2: 0.12, 3: 0.08, 4: 0.06}
_DRIFT = 0.03


def checked_budget(budget: object) -> float:
    """The budget in seconds, or an error that says what is wrong with it."""
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
        raise InputError(f"budget={budget!r} is not a time. Give a positive number of seconds, such as budget=3.0.")
    return float(budget)


class BudgetTimer:
    """Times single runs, and knows how much of the budget is left. The budget runs from its creation."""

    def __init__(self, budget: float, progress: Progress = None) -> None:
        self.budget = checked_budget(budget)
        self._progress = progress
        self._reported = 0.0
        self.restart()

    def restart(self) -> None:
        """For after a set-up that may have had to import half of torch, which would leave no time for timing."""
        self._began, self._queued = self.now(), queued_seconds()

    @property
    def contention(self) -> float | None:
        return contention_since(self._queued, self.spent)

    def now(self) -> float:
        return perf_counter()

    @property
    def spent(self) -> float:
        return self.now() - self._began

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def time(self, step: Callable[[], object], device: torch.device) -> float:
        """The seconds until the device has finished one ``step``, with none of its earlier work counted."""
        with gc_paused():  # A full collection in a notebook takes longer than most steps.
            _wait_for(device)
            start = self.now()
            step()
            _wait_for(device)
            return max(self.now() - start, 1e-9)

    def report(self) -> None:
        """Tell the caller how far along the work is, at most fifty times in all."""
        done = min(0.99, self.spent / self.budget)
        if self._progress and done >= self._reported + 0.02:
            self._reported = done
            self._progress(done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._progress and kind is None:
            self._progress(1.0)


def median_interval(runs: Sequence[float]) -> tuple[float, float, float]:
    """The median, and below and above it the order statistics that hold the true median about 95 times in 100."""
    ordered, count = sorted(runs), len(runs)
    median = statistics.median(ordered)
    outside = max(0, math.floor((count + 1) / 2 - 0.98 * math.sqrt(count)) - 1)
    least = 1 + _LEAST_SPREAD.get(count, _DRIFT)
    return median, min(ordered[outside], median / least), max(ordered[-1 - outside], median * least)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
