"""Packed against dense: a headline figure, a chart and a table."""

from ...results.comparison import Comparison
from ...results.result import Record
from ...support import formatting
from ..document.bars import horizontal, row_axis
from ..document.blocks import Basis, Block, Cell, Chart, Color, Column, Figure, Stack, Table, Text

TITLE = "Packed against dense"
_LABEL = "Packing the RNN"
_COLORS = {"dense": Color.DENSE, "packed": Color.PACKED, "accelerated": Color.ACCELERATED}
_NOT_MEASURED = "Not measured. While the model is in memory, run.compare() times it both ways on this machine."


def applies(record: Record) -> bool:
    """Whether the run had a layer that could go either way."""
    return any(layer.recurrent for layer in record.layers) or bool(record.comparison and record.comparison.seconds)


def headline(record: Record) -> Figure | None:
    """What packing does to the recurrent layers' time, beside what it does to their FLOPs."""
    comparison = record.comparison
    if not applies(record):
        return None
    if comparison is None or not {"packed", "dense"} <= comparison.seconds.keys():
        return Figure(_LABEL, "not timed", "unknown", "see run.compare()" if comparison is None else "")
    gain = comparison.seconds["dense"] / comparison.seconds["packed"]
    ratio = comparison.flop_ratio
    saving = "" if ratio is None else f", which does {formatting.ratio(ratio)} the FLOPs"
    basis = _basis(comparison, "packed", "dense")
    if comparison.winner is None:
        return Figure(_LABEL, "no clear gap", basis, f"from dense{saving}")
    value = f"{formatting.ratio(gain)} faster" if gain >= 1 else f"{formatting.ratio(1 / gain)} slower"
    return Figure(_LABEL, value, basis, f"than dense{saving}")


def chart(record: Record) -> Block:
    """Throughput each way, or the reason that there is none."""
    comparison = record.comparison
    if comparison is None or not comparison.seconds:
        return Stack([Text(TITLE, "heading"), Text(sentence(record), "muted")])
    ways = _ways(comparison)
    rates = [comparison.steps_per_second[way] for way in ways]
    bounds = [_rate_bounds(comparison, way) or (rate, rate) for way, rate in zip(ways, rates, strict=True)]
    bars = horizontal(
        rates,
        [_COLORS.get(way, Color.UNKNOWN) for way in ways],
        [
            f"{way}: {formatting.rate(rate)} ({_spread(comparison, way)}), {_basis(comparison, way)}"
            for way, rate in zip(ways, rates, strict=True)
        ],
    )
    bars["error_x"] = {
        "array": [max(0.0, high - rate) for rate, (_, high) in zip(rates, bounds, strict=True)],
        "arrayminus": [max(0.0, rate - low) for rate, (low, _) in zip(rates, bounds, strict=True)],
        "thickness": 1.2,
    }
    bars["marker"]["pattern"] = {"shape": ["/" if way in comparison.extrapolated else "" for way in ways]}
    ends = [max(rate, high) for rate, (_, high) in zip(rates, bounds, strict=True)]
    labels = [f"{formatting.compact(rate)} ({_spread(comparison, way)})" for way, rate in zip(ways, rates, strict=True)]
    layout = {
        "xaxis": {"title": {"text": "Real steps per second (more is better)"}, "range": [0, 1.6 * max(ends) or 1]},
        "yaxis": row_axis([_label(comparison, way) for way in ways]),
        "annotations": [
            {"x": end, "y": row, "text": label, "showarrow": False, "xanchor": "left", "xshift": 3}
            for row, (label, end) in enumerate(zip(labels, ends, strict=True))
        ],
        "showlegend": False,
    }
    caption = " ".join([comparison.verdict, *qualifications(comparison)])
    return Chart(TITLE, {"data": [bars], "layout": layout}, caption, _basis(comparison, *ways), height=170)


def sentence(record: Record) -> str:
    """The comparison's verdict, or how to get one."""
    return _NOT_MEASURED if record.comparison is None else record.comparison.verdict


def qualifications(comparison: Comparison) -> list[str]:
    """Sentences that belong beside the times: how far the results differ, and the measurement's own notes."""
    sentences = []
    parts = {"outputs": comparison.output_difference, "final states": comparison.state_difference}
    if differing := [f"{formatting.share(size)} in the {name}" for name, size in parts.items() if size]:
        sentences.append(f"The difference is up to {' and '.join(differing)}.")
    elif None not in parts.values():
        sentences.append("Both give the same results.")
    return [*sentences, *comparison.notes]


def table(comparison: Comparison) -> Table:
    """The figures behind the chart."""
    columns = [
        Column("Way"),
        Column("Real steps/s", "number", help="Padding is never credited as work."),
        Column("Spread", "number", help="An interval around the throughput, from the repeats."),
        Column("Time", "number", help="For all of the run's calls to its recurrent layers."),
        Column("Time was"),
        Column("Forward", "number", "counted"),
    ]
    rows = []
    for way in _ways(comparison):
        rate, macs = comparison.steps_per_second[way], comparison.macs.get(way)
        rows.append(
            [
                Cell(_label(comparison, way)),
                Cell(formatting.compact(rate), rate),
                Cell(_spread(comparison, way)),
                Cell(formatting.seconds(comparison.seconds[way]), comparison.seconds[way]),
                Cell(_basis(comparison, way)),
                Cell("–" if macs is None else formatting.macs_as_flops(macs), macs),
            ]
        )
    return Table(columns, rows, TITLE, comparison.method)


def _ways(comparison: Comparison) -> list[str]:
    return sorted(comparison.seconds, key=lambda way: [*_COLORS, way].index(way))


def _label(comparison: Comparison, way: str) -> str:
    return f"{way} (as written)" if way == comparison.written else way


def _basis(comparison: Comparison, *ways: str) -> Basis:
    return "predicted" if set(ways) & set(comparison.extrapolated) else "measured"


def _rate_bounds(comparison: Comparison, way: str) -> tuple[float, float] | None:
    quickest, slowest = comparison.spread.get(way, (0.0, 0.0))
    return (comparison.real_steps / slowest, comparison.real_steps / quickest) if 0 < quickest <= slowest else None


def _spread(comparison: Comparison, way: str) -> str:
    bounds = _rate_bounds(comparison, way)
    return formatting.UNKNOWN if bounds is None else " to ".join(map(formatting.compact, bounds))
