"""Follows a padded batch from one outermost call to the next, as when a cell calls its layers one by one."""

import weakref
from typing import Any

from torch import Tensor

from ...rerun.axes import SequenceAxis

_MOST_FOLLOWED = 4096  # Outputs that a loop collects would otherwise be followed for ever.


class Lineage:
    """Which batch each tensor was computed from. It says nothing of axes, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[weakref.ref[Tensor], SequenceAxis]] = {}

    def __bool__(self) -> bool:
        return bool(self._origins)

    def of(self, tensor: Tensor) -> SequenceAxis | None:
        entry = self._origins.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def note(self, tensor: Tensor, axis: SequenceAxis) -> None:
        origins, key = self._origins, id(tensor)
        origins[key] = (weakref.ref(tensor, lambda _: origins.pop(key, None)), axis)
        if len(origins) > _MOST_FOLLOWED:
            origins.pop(next(iter(origins)), None)

    def follow(self, args: tuple[Any, ...], output: Any) -> None:
        """The output comes from the same batch as the inputs, if they come from only one."""
        if isinstance(output, Tensor):
            outputs: Any = (output,)
        elif isinstance(output, tuple | list) and output and isinstance(output[0], Tensor):
            outputs = output
        else:
            return
        found = None
        for arg in args:
            for item in arg if isinstance(arg, list | tuple) else (arg,):
                axis = self.of(item) if id(item) in self._origins else None
                if axis is not None:
                    if (
                        found is not None
                        and axis is not found
                        and sorted(axis.lengths or ()) != sorted(found.lengths or ())
                    ):
                        return
                    found = found or axis
        if found is not None:
            for tensor in outputs:
                # An in-place update of a running total or a weight does not make it part of the batch.
                if isinstance(tensor, Tensor) and tensor is not args[0]:
                    self.note(tensor, found)

    def clear(self) -> None:
        self._origins.clear()
