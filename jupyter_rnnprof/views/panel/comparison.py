"""Packed against dense: a headline figure, a chart and a table."""

import math

from ...advice.option import Option
from ...predict.observed import has_layer_variants
from ...results.comparison import Comparison
from ...results.result import Result
from ...results.variant import Variant
from ...support import formatting
from ..document.blocks import Basis, Block, Chart, Color, Column, Field, Figure, Stack, Table, Text
from ..document.plots import axis, horizontal, row_axis

TITLE = "Packed against dense"
_PLANNED = {True: "; in the plan", False: "; not in the plan", None: ""}
_NOT_MEASURED = "Not measured. While the model is in memory, run.compare() times both on this machine."


def applies(result: Result) -> bool:
    """Whether the run had a layer that could run packed or dense, or a model that ``unpad`` was tried on."""
    tried = result.comparison is not None and bool(result.comparison.seconds or result.why_not_unpadded)
    return tried or any(layer.recurrent for layer in result.layers)


def headline(result: Result, advised: Option | None = None) -> Figure | None:
    """What skipping the padding does to the time, beside what it does to the FLOPs."""
    comparison = result.comparison
    if not applies(result):
        return None
    label = "Packing the RNN" if has_layer_variants(result) else "With rp.unpad"
    if comparison is None or not {*comparison.rivals} <= comparison.seconds.keys():
        return Figure(label, "not timed", "unknown", "see run.compare()" if comparison is None else "")
    padded, lean = comparison.rivals
    gain = comparison.seconds[padded] / comparison.seconds[lean]
    ratio = comparison.flop_ratio
    saving = "" if ratio is None else f", which does {formatting.ratio(ratio)} the FLOPs"
    basis = _basis(comparison, padded, lean)
    plan = _PLANNED[_is_planned(comparison, advised)]
    if advised and advised.change.variant and comparison.written == Variant.DENSE and comparison.winner != lean:
        # It gains nothing by itself, and yet the plan does it.
        plan = "; it mends the leak" if advised.mends else "; it gains only as in the plan"
    if comparison.winner is None:
        return Figure(label, "no clear gap", basis, f"from {padded}{saving}{plan}")
    value = f"{formatting.ratio(gain)} faster" if gain >= 1 else f"{formatting.ratio(1 / gain)} slower"
    return Figure(label, value, basis, f"than {padded}{saving}{plan}")


def _is_planned(comparison: Comparison, advised: Option | None) -> bool | None:
    """Whether the plan changes the variant. None if there is no plan, or the comparison gives no reason to."""
    if advised is None or comparison.written is None or comparison.winner is None:
        return None
    changed, keeps = advised.change.variant, comparison.winner == comparison.written
    if keeps or (comparison.written, comparison.winner) == (Variant.ACCELERATED, Variant.PACKED):
        return None
    if changed is Variant.ACCELERATED and comparison.winner == Variant.DENSE:
        return False
    return changed is not None


def chart(result: Result, advised: Option | None = None) -> Block:
    """Throughput of each variant, or the reason that there is none."""
    comparison = result.comparison
    if comparison is None or not comparison.seconds:
        return Stack([Text(TITLE, "heading"), Text(sentence(result), "muted")])
    variants = _variants(comparison)
    rates = [comparison.steps_per_second[variant] for variant in variants]
    bounds = [_rate_bounds(comparison, variant) or (rate, rate) for variant, rate in zip(variants, rates, strict=True)]
    bars = horizontal(
        rates,
        [Color.named(variant) for variant in variants],
        [
            f"{variant}: {formatting.rate(rate, result.unit)} ({_spread(comparison, variant)}), "
            f"{_basis(comparison, variant)}"
            for variant, rate in zip(variants, rates, strict=True)
        ],
    )
    bars["error_x"] = {
        "array": [max(0.0, high - rate) for rate, (_, high) in zip(rates, bounds, strict=True)],
        "arrayminus": [max(0.0, rate - low) for rate, (low, _) in zip(rates, bounds, strict=True)],
        "thickness": 1.2,
    }
    bars["marker"]["pattern"] = {"shape": ["/" if variant in comparison.extrapolated else "" for variant in variants]}
    ends = [max(rate, high) for rate, (_, high) in zip(rates, bounds, strict=True)]
    labels = [
        f"{formatting.compact(rate)} ({_spread(comparison, variant)})"
        for variant, rate in zip(variants, rates, strict=True)
    ]
    # After a stride, the recurrent layers see fewer positions than the model was given.
    where = "in the RNN" if Variant.PACKED in comparison.seconds else "in the model"
    layout = {
        "xaxis": axis(f"Real {result.unit} a second {where}", range=[0, 1.85 * max(ends) or 1]),
        "yaxis": row_axis([_label(comparison, variant) for variant in variants]),
        "annotations": [
            {"x": end, "y": row, "text": label, "showarrow": False, "xanchor": "left", "xshift": 3}
            for row, (label, end) in enumerate(zip(labels, ends, strict=True))
        ],
        "showlegend": False,
    }
    caption = " ".join([comparison.verdict, *qualifications(result, comparison, advised)])
    return Chart(TITLE, {"data": [bars], "layout": layout}, caption, _basis(comparison, *variants), height=170)


