"""What changed between two runs, and which changes in time are only noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ..results.batch import common_unit
from ..results.cost import Cost
from ..results.layer import Layer
from ..results.leak import LeakCheck
from ..results.result import Environment, Result
from ..support.formatting import listed, percent, plural
from .leaks import LeakChange, leak_changes

# Two runs of one program differ by more than the spread of their steps shows: clocks, caches and neighbours drift.
DRIFT = 0.10
# A layer's change below this share of the whole forward time is within the cost of timing it.
NEGLIGIBLE = 0.01
_NOTABLE_CONTENTION = 0.05
_STUDENT_95 = {1: 12.71, 2: 4.30, 3: 3.18}

Status = Literal["unknown", "same", "noise", "unjudged", "changed"]


@dataclass(frozen=True)
class FigureChange:
    """One figure in both runs. ``noise`` is the difference that chance explains: 0 for a count, None if unknown."""

    before: float | None
    after: float | None
    noise: float | None = 0.0

    @property
    def difference(self) -> float | None:
        return None if self.before is None or self.after is None else self.after - self.before

    @property
    def relative(self) -> float | None:
        """The difference as a fraction of ``before``; infinite if that is 0."""
        if not (difference := self.difference):
            return difference
        return difference / self.before if self.before else math.inf

    @property
    def status(self) -> Status:
        """A difference in time whose noise is unknown is "unjudged"."""
        if (difference := self.difference) is None:
            return "unknown"
        if not difference:
            return "same"
        if self.noise is None:
            return "unjudged"
        return "noise" if abs(difference) <= self.noise else "changed"


@dataclass(frozen=True)
class LayerChange:
    """One layer in both runs. A layer that is absent from a run did no work in it."""

    name: str
    kind: str
    presence: Literal["both", "added", "removed"]
    flops: FigureChange  # Forward and backward.
    waste: FigureChange | None  # Of the forward. None if the layer has no work to waste in one of the runs.
    seconds: FigureChange  # Forward.


@dataclass(frozen=True)
class Diff:
    """Two runs side by side. With ``per_step``, FLOPs and times are means over each run's steps."""

    flops: FigureChange
    forward_flops: FigureChange
    backward_flops: FigureChange
    waste: FigureChange
    padding_share: FigureChange
    seconds: FigureChange  # Forward and backward.
    forward_seconds: FigureChange
    backward_seconds: FigureChange
    layers: tuple[LayerChange, ...]
    per_step: bool
    environments: tuple[Environment, Environment]
    flops_doubt: str | None  # Why the counts cannot be relied on to show a regression.
    time_doubt: str | None
    notes: tuple[str, ...]
    leaks: tuple[LeakChange, ...]
    leak_checks: tuple[LeakCheck | None, LeakCheck | None]


@dataclass(frozen=True)
class _ScaledRun:
    """One run, and what its figures are divided by."""

    result: Result
    steps: int
    ranks: int

    def flops(self, *costs: Cost) -> float:
        total, divisor = sum(cost.flops for cost in costs), self.steps * self.ranks
        return total if divisor == 1 else total / divisor

    def seconds(self, *parts: Any) -> float | None:
        return None if None in parts else float(sum(parts) / self.steps)


@dataclass(frozen=True)
class _Chance:
    """How far two runs' times can differ with no change in the program."""

    reach: float | None  # In standard errors. None if it is unknown.
    drift: float  # As a fraction of the first time.

    def noise(self, before: float | None, error: float | None, floor: float = 0.0) -> float | None:
        if before is None or error is None or self.reach is None:
            return None
        return max(self.reach * error, self.drift * before, floor)


