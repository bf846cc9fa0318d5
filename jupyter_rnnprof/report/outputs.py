"""A notebook's code and outputs as parts of a report.

An output comes in several forms, by MIME type. The richest one that works offline is shown. If none does but plain
text, a line says what is missing. That holds for every type, known here or not, and for data of any wrong shape.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from markupsafe import Markup
from nbconvert.filters.highlight import Highlight2HTML

from ..views.document.stored import MIME_TYPE
from . import figures, markup, tex, widgets
from .draft import CannotShow, Draft
from .terminal import printed

PLOTLY = "application/vnd.plotly.v1+json"
# The richest first. A name that ends with a slash stands for its whole family.
FORMS = (
    *(MIME_TYPE, PLOTLY, widgets.VIEW, "text/html", "text/markdown"),
    *("image/svg+xml", "image/png", "image/jpeg", "image/", "video/", "audio/", "text/latex", "application/json"),
)
_NAMES = {PLOTLY: "A figure", widgets.VIEW: "A widget", "application/pdf": "A PDF image"}
# Colab's hints about a value, which its plain text shows whole.
_HINTS = "application/vnd.google.colaboratory."
# The HTML that early ipywidgets put beside every widget.
_WIDGET_APOLOGY = "<p>Failed to display Jupyter Widget"


def code(source: str) -> Markup:
    """A cell's highlighted code."""
    # IPython's own lexer leaves the body of a cell magic plain.
    return Markup('<div class="input">{}</div>').format(Markup(Highlight2HTML(pygments_lexer="python")(source)))


class Outputs:
    """Shows the outputs of one notebook."""

    def __init__(self, notebook: Mapping[str, Any], draft: Draft) -> None:
        self._draft = draft
        self.widgets = widgets.Widgets(notebook, draft, self.show)

    def show(self, items: Sequence[Mapping[str, Any]]) -> Markup:
        """The markup of a cell's outputs, or of an ``Output`` widget's."""
        return Markup("\n").join(filter(None, self._parts(items)))

    def _parts(self, items: Sequence[Mapping[str, Any]]) -> Iterator[Markup]:
        for stream, group in itertools.groupby(items, lambda each: each["output_type"] == "stream" and each["name"]):
            if stream:
                yield printed("".join("".join(each["text"]) for each in group), stream)
                continue
            for item in group:
                if item["output_type"] == "error":
                    yield printed("\n".join(item["traceback"]) or f"{item['ename']}: {item['evalue']}", "stderr")
                else:
                    yield self._richest(item["data"], item.get("metadata", {}))

    def _richest(self, data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Markup:
        draft = self._draft
        known = dict.fromkeys(kind for form in FORMS for kind in data if form in (kind, kind.split("/")[0] + "/"))
        refusals = []
        for kind in known:
            try:
                with draft.attempt(_name(kind)):
                    shown = self._form(kind, data, metadata)
                if shown or kind == widgets.VIEW:
                    return shown
            except CannotShow as refusal:
                refusals.append(refusal)
        others = [kind for kind in data if kind not in known and not kind.startswith(("text/", _HINTS))]
        refusals += [_unknown(others)] if others else []
        # Beside a richer form that is empty, or a script, plain text is only an object's name.
        named_only = widgets.VIEW in data or "text/html" in data or "application/javascript" in data
        text = Markup() if named_only else printed("".join(data.get("text/plain", "")))
        if not (refusals or known or text):
            text = printed("\n".join("".join(data[kind]) for kind in data if kind.startswith("text/")))
        return text + (draft.omit(refusals[0].what, refusals[0].why) if refusals else "")

    def _form(self, kind: str, data: Mapping[str, Any], metadata: Mapping[str, Any]) -> Markup:
        content, draft = data[kind], self._draft
        if kind == MIME_TYPE:
            return widgets.panel(content, draft)
        if kind == PLOTLY:
            return figures.figure({**content, "data": content["data"]}, draft)
        if kind == widgets.VIEW:
            return self.widgets.show(content["model_id"])
        if kind == "application/json":
            return printed(json.dumps(content, indent=2, ensure_ascii=False))
        text = "".join(content)
        if kind.startswith("image/"):
            size = metadata[kind] if isinstance(metadata.get(kind), Mapping) else metadata
            return Markup('<div class="output"><img src="{}" alt="{}" width="{}"></div>').format(
                markup.data_uri(kind, text), "".join(data.get("text/plain", "Image")), size.get("width", "")
            )
        if kind == "text/latex":
            shown = tex.from_latex(text)
        elif kind == "text/markdown":
            shown = markup.from_markdown(text, draft)
        elif kind == "text/html":
            shown = markup.from_html("" if text.startswith(_WIDGET_APOLOGY) else text, draft, must_show=True)
        else:
            player = Markup('<{0} src="{1}"></{0}>').format(kind.split("/")[0], markup.data_uri(kind, text))
            shown = markup.from_html(player, draft)
        return shown and Markup('<div class="output prose">{}</div>').format(shown)


def _name(kind: str) -> str:
    return _NAMES.get(kind, f"An output of type {kind}")


def _unknown(kinds: Sequence[str]) -> CannotShow:
    names = " ".join(kinds)
    if any(word in names for word in ("javascript", "vega", "bokeh")):
        return CannotShow(markup.script_output(names), markup.NO_SCRIPTS)
    return CannotShow(_name(kinds[0]), "a report cannot draw it. Show it as PNG or SVG")
