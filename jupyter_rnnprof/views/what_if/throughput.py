"""Predicted throughput of each variant of the model, across maximum lengths or batch sizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...lengths.batching import Epoch
from ...lengths.distribution import Lengths
from ...predict.forecast import Forecast
from ...predict.observed import Setting
from ...results.calibration import Prediction
from ...results.variant import STOCK_VARIANTS, Variant
from ...support import formatting
from ..document.blocks import Chart, Color
from ..document.plots import axis, markers
from .charts import batch_axis, curve_sizes, this_setting, upright
from .controls import cuts

# Each maximum length needs a simulation of its own, and throughput hardly depends on rows beyond this many.
_CURVE_ROWS = 20_000

Rates = dict[Variant | None, tuple[float, ...]]


@dataclass(frozen=True)
class Curves:
    """For each variant, real positions a second at each ``x``: the rate, its interval, and 1 if extrapolated."""

    across: str
    x: Sequence[int]
    rates: Mapping[Variant | None, Any]  # Arrays of shape (4, len(x)).


def position(lengths: Lengths, setting: Setting, across: str) -> int:
    """Where a setting lies on the chart's axis."""
    if across == "batch_size":
        return setting.batch_size
    limit = setting.max_length or lengths.longest
    return limit if setting.batching == "fixed" else min(limit, lengths.longest)


def rates_at(forecast: Forecast, lengths: Lengths, setting: Setting) -> Rates:
    """One point of every variant's curve."""
    epoch = setting.plan(lengths)
    return {variant: _rates(epoch, forecast.predict(epoch, variant)) for variant in forecast.variants or (None,)}


