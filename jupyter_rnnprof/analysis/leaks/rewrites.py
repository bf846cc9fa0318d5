"""Changes to a re-run's calls: as if a longer row were in the batch, or as if its recurrent layers ran another way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...rerun.errors import CannotRerun
from ...results.batch import Side
from .causes import RECURRENT, hides_all
from .trace import Rewrite, Trace

Args = tuple[Any, ...]


def unchanged(name: str, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def unmasked(name: str, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Attention runs without any mask that hides every position."""
    if "attention" in name:
        args = tuple(None if isinstance(one, Tensor) and hides_all(one) else one for one in args)
        kwargs = {key: None if isinstance(one, Tensor) and hides_all(one) else one for key, one in kwargs.items()}
    return func(*args, **kwargs)


class FullWidth:
    """A model that cuts its batch to the longest row would drop the padding that, in a real batch, such a row keeps.

    ``widths`` has the width for each length. To ``run_dense`` is to pack the padding too.
    """

    def __init__(self, rows: int, widths: dict[int, int], run_dense: bool = False) -> None:
        self._rows, self._widths, self._run_dense = rows, widths, run_dense
        self._packs: dict[int, tuple[Tensor, int, Tensor]] = {}  # By the id of the batch sizes, which it keeps.
        self.changed = False

    def __call__(self, name: str, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        if name == "_pack_padded_sequence" and len(args[1]) == self._rows:
            x, lengths, batch_first = args
            width = x.size(1 if batch_first else 0)
            dense = self._run_dense and x.is_floating_point()
            data, sizes = func(x, torch.full_like(lengths, width) if dense else lengths, batch_first)
            self._packs[id(sizes)], self.changed = (sizes, width, lengths), self.changed or dense
            return data, sizes
        if name == "_pad_packed_sequence" and id(args[1]) in self._packs:
            _, width, lengths = self._packs[id(args[1])]
            self.changed |= width > args[4]
            return func(*args[:4], max(width, args[4]))[0], lengths.clone()
        output = func(*args, **kwargs)
        if name == "max" and len(args) == 1 and not kwargs and self._is_lengths(args[0]):
            self.changed = True
            return output.fill_(self._widths[int(output)])
        return output

    def _is_lengths(self, given: Tensor) -> bool:
        return given.shape == (self._rows,) and not given.is_floating_point() and int(given.max()) in self._widths


class RunPacked:
    """Each dense recurrent call reads only as many positions as it did in the ``plain`` run, and gives zeros after."""

    def __init__(self, plain: Trace, rows: int, side: Side, otherwise: Rewrite) -> None:
        shapes = (call.operands()[0].shape for call in plain.calls if call.name in RECURRENT)
        self._shapes, self._rows, self._side, self._otherwise = shapes, rows, side, otherwise

    def __call__(self, name: str, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        shape = next(self._shapes, None) if name in RECURRENT else None
        if shape is None or len(shape) != 3 or shape == args[0].shape:
            return self._otherwise(name, func, args, kwargs)
        x, time = args[0], 1 if args[-1] else 0
        if x.size(1 - time) != self._rows:
            raise CannotRerun("its recurrent layers do not run over the rows")
        padding, left = x.size(time) - shape[time], self._side == "left"
        output, *states = func(x.narrow(time, padding * left, shape[time]), *args[1:])
        ends = (padding, 0) if left else (0, padding)
        return functional.pad(output, (0, 0, *(0, 0) * (1 - time), *ends)), *states
