"""Leaks: each one's sentence, fix and picture; and what the check covered, if it found none."""

import math
from itertools import pairwise

import numpy as np

from ...advice.consequences import leaks_in
from ...advice.option import Option, is_mended
from ...results.leak import Cause, Leak, RowChange
from ...results.result import Result
from ...support import formatting
from .. import leak_words
from ..document.blocks import Block, Chart, Code, Color, Details, Figure, Row, Stack, Text
from ..document.plots import axis, bars

LABEL = "Leaks"
_UNFOLDED = 2
_MAX_BARS = 200
_MOST_PADDING = 6  # Times the row's length. More would leave its bars too thin to read.


def opening(result: Result, advised: Option | None = None) -> list[Block]:
    """What stands above the verdict; nothing unless a leak was found."""
    blocks: list[Block] = [_leak(leak, result.unit, is_mended(leak, advised)) for leak in leaks_in(result)]
    if rest := blocks[_UNFOLDED:]:
        return [*blocks[:_UNFOLDED], Details(formatting.plural(len(rest), "more leak"), rest)]
    return blocks


def warning(result: Result) -> str:
    """The opening in words alone, for a report's summary."""
    leaks = leaks_in(result)
    rest = [f"And {formatting.plural(len(leaks) - _UNFOLDED, 'more leak')}."] * (len(leaks) > _UNFOLDED)
    return " ".join([*map(leak_words.sentence, leaks[:_UNFOLDED]), *rest])


def headline(result: Result) -> Figure | None:
    check = result.leak_check
    if not _matters(result):
        return None
    if check is None or check.found is None:
        partly = check is not None and bool(check.checked or check.loss_checked)
        return Figure(LABEL, formatting.UNKNOWN, "unknown", "none in the part checked" if partly else "not checked")
    if check.leaks:
        kinds = dict.fromkeys("the loss" if leak.kind == "loss" else "the outputs" for leak in check.leaks)
        return Figure(LABEL, f"{len(check.leaks):,} found", "measured", f"into {' and '.join(kinds)}")
    models = formatting.shortened(formatting.printable(formatting.listed(check.checked, 2)), 30)
    covered = f"{models} or the loss" if check.loss_checked else f"the outputs of {models}"
    return Figure(LABEL, "none", "measured", f"in {covered}, {leak_words.tolerance(check)}")


def gaps(result: Result) -> str:
    """Why the check is not the whole story. If it covered a part, that is said too."""
    missed = leak_words.gaps(result.leak_check) if _matters(result) else ""
    return f"{missed} {leak_words.covered(result.leak_check)}".strip() if missed else ""


def details(result: Result) -> Block:
    """All that there is to say of the check itself."""
    check = result.leak_check
    sentences = [leak_words.covered(check), leak_words.gaps(check)]
    if check and check.reruns:
        sentences.append(f"It took {formatting.plural(check.reruns, 're-run')} of a small batch.")
    return Stack([Text("The check for leaks", "heading"), Text(" ".join(filter(None, sentences)), "muted")])


def _matters(result: Result) -> bool:
    """Padding cannot leak in a run that has none."""
    return bool(leaks_in(result)) or (bool(result.layers) and result.padding_share != 0)


def _leak(leak: Leak, unit: str, in_plan: bool) -> Block:
    fix: Block | None = Code(leak.code, "The fix") if leak.code else None
    if in_plan:
        by_hand = [Details("Or edit the model's own code", [Code(leak.code)])] if leak.code else []
        fix = Stack(
            [Text("The fix", "heading"), Text("It is part of the plan, whose code is under Options."), *by_hand]
        )
    parts = [block for block in (picture(leak, unit), fix) if block]
    return Stack([Text(leak_words.sentence(leak), "warning"), *([Row(parts)] if parts else [])])


def picture(leak: Leak, unit: str = "positions") -> Chart | None:
    """Where along the row the results differ, or how much of a loss is padding."""
    if leak.share is not None:
        return _terms(leak.share, unit)
    return _along_the_row(leak, leak.row, unit) if leak.row and leak.row.length else None