def curves(rates: Callable[[Lengths, Setting], Rates], lengths: Lengths, setting: Setting, across: str) -> Curves:
    """The setting with one control swept over its range."""
    here = position(lengths, setting, across)
    if across == "batch_size":
        x = curve_sizes(lengths, here)
        settings = [replace(setting, batch_size=size, max_tokens=None, variant=None) for size in x]
    else:
        top = lengths.longest if setting.max_tokens is None else min(lengths.longest, setting.max_tokens)
        x = sorted({*cuts(top, 8), max(1, top // 32), top, here})
        settings = [replace(setting, max_length=cut, variant=None) for cut in x]
    is_simulated = setting.batching not in ("fixed", "random", "sorted") and across != "batch_size"
    stand_in = lengths.scaled(_CURVE_ROWS) if is_simulated and lengths.count > 2 * _CURVE_ROWS else lengths
    points = [rates(lengths if at == here else stand_in, each) for at, each in zip(x, settings, strict=True)]
    return Curves(across, x, {variant: np.array([point[variant] for point in points]).T for variant in points[0]})


def _rates(epoch: Epoch, time: Prediction | None) -> tuple[float, ...]:
    if time is None or not time.low:
        return (math.nan, math.nan, math.nan, 0)
    return (*(epoch.real_positions / each for each in (time.seconds, time.high, time.low)), time.extrapolated)


def crossovers(found: Curves) -> list[tuple[float, str]]:
    """Where packed and dense trade places, and which of them is the faster from there on."""
    if not {*STOCK_VARIANTS} <= found.rates.keys():
        return []
    lead = np.log(found.rates[Variant.PACKED][0] / found.rates[Variant.DENSE][0])
    places = np.log(found.x) if found.across == "batch_size" else np.array(found.x, dtype=np.float64)
    points = [
        (left + (right - left) * before / (before - after), Variant.PACKED if after > 0 else Variant.DENSE)
        for (left, before), (right, after) in pairwise(zip(places.tolist(), lead.tolist(), strict=True))
        if (before > 0) != (after > 0) and math.isfinite(before - after)
    ]
    return [(math.exp(at) if found.across == "batch_size" else at, variant) for at, variant in points]


def throughput(
    found: Curves, at: int, epoch: Epoch, predicted: Prediction | None, measured: Prediction | None, unit: str
) -> Chart:
    """The curves, and at the setting's place on the axis a ring for its prediction and a point for its measurement."""
    data: list[dict[str, Any]] = []
    x = list(found.x)
    for variant, (rate, low, high, outside) in found.rates.items():
        name, color = (variant or "predicted").title(), Color.named(variant) if variant else Color.REAL
        band = {"x": x + x[::-1], "y": _rounded(np.append(low, high[::-1])), "fill": "toself", "fillcolor": color.faint}
        data.append({"type": "scatter", "mode": "none", "hoverinfo": "skip", "showlegend": False, **band})
        marker = {"symbol": ["circle-open" if each else "circle" for each in outside], "size": 6}
        line = {"x": x, "y": _rounded(rate), "line": {"color": color, "width": 2}, "marker": marker}
        data.append({"type": "scatter", "mode": "lines+markers", "name": name, **line})
    if predicted:
        data.append(this_setting(at, epoch.real_positions / predicted.seconds))
    if measured:
        rate, low, high = np.array([_rates(epoch, measured)[:3]]).T
        points = {"x": [at], "y": rate, "cliponaxis": False}
        error = {"array": high - rate, "arrayminus": rate - low, "color": Color.TEXT, "thickness": 1}
        data.append(markers("Measured", "diamond", 10, error_y=error, **points))
    by_size = found.across == "batch_size"
    layout = {
        "xaxis": batch_axis(x) if by_size else axis(f"Maximum length ({unit})", rangemode="tozero"),
        "yaxis": _rate_axis([y for trace in data if trace["mode"] != "none" for y in trace["y"]], unit),
        "hovermode": "x unified",
        "showlegend": True,
    }
    crossings = crossovers(found)
    if crossings:
        lines = [upright(on, " crossover " * (on == crossings[0][0]), by_size, on > x[-2]) for on, _ in crossings]
        layout |= {key: [part for line in lines for part in line[key]] for key in ("shapes", "annotations")}
    hollow = " Hollow points are extrapolated." * any(rates[3].any() for rates in found.rates.values())
    caption = f"{_finding(found, crossings)} The ring is this setting, and bands are intervals.{hollow}"
    return Chart("Throughput", {"data": data, "layout": layout}, caption.strip(), "predicted", id="whatif-speed")


def _rate_axis(rates: Sequence[float], unit: str) -> dict[str, Any]:
    """It follows the lines, which a wide interval would flatten, and is logarithmic if they lie far apart."""
    known = [rate for rate in rates if rate > 0] or [1.0]
    least, most = min(known), max(known)
    scale: dict[str, Any] = {"range": [0, float(f"{1.25 * most:.2g}")]}
    if most > 10 * least:
        ends = [round(math.log10(end), 1) for end in (least / 1.5, most * 1.5)]
        scale = {"type": "log", "range": ends, "dtick": "D2" if most < 100 * least else 1}
    return axis(f"Real {unit} a second", tickformat="~s", hoverformat=".3~s", **scale)


def _finding(found: Curves, crossings: Sequence[tuple[float, str]]) -> str:
    if not {*STOCK_VARIANTS} <= found.rates.keys():
        return ""
    packed, dense = found.rates[Variant.PACKED], found.rates[Variant.DENSE]
    if not ((packed[1] > dense[2]) | (dense[1] > packed[2])).any():
        return "These predictions are too close or too rough to rank packed and dense."
    if not crossings:
        leader, other = STOCK_VARIANTS if packed[0, 0] > dense[0, 0] else STOCK_VARIANTS[::-1]
        return f"{leader.title()} stays ahead of {other} across this range."
    what = "batch size" if found.across == "batch_size" else "maximum length"
    turns = [
        f"{variant} takes the lead at a {what} of about {formatting.count(round(float(f'{at:.2g}')))}"
        for at, variant in crossings
    ]
    return f"Of packed and dense, {', and '.join(turns)}."


def _rounded(values: Any) -> list[float]:
    """Three digits are more than a prediction knows, and cost less notebook space than five."""
    return [float(f"{value:.3g}") for value in values.tolist()]
