"""Reads lengths off a table of which positions are padding."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...rerun.axes import Rows, SequenceAxis
from ...results.batch import Side
from ...support import torch_internals
from .claims import Leaf

Booleans = NDArray[np.bool_]
Counts = NDArray[np.int64]


_NUMBERS = {
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
}
_NUMBERS |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def can_read(tensor: Tensor) -> bool:
    """Whether its values may be looked at for lengths. torch has few kernels for the other types."""
    return tensor.dtype in _NUMBERS and torch_internals.is_readable(tensor)


def array_of(leaf: Leaf) -> NDArray[Any]:
    if leaf.array is None:
        tensor: Tensor = leaf.value if leaf.host is None else leaf.host
        leaf.array = (tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    array: NDArray[Any] = leaf.array
    return array


def trailing(flags: Booleans) -> Counts:
    """For each row, how many of its last entries are set."""
    runs: Counts = np.where(flags.all(axis=1), flags.shape[1], flags[:, ::-1].argmin(axis=1))
    return runs


def one_sided(is_pad: Booleans) -> tuple[Rows, Side] | None:
    """The lengths, if every row has all of its padding at the same end."""
    before, after = is_pad[:, :-1], is_pad[:, 1:]
    side: Side = "left" if np.count_nonzero(before > after) else "right"
    if side == "left" and np.count_nonzero(before < after):
        return None
    return tuple((is_pad.shape[1] - np.add.reduce(is_pad, axis=1)).tolist()), side


def real_positions(axis: SequenceAxis) -> Booleans:
    """For each row and position, whether it is real. All are if the lengths are unknown."""
    real: Booleans = np.arange(axis.width) < np.array(axis.lengths or (axis.width,) * axis.rows)[:, None]
    return real[:, ::-1] if axis.side == "left" else real


def inner_runs(is_pad: Booleans, shared: Booleans) -> Counts:
    """Each row's padding before a later part, such as an end token or an answer, or after an earlier one.

    Such runs end, or begin, at one position in all rows. ``shared`` says where all rows hold the same token.
    """
    inside = is_pad & np.logical_or.accumulate(~is_pad, axis=1) & np.logical_or.accumulate(~is_pad[:, ::-1], 1)[:, ::-1]
    best, places = np.zeros(len(is_pad), np.int64), np.arange(is_pad.shape[1])
    for flags, same in ((inside, shared), (inside[:, ::-1], shared[::-1])) if inside.any() else ():
        so_far = places - np.maximum.accumulate(np.where(flags, -1, places), axis=1)
        ending = so_far[:, :-1] * ~flags[:, 1:]
        runs = ending[:, place := int(ending.sum(axis=0).argmax())]
        at_edge = place + 2 == len(places) and same[-1] and len(runs) > 1
        clear = runs.max() > 2 or (runs.max() > 1 and np.count_nonzero(runs) > 1) or (at_edge and runs.min() == 0)
        if clear and 2 * runs.sum() > inside.sum() and runs.sum() > best.sum():
            best = runs
    return best


def outer_runs(is_pad: Booleans) -> tuple[Rows, Side]:
    """The lengths when the pad value may also stand among the real positions, as an unknown word or a start token."""
    right, left = trailing(is_pad), trailing(is_pad[:, ::-1])
    if left.min() == 0 and left.max() > 1 and right.max() > 1:  # Some rows are padded at one end, some at the other.
        return tuple(np.maximum(is_pad.shape[1] - left - right, 0).tolist()), "right"
    # A start token that doubles as padding opens every row once; left padding differs between rows.
    if left.sum() > right.sum() and left.max() > (left.min() == 1):
        return tuple((is_pad.shape[1] - left).tolist()), "left"
    return tuple((is_pad.shape[1] - right).tolist()), "right"
