"""Holds a diff against limits, for CI, on the diff's own basis: whole runs, or the mean step.

A figure that is unknown does not pass. Nor does one that is within its limit only because there was less data.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from .caveats import hidden_rise
from .changes import Diff, FigureChange

LimitedFigure = Literal["FLOPs", "waste", "time"]
# Rounding must not fail a change of exactly the limit.
_SLACK = 1e-12


@dataclass(frozen=True)
class Ruling:
    """One figure against its limit. "noise" is over the limit by no more than chance explains, and passes."""

    figure: LimitedFigure
    layer: str | None  # None for the whole run.
    limit: float
    change: FigureChange
    result: Literal["within", "noise", "over", "unknown"]
    reason: str = ""

    @property
    def passed(self) -> bool:
        return self.result in ("within", "noise")


def rulings(diff: Diff, limits: dict[LimitedFigure, float], *, per_layer: bool = False) -> Iterator[Ruling]:
    """Limits are fractions: of the first run's FLOPs and time, and of all the work for waste."""
    for figure, limit in limits.items():
        field = {"FLOPs": "flops", "waste": "waste", "time": "seconds"}[figure]
        doubt = diff.time_doubt if figure == "time" else diff.flops_doubt
        rule = partial(_rule_at_any_size, diff, figure, limit)
        yield (total := rule(None, getattr(diff, field), doubt))
        if per_layer and total.result != "unknown":
            for layer in diff.layers:
                if (change := getattr(layer, field)) is not None and layer.presence != "removed":
                    yield rule(layer.name, change, None)


def _rule_at_any_size(
    diff: Diff, figure: LimitedFigure, limit: float, layer: str | None, change: FigureChange, doubt: str | None
) -> Ruling:
    ruling = _rule(figure, layer, limit, change, doubt)
    like_for_like = change.like_for_like
    if ruling.passed and not _rule(figure, layer, limit, like_for_like, doubt).passed:
        reason = hidden_rise(diff.names[1], like_for_like.relative, diff.rows != "unknown")
        return replace(ruling, result="unknown", reason=reason)
    return ruling


def _rule(figure: LimitedFigure, layer: str | None, limit: float, change: FigureChange, doubt: str | None) -> Ruling:
    growth = change.difference if figure == "waste" else change.relative
    if doubt or growth is None:
        cause = "the lengths are unknown" if figure == "waste" else "it was not measured"
        return Ruling(figure, layer, limit, change, "unknown", doubt or f"{cause} in one of the runs")
    if growth <= limit + _SLACK:
        return Ruling(figure, layer, limit, change, "within")
    return Ruling(figure, layer, limit, change, "noise" if change.status == "noise" else "over")
