"""Lengths from JSON and JSON Lines: numbers, records, columns, or an object from id to length."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any, TextIO

from ...support.errors import ColumnError, InputError
from ..distribution import MAX_LENGTH, MAX_ROWS, Lengths
from .columns import ColumnKey, choose_columns, is_the_length, names_a_count, names_a_length
from .fields import BadField, WholeNumbers, is_plain_number
from .json_text import Piece, pieces_of_array, pieces_of_lines, whole_object
from .tables import blocks_of_lines
from .tally import SAMPLE_ROWS, LengthTally

MAX_DEPTH = 8


_OPENING = re.compile(r"\s*(\{\s*[\"'}]|\[\s*([\[\]{\"']|null|NaN|true|false|-?[0-9.eE+-]+\s*[,\]]|$))")
_COMMENTS = re.compile(r"(?:\s*+(?://|#|```).*+\n)*+")


def as_json(label: str, start: str) -> str | None:
    """The start of a file with its leading comments blanked, or None if JSON does not follow them."""
    comments = _COMMENTS.match(start)
    skipped = comments[0] if comments else ""
    if _OPENING.match(start, len(skipped)):
        return "\n" * skipped.count("\n") + start[len(skipped) :]
    for number, line in enumerate(start.split("\n", 10)[:10], 1):
        # Split at its commas, such a line would pass for a row of a table.
        if (
            _OPENING.match(line)
            and line.rstrip().endswith(("]", "}", "[", "{", ","))
            and not re.search(r"[\]}][\t;|]", line)
        ):
            raise InputError(f"{label}, line {number}: JSON starts here, after other text. Remove what is above it.")
    return None


def read_json(label: str, start: str, stream: TextIO, column: ColumnKey) -> Lengths:
    """Read JSON whose first characters, ``start``, have already been taken from ``stream``."""
    tally = LengthTally(label)
    try:
        if _is_lines(start):
            _read_members(
                pieces_of_lines(label, blocks_of_lines(label, start, stream, tally.check_size)), column, tally
            )
        elif start.lstrip().startswith("["):
            _read_members(pieces_of_array(label, start, stream), column, tally)
        else:
            _read_object(*whole_object(label, start, stream), (), column, tally)
    except RecursionError:
        raise _too_deep(label) from None
    return tally.result()


def _is_lines(start: str) -> bool:
    first, _, rest = start.lstrip().partition("\n")
    try:
        value = json.loads(first)
    except ValueError:
        return first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    is_record = isinstance(value, dict) and any(is_the_length(key) and _is_scalar(value[key]) for key in value)
    return is_record or bool(rest.strip())


def _read_members(
    pieces: Iterator[Piece], column: ColumnKey, tally: LengthTally, names: list[str] | None = None
) -> None:
    """Members are all numbers, all records, or all rows of a table."""
    first = next((piece for piece in pieces if piece.values), None)
    if first is None:
        return
    sample = first.values[:SAMPLE_ROWS]
    keys: list[Any] | None = None
    if isinstance(sample[0], dict):
        records = [_flat(record) for record in sample if isinstance(record, dict)]
        keys = list(dict.fromkeys(chain.from_iterable(records)))[:SAMPLE_ROWS]
        names = [".".join(key) for key in keys]
        rows = [[_spelled(record.get(key)) for key in keys] for record in records]
    elif isinstance(sample[0], list):
        keys = [(index,) for index in range(len(sample[0]))]
        rows = [[_spelled(cell) for cell in row] for row in sample if isinstance(row, list) and len(row) == len(keys)]
        if (
            len(rows) < len(sample)
            or not 0 < len(keys) <= SAMPLE_ROWS
            or any(isinstance(cell, list) for cell in sample[0])
        ):
            raise InputError(
                f"{tally.label}, line {first.line_of(0)}: these nested arrays are not the rows of a table. "
                "Save one flat array of lengths."
            )
    if keys is None:
        length_key = count_key = None
    else:
        choice = choose_columns(tally.label, names if len(names or ()) == len(keys) else None, rows, column)
        length_key, count_key = keys[choice.length], None if choice.count_column is None else keys[choice.count_column]
    for piece in chain([first], pieces):
        _extend(tally, tally.lengths, piece, length_key or ())
        if count_key is not None:
            _extend(tally, tally.counts, piece, count_key)


def _read_object(
    found: dict[str, Any], text: str, path: tuple[int, ...], column: ColumnKey, tally: LengthTally
) -> None:
    if len(path) >= MAX_DEPTH:
        raise _too_deep(tally.label)
    if not found:
        return
    if str(found.get("format")).startswith("rnnprof."):
        raise InputError(f"{tally.label} is a saved profile, not a file of lengths. Open it with rp.load().")
    names, values = list(found), list(found.values())
    inner = [index for index, value in enumerate(values) if not _is_scalar(value)]

    def piece(index: int) -> Piece:
        value = values[index]
        return Piece(list(value.values()) if isinstance(value, dict) else value, text, 0, (*path, index))

    # An array among the numbers of {"utt1": 12, "utt2": [7]} is a bad length, not the place of all the lengths.
    if not inner or (len(inner) < len(names) and all(re.search(r"\d", name) for name in names[:SAMPLE_ROWS])):
        _read_pairs(names, Piece(values, text, 0, path), column, tally)
    elif isinstance(found.get("data"), list) and isinstance(found.get("columns"), list):  # pandas' orient="split"
        _read_members(iter([piece(names.index("data"))]), column, tally, [str(name) for name in found["columns"]])
    elif isinstance(found.get("data"), list) and "schema" in found:  # pandas' orient="table"
        _read_members(iter([piece(names.index("data"))]), column, tally)
    elif _are_records(names, values, column):
        _read_members(iter([Piece(values, text, 0, path)]), column, tally)
    else:
        _read_columns({names[index]: (values[index], piece(index)) for index in inner[:SAMPLE_ROWS]}, column, tally)


def _read_columns(columns: dict[str, tuple[Any, Piece]], column: ColumnKey, tally: LengthTally) -> None:
    """Choose among the arrays and objects in an object, as among the columns of a table."""
    names, values, pieces = list(columns), *zip(*columns.values(), strict=True)
    cells = [[_spelled(cell) for cell in piece.values[:SAMPLE_ROWS]] for piece in pieces]
    rows = list(zip_longest(*cells, fillvalue=""))
    is_wrapper = len(names) == 1 and column != names[0] and not all(map(_is_scalar, pieces[0].values[:1]))
    here, further = (None, column) if is_wrapper or column in ("keys", "values") else (column, None)
    chosen, count_at = choose_columns(tally.label, names, rows, here)
    value, piece = values[chosen], pieces[chosen]
    if count_at is not None:
        _extend(tally, tally.lengths, piece, ())
        _extend(tally, tally.counts, pieces[count_at], ())
        if not tally.counts:
            raise InputError(f"{tally.label} has lengths but no counts. Give one count for each.")
    elif isinstance(value, list):
        _read_members(iter([piece]), further, tally)
    else:
        if further is None and all(map(_is_scalar, piece.values)):
            if len(values) > 1 and all(isinstance(other, dict) and other.keys() == value.keys() for other in values):
                further = "values"  # A column of a pandas table, by its index.
            elif names_a_count(names[chosen]) or "hist" in names[chosen].lower():
                further = "keys"
        _read_object(value, piece.text, piece.path, further, tally)


def _are_records(names: list[str], values: list[Any], column: ColumnKey) -> bool:
    """Whether an object maps ids to records, and not column names to columns."""
    if column in names or any(map(is_the_length, names[:SAMPLE_ROWS])) or not all(isinstance(v, dict) for v in values):
        return False
    return any(_is_scalar(cell) and (key == column or names_a_length(key)) for key, cell in values[0].items())


def _read_pairs(keys: list[str], piece: Piece, column: ColumnKey, tally: LengthTally) -> None:
    """``{"utt1": 12}`` gives lengths by id, but ``{"12": 3}`` may be a histogram."""
    if column not in (None, "keys", "values"):
        raise ColumnError(f"{tally.label} is one object of numbers.", 'Give column="keys" or column="values", or none.')
    if column is None and all(map(is_plain_number, keys[:SAMPLE_ROWS])):
        is_index = keys == [str(index) for index in range(len(keys))] and 0 not in piece.values
        if not is_index:
            raise ColumnError(
                f"{tally.label} is ambiguous: its keys are numbers.",
                'Give column="keys" if it maps each length to a count, or column="values" if it maps ids to lengths.',
            )
    if column == "keys":
        _extend(tally, tally.lengths, Piece(keys, piece.text, 0, piece.path), ())
    _extend(tally, tally.counts if column == "keys" else tally.lengths, piece, ())


def _extend(tally: LengthTally, target: "array[int]", piece: Piece, key: tuple[Any, ...]) -> None:
    numbers = WholeNumbers() if target is tally.lengths else WholeNumbers("count", MAX_ROWS)
    cells: Any = piece.values
    for part in key:
        try:
            cells = [cell[part] for cell in cells if not isinstance(cell, str)]
        except (LookupError, TypeError):
            cells = []
        if len(cells) != len(piece.values):
            cells = [_looked_up(value, key) for value in piece.values]
            break
    kinds = set(map(type, cells))
    if kinds == {int} and min(cells) >= 0 and max(cells) <= MAX_LENGTH:
        target.extend(cells)
    else:
        spelled: Iterable[str] = map(repr if kinds <= {int, float} else _spelled, cells)
        before = len(target)
        try:
            for cell in spelled:
                target.append(numbers[cell])
        except BadField as fault:
            raise fault.at(f"{tally.label}, line {piece.line_of(len(target) - before)}") from None
    tally.check_size()


def _looked_up(value: Any, key: tuple[Any, ...]) -> Any:
    for part in key:
        if isinstance(value, dict):
            value = value.get(part)
        else:
            value = value[part] if isinstance(value, list) and isinstance(part, int) and part < len(value) else None
    return value


def _flat(record: dict[str, Any], path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The fields of a record and of the records in it, which ``column=`` names as ``audio.frames``."""
    fields = {}
    for name, value in record.items():
        if isinstance(value, dict) and len(path) + 1 < MAX_DEPTH:
            fields.update(_flat(value, (*path, name)))
        else:
            fields[(*path, name)] = value
    return fields


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _spelled(value: Any) -> str:
    if not _is_scalar(value):
        return "[…]" if isinstance(value, list) else "{…}"
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _too_deep(label: str) -> InputError:
    return InputError(f"{label} is nested too deeply: the limit for lengths is {MAX_DEPTH} levels. Flatten it.")
