"""A notebook's cells and outputs as parts of a report."""

import json
import re
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup
from nbconvert.filters.ansi import ansi2html
from nbconvert.filters.highlight import Highlight2HTML

from ..views.document import html
from ..views.document.stored import MIME_TYPE
from . import markup
from .images import ImageFolder

PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"
IMAGES = ("image/svg+xml", "image/png", "image/jpeg", "image/gif", "image/webp")
# The traces in the viewer's build of plotly.js.
CARTESIAN = re.compile("bar|box|contour|heatmap|histogram(2d(contour)?)?|image|pie|scatter(ternary)?|violin")
MAPS = re.compile("choropleth.*|densitymap.*|scatter(geo|map.*)")


def code(source: str) -> Markup:
    """A cell's highlighted code."""
    # IPython's own lexer leaves the body of a cell magic plain.
    return Markup('<div class="input">{}</div>').format(Markup(Highlight2HTML(pygments_lexer="python")(source)))


def output(item: Mapping[str, Any], report: html.Report, folder: ImageFolder | None) -> Markup:
    """One output, in the richest of its forms that works offline."""
    if item["output_type"] == "stream":
        return _terminal(item["text"], item["name"])
    if item["output_type"] == "error":
        return _terminal("\n".join(item["traceback"]), "stderr")
    data = item["data"]
    if MIME_TYPE in data:
        return report.panel(data[MIME_TYPE])
    if figure := data.get(PLOTLY) or _figure_in(data.get("text/html", "")):
        return _figure(figure, report)
    if "text/html" in data:
        cleaned = markup.from_html(data["text/html"], folder, {})
        if re.search(r"<(img|svg|audio|video|hr)", cleaned) or re.sub(r"(?s)<style.*?</style>|<.*?>|\s", "", cleaned):
            return Markup('<div class="output prose">{}</div>').format(cleaned)
    if "text/markdown" in data:
        return Markup('<div class="output prose">{}</div>').format(
            markup.from_markdown(data["text/markdown"], folder, {})
        )
    if mime_type := next((each for each in IMAGES if each in data), None):
        size = item.get("metadata", {}).get(mime_type)
        return Markup('<div class="output"><img src="{}" alt="{}" width="{}"></div>').format(
            markup.data_uri(mime_type, data[mime_type]),
            data.get("text/plain", "Image"),
            size.get("width", "") if isinstance(size, Mapping) else "",
        )
    if "text/latex" in data:
        return Markup('<div class="output prose">{}</div>').format(_latex(data["text/latex"]))
    if WIDGET in data:
        return Markup()  # Progress bars and the like, whose text is only their starting state.
    if "application/json" in data:
        return _terminal(json.dumps(data["application/json"], indent=2, ensure_ascii=False), "stdout")
    return _terminal(data.get("text/plain", ""), "stdout")


def _terminal(text: str, stream: str) -> Markup:
    # A carriage return starts its line again, as progress bars rely on.
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n"))
    shown = Markup(ansi2html("\n".join(lines)))
    return Markup('<pre class="output {}">{}</pre>').format(stream, shown) if text.strip() else Markup()


def _latex(text: str) -> Markup:
    pieces = re.split(r"(?s)(\$\$.+?\$\$|\$.+?\$|\\\[.+?\\\]|\\\(.+?\\\))", text)
    if len(pieces) == 1:
        return markup.maths(text, display=True)
    return Markup().join(
        markup.maths(re.sub(r"^(\$\$?|\\[\[(])|(\$\$?|\\[\])])$", "", piece), display=piece[:2] in ("$$", "\\["))
        if index % 2
        else piece
        for index, piece in enumerate(pieces)
    )


def _figure_in(page: str) -> dict[str, Any] | None:
    """The figure that plotly's ``notebook`` renderer, or ``to_html``, put in a script."""
    calls = list(re.finditer(r'Plotly\.newPlot\(\s*"[^"]*",\s*(?=\[)', page))
    if not calls:
        return None
    decoder = json.JSONDecoder()
    try:
        traces, end = decoder.raw_decode(page, calls[-1].end())
        return {"data": traces, "layout": decoder.raw_decode(page, page.index("{", end))[0]}
    except ValueError:
        return None


def _figure(figure: Any, report: html.Report) -> Markup:
    try:
        # The SVG trace draws the same, prints sharply, and is in the small build.
        traces = [{**each, "type": "scatter"} if each.get("type") == "scattergl" else each for each in figure["data"]]
        kinds = [str(each.get("type", "scatter")) for each in traces]
        layout = dict(figure.get("layout", {}))
        layout["images"] = [each for each in layout.get("images", []) if str(each.get("source")).startswith("data:")]
    except (AttributeError, KeyError, TypeError, ValueError):
        return Markup('<p class="output omitted">This figure cannot be drawn: its saved data is damaged.</p>')
    if any(MAPS.fullmatch(kind) for kind in kinds):
        return Markup('<p class="output omitted">This map is not included, since it needs a network.</p>')
    if not all(CARTESIAN.fullmatch(kind) for kind in kinds) and not report.full_plotly:
        from plotly.offline import get_plotlyjs

        report.full_plotly = get_plotlyjs()
    stored = html.data({"data": traces, "layout": layout, "frames": figure.get("frames", [])})
    return Markup('<div class="output figure" data-rnnprof-figure>{}</div>').format(stored)
