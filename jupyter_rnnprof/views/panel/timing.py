"""Where the time went, in all and in each step."""

import numpy as np

from ...results.result import Result
from ...results.timing import NO_CLOCK, Timing, other_seconds
from ...support import formatting
from ..document.blocks import Block, Chart, Color, Stack, Text
from ..document.plots import axis, bars, horizontal, row_axis

TITLE = "Where the time went"
_COLORS = {"forward": Color.REAL, "backward": Color.BACKWARD}
_MAX_POINTS = 100


def parts(timing: Timing) -> dict[str, float]:
    """Seconds by activity, without those that never happened. Empty if the model's time is unknown."""
    if timing.forward is None or timing.backward is None or timing.outside is None:
        return {}
    seconds = {
        "forward": timing.forward,
        "backward": timing.backward,
        "loading data": timing.loading,
        "optimiser": timing.optimizer,
        "collectives": timing.collectives,
        "other code": other_seconds(timing),
    }
    return {name: value for name, value in seconds.items() if value > 0}


def chart(result: Result) -> Block:
    """A bar for each activity."""
    seconds = parts(result.timing)
    if not seconds or not result.timing.wall:
        return Stack([Text(TITLE, "heading"), Text(method(result), "muted")])
    labels = [
        f"{formatting.seconds(value)} · {formatting.percent(value / result.timing.wall)}" for value in seconds.values()
    ]
    divisor, unit = _unit(max(seconds.values()))
    values = [value / divisor for value in seconds.values()]
    trace = horizontal(values, [_COLORS.get(name, Color.OUTSIDE) for name in seconds], labels)
    trace |= {"text": labels, "textposition": "outside", "cliponaxis": False, "textfont": {"size": 11}}
    layout = {
        "xaxis": axis(unit, range=[0, 1.45 * max(values)]),
        "yaxis": row_axis(list(seconds)),
        "bargap": max(0.25, 1 - len(seconds) / 4.5),
        "showlegend": False,
    }
    return Chart(TITLE, {"data": [trace], "layout": layout}, method(result), "measured", height=170)


def method(result: Result) -> str:
    """How the times were taken, and what they leave out."""
    timing = result.timing
    wall, clock = formatting.seconds(timing.wall), "the host's clock" if timing.clock == "host" else timing.clock
    if timing.clock == NO_CLOCK:
        text = f"The time is unknown. The host took {wall}, but it need not wait for the device."
    elif timing.outside is None:
        text = f"{wall} in all, by {clock}, with the profiler's own work. The model's part of that is unknown."
    elif timing.clock == "host":
        text = f"{wall} in all, by {clock}."
    else:
        text = f"{wall} in all, by {clock}. What the host did while the device was busy adds nothing."
    if timing.profiler:
        text += f" The profiler's own {formatting.seconds(timing.profiler)} is left out."
    if result.peak_bytes is not None:
        text += f" Peak memory on the device was {formatting.size(result.peak_bytes)}."
    return text


def steps(result: Result) -> Chart | None:
    """The model's time in each step, which shows warm-up and drift. Long runs are averaged in groups."""
    times = [(step.forward_seconds, step.backward_seconds) for step in result.steps]
    if len(times) < 2 or any(None in pair for pair in times):
        return None
    group = -(-len(times) // _MAX_POINTS)
    starts = np.arange(0, len(times), group)
    seconds = np.array(times, dtype=float)
    means = np.add.reduceat(seconds, starts) / np.diff(starts, append=len(times))[:, None]
    divisor, unit = _unit(means.sum(axis=1).max())
    traces = [
        bars(name.capitalize(), color, x0=(1 + group) / 2, dx=group, y=(column / divisor).round(3).tolist())
        for (name, color), column in zip(_COLORS.items(), means.T, strict=True)
        if column.any()
    ]
    layout = {
        "barmode": "stack",
        "bargap": 0.1,
        "xaxis": axis("Step", **({"dtick": 1} if len(times) < 10 else {})),
        "yaxis": axis(unit),
    }
    caption = f"The median step spent {formatting.seconds(float(np.median(seconds.sum(axis=1))))} in the model."
    if group > 1:
        caption += f" Each bar is the mean of {group:,}."
    return Chart("Time of each step", {"data": traces, "layout": layout}, caption, "measured", height=200)


def _unit(largest: float) -> tuple[float, str]:
    return (1e-3, "Milliseconds") if largest < 1 else (1.0, "Seconds")
