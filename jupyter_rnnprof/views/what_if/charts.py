"""The what-if charts that need no timing: lengths, padding, FLOPs, memory and truncation."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...lengths.batching import POLICIES, Epoch, plan_epoch
from ...lengths.distribution import Lengths
from ...predict.epoch_cost import Memory
from ...results.cost import Cost
from ...support import formatting
from ..document.blocks import Block, Chart, Color, Text, literal
from ..document.plots import axis, bars, markers
from .controls import cuts, policy_label

CURVE_BATCH_SIZES = (2, 8, 32, 128, 512)
_POLICY_COLORS = dict(
    zip(POLICIES, (Color.FIXED, Color.RANDOM, Color.SORTED, Color.BUCKETED, Color.TOKENS), strict=True)
)
# Sorted, bucketed and token-budget batches often lie on one another.
_POLICY_DASHES = {"sorted": "dot", "token-budget": "dash"}
_BINS = 48
_LABEL_WIDTH = 36


def batch_axis(sizes: Sequence[int]) -> dict[str, Any]:
    return axis("Batch size (rows)", type="log", tickvals=list(sizes))


def upright(x: float, text: str = "", log: bool = False, left: bool = False) -> dict[str, list[Any]]:
    """A dotted line across the plot, as parts of its layout."""
    line = {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": {"dash": "dot", "width": 1.5}}
    label = {"x": np.log10(x) if log else x, "y": 1, "yref": "paper", "text": text, "showarrow": False}
    label |= {"xanchor": "right" if left else "left", "yanchor": "top"}
    return {"shapes": [line], "annotations": [label] if text else []}


def histogram(lengths: Lengths, cut: int | None, unit: str) -> Chart:
    """The rows by length, with those that the cut shortens apart."""
    width = -(-(lengths.longest - lengths.shortest + 1) // _BINS)
    slots = (lengths.values - lengths.shortest) // width
    longer = lengths.values > (cut or lengths.longest)
    data = []
    for name, chosen, color in (("Kept whole", ~longer, Color.REAL), ("Cut", longer, Color.UNKNOWN)):
        if chosen.any():
            first = int(slots[chosen][0])
            start = lengths.shortest + first * width + (width - 1) / 2
            rows = np.bincount(slots[chosen] - first, lengths.counts[chosen]).astype(np.int64)
            hover = "%{y:,} rows of about %{x:,.0f}<extra></extra>"
            data.append(bars(name, color, x0=start, dx=width, width=0.9 * width, y=rows, hovertemplate=hover))
    right = max(lengths.longest, cut or 0)
    layout = {
        "barmode": "stack",
        "xaxis": axis(f"Length ({unit})", range=[0, 1.03 * right + width]),
        "yaxis": axis("Rows", **({"dtick": 1} if lengths.count < 6 else {})),
    }
    if cut:
        text = f" {'cut' if longer.any() else 'limit'} at {cut:,} "
        layout |= upright(cut + 0.5, text, left=cut > 0.6 * right)
    caption = (
        f"{formatting.plural(lengths.count, 'row')}: median {lengths.quantile(0.5):,}, mean {lengths.mean:,.1f}, "
        f"longest {lengths.longest:,}."
    )
    return Chart("Lengths", {"data": data, "layout": layout}, caption, id="whatif-lengths")


def truncation(lengths: Lengths, epoch: Epoch, cut: int | None, unit: str) -> Chart:
    """The positions and rows lost at every cut."""
    points = np.array([0, *cuts(lengths.longest, 24), lengths.longest])
    if epoch.truncated_rows:
        points = np.union1d(points, [epoch.lengths.longest])
    kept = np.searchsorted(lengths.values, points, side="right")
    rows = lengths.count - np.append(0, np.cumsum(lengths.counts))[kept]
    positions = lengths.total - np.append(0, np.cumsum(lengths.values * lengths.counts.astype(np.float64)))[kept]
    lost = 100 * (positions - rows * points.astype(np.float64)) / lengths.total
    data = [
        _line(f"{unit.capitalize()} lost", points, lost, Color.TEXT),
        _line("Rows cut", points, 100 * rows / lengths.count, Color.MUTED, "dash"),
    ]
    layout = {
        "xaxis": axis(f"Maximum length ({unit})"),
        "yaxis": _percent("Share of the data"),
        "hovermode": "x unified",
    }
    caption = "Nothing is cut at this setting."
    if cut and epoch.truncated_rows:
        layout |= upright(cut)
        caption = (
            f"Cutting at {cut:,} loses {formatting.plural(epoch.lost_positions, unit[:-1])} "
            f"({formatting.percent(epoch.lost_positions / lengths.total)}) from "
            f"{formatting.plural(epoch.truncated_rows, 'row')} "
            f"({formatting.percent(epoch.truncated_rows / lengths.count)})."
        )
    return Chart("What truncation loses", {"data": data, "layout": layout}, caption, id="whatif-truncation")


def curve_sizes(lengths: Lengths, batch_size: int) -> list[int]:
    """The batch sizes that curves are drawn through: none beyond the one that holds every row."""
    return sorted({*(min(size, lengths.count) for size in CURVE_BATCH_SIZES), batch_size})


@lru_cache(maxsize=2048)
def _padding(lengths: Lengths, policy: str, batch_size: int, cut: int | None) -> float:
    return plan_epoch(lengths, policy, batch_size, cut).padding_share


def padding(lengths: Lengths, epoch: Epoch, cut: int | None, policies: Sequence[str]) -> Chart:
    """Padding against batch size, for each policy."""
    sizes, bare = curve_sizes(lengths, epoch.batch_size), Lengths(epoch.lengths.values, epoch.lengths.counts)
    data = []
    for policy in policies:
        # The rows are already cut, so only the fixed policy still needs the limit, and its padding needs no batch size.
        shares = [_padding(bare, policy, *((1, cut) if policy == "fixed" else (size, None))) for size in sizes]
        line = _line(
            policy_label(policy),
            sizes,
            100 * np.array(shares),
            _POLICY_COLORS.get(policy, Color.DENSE),
            _POLICY_DASHES.get(policy),
        )
        data.append(line)
    data.append(this_setting(epoch.batch_size, round(100 * epoch.padding_share, 2)))
    layout = {
        "xaxis": batch_axis(curve_sizes(lengths, 2)),
        "yaxis": _percent("Padding share"),
        "hovermode": "x unified",
    }
    caption = "The ring is this setting. The token budget is batch size × mean length."
    return Chart("Padding by policy", {"data": data, "layout": layout}, caption, "predicted", 290, id="whatif-padding")


def this_setting(x: float, y: float) -> dict[str, Any]:
    thick = {"line": {"width": 2}}
    return markers("This setting", "circle-open", 13, marker=thick, x=[x], y=[y], showlegend=False, cliponaxis=False)


def layers(costs: Mapping[str, Cost | None]) -> Block:
    """Useful and wasted forward FLOPs of one pass, for each layer."""
    known = {name: cost for name, cost in costs.items() if cost is not None}
    if not known:
        return Text("FLOPs per layer are unknown for these lengths.", "muted", id="whatif-layers")
    divisor, unit = formatting.flop_unit(max(cost.flops for cost in known.values()))
    wasted = np.array([2 * (cost.padding_macs or 0) / divisor for cost in known.values()])
    useful = np.array([cost.flops / divisor for cost in known.values()]) - wasted
    names = [formatting.shortened(name, _LABEL_WIDTH) for name in known]
    figure = _stacked([literal(name) for name in names], useful, wasted, f"Forward work in one pass ({unit})", unit)
    caption = "Useful work is what the same rows would cost alone."
    if len(known) < len(costs):
        caption += f" Unknown, and left out: {', '.join(name for name in costs if name not in known)}."
    return Chart("FLOPs per layer", figure, caption, "predicted", 290, id="whatif-layers")


def memory(by_policy: Mapping[str, Memory | None], note: str) -> Block:
    """Activations kept for backward: the mean batch and the largest, for each policy."""
    known = {policy_label(policy): each for policy, each in by_policy.items() if each is not None}
    if not any(each.largest for each in known.values()):
        return Text(note, "muted", id="whatif-memory")
    power = min(4, int(np.log2(max(each.largest for each in known.values()))) // 10)
    unit = ("bytes", "KiB", "MiB", "GiB", "TiB")[power]
    mean, useful, largest = (
        np.array([(each.mean, each.useful, each.largest) for each in known.values()]).T / 1024**power
    )
    figure = _stacked(list(known), useful, mean - useful, f"Kept for backward by one batch ({unit})", unit)
    hover = f"%{{x:.3r}} {unit}"
    figure["data"].append(markers("Largest batch", "diamond", 9, x=largest, y0=0, dy=1, hovertemplate=hover))
    caption = "Bars are the mean batch, as written. The largest must fit in memory."
    return Chart("Activation memory", figure, caption, "predicted", id="whatif-memory")


def _stacked(names: Sequence[str], useful: Any, wasted: Any, title: str, unit: str) -> dict[str, Any]:
    common = {"orientation": "h", "y0": 0, "dy": 1, "hovertemplate": f"%{{x:.3r}} {unit}"}
    data = [bars("Useful", Color.REAL, x=useful, **common), bars("Padding", Color.PADDING, x=wasted, **common)]
    # Bars stand at numbers, since shortened names need not differ.
    labels = {"tickvals": list(range(len(names))), "ticktext": names, "range": [max(len(names), 3) - 0.5, -0.5]}
    layout = {"barmode": "stack", "xaxis": axis(title), "yaxis": {**labels, "showgrid": False, "zeroline": False}}
    return {"data": data, "layout": layout}


def _line(name: str, x: Any, percent: Any, color: Color, dash: str | None = None) -> dict[str, Any]:
    line = {"color": color, "width": 2, "dash": dash or "solid"}
    return {"type": "scatter", "mode": "lines", "name": name, "x": x, "y": np.round(percent, 2), "line": line}


def _percent(title: str) -> dict[str, Any]:
    return axis(title, range=[-3, 103], ticksuffix="%")
