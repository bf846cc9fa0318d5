"""Parts that charts share. Figures are plain dicts, because plotly's classes are slow to validate."""

from collections.abc import Sequence
from typing import Any

from ...support.formatting import printable, shortened
from .blocks import Color, literal

_LABEL_LENGTH = 36


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **more}


def bars(name: str, color: str | Sequence[str], **more: Any) -> dict[str, Any]:
    return {"type": "bar", "name": name, "marker": {"color": color}, **more}


def markers(name: str, symbol: str, size: int, **more: Any) -> dict[str, Any]:
    marker = {"symbol": symbol, "size": size, "color": Color.TEXT, **more.pop("marker", {})}
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, **more}


def horizontal(values: Sequence[float], color: str | Sequence[str], hints: Sequence[str], name: str = "") -> Any:
    """A trace with a bar for each row, from the top. ``hints`` are shown on hover, as typed."""
    texts = [literal(printable(hint)) for hint in hints]
    return bars(name, color, orientation="h", x=values, y=list(range(len(values))), hovertext=texts, hoverinfo="text")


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
