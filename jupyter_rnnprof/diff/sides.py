"""The two runs of a diff: what each is called, and what its figures are divided by."""

from dataclasses import dataclass
from pathlib import PurePath

from ..results.cost import Cost
from ..results.result import Result
from .rows import SeenRows, seen_rows

Sources = tuple[str | None, str | None]  # Each run's path or variable, if it has one.
_UNNAMED = ("the first run", "the second run")


@dataclass(frozen=True)
class ComparedRun:
    """Per step, its figures are one rank's. Whole, they are the job's."""

    result: Result
    name: str
    rows: SeenRows | None
    flops_divisor: float
    seconds_divisor: float

    def flops(self, *costs: Cost) -> float:
        total = sum(cost.flops for cost in costs)
        return total if self.flops_divisor == 1 else total / self.flops_divisor

    def seconds(self, *parts: float | None) -> float | None:
        return None if None in parts else sum(filter(None, parts)) / self.seconds_divisor


def sides_of(before: Result, after: Result, sources: Sources, per_step: bool) -> tuple[ComparedRun, ComparedRun]:
    other_ranks = rank_count(before) != rank_count(after)

    def side(run: Result, name: str) -> ComparedRun:
        ranks = rank_count(run) if other_ranks else 1
        # A merge's time is the mean over its ranks, which more ranks would lower and so hide a slower model.
        divisors = (_mean_steps(run) * ranks, _mean_steps(run)) if per_step else (1, 1 / ranks)
        return ComparedRun(run, name, seen_rows(run), *divisors)

    old, new = _short_names(sources)
    return side(before, old), side(after, new)


def rank_count(result: Result) -> int:
    return max(1, len(result.ranks.members)) if result.ranks else 1


def _mean_steps(result: Result) -> float:
    of_ranks = sum(member.steps for member in result.ranks.members) if result.ranks else 0
    return of_ranks / rank_count(result) or len(result.steps)


def _short_names(sources: Sources) -> tuple[str, str]:
    """Without the folders that both paths begin with."""
    old, new = sources
    if not old or not new:
        return old or _UNNAMED[0], new or _UNNAMED[1]
    parts = [PurePath(old).parts, PurePath(new).parts]
    if parts[0] == parts[1]:
        return _UNNAMED
    while min(map(len, parts)) > 1 and parts[0][0] == parts[1][0]:
        parts = [each[1:] for each in parts]
    return str(PurePath(*parts[0])), str(PurePath(*parts[1]))
