"""Pieces of horizontal bar charts. Figures are plain dicts, because plotly's classes are slow to validate."""

from collections.abc import Sequence
from typing import Any

from ...support.formatting import printable, shortened
from .blocks import literal

_LABEL_LENGTH = 26


def horizontal(values: Sequence[float], color: str | Sequence[str], hints: Sequence[str], name: str = "") -> Any:
    """A trace with a bar for each row, from the top. ``hints`` are shown on hover, as typed."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": list(values),
        "y": list(range(len(values))),
        "marker": {"color": color if isinstance(color, str) else list(color)},
        "hovertext": [literal(printable(hint)) for hint in hints],
        "hoverinfo": "text",
    }


def row_axis(labels: Sequence[str]) -> dict[str, Any]:
    """The axis that names those rows. They are numbered, since plotly would merge categories that read alike."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [literal(shortened(printable(label), _LABEL_LENGTH)) for label in labels],
        "range": [len(labels) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }
