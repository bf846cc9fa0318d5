"""Reading one cell of a length file as a number."""

import re
import unicodedata
from typing import Any

from ...support.errors import ColumnError, InputError
from ..distribution import MAX_LENGTH, fault_of

_PLAIN = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([,' ’_])[0-9]{3}(?:\1[0-9]{3})*(?:\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_MISSING = re.compile(r"|-+|\?+|—|–|\.|n/?a|<na>|-?nan|null|none|nil|-?inf(inity)?|true|false|#[a-z/0]+[!?]|#n/a")
_LONGEST_NUMBER = 400
_REMEMBERED = 200_000


class BadField(Exception):
    """A cell that holds no length. Whoever catches it knows the file and the line."""

    def at(self, place: str) -> InputError:
        """The error for the user. A second argument is a way out through another column."""
        cause, *way_out = self.args
        return ColumnError(f"{place}: {cause}", *way_out) if way_out else InputError(f"{place}: {cause}")


def tidy(cell: str) -> str:
    """A cell without the spaces, quotes and invisible marks around it."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")
    return text.strip().strip("\ufeff\u200b\u200e\u200f\x1a\"' ")


def is_plain_number(cell: str) -> bool:
    return len(cell) <= _LONGEST_NUMBER and _PLAIN.fullmatch(tidy(cell)) is not None


def is_missing(cell: str) -> bool:
    """Whether this is one of the ways in which programs write an absent value."""
    return _MISSING.fullmatch(tidy(cell).lower()) is not None


def number_in(cell: str) -> float | None:
    """The number that a cell spells, as 12, 12.0, 1.2e1, 12,0 or 1,200, or None."""
    text = tidy(cell)
    if len(text) > _LONGEST_NUMBER:
        return None
    if _PLAIN.fullmatch(text):
        return float(text)
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], ""))
    return float(text.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text) else None


class WholeNumbers(dict[Any, int]):
    """Looks up a cell's whole number, or raises ``BadField``. Lengths repeat, so each spelling is parsed once."""

    def __init__(self, noun: str = "length", limit: int = MAX_LENGTH, unknown_locale: bool = False) -> None:
        self._noun, self._limit, self._unknown_locale = noun, limit, unknown_locale

    def __missing__(self, cell: str) -> int:
        text = tidy(cell)
        number = number_in(text)
        if not text:
            raise BadField(f"the {self._noun} is missing. Fill it in, or remove the row.")
        if number is None:
            raise BadField(
                f"{quoted(text)} is not a {self._noun}.", "Remove the row, or choose another column with column=."
            )
        if self._unknown_locale and _EITHER.fullmatch(text):
            raise BadField(
                f"{quoted(text)} is ambiguous: its mark may be for thousands or decimals. Write digits only."
            )
        if fault := fault_of(number, self._limit):
            raise BadField(
                f"the {self._noun} {quoted(text)} is {fault}. Give a whole number from 0 to {self._limit:,}."
            )
        if len(self) < _REMEMBERED:
            self[cell] = int(number)
        return int(number)


def quoted(text: str) -> str:
    """A user's text for a one-line message: short, and with nothing that a terminal would obey."""
    shown = text if len(text) <= 40 else text[:39] + "…"
    return '"' + "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown) + '"'
