"""Finding the sequence length in the items of a data set, whatever their layout.

Every axis and number in an item is a candidate. A field named as a length wins, then a mask, then the one size that
varies from item to item. Candidates that disagree are an error, never a guess. So is a size that never varies, where
it may be padding or the number of features, and the length of a text that is only a file's name or an id.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import takewhile
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ...support.errors import InputError
from .cells import meanings, number_in
from .columns import PATH

MAX_ITEMS = 50_000_000
_MAX_DEPTH = 4
_MASKS = ("mask", "attention_mask", "input_mask")
_MEL_BANDS = (40, 64, 80, 128)
_ID = re.compile(r"[\w.:-]*\d")
_WAY_OUT = "Give a list of the lengths that you mean, one for each item."


class _Candidate(NamedTuple):
    kind: str  # "number", "mask" (its true steps), "size", "trimmed" (less the end's zeros), "text", "path" or "id"
    path: tuple[Any, ...]
    axis: int = 0
    left: bool = False  # The end that was trimmed.

    def __str__(self) -> str:
        return "item" + "".join(f"[{part!r}]" for part in self.path) + (f" axis {self.axis}" if self.axis else "")


def measure_items(items: Iterable[Any]) -> list[Any]:
    """One length for each item, not yet checked to be whole numbers."""
    seen: dict[_Candidate, list[Any]] = defaultdict(list)
    count, same_sizes, only_numerals = 0, True, True
    for count, item in enumerate(items, 1):
        if count > MAX_ITEMS:
            raise InputError(f"The data set has over {MAX_ITEMS:,} items, or no end. Give a part of it.")
        if count == 1 and _is_batch(item):
            raise InputError("The items are whole batches, not rows. Give their DataLoader, or the rows' lengths.")
        only_numerals = only_numerals and isinstance(item, str) and number_in(item) is not None
        found = list(_candidates(item, (), same_sizes))
        if not found:
            raise InputError(f"lengths, item {count - 1}: {str(item)[:40]!r} has no length. Correct it or remove it.")
        for candidate, value in found:
            seen[candidate].append(value)
            same_sizes = same_sizes and (candidate.kind != "size" or value == seen[candidate][0])
    if not count:
        return []
    if only_numerals:
        raise InputError("The items are numbers written as text. Convert them to integers.")
    return _decide({candidate: values for candidate, values in seen.items() if len(values) == count})


def _candidates(item: Any, path: tuple[Any, ...], trim: bool) -> Iterator[tuple[_Candidate, Any]]:
    if isinstance(item, str | bytes):
        yield _Candidate("text", path), len(item)
        if isinstance(item, str) and (name_like := PATH.fullmatch(item) or _ID.fullmatch(item)):
            yield _Candidate("id" if name_like.re is _ID else "path", path), 0
    elif isinstance(item, os.PathLike):
        yield _Candidate("path", path), 0
    elif isinstance(item, Number) or getattr(item, "shape", None) == ():
        value = item.item() if hasattr(item, "item") else item
        if not isinstance(value, bool):
            yield _Candidate("number", path), value
    elif (parts := _parts(item)) is not None:
        if len(path) < _MAX_DEPTH:
            for name, part in parts:
                yield from _candidates(part, (*path, name), trim)
    elif hasattr(item, "__len__"):
        for axis, size in enumerate(_shape(item)):
            yield _Candidate("size", path, axis), int(size)
        name = str(path[-1]).lower() if path else ""
        if (name in _MASKS or trim) and (steps := _nonzero_steps(item)) is not None:
            used = np.flatnonzero(steps)
            first, end = (int(used[0]), int(used[-1]) + 1) if used.size else (len(steps), 0)
            if name not in _MASKS:
                yield _Candidate("trimmed", path), end
                yield _Candidate("trimmed", path, left=True), len(steps) - first
            elif name != "mask":
                additive = not used.size or np.asarray(item).min() < 0
                yield _Candidate("mask", path), len(steps) - used.size if additive else used.size
            elif 0 < used.size == end:  # Any other plain mask may mark the padding, or the words to predict.
                yield _Candidate("mask", path), end


def _shape(sequence: Any) -> tuple[int, ...]:
    """Lists of equally long lists of real numbers are features, and have a second axis as an array would."""
    is_nested = isinstance(sequence, list) and all(isinstance(row, list) and row for row in sequence)
    if is_nested and len(set(map(len, sequence))) == 1 and isinstance(sequence[0][0], float):
        return len(sequence), len(sequence[0])
    return tuple(getattr(sequence, "shape", (len(sequence),)))


def _is_batch(item: Any) -> bool:
    """Whether it has a table of rows, and a length for each of them."""
    parts = _parts(item) or (enumerate(item) if isinstance(item, list) and len(item) <= 8 else ())
    arrays = [part for _, part in parts if getattr(part, "ndim", 0)]
    vectors = [part.tolist() for part in arrays if part.ndim == 1 and len(part) > 1]
    return any(
        type(sizes[0]) is int and min(sizes) > 0 and sorted((len(sizes), max(sizes))) == sorted(table.shape[:2])
        for sizes in vectors
        for table in arrays
        if table.ndim > 1 and max(sizes) > 1
    )


def _parts(item: Any) -> Iterable[tuple[Any, Any]] | None:
    """The fields of a record, or None for a sequence of steps."""
    if isinstance(item, Mapping):
        return item.items()
    if hasattr(item, "_asdict"):
        return list(item._asdict().items())
    if is_dataclass(item):
        return [(field.name, getattr(item, field.name)) for field in fields(item)]
    if isinstance(item, tuple | list) and 0 < len(item) <= 8:
        kinds = set(map(_kind, item))
        if isinstance(item[0], str) and "." in item[0] and PATH.fullmatch(item[0]):
            return enumerate(item)
        # A list of like things is a sequence; a tuple is one only if it holds plain steps or words.
        if len(kinds) > 1 or (isinstance(item, tuple) and not kinds <= {"step", "word"}):
            return enumerate(item)
    return None


def _kind(part: Any) -> Any:
    shape = getattr(part, "shape", None)
    if isinstance(part, Number) or shape == ():
        return "step"
    return "word" if isinstance(part, str) else (type(part), shape)


def _nonzero_steps(sequence: Any) -> Any:
    try:
        array = (sequence != 0).cpu().numpy() if hasattr(sequence, "detach") else np.asarray(sequence)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf" or not array.ndim:
        return None
    array = array[0] if array.ndim > 1 and array.shape[0] == 1 else array
    return array.astype(bool).any(axis=tuple(range(1, array.ndim)))


def _decide(seen: dict[_Candidate, list[Any]]) -> list[Any]:
    def of(kind: str) -> dict[_Candidate, list[Any]]:
        return {candidate: values for candidate, values in seen.items() if candidate.kind == kind}

    def varying(group: dict[_Candidate, list[Any]]) -> dict[_Candidate, list[Any]]:
        return {candidate: values for candidate, values in group.items() if len(set(values)) > 1}

    numbers, sizes = of("number"), of("size")
    names = {field: str(field.path[-1]) if field.path else "length" for field in numbers}
    certain = {field: values for field, values in numbers.items() if "the length" in meanings(names[field])}
    likely = {field: values for field, values in numbers.items() if "length" in meanings(names[field])}
    if group := certain or of("mask") or likely | varying(sizes):
        return _agreed(group, seen)
    if timed := [field for field in numbers if "time" in meanings(names[field])]:
        raise InputError(f"{timed[0]} is a duration. Multiply it by the positions in a second, round, and give those.")
    padded = varying(of("trimmed"))
    for trimmed in padded.values():
        if trimmed in numbers.values():
            return trimmed
    for field, trimmed in padded.items():
        width = max(values[0] for size, values in sizes.items() if size.path == field.path)
        if 2 * sum(length < width for length in trimmed) >= len(trimmed):
            raise InputError(
                f"{field} has the same size in every item and looks padded. Where is its length? {_WAY_OUT}"
            )
    _refuse_unclear_axes(sizes, varying(numbers))
    ids = {field.path for field in of("id")}
    texts = {field: values for field, values in of("text").items() if field.path not in ids}
    if not sizes and (of("path") or (ids and not texts)):
        raise InputError(f"{next(iter(of('path') or of('id')))} is a file's name or an id, not a sequence. {_WAY_OUT}")
    if group := {size: values for size, values in sizes.items() if size.axis == 0} or varying(texts) or texts:
        if len(group) == 1 and len(values := next(iter(group.values()))) > 1 and set(values) <= {1, 2} and sizes:
            raise InputError(f"Every item holds {values[0]} values, which may be lengths or a sequence. {_WAY_OUT}")
        return _agreed(group, seen)
    raise InputError(f"The items have no sequence or length in common. {_WAY_OUT}")


def _refuse_unclear_axes(sizes: dict[_Candidate, list[Any]], numbers: dict[_Candidate, list[Any]]) -> None:
    """Where all items have one shape, its first axis is the length only if nothing else could be."""
    for size, (first, *_) in sizes.items():
        shape = [values[0] for other, values in sizes.items() if other.path == size.path]
        if size.axis == 0 and (first < max(shape) or (first in _MEL_BANDS and len(shape) > 1)):
            raise InputError(f"{size} always has the shape {tuple(shape)}, and may be (features, frames). {_WAY_OUT}")
        for field, values in numbers.items():
            is_whole = all(isinstance(value, int) for value in values)
            if is_whole and min(values) > 1 and first / 2 < max(values) <= first:
                raise InputError(f"{size} always has the size {first}, and {field} may be its real length. {_WAY_OUT}")


def _agreed(group: dict[_Candidate, list[Any]], seen: dict[_Candidate, list[Any]]) -> list[Any]:
    """An input comes before its target, so a longer field before an array is a rival. A token has under 10 letters."""
    field, first = next(iter(group.items()))
    before = takewhile(lambda each: each.path != field.path, seen) if field.kind == "size" else ()
    units = {each: {"size": 1, "text": 10}.get(each.kind) for each in before if each._replace(kind="path") not in seen}
    group = {each: seen[each] for each, unit in units.items() if unit and sum(seen[each]) > unit * sum(first)} | group
    if any(values != first for values in group.values()):
        raise InputError(f"The items have several lengths that differ: {', '.join(map(str, group))}. {_WAY_OUT}")
    return first