def diff(before: Result, after: Result) -> Diff:
    """The changes from ``before`` to ``after``, in total and for each layer."""
    runs = before, after
    per_step = len(before.steps) != len(after.steps) and bool(before.steps and after.steps)
    per_rank = _rank_count(before) != _rank_count(after)
    sides = [_ScaledRun(run, len(run.steps) if per_step else 1, _rank_count(run) if per_rank else 1) for run in runs]
    time_doubt = _time_doubt(before, after)
    reach = None if time_doubt else _student(min(len(before.steps), len(after.steps)) - 1)
    chance = _Chance(reach, DRIFT + _contention_drift(before, after))

    def flops(*parts: str) -> FigureChange:
        old, new = (side.flops(*(getattr(side.result, part) for part in parts)) for side in sides)
        return FigureChange(old, new)

    def seconds(*parts: str) -> FigureChange:
        old, new = (side.seconds(*(getattr(side.result.timing, part) for part in parts)) for side in sides)
        return FigureChange(old, new, chance.noise(old, _step_error(sides, parts)))

    renamed = _renamed_model(before, after)
    return Diff(
        flops("forward", "backward"),
        flops("forward"),
        flops("backward"),
        _share_change(before.forward.waste, after.forward.waste),
        _share_change(before.padding_share, after.padding_share),
        seconds("forward", "backward"),
        seconds("forward"),
        seconds("backward"),
        _layers(sides, renamed, chance),
        per_step,
        (before.environment, after.environment),
        _flops_doubt(before, after),
        time_doubt,
        _notes(before, after, per_step, renamed),
        leak_changes(before.leak_check, after.leak_check, partial(_current_name, renamed)),
        (before.leak_check, after.leak_check),
    )


def _rank_count(result: Result) -> int:
    return max(1, len(result.ranks.members)) if result.ranks else 1


def _share_change(before: float | None, after: float | None) -> FigureChange:
    return FigureChange(
        before, before if before is not None and after is not None and math.isclose(before, after) else after
    )


def _student(freedom: int) -> float | None:
    """The two-sided 95% point of Student's t."""
    return None if freedom < 1 else _STUDENT_95.get(freedom, 1.96 + 2.37 / freedom + 3.3 / freedom**2)


def _contention_drift(before: Result, after: Result) -> float:
    """The change in time that comes from one run having waited more for a free core. Its steps all wait alike."""
    old, new = before.timing.contention, after.timing.contention
    return 0.0 if old is None or new is None or new == 1 else abs((1 - old) / (1 - new) - 1)


def _step_error(sides: Sequence[_ScaledRun], parts: Sequence[str]) -> float | None:
    """The standard error of the difference in total time."""
    old, new = (
        [side.seconds(*(getattr(step, f"{part}_seconds") for part in parts)) for step in side.result.steps]
        for side in sides
    )
    samples: list[Any] = [old, new]
    if min(len(old), len(new)) < 2 or None in old or None in new:
        return None
    if len(old) == len(new) and _same_batches(sides[0].result, sides[1].result):
        # Step by step, the variety of the batches cancels out and leaves only the noise.
        samples = [[second - first for first, second in zip(*samples, strict=True)]]
    return math.sqrt(sum(len(sample) * statistics.variance(sample) for sample in samples))


def _same_batches(before: Result, after: Result) -> bool:
    if before.batches and after.batches:
        return [batch.real_positions for batch in before.batches] == [batch.real_positions for batch in after.batches]
    return [step.macs for step in before.steps] == [step.macs for step in after.steps]


def _renamed_model(before: Result, after: Result) -> tuple[str, str] | None:
    """The old and the new name of a model whose variable was renamed, which is not a change of every layer."""
    old, new = ({layer.name.partition(".")[0] for layer in run.layers} for run in (before, after))
    if len(old - new) != 1 or len(new - old) != 1:
        return None
    names = (old - new).pop(), (new - old).pop()
    old_parts, new_parts = (
        {(layer.name.partition(".")[2], layer.kind) for layer in run.layers if layer.name.partition(".")[0] == name}
        for run, name in zip((before, after), names, strict=True)
    )
    return names if old_parts & new_parts else None


def _current_name(renamed: tuple[str, str] | None, name: str) -> str:
    root, dot, rest = name.partition(".")
    return renamed[1] + dot + rest if renamed and root == renamed[0] else name


def _layers(sides: Sequence[_ScaledRun], renamed: tuple[str, str] | None, chance: _Chance) -> tuple[LayerChange, ...]:
    old = {_current_name(renamed, layer.name): layer for layer in sides[0].result.layers}
    new = {layer.name: layer for layer in sides[1].result.layers}
    return tuple(_layer(name, old.get(name), new.get(name), sides, chance) for name in {**new, **old})


