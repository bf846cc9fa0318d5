"""A notebook's own plotly figures, as data for ``report/figures.ts`` to draw.

The viewer's build of plotly.js draws the cartesian traces. Any other, such as 3D, brings in the installed plotly's
whole build (5 MB), which then draws the panels too.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from ..views.document import html
from .draft import CannotShow, Draft

# Up to this many points, a WebGL scatter is drawn as SVG, which prints sharply and is in the small build.
MAX_SVG_POINTS = 20_000
_CARTESIAN = re.compile("bar|box|contour|heatmap|histogram(2d(contour)?)?|image|pie|scatter(ternary)?|violin")
_WEBGL = re.compile(".*(gl|3d)|surface|cone|streamtube|volume|isosurface|splom|parcoords")
_MAPS = re.compile("choropleth.*|densitymap.*|scatter(geo|map.*)")
_CALL = re.compile(r"""Plotly\.(newPlot|addFrames)\(\s*["']([^"']+)["'],\s*(?=\[)""")
_COMMA = re.compile(r"\s*,\s*")


def figure(saved: Mapping[str, Any], draft: Draft) -> Markup:
    """The markup of a figure with ``data``, ``layout`` and perhaps ``frames``."""
    traces, frames = saved.get("data", []), saved.get("frames") or []
    layout = _with_titles(dict(saved.get("layout") or {}))
    if sum(_points(each.get("x", each.get("y", []))) for each in traces if _is_gl_scatter(each)) <= MAX_SVG_POINTS:
        traces = _as_svg(traces)
        frames = [{**frame, "data": _as_svg(frame.get("data", []))} for frame in frames]
    kinds = [str(each.get("type", "scatter")) for each in traces]
    if any(map(_MAPS.fullmatch, kinds)):
        raise CannotShow("A map", "it needs a network. Show it as an image")
    if not all(map(_CARTESIAN.fullmatch, kinds)) and not draft.report.full_plotly:
        from plotly.offline import get_plotlyjs

        draft.report.full_plotly = get_plotlyjs()
    images = layout.get("images", [])
    layout["images"] = [each for each in images if str(each.get("source")).startswith("data:")]
    lines = Markup()
    if layout["images"] != images:
        lines += draft.omit("An image in a figure", "a report fetches nothing")
    if re.search(r'"\$[^"]+\$"', json.dumps([layout, [each.get("name") for each in traces]])):
        lines += draft.omit("The typeset form of a figure's TeX labels", "they show as their source")
    if "table" in kinds:
        lines += draft.omit(
            "Any part of this plotly table that is out of view", "print cannot scroll", only_in_print=True
        )
    if frames:
        lines += draft.omit("A figure's animation", "print shows its first frame", only_in_print=True)
    return Markup('<div class="output figure{}" data-rnnprof-figure>{}</div>{}').format(
        " webgl" if any(map(_WEBGL.fullmatch, kinds)) else "",
        html.data({"data": traces, "layout": layout, "frames": frames}),
        lines,
    )


def in_script(script: str) -> dict[str, dict[str, Any]]:
    """The figures that a script of plotly's renderers or ``to_html`` draws, by the id of the element for each."""
    found: dict[str, dict[str, Any]] = {}
    decode = json.JSONDecoder().raw_decode
    for call in _CALL.finditer(script):
        try:
            items, end = decode(script, call.end())
            if call[1] == "newPlot":
                comma = _COMMA.match(script, end)
                found[call[2]] = {"data": items, "layout": decode(script, comma.end())[0] if comma else {}}
            elif call[2] in found:
                found[call[2]]["frames"] = items
        except ValueError:
            continue  # Its arguments are code, so it is a script like any other.
    return found


def _is_gl_scatter(trace: Mapping[str, Any]) -> bool:
    return trace.get("type") == "scattergl"


def _as_svg(traces: list[Any]) -> list[Any]:
    return [{**each, "type": "scatter"} if _is_gl_scatter(each) else each for each in traces]


def _points(values: Any) -> int:
    """The length of a list, or of a typed array, whose ``dtype`` ends with its bytes an item."""
    if isinstance(values, Mapping):
        return len(values["bdata"]) * 3 // 4 // int(values["dtype"][1])
    return len(values)


def _with_titles(layout: dict[str, Any]) -> dict[str, Any]:
    """Older figures give a title as a string, which plotly.js now ignores."""
    parts = {key: _with_titles(part) if isinstance(part, dict) else part for key, part in layout.items()}
    return {**parts, "title": {"text": parts["title"]}} if isinstance(parts.get("title"), str) else parts
