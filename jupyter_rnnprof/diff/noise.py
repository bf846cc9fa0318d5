"""How far two runs' times can differ with no change in the program.

A change is noise if it is within the drift between two processes, or within the 95% interval (Student's t) from the
spread between steps. The drift is widened if one run waited more for a free core than the other.

Batches that differ in size also spread the steps, and that is no chance if both runs saw the same rows. So runs with
the same batches are compared step by step, and the same rows in other batches by each step's distance from a line in
its work. Otherwise a run of sorted batches, whose steps differ most, could never be shown to be slower.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..results.result import Result
from ..support.chance import student_95

# Two runs of one program differ by more than the spread of their steps shows: clocks, caches and neighbours drift.
DRIFT = 0.10
# A layer's change below this share of the whole forward time is within the cost of timing it.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Chance:
    reach: float | None  # In standard errors. None if it is unknown.
    drift: float  # As a fraction of the first time.

    @classmethod
    def between(cls, before: Result, after: Result, comparable: bool) -> "Chance":
        freedom = min(len(before.steps), len(after.steps)) - 1
        return cls(student_95(freedom) if comparable and freedom > 0 else None, DRIFT + contention_drift(before, after))

    def noise(self, before: float | None, error: float | None, floor: float = 0.0) -> float | None:
        if before is None or error is None or self.reach is None:
            return None
        return max(self.reach * error, self.drift * before, floor)


def contention_drift(before: Result, after: Result) -> float:
    """The change in time that comes from one run having waited more for a free core. Its steps all wait alike."""
    old, new = before.timing.contention, after.timing.contention
    return 0.0 if old is None or new is None or new == 1 else abs((1 - old) / (1 - new) - 1)


def step_error(runs: Sequence[Result], times: Sequence[Sequence[float | None]], same_rows: bool) -> float | None:
    """The standard error of the difference between the sums of ``times``, which has each run's for each step."""
    if any(len(own) < 2 or None in own for own in times):
        return None
    samples = [[each or 0.0 for each in own] for own in times]
    if len(samples[0]) == len(samples[1]) and _same_batches(*runs):
        samples = [[second - first for first, second in zip(*samples, strict=True)]]
    elif same_rows:
        return math.sqrt(sum(map(_unexplained, runs, samples)))
    return math.sqrt(sum(len(sample) * statistics.variance(sample) for sample in samples))


def _same_batches(before: Result, after: Result) -> bool:
    if before.batches and after.batches:
        return [batch.real_positions for batch in before.batches] == [batch.real_positions for batch in after.batches]
    return [step.macs for step in before.steps] == [step.macs for step in after.steps]


def _unexplained(run: Result, times: Sequence[float]) -> float:
    """The variance of the sum of the times, less what the steps' work explains. Validation has a line of its own."""
    phases: dict[bool, list[tuple[int, float]]] = {}
    for step, seconds in zip(run.steps, times, strict=True):
        phases.setdefault(bool(step.backward_seconds), []).append((step.macs, seconds))
    total = 0.0
    for steps in phases.values():
        work, spent = zip(*steps, strict=True)
        if len(steps) > 2 and len(set(work)) > 1:
            slope, start = statistics.linear_regression(work, spent)
            total += sum((seconds - start - slope * macs) ** 2 for macs, seconds in steps) / (1 - 2 / len(steps))
        elif len(steps) > 1:
            total += len(steps) * statistics.variance(spent)
    return total
