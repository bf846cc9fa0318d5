"""Finds the parts of a batch that must be cut together for its width to change."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...rerun.axes import Rows, SequenceAxis
from ...results.loop import LengthsSource, PaddedGroup
from .fields import BatchField, best_source, error_of


def padded_groups(fields: list[BatchField], axes: Sequence[SequenceAxis]) -> tuple[PaddedGroup, ...]:
    """One for each of the model's sequences that is in the batch, the first first. None at all if one is in doubt."""
    tensors = [each for each in fields if each.shape]
    sequences: dict[tuple[LengthsSource, Rows], tuple[SequenceAxis, int]] = {}
    for axis in axes:
        found = best_source(fields, axis)
        width = _width(tensors, found[0], axis) if found and max(found[1]) >= max(axis.lengths or ()) else None
        if found and width:
            sequences.setdefault((_with_side(found[0], axis), found[1]), (axis, width))
        elif axis is axes[0] or any(width == axis.width for _, width in sequences.values()):
            return ()
    members: dict[LengthsSource, dict[str, int]] = {source: {} for source, _ in sequences}
    for each in tensors:
        fits = {
            source: (time, _ends_within(each, time, lengths), _is_of(each, axis))
            for (source, lengths), (axis, width) in sequences.items()
            if (time := _time_axis(each, len(lengths), width, source)) is not None
        }
        chosen = [source for source, (_, _, is_own) in fits.items() if is_own or len(fits) == 1]
        chosen = chosen or [source for source, (_, ends, _) in fits.items() if ends]
        if not fits:
            continue
        if len(chosen) != 1 or not each.can_assign:
            return ()
        time, ends, _ = fits[chosen[0]]
        # Without a tail, floats of two axes may be features that just happen to be as many.
        if ends is False or (ends is None and each.is_float and len(each.shape) == 2):
            return ()
        if each.shape[time:].count(each.shape[time]) > 1 and not (ends and each.is_float):  # As in a square mask.
            return ()
        members[chosen[0]][each.path] = time
    groups = (PaddedGroup(source, members[source], _counts(fields, lengths)) for source, lengths in sequences)
    return tuple(groups) if all(members.values()) else ()


def _with_side(source: LengthsSource, axis: SequenceAxis) -> LengthsSource:
    """A list of lengths does not tell on which side the padding is."""
    return replace(source, side=axis.side) if source.kind == "lengths" else source


def _width(tensors: list[BatchField], source: LengthsSource, axis: SequenceAxis) -> int | None:
    """In the batch, where it may be one more than the model saw, as for shifted targets."""
    if source.kind in ("mask", "padding"):
        return next((each.shape[source.axes[1]] for each in tensors if each.path == source.path), None)
    sizes = {size for each in tensors if len(each.shape) > 1 for size in each.shape}
    return next((w for w in (axis.width, axis.width + 1) if w in sizes), None) if source.kind == "lengths" else None


def _time_axis(field: BatchField, rows: int, width: int, source: LengthsSource) -> int | None:
    shape, last = field.shape, len(field.shape) - 1
    orders = [(0, 1), (1, 0), (0, last)] if last else []
    fitting = [axes for axes in orders if (shape[axes[0]], shape[axes[1]]) == (rows, width)]
    if len(fitting) > 1:  # The rows' tails tell which axis has the positions.
        tails = [one.axes for one, lengths in field.measurements if len(set(lengths)) > 2]
        fitting.sort(key=lambda axes: (field.path != source.path or axes != source.axes, axes not in tails))
    return fitting[0][1] if fitting else None


def fill_of(field: BatchField, time: int, lengths: Rows) -> float:
    """What it holds past these lengths; 0 if that is no one value."""
    return next(_fills(field, time, lengths), 0.0)


def _fills(field: BatchField, time: int, lengths: Rows) -> Iterator[float]:
    for one, ends in field.measurements:
        is_along = one.kind != "lengths" and one.axes[1] == time and len(ends) == len(lengths)
        if is_along and all(end <= length for end, length in zip(ends, lengths, strict=True)):
            yield one.fill


def _ends_within(field: BatchField, time: int, lengths: Rows) -> bool | None:
    """Whether its rows end where the sequence's do, or before. None if they show no end."""
    own = [n for one, n in field.measurements if one.kind != "lengths" and one.axes[1] == time]
    if next(_fills(field, time, lengths), None) is not None:
        return True
    width = field.shape[time]
    return False if any(2 * sum(end < width - 1 for end in ends) > len(ends) for ends in own) else None


def _is_of(field: BatchField, axis: SequenceAxis) -> bool:
    return any(error_of(lengths, axis) is not None for _, lengths in field.measurements)


def _counts(fields: list[BatchField], lengths: Rows) -> tuple[str, ...]:
    return tuple(each.path for each in fields for one, n in each.measurements if one.kind == "lengths" and n == lengths)
