"""The columns of JSON and JSON Lines: numbers, records, rows, an object of columns, or an object from id to any."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice, repeat
from typing import Any

from ...support.errors import ColumnError
from .cells import SAMPLE_ROWS, DataColumn, meanings

MAX_OBJECT_CHARS, MAX_OBJECT_PARTS, MAX_DEPTH = 128 * 2**20, 3_000_000, 8
STREAMED_CHARS = 16 * 2**20  # A larger array is never held whole.


def json_columns(blocks: Callable[[], Iterator[str]], key: str | None) -> Iterable[DataColumn]:
    """``blocks`` gives the text from its start, in pieces that end with a line unless it is very long."""

    def line(row: int) -> str:
        lines = enumerate(chain.from_iterable(block.removesuffix("\n").split("\n") for block in blocks()), 1)
        return f"line {next(islice((number for number, text in lines if text.strip()), row, None))}"

    text, start = "", next(blocks()).lstrip()
    if "\n" in start and re.match(r".*[\]}]\s*\n\s*[\[{]", start):
        return _of_members(DataColumn(None, lambda: chain.from_iterable(_lines(blocks())), place=line))
    for block in blocks():
        text += block
        if start[0] == "[" and len(text) > STREAMED_CHARS:
            return _of_members(DataColumn(None, lambda: chain.from_iterable(_streamed(blocks()))))
        if len(text) > MAX_OBJECT_CHARS:
            break
    if start[0] == "{" and (len(text) > MAX_OBJECT_CHARS or sum(map(text.count, ":[")) > MAX_OBJECT_PARTS):
        limit = f"{MAX_OBJECT_CHARS >> 20} MiB, and {MAX_OBJECT_PARTS:,} keys and arrays"
        raise ColumnError(f"it is over the limit for one JSON object: {limit}.", "Save it as JSON Lines or CSV.")
    # Equal numbers share one object, which is what keeps ten million of them in a small space.
    shared = lru_cache(2**16)
    return _of_value(_parsed(text, 0, object_pairs_hook=_object, parse_int=shared(int), parse_float=shared(float)), key)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ColumnError("a key stands twice in one object.", "Remove or rename one.")
    return found


def _parsed(text: str, lines_before: int, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"line {lines_before + error.lineno}"
        raise ColumnError(f"this is not valid JSON ({error.msg}).", "Correct it.", place) from None


def _lines(blocks: Iterator[str], before: int = 0) -> Iterator[list[Any]]:
    """A block of lines is parsed as one array, since a call of the parser for each is several times slower."""
    for block in blocks:
        try:
            yield json.loads("[" + block.strip().replace("\n", ",") + "]")
        except ValueError:
            yield [_parsed(line, at) for at, line in enumerate(block.split("\n"), before) if line.strip()]
        before += block.count("\n")


def _streamed(blocks: Iterator[str]) -> Iterator[list[Any]]:
    import ijson

    # Python writes these, which are not JSON. Text is not read, so a change inside it does no harm.
    blocks = (block.replace("NaN", "null") if "N" in block else block for block in blocks)
    blocks = (block.replace("Infinity", "1e300") if "I" in block else block for block in blocks)
    pieces = (block[at : at + 2**13].encode() for block in blocks for at in range(0, len(block), 2**13))
    try:
        items = ijson.items(ijson.from_iter(pieces), "item", use_float=True)
        yield from iter(lambda: [*islice(items, 256)], [])
    except ijson.JSONError as error:
        raise ColumnError(f"soon after, it is not valid JSON ({str(error).splitlines()[0]}).", "Correct it.") from None


def _of_value(value: Any, key: str | None, name: str | None = None, group: str = "") -> Iterable[DataColumn]:
    def is_record(fields: Any) -> bool:
        named = [each for each in fields if each == key or meanings(each) & {"length", "time", "frames"}]
        if (
            not named
            and 2 * sum(bool(meanings(each) - {"index"}) and each != "0" for each in fields) >= len(fields) > 1
        ):
            return not any(isinstance(each, list | dict) for each in fields.values())
        return bool(named) and not any(isinstance(fields[each], list | dict) or each[-1].isdigit() for each in named)

    if isinstance(value, list):  # A bare array of numbers is the column, whichever is asked for.
        return _of_members(
            DataColumn(name or (key if value and isinstance(value[0], int | float) else None), lambda: value, group)
        )
    if str(value.get("format")).startswith("rnnprof."):
        raise ColumnError("it is a saved profile, not a file of lengths.", "Open it with rp.load().")
    if isinstance(value.get("data"), list) and ("columns" in value or "schema" in value):  # pandas' split and table.
        return _of_members(DataColumn(name, lambda: value["data"], group), value.get("columns"))
    first = dict(islice(value.items(), SAMPLE_ROWS))
    inner = {field: each for field, each in first.items() if isinstance(each, list | dict)}
    is_row = any(each in ("id", key) or "the length" in meanings(each) for each in first.keys() - inner)
    is_row = is_row or not any(isinstance(each, list) for each in inner.values())
    if not name and is_row and (is_record(first) or "tracks" in first):  # JSON Lines with one line.
        return _of_members(DataColumn(None, lambda: [value]))
    member = next(iter(first.values()), None)
    has_records = isinstance(member, dict) and (is_record(member) or _are_ids(first) > _are_ids(member))
    has_rows = key not in first and (has_records or (name and all(map(str.isdigit, first))))
    # An array among the numbers of {"utt1": 12, "utt2": [7]} is a bad length, not the place of all the lengths.
    if not inner or has_rows or (len(inner) < len(first) and _are_ids(first)):
        keys = DataColumn(None, value.keys)
        members = DataColumn(name, value.values, group, lambda at: f"key {[*value][at]!r:.40}", keys=keys)
        return _of_members(members, nested=bool(name))
    if group.count(".") > MAX_DEPTH:
        raise RecursionError
    return chain(*(_of_value(each, key, field, f"{group}{name}." if name else group) for field, each in inner.items()))


def _are_ids(keys: Iterable[str]) -> bool:
    return all(re.search(r"\d", key) for key in keys)


def _of_members(members: DataColumn, names: Any = None, nested: bool = False) -> Iterator[DataColumn]:
    """The column itself if it holds plain values, or else one for each field of its records or rows."""
    fields: list[Any] = [field for each in members.first if isinstance(each, dict) for field in each]
    if len(fields) > len(members.numbers) and members.group.count(".") < MAX_DEPTH:
        names = fields = [*dict.fromkeys("duration" if field == "tracks" else field for field in fields)]
    elif len(members.sizes) == 1 and not nested:
        fields = [*range(max(members.sizes))]
    else:
        yield members
        return
    group = f"{members.group}{members.name}." if members.name else members.group
    sampled = [each if isinstance(each, list if fields[:1] == [0] else dict) else {} for each in members.first]
    for at, field in enumerate(fields[:SAMPLE_ROWS]):
        name, sample = str(names[at]) if names else None, [*_field(field, lambda: sampled)]
        column = DataColumn(name, partial(_field, field, members.cells), group, members.place, sample)
        yield from _of_members(column, nested=True)


def _field(field: str | int, members: Callable[[], Iterable[Any]]) -> Iterable[Any]:
    if isinstance(field, int):
        return (each[field] if isinstance(each, list) and field < len(each) else None for each in members())
    if field == "duration":
        return map(_duration, members())
    return map(dict.get, members(), repeat(field))  # Anything but a record raises a TypeError.


def _duration(cut: Any) -> Any:
    """lhotse stores none for a MixedCut, which ends when the last of its audible tracks does."""
    try:
        if "duration" in cut:
            return cut["duration"]
        tracks = [each for each in cut["tracks"] if not each.get("mute")]
        return max(float(each.get("offset", 0)) + float(_duration(each["cut"])) for each in tracks)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
