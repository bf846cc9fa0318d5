"""Lines of code with the variables that they use, and how they are put together."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from ...results.loop import CELL, Variable
from ...support.formatting import listed

RP = "import jupyter_rnnprof as rp"
TORCH = "import torch"
# Hooks are defined inside this too: a model cannot be pickled once its hooks have been defined anew.
ONCE = 'if not hasattr({}, "{}"):  # so that running this again changes nothing'
_LINE = 100


class CannotApply(Exception):
    """The change would raise, or cannot be made in this cell."""


@dataclass(frozen=True)
class Snippet:
    code: str
    uses: tuple[Variable | None, ...] = ()
    imports: tuple[str, ...] = ()
    place: str | None = None  # A sentence that says where it goes, if its variables do not tell.


def require(is_possible: object) -> None:
    if not is_possible:
        raise CannotApply


def lines(*parts: str | None) -> str:
    """Parts that are None are left out."""
    return "\n".join(part for part in parts if part is not None)


def block(header: str, *body: str | None) -> str:
    return f"{header}\n{textwrap.indent(lines(*body), '    ')}"


def call(function: str, *arguments: str | None) -> str:
    """On one line if it fits."""
    given = [argument for argument in arguments if argument]
    if len(short := f"{function}({', '.join(given)})") <= _LINE:
        return short
    return lines(block(f"{function}(", *(f"{argument}," for argument in given)), ")")


def comment(sentences: str) -> str:
    return textwrap.fill(sentences, _LINE, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)


def in_reruns(*hooks: str) -> str:
    return " = ".join([*(f"{hook}.in_reruns" for hook in hooks), "True  # for the next profile"])


def inside(function: str) -> str:
    return "the profiled code" if function == CELL else f"{function}()"


def joined(pieces: Iterable[Snippet]) -> str:
    """Those for one place stand together, under one comment and one set of imports. Those for a new cell come last."""
    pieces = list(pieces)
    made = dict.fromkeys(
        one for piece in pieces if not piece.place for one in piece.uses if one and one.made_in is not None
    )
    groups: dict[str | None, list[Snippet]] = {}
    for piece in pieces:
        groups.setdefault(piece.place or _place_of(piece, list(made)), []).append(piece)
    if None in groups and len(groups) > 1:
        groups["Run the rest in a new cell:"] = groups.pop(None)
    return "\n\n".join(_group(place, group) for place, group in groups.items())


def _place_of(piece: Snippet, made: list[Variable]) -> str | None:
    """``made`` are the variables of all the pieces that a new cell cannot reach, or would change in vain."""
    own = [one for one in made if one in piece.uses] or made
    if not own:
        return None
    function = next((one.made_in for one in own if one.made_in), CELL)
    names = [one.path for one in made if one.made_in == function]
    if function == CELL:
        return f"Put this in the profiled code, just after the part that makes {listed(names)}:"
    return f"Put this in {function}(), before the model runs and where it already has {listed(names)}:"


def _group(place: str | None, pieces: list[Snippet]) -> str:
    imports = {line for piece in pieces for line in piece.imports}
    head = lines(*sorted(imports, key=lambda line: (line.startswith("from"), line)))
    body = "\n\n".join(filter(None, [head, *(piece.code for piece in pieces)]))
    return lines(comment(place), body or None) if place else body