def _layer(
    name: str, old: Layer | None, new: Layer | None, sides: Sequence[_ScaledRun], chance: _Chance
) -> LayerChange:
    pairs = list(zip(sides, (old, new), strict=True))
    flops = [side.flops(layer.forward, layer.backward) if layer else 0 for side, layer in pairs]
    seconds = [side.seconds(layer.seconds) if layer else 0.0 for side, layer in pairs]
    errors: list[Any] = [side.seconds(layer.seconds_error) for side, layer in pairs if layer]
    floor = NEGLIGIBLE * (sides[0].seconds(sides[0].result.timing.forward) or 0)
    noise = chance.noise(seconds[0], None if None in errors else math.hypot(*errors), floor)
    waste = None
    if old and new and old.forward.macs and new.forward.macs:
        waste = _share_change(old.forward.waste, new.forward.waste)
    return LayerChange(
        name,
        " → ".join(dict.fromkeys(layer.kind for _, layer in pairs if layer)),
        "both" if old and new else "added" if new else "removed",
        FigureChange(flops[0], flops[1]),
        waste,
        FigureChange(seconds[0], seconds[1], noise),
    )


def _incomplete(before: Result, after: Result) -> str | None:
    for word, run in (("first", before), ("second", after)):
        if run.failure:
            return f"the profiler failed during the {word} run"
        if not run.layers:
            return f"no model ran in the {word} run"
        if run.stopped_by:
            return f"{run.stopped_by} stopped the {word} run, perhaps within a step"
    return None


def _flops_doubt(before: Result, after: Result) -> str | None:
    if reason := _incomplete(before, after):
        return reason
    if new := sorted(after.uncounted.keys() - before.uncounted.keys()):
        return f"the second run has operators that were not counted ({listed(new)})"
    return None


def _time_doubt(before: Result, after: Result) -> str | None:
    old, new = (
        f"{run.environment.hardware}, {run.environment.device.partition(':')[0]}, "
        f"{plural(run.environment.threads, 'thread')}"
        for run in (before, after)
    )
    return f"the runs are from different set-ups ({old}; then {new})" if old != new else _incomplete(before, after)


def _notes(before: Result, after: Result, per_step: bool, renamed: tuple[str, str] | None) -> tuple[str, ...]:
    notes = []
    if per_step:
        notes.append(f"The runs have {len(before.steps):,} and {len(after.steps):,} steps, so figures are per step.")
    if _rank_count(before) != _rank_count(after):
        notes.append(f"The runs have {_rank_count(before):,} and {_rank_count(after):,} ranks, so FLOPs are per rank.")
    if before.batches and after.batches:
        old, new = (statistics.fmean(batch.real_positions for batch in run.batches) for run in (before, after))
        if not math.isclose(old, new):
            unit = common_unit((before.unit, after.unit))
            notes.append(f"The data differ: a batch had {old:,.1f} real {unit} on average, and now has {new:,.1f}.")
    if (drift := _contention_drift(before, after)) >= _NOTABLE_CONTENTION:
        waited = " and ".join(percent(run.timing.contention) for run in (before, after))
        notes.append(
            f"The machine was busy: the runs waited for a free core for {waited} of their time, "
            f"so a change of up to {percent(DRIFT + drift)} is noise."
        )
    if renamed:
        notes.append(f"What was called {renamed[0]} is taken to be the model now called {renamed[1]}.")
    if before.environment.torch != after.environment.torch:
        notes.append(f"PyTorch changed from {before.environment.torch} to {after.environment.torch}.")
    for word, run in (("first", before), ("second", after)):
        if run.stopped_by:
            notes.append(f"The {word} run was stopped early by {run.stopped_by}.")
        if run.uncounted:
            notes.append(f"The {word} run has uncounted operators, so its FLOPs are a lower bound.")
        if run.ranks and run.ranks.members and run.ranks.missing:
            notes.append(f"The {word} run lacks {len(run.ranks.missing):,} of its {run.ranks.world_size:,} ranks.")
    return tuple(notes)
