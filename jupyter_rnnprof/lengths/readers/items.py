"""Finding the sequence length in the items of a data set, whatever their layout.

Every axis and number in an item is a candidate. A field named as a length wins, then a mask, then the one size that
varies from item to item. Candidates that disagree are an error, never a guess.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ...support.errors import InputError
from .columns import is_the_length, names_a_length
from .fields import number_in

MAX_ITEMS = 50_000_000
_MAX_DEPTH = 4
_MASKS = ("mask", "attention_mask", "input_mask")
_WAY_OUT = "Give a list of the lengths that you mean, one for each item."


class _Candidate(NamedTuple):
    kind: str  # "number", "mask" (its true steps), "size", "text", or "trimmed" (a size less the zeros at one end)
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
    elif isinstance(item, Number) or getattr(item, "shape", None) == ():
        value = item.item() if hasattr(item, "item") else item
        if not isinstance(value, bool):
            yield _Candidate("number", path), value
    elif (parts := _parts(item)) is not None:
        if len(path) < _MAX_DEPTH:
            for name, part in parts:
                yield from _candidates(part, (*path, name), trim)
    elif hasattr(item, "__len__"):
        for axis, size in enumerate(getattr(item, "shape", (len(item),))):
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
    certain = {field: values for field, values in numbers.items() if is_the_length(names[field])}
    likely = {field: values for field, values in numbers.items() if names_a_length(names[field])}
    if group := certain or of("mask") or likely | varying(sizes):
        return _agreed(group)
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
    if group := {size: values for size, values in sizes.items() if size.axis == 0} or varying(of("text")) or of("text"):
        if len(group) == 1 and len(values := next(iter(group.values()))) > 1 and set(values) <= {1, 2} and sizes:
            raise InputError(f"Every item holds {values[0]} values, which may be lengths or a sequence. {_WAY_OUT}")
        return _agreed(group)
    raise InputError(f"The items have no sequence or length in common. {_WAY_OUT}")


def _agreed(group: dict[_Candidate, list[Any]]) -> list[Any]:
    first, *others = group.values()
    if any(values != first for values in others):
        raise InputError(f"The items have several lengths that differ: {', '.join(map(str, group))}. {_WAY_OUT}")
    return first
