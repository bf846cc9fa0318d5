"""Forward FLOPs by layer, split into useful work, padding, and work whose lengths are unknown."""

from operator import attrgetter

from ...results.cost import total_cost
from ...results.result import Result
from ...support import formatting
from ..document.blocks import Block, Chart, Color, Stack, Text
from ..document.plots import axis, horizontal, row_axis
from ..layer_groups import LayerGroup, by_role, heaviest, short_titles
from .layer_fields import PARTS, split

TITLE = "Forward FLOPs by layer"
_SAVED = "Saved by packing"
_MAX_BARS = 10


def chart(result: Result) -> Block:
    """A bar for each of the heaviest layers. In a deep model, the copies of a repeated layer share one."""
    named, rest = heaviest([group for group in by_role(result.layers) if group.macs], _MAX_BARS, attrgetter("macs"))
    if not named:
        return Stack([Text(TITLE, "heading"), Text("No matrix product or convolution was counted.", "muted")])
    rows = [[*split(group.own), sum(layer.saved_macs or 0 for layer in group.own)] for group in named]
    divisor, unit = formatting.flop_unit(2 * max(map(sum, rows)))
    traces = []
    for column, (part, color) in enumerate([*PARTS.items(), (_SAVED, Color.PACKED.faint)]):
        macs = [row[column] for row in rows]
        if any(macs):
            hints = [
                f"{group.title}, {part.lower()}: {formatting.macs_as_flops(each)}"
                for group, each in zip(named, macs, strict=True)
            ]
            traces.append(horizontal([2 * each / divisor for each in macs], color, hints, part))
    if traces[-1]["name"] == _SAVED:
        traces[-1]["marker"]["line"] = {"color": Color.PACKED, "width": [int(row[-1] > 0) for row in rows]}
    layout = {
        "barmode": "stack",
        "bargap": max(0.25, 1 - len(named) / 6.5),
        "showlegend": True,
        "xaxis": axis(unit),
        "yaxis": row_axis(short_titles(named)),
    }
    return Chart(TITLE, {"data": traces, "layout": layout}, _caption(result, named, rest), "counted", height=250)


def _caption(result: Result, named: list[LayerGroup], rest: list[LayerGroup]) -> str:
    top = max(named, key=attrgetter("macs"))
    waste = total_cost(layer.forward for layer in top.own).waste
    text = f"{top.title} does {formatting.percent(top.macs / result.forward.macs)} of the work"
    if waste is None:
        text += "; how much of that is padding is unknown."
    elif waste:
        text += f", and {formatting.percent(waste)} of that is padding."
    else:
        text += ", none of it on padding."
    if saved := sum(layer.saved_macs or 0 for layer in result.layers):
        text += f" Packing saved {formatting.macs_as_flops(saved)}."
    if rest:
        share = formatting.percent(sum(group.macs for group in rest) / result.forward.macs)
        text += f" The lighter layers that are not drawn do {share} between them."
    return text
