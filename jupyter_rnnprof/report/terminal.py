"""Printed text as a terminal leaves it: in colour, with each redrawn line in its last state."""

import re

from markupsafe import Markup
from nbconvert.filters.ansi import ansi2html, strip_ansi

# Titles and hyperlinks, which ansi2html does not know.
_COMMAND = re.compile(r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")


def printed(text: str, stream: str = "stdout") -> Markup:
    """The markup of a stream's text, or none if it is blank."""
    shown = "\n".join(map(_last_state, _COMMAND.sub("", text).split("\n"))).rstrip("\n")
    if not strip_ansi(shown).strip():
        return Markup()
    return Markup('<pre class="output {}">{}</pre>').format(stream, Markup(ansi2html(shown)))


def _last_state(line: str) -> str:
    """A carriage return starts the line again, once something is written after it. A backspace takes one letter."""
    drawn = ""
    for attempt in reversed(line.split("\r")):
        drawn = attempt + drawn
        if strip_ansi(attempt).strip("\b"):
            break
    if "\b" not in drawn:
        return drawn
    letters: list[str] = []
    for letter in drawn.rstrip("\b"):
        if letter == "\b":
            del letters[-1:]
        else:
            letters.append(letter)
    return "".join(letters)
