"""Puts the outputs of a batch's groups together as the one output of the batch.

The outputs are copies. Gradients flow back from each, but not from one to another, as attribution needs them to from a
score to the returned hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..results.batch import Side
from ..support.nesting import LEAVES, rebuild
from .arguments import trimmed
from .errors import NotExact
from .weighting import Weighting

_LEAVES = (*LEAVES, float, str)


@dataclass(frozen=True)
class OutputRole:
    """How one leaf of the output follows the batch. With no field set, every group gives the same."""

    batch: int | None = None
    times: tuple[int, ...] = ()  # The axes that are as long as the width.
    strided: tuple[int, ...] = ()  # Those that follow it otherwise. Their size is taken from a group of full width.
    flat: bool = False  # Its rows and positions are all on its first axis. The other fields describe it unflattened.
    fill: float = 0  # For the positions that were trimmed.
    weightings: tuple[Weighting, ...] = ()  # For a number: those that were seen to give the batch's from the groups'.
    is_width: bool = False
    argument: int | None = None  # It is this leaf of the arguments, handed back.

    def unflattened(self, tensor: Tensor, rows: int, width: int) -> Tensor:
        return tensor.unflatten(0, (rows, width)) if self.flat else tensor


class GroupOutput(NamedTuple):
    leaves: list[Any]
    rows: int
    width: int
    places: Tensor  # Of its rows, in the batch.


def leaves_of(output: Any, name: str = "output") -> dict[str, Any]:
    """By their paths."""
    found: dict[str, Any] = {}
    rebuild({name: output}, found.setdefault, _LEAVES)
    return found


def with_output_leaves(output: Any, values: Sequence[Any]) -> Any:
    remaining = iter(values)
    return rebuild({"output": output}, lambda *_: next(remaining), _LEAVES)["output"]


def joined(role: OutputRole, place: int, groups: Sequence[GroupOutput], width: int, side: Side) -> Tensor:
    """The leaf at this place, which has the batch's rows."""
    parts = [role.unflattened(group.leaves[place], group.rows, group.width) for group in groups]
    shape = [width if axis in role.times else size for axis, size in enumerate(parts[0].shape)]
    assert role.batch is not None
    shape[role.batch] = sum(group.rows for group in groups)
    for part, group in zip(parts, groups, strict=True):
        expected = dict(enumerate(shape)) | {role.batch: group.rows} | dict.fromkeys(role.times, group.width)
        if list(part.shape) != list((expected | {axis: part.size(axis) for axis in role.strided}).values()):
            raise NotExact("its outputs' shapes do not follow the batch's as they did when it was checked")
    indices = [group.places.to(parts[0].device) for group in groups]
    whole: Tensor = _Join.apply(_Places(role, side, shape, indices), *parts)  # type: ignore[no-untyped-call]
    return whole.flatten(0, 1) if role.flat else whole


class _Places(NamedTuple):
    role: OutputRole
    side: Side
    shape: list[int]
    indices: list[Tensor]

    def window(self, whole: Tensor, shape: Sequence[int]) -> Tensor:
        """All rows, at the positions that a part of this shape covers."""
        for axis in (*self.role.times, *self.role.strided):
            whole = trimmed(whole, axis, shape[axis], self.side)
        return whole


class _Join(torch.autograd.Function):
    """Autograd's own backward of the copies would clone the whole gradient for each group."""

    @staticmethod
    def forward(ctx: Any, places: _Places, *parts: Tensor) -> Tensor:
        ctx.places, ctx.shapes = places, [part.shape for part in parts]
        whole, batch = parts[0].new_full(places.shape, places.role.fill), places.role.batch or 0
        for part, index in zip(parts, places.indices, strict=True):
            places.window(whole, part.shape).movedim(batch, 0)[index] = part.movedim(batch, 0)
        return whole

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        places: _Places = ctx.places
        pairs = zip(ctx.shapes, places.indices, strict=True)
        batch = places.role.batch or 0
        return None, *(places.window(grads[0], shape).index_select(batch, index) for shape, index in pairs)
