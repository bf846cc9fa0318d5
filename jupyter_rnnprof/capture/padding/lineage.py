"""Follows a model's outputs from one outermost call to the next, as when a cell calls its layers one by one."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...rules.work import Grid
from ...support import torch_internals

NO_CALL = -1
_MOST_FOLLOWED = 4096  # Outputs that a loop collects would otherwise be followed for ever.
_REPEATS = (torch.repeat_interleave, Tensor.repeat_interleave)
# These take a tensor's shape or type, and none of its values.
FRESH = frozenset(
    getattr(home, pattern.format(name))
    for home, pattern in ((torch, "{}_like"), (Tensor, "new_{}"))
    for name in ("empty", "zeros", "ones", "full")
)


class Lineage:
    """Which batch each tensor was computed from, and from which call's output. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[weakref.ref[Tensor], SequenceAxis | None, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._origins)

    def of(self, tensor: Tensor) -> SequenceAxis | None:
        entry = self._origins.get(id(tensor))
        return None if entry is None else entry[1]

    def call_of(self, tensor: Tensor) -> int:
        """The number of the latest outermost call that it descends from."""
        entry = self._origins.get(id(tensor))
        return NO_CALL if entry is None else entry[2]

    def note(self, tensor: Tensor, axis: SequenceAxis | None = None, call: int = NO_CALL) -> None:
        """What is left out stays as it was."""
        origins, key = self._origins, id(tensor)
        if (entry := origins.get(key)) is not None:
            origins[key] = (entry[0], axis or entry[1], max(call, entry[2]))
            return
        origins[key] = (weakref.ref(tensor, lambda _: origins.pop(key, None)), axis, call)
        if len(origins) > _MOST_FOLLOWED:
            origins.pop(next(iter(origins)), None)

    def follow(self, func: Any, args: tuple[Any, ...], output: Any) -> None:
        """The output comes from the same batch as the inputs, if they come from only one."""
        origins, batch, call, mixed = self._origins, None, NO_CALL, False
        for arg in args:
            for item in arg if isinstance(arg, list | tuple) else (arg,):
                if (entry := origins.get(id(item))) is not None:
                    _, axis, its_call = entry
                    call, batch = max(call, its_call), batch or axis
                    mixed = mixed or (axis is not batch and axis is not None and not _same_rows(axis, batch))
        batch, call = None if mixed else batch, NO_CALL if func in FRESH else call
        if batch is None and call == NO_CALL:
            return
        if func is Tensor.__setitem__ or (output is args[0] and isinstance(output, Tensor)):
            self._written(args[0], call)
        elif isinstance(output, Tensor):
            self.note(output, _repeated(batch, args[0], output) if batch and func in _REPEATS else batch, call)
        elif isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
            for tensor in output:
                if isinstance(tensor, Tensor) and tensor is not args[0]:
                    self.note(tensor, batch, call)

    def clear(self) -> None:
        self._origins.clear()

    def _written(self, target: Tensor, call: int) -> None:
        """An in-place update of a running total or a weight does not make it part of the batch."""
        if call > self.call_of(target):
            with torch_internals.functions_off():
                if not target.is_floating_point():
                    self.note(target, call=call)
                    self.note(torch_internals.base_of(target), call=call)


def _same_rows(one: SequenceAxis, other: SequenceAxis | None) -> bool:
    return other is not None and sorted(one.lengths or ()) == sorted(other.lengths or ())


def _repeated(batch: SequenceAxis, source: Tensor, output: Tensor) -> SequenceAxis:
    """As beam search repeats each row."""
    with torch_internals.functions_off():
        before, after = source.shape, output.shape
    if not batch.lengths or not before or before[0] != batch.rows or before[1:] != after[1:] or after[0] % batch.rows:
        return batch
    lengths = tuple(length for length in batch.lengths for _ in range(after[0] // batch.rows))
    return replace(batch, rows=len(lengths), lengths=lengths)


def through_strides(batch: SequenceAxis, convolutions: Iterable[Grid], output: Tensor) -> SequenceAxis:
    """The batch as it is in a call's output."""
    known = {batch.width: batch.lengths or ()}
    for grid in convolutions:
        for width, offset, stride in grid.strides if grid.count == batch.rows else ():
            if width in known:
                lengths = tuple(length and max(0, (length + offset) // stride) for length in known[width])
                known.setdefault((width + offset) // stride, lengths)
    width, shape = next(reversed(known)), () if output.is_nested else output.shape[1:]
    if width == batch.width or width not in shape or batch.width in shape or batch.documents or batch.inner:
        return batch
    return replace(batch, width=width, lengths=known[width])
