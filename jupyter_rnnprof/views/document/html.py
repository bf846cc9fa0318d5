"""Documents as HTML: one page that works offline, and the static summary that a notebook keeps."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from ... import __version__
from .assets import TEMPLATES, asset
from .blocks import Block, Code, Document, Row, Stack, Table, Text, Tiles
from .stored import Heading, read_heading, to_json

SUMMARY_ROWS = 18


def page(document: Document) -> str:
    """One self-contained page for one profile."""
    report = Report(document.title)
    return report.render(report.panel(to_json(document)), overview=False)


def summary(document: Document) -> str:
    """The findings, and the first section without its charts, in HTML that needs no script or style sheet."""
    first = document.sections[0].blocks if document.sections else ()
    html = TEMPLATES.get_template("summary.html").render(
        document=document, opening=_static(document.opening), blocks=_static(first), max_rows=SUMMARY_ROWS
    )
    # Notebooks store each line as a string of its own, and typeset whatever lies between dollar signs.
    return _encodable(re.sub(r">\s*\n\s*<", "><", html).replace("$", "<span>$</span>"))


class Report:
    """A page being put together: it collects the profiles for the overview, and the scripts that its parts need."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.headings: list[Heading] = []
        self.has_maths = False
        # The notebook's latest heading, which tells apart profiles of the same model.
        self.topic = ""
        # Another build of plotly.js, for a notebook's own figures that the viewer's build cannot draw.
        self.full_plotly = ""

    def panel(self, stored: Any) -> Markup:
        """The markup that shows a stored document, or says that it is damaged."""
        heading = read_heading(stored)
        self.headings.append(replace(heading, title=f"{self.topic} · {heading.title}") if self.topic else heading)
        shown = {key: part for key, part in stored.items() if key != "panel"} if isinstance(stored, dict) else None
        return Markup(
            TEMPLATES.get_template("panel.html").render(number=len(self.headings), heading=heading, data=data(shown))
        )

    def render(self, body: Markup, *, overview: bool = True, missing: Sequence[str] = ()) -> str:
        """The whole page, which lists what is ``missing``. Its policy lets only its scripts run, and nothing load."""
        sources = [self.full_plotly or asset("plotly.js"), *[asset("maths.js")] * self.has_maths, asset("report.js")]
        scripts = [re.sub(r"<(?=/script|!--)", r"\\x3C", each, flags=re.I).replace("\r\n", "\n") for each in sources]
        allowed = [f"'sha256-{base64.b64encode(hashlib.sha256(each.encode()).digest()).decode()}'" for each in scripts]
        if self.full_plotly:
            allowed.append("'unsafe-eval'")  # Its WebGL traces compile their own drawing code.
        html = TEMPLATES.get_template("page.html").render(
            title=self.title,
            version=__version__,
            headings=self.headings if overview else [],
            environments=_environments(self.headings),
            missing=missing,
            body=body,
            style=Markup(asset("report.css") + (asset("maths.css") if self.has_maths else "")),
            scripts=[Markup(each) for each in scripts],
            allowed_scripts=Markup(" ".join(allowed)),
        )
        return _encodable(html)


def data(item: Any) -> Markup:
    """JSON in a script element, which nothing inside it can close."""
    text = json.dumps(item, separators=(",", ":"))
    # A notebook may hold NaN, which is not JSON.
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), separators=(",", ":"))
    return Markup('<script type="application/json">{}</script>').format(Markup(text.replace("<", "\\u003c")))


def _environments(headings: Sequence[Heading]) -> dict[tuple[tuple[str, str], ...], list[int]]:
    """The numbers of the profiles that were taken in each environment."""
    found: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for number, heading in enumerate(headings, 1):
        if heading.environment:
            found.setdefault(heading.environment, []).append(number)
    return found


def _static(blocks: Sequence[Block]) -> list[tuple[str, Block]]:
    """Those that need no script, each with the name of its type."""
    return [
        (type(block).__name__.lower(), block.outline() if isinstance(block, Table) else block)
        for block in _unfolded(blocks)
        if isinstance(block, Tiles | Table | Code) or (isinstance(block, Text) and block.text)
    ]


def _unfolded(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Row | Stack):
            yield from _unfolded(block.blocks)
        else:
            yield block


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
