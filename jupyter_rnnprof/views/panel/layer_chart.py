"""Forward FLOPs by layer, split into useful work, padding, and work whose lengths are unknown."""

from ...results.cost import Cost
from ...results.layer import Layer
from ...results.result import Result
from ...support import formatting
from ..document.blocks import Block, Chart, Color, Stack, Text
from ..document.plots import axis, horizontal, row_axis
from .layer_groups import by_role, heaviest

TITLE = "Forward FLOPs by layer"
PARTS = {"Useful": Color.REAL, "Padding": Color.PADDING, "Lengths unknown": Color.UNKNOWN}
_SAVED = "Saved by packing"
_MAX_BARS = 10


def split(cost: Cost) -> tuple[int, int, int]:
    """The MACs in each of ``PARTS``."""
    padding = cost.padding_macs
    return (0, 0, cost.macs) if padding is None else (cost.macs - padding, padding, 0)


def chart(result: Result) -> Block:
    """A bar for each of the heaviest layers. In a deep model, the copies of a repeated layer share one."""
    working = [layer for layer in result.layers if layer.forward.macs]
    named, rest = heaviest(by_role(working) if len(working) > _MAX_BARS else working, _MAX_BARS)
    if not named:
        return Stack([Text(TITLE, "heading"), Text("No matrix product or convolution was counted.", "muted")])
    rows = [[*split(layer.forward), layer.saved_macs or 0] for layer in named]
    divisor, unit = formatting.flop_unit(2 * max(map(sum, rows)))
    traces = []
    for column, (part, color) in enumerate([*PARTS.items(), (_SAVED, Color.PACKED.faint)]):
        macs = [row[column] for row in rows]
        if any(macs):
            hints = [
                f"{layer.name}, {part.lower()}: {formatting.macs_as_flops(each)}"
                for layer, each in zip(named, macs, strict=True)
            ]
            traces.append(horizontal([2 * each / divisor for each in macs], color, hints, part))
    if traces[-1]["name"] == _SAVED:
        traces[-1]["marker"]["line"] = {"color": Color.PACKED, "width": [int(row[-1] > 0) for row in rows]}
    layout = {
        "barmode": "stack",
        "bargap": max(0.25, 1 - len(named) / 6.5),
        "showlegend": True,
        "xaxis": axis(unit),
        "yaxis": row_axis([layer.name for layer in named]),
    }
    return Chart(TITLE, {"data": traces, "layout": layout}, _caption(result, named, rest), "counted", height=250)


def _caption(result: Result, named: list[Layer], rest: list[Layer]) -> str:
    top = max(named, key=lambda layer: layer.forward.macs)
    text = f"{top.name} does {formatting.percent(top.forward.macs / result.forward.macs)} of the work"
    if top.forward.waste is None:
        text += "; how much of that is padding is unknown."
    elif top.forward.waste:
        text += f", and {formatting.percent(top.forward.waste)} of that is padding."
    else:
        text += ", none of it on padding."
    if saved := sum(layer.saved_macs or 0 for layer in result.layers):
        text += f" Packing saved {formatting.macs_as_flops(saved)}."
    if rest:
        share = formatting.percent(sum(layer.forward.macs for layer in rest) / result.forward.macs)
        text += f" The lighter layers that are not drawn do {share} between them."
    return text
