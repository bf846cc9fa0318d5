"""How much the padding changed a pooling over positions in the cell."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...results.leak import Cause
from ..hooks.state import Args, Kwargs
from ..padding.runs import real_positions
from .maps import PositionMap, argument

POOLS = {"mean": Cause.MEAN, "sum": Cause.MEAN, "max": Cause.MAX, "amax": Cause.MAX, "softmax": Cause.SOFTMAX}
_MOST_ELEMENTS = 1 << 24  # They are copied.


def time_axis(found: PositionMap) -> int | None:
    """Only where the padding of every row is known for certain."""
    output, places = found.output, found.places
    if not (found.whole and output.certain and output.placed and output.sequences[0].lengths):
        return None
    along = (axis for axis, size in enumerate(places.shape) if size == output.width and places.stride(axis) == 1)
    return next(along, None)


def as_reduction(name: str, args: Args, kwargs: Kwargs, output: Tensor) -> tuple[str, Any]:
    """The name and the ``dim`` of the reduction that a call comes to, as a pooling layer over the whole width does."""
    if not name.endswith(("avg_pool1d", "max_pool1d")):
        return name, argument(args, kwargs, 2 if "norm" in name else 1, "dim")
    width = args[0].size(-1)
    whole = "adaptive" in name or argument(args, kwargs, 1, "kernel_size") in (width, (width,), [width])
    return ("mean" if "avg" in name else "max") if whole and output.size(-1) == 1 else name, -1


def column_of(index: Any, time: int, dims: int) -> tuple[int, tuple[Any, ...]] | None:
    """The one column that an index picks in all rows, and the same index with every column."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if (dots := next((place for place, part in enumerate(parts) if part is ...), None)) is not None:
        parts[dots : dots + 1] = [slice(None)] * (dims + 1 - len(parts))
    if len(parts) <= time or type(column := parts[time]) is not int:
        return None
    parts[time] = slice(None)
    return (column, tuple(parts)) if all(isinstance(part, slice) for part in parts) else None


def pooling_change(name: str, tensor: Tensor, found: PositionMap, time: int) -> list[Tensor] | None:
    """Against the same pooling of the real positions, relative to the largest value. Any other name picks a column.

    With it comes the part of the change that no rescaling of the rows can undo.
    """
    if found.mask is not None and name != "mean":
        return None
    sequence, values = found.output.sequences[0], tensor.detach()
    if min(sequence.lengths or (0,)) == 0 or (name in POOLS and values.numel() > _MOST_ELEMENTS):
        return None
    table = torch.from_numpy(np.ascontiguousarray(real_positions(sequence)).ravel())
    real = table.to(values.device, non_blocking=not values.is_cpu)[found.places.maximum(~found.places)]
    lengths, rescaled = real.sum(time, keepdim=True), None
    if name in ("max", "amax"):
        pooled, alone = values.amax(time).float(), values.masked_fill(~real, -torch.inf).amax(time).float()
    elif name == "softmax":
        alone = rescaled = values.float().masked_fill(~real, -torch.inf).softmax(time)
        pooled = values.float().softmax(time) * real
    elif name in POOLS:
        pooled, alone = (one.sum(time, True, dtype=torch.float32) for one in (values, values.masked_fill(~real, 0)))
        if name == "mean":
            pooled, alone, rescaled = pooled / sequence.width, alone / lengths, pooled / lengths
    else:
        column, own = (0, sequence.width - lengths) if sequence.side == "left" else (-1, lengths - 1)
        pooled, alone = values.narrow(time, column, 1).float(), values.take_along_dim(own, time).float()
    largest, known = alone.abs().max(), found.mask is None or found.mask
    return [(one - alone).abs().max() / largest * known for one in (pooled, pooled if rescaled is None else rescaled)]