def sentence(result: Result) -> str:
    """The comparison's verdict, or how to get one."""
    return _NOT_MEASURED if result.comparison is None else result.comparison.verdict


def qualifications(result: Result, comparison: Comparison, advised: Option | None = None) -> list[str]:
    """Sentences that belong beside the times: how far the results differ, and the measurement's own notes."""
    apart = "These times are for the cell's batches as they are. The Options table says why the plan differs."
    return [*_difference(result, comparison), *[apart] * (_is_planned(comparison, advised) is False), *comparison.notes]


def _difference(result: Result, comparison: Comparison) -> list[str]:
    """The whole model's, if it is known. A model may ignore what differs in a layer, or read what was not compared."""
    if Variant.UNPADDED in comparison.seconds:
        return []
    if effect := result.leak_check and result.leak_check.effect:
        if not effect.difference:
            return ["The whole model's results are the same, packed or dense."]
        size = f" by up to {formatting.percent(effect.difference)}" if math.isfinite(effect.difference) else ""
        mends = ", and mend its leak" if effect.mends else ""
        return [f"Running {effect.variant} would change the whole model's results{size}{mends}."]
    parts = {"outputs": comparison.output_difference, "final states": comparison.state_difference}
    if differing := [f"{formatting.percent(size)} in the {name}" for name, size in parts.items() if size]:
        return [f"The layers differ by up to {' and '.join(differing)}. The whole model was not compared."]
    return (
        [] if None in parts.values() else [f"The layers agree on real {result.unit}. The whole model was not compared."]
    )


def table(comparison: Comparison, unit: str = "positions") -> Table:
    """The figures behind the chart."""
    columns = [
        Column("Run"),
        Column(f"Real {unit}/s", "number", help="Padding is never credited as work."),
        Column("Spread", "number", help="An interval around the throughput, from the repeats."),
        Column("Time", "number", help="For all of the run's calls to what was timed."),
        Column("Time was"),
        Column("Forward", "number", "predicted" if Variant.UNPADDED in comparison.seconds else "counted"),
    ]
    rows = []
    for variant in _variants(comparison):
        rate, macs = comparison.steps_per_second[variant], comparison.macs.get(variant)
        rows.append(
            [
                Field(_label(comparison, variant)),
                Field(formatting.compact(rate), rate),
                Field(_spread(comparison, variant)),
                Field(formatting.seconds(comparison.seconds[variant]), comparison.seconds[variant]),
                Field(_basis(comparison, variant)),
                Field("–" if macs is None else formatting.macs_as_flops(macs), macs),
            ]
        )
    return Table(columns, rows, TITLE, comparison.method)


def _variants(comparison: Comparison) -> list[str]:
    return sorted(comparison.seconds, key=lambda variant: variant != Variant.DENSE)


def _label(comparison: Comparison, variant: str) -> str:
    return f"{variant} (as written)" if variant == comparison.written else variant


def _basis(comparison: Comparison, *variants: str) -> Basis:
    return "predicted" if set(variants) & set(comparison.extrapolated) else "measured"


def _rate_bounds(comparison: Comparison, variant: str) -> tuple[float, float] | None:
    quickest, slowest = comparison.spread.get(variant, (0.0, 0.0))
    return (comparison.real_steps / slowest, comparison.real_steps / quickest) if 0 < quickest <= slowest else None


def _spread(comparison: Comparison, variant: str) -> str:
    bounds = _rate_bounds(comparison, variant)
    return formatting.UNKNOWN if bounds is None else " to ".join(map(formatting.compact, bounds))
