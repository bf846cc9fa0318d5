"""What changed between two runs, in total and for each layer.

Runs that saw the same rows are compared whole, since fewer, fuller batches make each step dearer and the run cheaper.
Any others are compared by their mean step. Layers are matched by name, and a renamed model variable is followed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ..results.layer import Layer
from ..results.leak import LeakCheck
from ..results.result import Environment, Result
from . import caveats
from .amounts import DataRatio, data_ratio
from .leaks import LeakChange, leak_changes
from .noise import NEGLIGIBLE, Chance, step_error
from .rows import RowRelation, row_relation
from .sides import ComparedRun, Sources, sides_of

Status = Literal["unknown", "same", "noise", "unjudged", "changed"]


@dataclass(frozen=True)
class FigureChange:
    """One figure in both runs. ``noise`` is the difference that chance explains: 0 for a count, None if unknown."""

    before: float | None
    after: float | None
    noise: float | None = 0.0
    scaled_before: float | None = None  # For as much data as the second run has. None for a share.

    @property
    def like_for_like(self) -> "FigureChange":
        return self if self.scaled_before is None else replace(self, before=self.scaled_before)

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
    sources: Sources
    names: tuple[str, str]  # What sentences call the runs.
    rows: RowRelation
    warnings: tuple[str, ...]


def diff(before: Result, after: Result, sources: Sources = (None, None)) -> Diff:
    """The changes from ``before`` to ``after``."""
    rows = row_relation(before, after)
    per_step = rows != "same" and bool(before.steps and after.steps)
    sides = sides_of(before, after, sources, per_step)
    time_doubt = caveats.time_doubt(*sides)
    chance = Chance.between(before, after, comparable=not time_doubt)
    ratio = data_ratio(*sides, per_step)

    def flops(*parts: str) -> FigureChange:
        old, new = (side.flops(*(getattr(side.result, part) for part in parts)) for side in sides)
        own = {part: sides[0].flops(getattr(before, part)) for part in parts}
        return FigureChange(old, new, scaled_before=_scaled(ratio, **own))

    def seconds(*parts: str) -> FigureChange:
        old, new = (side.seconds(*(getattr(side.result.timing, part) for part in parts)) for side in sides)
        by_step = [
            [side.seconds(*(getattr(step, f"{part}_seconds") for part in parts)) for step in side.result.steps]
            for side in sides
        ]
        noise = chance.noise(old, step_error((before, after), by_step, rows == "same"))
        own = {part: sides[0].seconds(getattr(before.timing, part)) for part in parts}
        return FigureChange(old, new, noise, _scaled(ratio, **own))

    total = flops("forward", "backward")
    notes = list(caveats.notes(*sides, rows, per_step))
    if renamed := _renamed_model(before, after):
        notes.append(f"What was called {renamed[0]} is taken to be the model now called {renamed[1]}.")
    return Diff(
        total,
        flops("forward"),
        flops("backward"),
        _share_change(before.forward.waste, after.forward.waste),
        _share_change(before.padding_share, after.padding_share),
        seconds("forward", "backward"),
        seconds("forward"),
        seconds("backward"),
        _layers(sides, renamed, chance, data_ratio(*sides, per_step, or_rows=True)),
        per_step,
        (before.environment, after.environment),
        caveats.flops_doubt(*sides),
        time_doubt,
        tuple(notes),
        leak_changes(before.leak_check, after.leak_check, partial(_current_name, renamed)),
        (before.leak_check, after.leak_check),
        sources,
        (sides[0].name, sides[1].name),
        rows,
        tuple(caveats.warnings(*sides, per_step, total.relative, total.like_for_like.relative)),
    )


def _scaled(ratio: DataRatio, **parts: float | None) -> float | None:
    if None in parts.values():
        return None
    return math.fsum(getattr(ratio, name) * each for name, each in parts.items())


def _share_change(before: float | None, after: float | None) -> FigureChange:
    return FigureChange(
        before, before if before is not None and after is not None and math.isclose(before, after) else after
    )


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


def _layers(
    sides: Sequence[ComparedRun], renamed: tuple[str, str] | None, chance: Chance, ratio: DataRatio
) -> tuple[LayerChange, ...]:
    old = {_current_name(renamed, layer.name): layer for layer in sides[0].result.layers}
    new = {layer.name: layer for layer in sides[1].result.layers}
    return tuple(_layer(name, old.get(name), new.get(name), sides, chance, ratio) for name in {**new, **old})


def _layer(
    name: str, old: Layer | None, new: Layer | None, sides: Sequence[ComparedRun], chance: Chance, ratio: DataRatio
) -> LayerChange:
    pairs = list(zip(sides, (old, new), strict=True))
    flops = [side.flops(layer.forward, layer.backward) if layer else 0 for side, layer in pairs]
    seconds = [side.seconds(layer.seconds) if layer else 0.0 for side, layer in pairs]
    errors: list[Any] = [side.seconds(layer.seconds_error) for side, layer in pairs if layer]
    floor = NEGLIGIBLE * (sides[0].seconds(sides[0].result.timing.forward) or 0)
    noise = chance.noise(seconds[0], None if None in errors else math.hypot(*errors), floor)
    own = {part: sides[0].flops(getattr(old, part)) if old else 0 for part in ("forward", "backward")}
    waste = None
    if old and new and old.forward.macs and new.forward.macs:
        waste = _share_change(old.forward.waste, new.forward.waste)
    return LayerChange(
        name,
        " → ".join(dict.fromkeys(layer.kind for _, layer in pairs if layer)),
        "both" if old and new else "added" if new else "removed",
        FigureChange(flops[0], flops[1], scaled_before=_scaled(ratio, **own)),
        waste,
        FigureChange(seconds[0], seconds[1], noise, _scaled(ratio, forward=seconds[0])),
    )
