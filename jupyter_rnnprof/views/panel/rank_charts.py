"""The charts of a job's ranks: their work, their time, and their waiting for the longest batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...results.ranks import Member, Waiting
from ...support import formatting
from ..document.blocks import Chart, Color
from ..document.plots import axis, bars

_BARS = 32  # More ranks than this are drawn as lines.
_CHART_STEPS = 400


def _stacked(members: Sequence[Member], parts: Sequence[tuple[str, Any, str]], unit: str) -> dict[str, Any]:
    """A figure with each part's name, values and colour, rank by rank."""
    ranks = [member.rank for member in members]
    few = len(members) <= _BARS
    data = []
    for name, values, color in parts:
        area = {"type": "scatter", "stackgroup": "all", "fillcolor": color, "line": {"width": 0, "shape": "hvh"}}
        style = {"type": "bar", "marker": {"color": color}} if few else {**area, "mode": "lines"}
        hover = f"rank %{{x}}: %{{y:.3r}} {unit}"
        data.append({**style, "name": name, "x": ranks, "y": values.round(2), "hovertemplate": hover})
    layout = {
        "barmode": "stack",
        "showlegend": True,
        "xaxis": axis("Rank", **({"type": "category"} if few else {})),
        "yaxis": axis(unit),
    }
    return {"data": data, "layout": layout}


def times(members: Sequence[Member]) -> list[Chart]:
    if any(member.other_seconds is None for member in members):
        return []
    groups = {
        ("Loading", Color.OUTSIDE): ("loading_seconds",),
        ("Optimiser, other code", Color.OUTSIDE.faint): ("optimizer_seconds", "other_seconds"),
        ("Forward", Color.REAL): ("forward_seconds",),
        ("Backward, collectives", Color.BACKWARD): ("backward_seconds", "collective_seconds"),
    }
    seconds = np.array(
        [[sum(getattr(one, name) or 0 for name in names) for one in members] for names in groups.values()]
    )
    divisor, unit = (1e-3, "ms") if seconds.sum(axis=0).max() < 10 else (1.0, "s")
    parts = [(name, row / divisor, color) for (name, color), row in zip(groups, seconds, strict=True) if row.any()]
    caption = "A rank waits for the others in backward and in collectives. The rest is its own time."
    return [Chart("Where each rank's time went", _stacked(members, parts, unit), caption, "measured")]


def work(members: Sequence[Member]) -> Chart:
    divisor, unit = formatting.flop_unit(max(member.forward.flops for member in members))
    total = np.array([member.forward.flops / divisor for member in members])
    parts: list[tuple[str, Any, Color]] = [("Padding unknown", total, Color.UNKNOWN)]
    if all(member.forward.padding_macs is not None for member in members):
        padding = np.array([2 * (member.forward.padding_macs or 0) / divisor for member in members])
        parts = [("Useful", total - padding, Color.REAL), ("Padding", padding, Color.PADDING)]
    most, least = (pick(members, key=lambda member: member.forward.macs) for pick in (max, min))
    caption = f"Every rank did {formatting.flops(most.forward.flops)}."
    if most.forward.macs != least.forward.macs:
        caption = (
            f"Rank {most.rank} did the most, {formatting.flops(most.forward.flops)}, "
            f"and rank {least.rank} the least, {formatting.flops(least.forward.flops)}."
        )
    return Chart("Forward work by rank", _stacked(members, parts, unit), caption, "counted")


def longest_batch(waiting: Waiting) -> Chart:
    count = len(waiting.step_seconds)
    group = max(1, -(-count // _CHART_STEPS))
    starts = np.arange(0, count, group)
    milliseconds = 1000 * np.add.reduceat(waiting.step_seconds, starts) / np.diff(starts, append=count) if count else []
    trace = bars("As run", Color.OUTSIDE, x=starts, y=milliseconds, hovertemplate="step %{x}: %{y:.3r} ms")
    caption = f"The mean over ranks, and over each {group:,} steps."
    if group == 1:
        trace["customdata"] = ["no rank" if rank is None else f"rank {rank}" for rank in waiting.slowest]
        trace["hovertemplate"] = "step %{x}: %{y:.3r} ms, for %{customdata}"
        caption = "The mean over ranks. Hover for the rank with the longest batch."
    data = [trace]
    if waiting.bucketed_seconds is not None and count:
        level = 1000 * waiting.bucketed_seconds / count
        line = {"type": "scatter", "mode": "lines", "line": {"color": Color.BUCKETED, "dash": "dash"}}
        data.append({**line, "name": "Bucketed, mean", "x": [-0.5, count - 0.5], "y": [level, level]})
    layout = {
        "xaxis": axis("Training step", **({"dtick": 1} if count <= 12 else {})),
        "yaxis": axis("ms", rangemode="tozero"),
    }
    return Chart("Waiting for the longest batch", {"data": data, "layout": layout}, caption, "predicted")
