"""Finds TeX in text, and marks it for ``report/maths.ts`` to typeset in the page."""

import re

from markupsafe import Markup

_DELIMITED = (
    r"\$\$(?P<display>.+?)\$\$|\\\[(?P<display_>.+?)\\\]|\\\((?P<inline>.+?)\\\)"
    r"|(?P<display__>\\begin\{(?P<name>[a-zA-Z]+\*?)\}.*?\\end\{(?P=name)\})|(?P<inline_>\\(?:eq)?ref\{[^{}]*\})"
)
_IN_LATEX = re.compile(_DELIMITED + r"|(?<!\\)\$(?P<inline__>.+?)(?<!\\)\$", re.S)
# Elsewhere a dollar sign may be money, so what lies between two must look like TeX.
_IN_PROSE = re.compile(
    _DELIMITED + r"|\$(?P<inline__>[a-zA-Z]|(?=[^$]*[\\^_=])[^\s$][^$]*(?<!\s)|(?=[^$]*\\[a-zA-Z])[^$]+)\$(?!\d)", re.S
)


def maths(tex: str, *, display: bool) -> Markup:
    """TeX for the page to typeset."""
    return Markup('<span class="rp-maths{}">{}</span>').format(" rp-display" if display else "", tex)


def in_prose(text: str) -> Markup | None:
    """Text with its TeX marked, or ``None`` if it has none."""
    return _marked(text, _IN_PROSE)


def from_latex(text: str) -> Markup:
    """A ``text/latex`` output. One with no delimiters is all mathematics."""
    return _marked(text, _IN_LATEX) or maths(text, display=True)


def _marked(text: str, pattern: re.Pattern[str]) -> Markup | None:
    pieces: list[str] = []
    end = 0
    for found in pattern.finditer(text):
        group = str(found.lastgroup)
        pieces += [text[end : found.start()], maths(found[group], display=group.startswith("display"))]
        end = found.end()
    return Markup().join([*pieces, text[end:]]) if pieces else None