def binned(leak: Leak, row: RowChange, most: int) -> list[tuple[int, int, float]]:
    """The start, the end and the largest change of at most so many runs of real positions. NaN counts as infinite."""
    changes = np.nan_to_num(row.changes or [leak.difference], nan=math.inf, posinf=math.inf)
    start = row.width - row.length if row.side == "left" else 0
    if not row.changes:
        return [(start, start + row.length, float(changes[0]))]
    edges = np.linspace(0, len(changes), min(most, len(changes)) + 1).round().astype(int).tolist()
    at = {edge: start + edge * row.length // len(changes) for edge in edges}  # A long row stores fewer changes.
    return [(at[low], at[high], float(changes[low:high].max())) for low, high in pairwise(edges)]


def drawn_padding(row: RowChange) -> int:
    return min(row.width - row.length, _MOST_PADDING * row.length)


def caption(leak: Leak, row: RowChange) -> str:
    other = "in another batch" if leak.cause is Cause.BATCH_FIRST else "alone"
    given = f"A row padded on the {row.side}, against the same row {other}."
    if drawn_padding(row) < row.width - row.length:
        given += " Not all the padding is drawn."
    if not row.changes:
        return f"{given} One change stands for the whole row."
    where = f" These are the outputs of {leak.layer}, before pooling." if row.at_layer and leak.layer else ""
    lost = "" if all(map(math.isfinite, row.changes)) else " A full bar marks a result that is not finite."
    return given + where + lost


def _along_the_row(leak: Leak, row: RowChange, unit: str) -> Chart:
    runs = binned(leak, row, _MAX_BARS)
    top = 100 * max((change for _, _, change in runs if math.isfinite(change)), default=0) or 100
    gap = 0.85 if row.changes and len(runs) <= 60 else 1
    real = bars(
        f"Real {unit}",
        [Color.REAL if math.isfinite(change) else Color.UNKNOWN for _, _, change in runs],
        x=[(low + high - 1) / 2 for low, high, _ in runs],
        y=[min(100 * change, top) for _, _, change in runs],
        width=[gap * (high - low) for low, high, _ in runs],
        hovertext=[formatting.percent(change) if math.isfinite(change) else "not finite" for _, _, change in runs],
        hoverinfo="text",
    )
    first, last, drawn = runs[0][0], runs[-1][1], drawn_padding(row)
    padded = (first - drawn, first) if row.side == "left" else (last, last + drawn)
    span = [min(first, padded[0]) - 0.5, max(last, padded[1]) - 0.5]
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "fillcolor": Color.PADDING.faint, "line": {"width": 0}}
    layout = {
        "xaxis": axis(
            unit.capitalize(), range=span, showgrid=False, **({"dtick": 1} if row.length + drawn < 9 else {})
        ),
        "yaxis": axis("Change", range=[0, 1.05 * top], ticksuffix="%", nticks=4),
        "shapes": [{**band, "x0": padded[0] - 0.5, "x1": padded[1] - 0.5, "layer": "below"}],
        "annotations": [{"x": (sum(padded) - 1) / 2, "y": 0.5, "yref": "paper", "text": "padding", "showarrow": False}],
        "showlegend": False,
    }
    figure = {"data": [real], "layout": layout}
    return Chart("Where the results differ", figure, caption(leak, row), "measured", height=140)


def _terms(share: float, unit: str) -> Chart:
    parts = [(f"Real {unit}", 1 - share, Color.REAL), ("Padding", share, Color.PADDING)]
    traces = [
        bars(name, color, orientation="h", x=[100 * part], hovertext=[formatting.percent(part)], hoverinfo="text+name")
        for name, part, color in parts
    ]
    layout = {
        "barmode": "stack",
        "xaxis": axis("Share of the terms", range=[0, 100], ticksuffix="%", showgrid=False),
        "yaxis": {"visible": False},
    }
    said = f"{formatting.percent(share)} of the terms are on padding."
    return Chart("What the loss is made of", {"data": traces, "layout": layout}, said, "counted", height=130)
