"""Parsing JSON in pieces of bounded size, and finding the line on which a value stands."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TextIO

from ...support.errors import InputError
from .fields import quoted
from .tally import MAX_LINE_CHARS, check_bytes

MAX_OBJECT_CHARS = 128 * 2**20
MAX_OBJECT_PARTS = 3_000_000

_BLOCK_CHARS = 2**18
_GAP = re.compile(r"[\s,:]*")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Piece:
    """Some values of a file. ``path`` leads to them through ``text``, by position in each array or object."""

    values: list[Any]
    text: str
    lines_before: int = 0
    path: tuple[int, ...] = ()

    def line_of(self, index: int) -> int:
        place = 0
        for position in (*self.path, index):
            place = _after(_GAP, self.text, place)
            members = 2 * position + 1 if self.text[place] == "{" else position
            place += 1
            for _ in range(members):
                place = _DECODER.raw_decode(self.text, _after(_GAP, self.text, place))[1]
        return self.lines_before + self.text.count("\n", 0, _after(_GAP, self.text, place)) + 1


def pieces_of_lines(label: str, blocks: Iterator[str]) -> Iterator[Piece]:
    """JSON Lines, a block at a time, since one call of the parser for each line is several times slower."""
    before = 0
    for block in blocks:
        lines = block.split("\n")
        filled = [line for line in lines if line and not line.isspace()]
        try:
            values = json.loads(f"[{','.join(filled)}]")
        except ValueError:
            values = []
        if len(values) != len(filled):
            values = [parse(label, line, before + number) for number, line in enumerate(lines) if line.strip()]
        yield Piece(values, "[" + block, before)
        before += len(lines) - 1


def pieces_of_array(label: str, start: str, stream: TextIO) -> Iterator[Piece]:
    """The members of the array that a file holds, a block at a time."""
    opening = start.index("[")
    text, before, size = start[opening:], start.count("\n", 0, opening), len(start)
    while more := stream.read(max(_BLOCK_CHARS, len(text))):
        text += more
        size += len(more)
        check_bytes(label, size)
        if (found := _leading_members(text)) is not None:
            values, cut = found
            yield Piece(values, text, before)
            before += text.count("\n", 0, cut)
            text = "[" + text[cut + 1 :]
        elif len(text) > MAX_LINE_CHARS:
            _refuse_unparsed(label, text, before)
    yield Piece(parse(label, text, before), text, before)


def _refuse_unparsed(label: str, text: str, lines_before: int) -> None:
    """No member has ended in all this text: either it has a fault early on, or the member is too large."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos < len(text) // 2 and "Unterminated" not in error.msg:
            parse(label, text, lines_before)
    raise InputError(f"{label} has an item over the limit of {MAX_LINE_CHARS:,} characters. Flatten it.")


def _leading_members(text: str) -> tuple[list[Any], int] | None:
    """The whole members of an unfinished array, and the comma after them. Only a cut between members parses."""
    for ending in ("},", "],", ","):
        cut = len(text)
        for _ in range(3):
            cut = text.rfind(ending, 0, cut)
            if cut < 0:
                break
            try:
                return json.loads(text[: cut + len(ending) - 1] + "]"), cut + len(ending) - 1
            except ValueError:
                continue
    values, place, cut = [], 1, 0
    while True:
        try:
            value, end = _DECODER.raw_decode(text, _after(_SPACE, text, place))
        except ValueError:
            break
        end = _after(_SPACE, text, end)
        if text[end : end + 1] != ",":
            break
        values.append(value)
        cut, place = end, end + 1
    return (values, cut) if values else None


def whole_object(label: str, start: str, stream: TextIO) -> tuple[dict[str, Any], str]:
    """The one object that a file holds, and its text."""
    text = start + stream.read(MAX_OBJECT_CHARS)
    if len(text) > MAX_OBJECT_CHARS or text.count(":") + text.count("[") > MAX_OBJECT_PARTS:
        raise InputError(
            f"{label} is over the limit for one JSON object: {MAX_OBJECT_CHARS >> 20} MiB, and {MAX_OBJECT_PARTS:,} "
            "keys and arrays. Save it as a JSON array, JSON Lines or CSV."
        )

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(f"{label} has the key {quoted(key)} twice in one object. Remove or rename one.")
            found[key] = value
        return found

    # Equal numbers share one object, which is what keeps ten million of them in a small space.
    shared = lru_cache(2**16)
    return parse(label, text, object_pairs_hook=without_repeats, parse_int=shared(int), parse_float=shared(float)), text


def parse(label: str, text: str, lines_before: int = 0, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise InputError(f"{label}, line {line}: this is not valid JSON ({error.msg}). Correct it.") from None
    except ValueError:
        raise InputError(f"{label} holds a number with thousands of digits, which is no length. Remove it.") from None


def _after(pattern: re.Pattern[str], text: str, place: int) -> int:
    gap = pattern.match(text, place)
    return gap.end() if gap else place
