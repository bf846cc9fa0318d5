"""Makes a call's arguments at any shape, from the positions and the padding of one captured row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..support.guards import user_code
from ..support.nesting import rebuild
from .axes import ArgumentRole, Roles, Rows, SequenceAxis
from .sample import Sample


@dataclass(frozen=True)
class BatchShape:
    """A batch: for each of the model's sequences, the padded width and the rows' lengths, longest first."""

    widths: tuple[int, ...]
    lengths: tuple[Rows, ...]

    @property
    def rows(self) -> int:
        return len(self.lengths[0])

    @classmethod
    def of(cls, axes: tuple[SequenceAxis, ...]) -> "BatchShape":
        """Rows of unknown length fill their width."""
        columns = [axis.lengths or (axis.width,) * axis.rows for axis in axes]
        rows = sorted(zip(*columns, strict=True), reverse=True)
        return cls(tuple(axis.width for axis in axes), tuple(zip(*rows, strict=True)))

    @classmethod
    def even(cls, lengths: tuple[int, ...], rows: int) -> "BatchShape":
        """Rows with no padding."""
        return cls(lengths, tuple((length,) * rows for length in lengths))


@user_code(only=RuntimeError)
def arguments_at(sample: Sample, layout: Roles, shape: BatchShape) -> dict[str, Any]:
    roles = iter(layout)
    made: dict[int, Any] = {}

    def change(_: str, value: Any) -> Any:
        role = next(roles)
        if isinstance(value, int):
            return {"width": shape.widths[role.sequence], "rows": shape.rows}.get(role.holds, value)
        if id(value) not in made:
            made[id(value)] = _value(value, role, sample, shape)
        return made[id(value)]

    return rebuild(sample.arguments, change)


def _value(value: Any, role: ArgumentRole, sample: Sample, shape: BatchShape) -> Any:
    lengths = shape.lengths[role.sequence]
    row = sample.row if sample.whole or not isinstance(value, Tensor) else 0
    if isinstance(value, PackedSequence):
        return _packed(value, lengths)
    if role.holds in ("lengths", "fractions"):
        numbers = list(lengths) if role.holds == "lengths" else [n / shape.widths[role.sequence] for n in lengths]
        if isinstance(value, Tensor):
            return value.new_tensor(numbers).reshape(-1, *value.shape[1:])
        return np.array(numbers, value.dtype) if isinstance(value, np.ndarray) else type(value)(numbers)
    if not isinstance(value, Tensor):
        if role.batch is None:
            return value.copy() if hasattr(value, "copy") else value
        return value[[row] * shape.rows] if isinstance(value, np.ndarray) else type(value)([value[row]] * shape.rows)
    source = value.detach()
    if role.batch is None:
        for axis, sequence in role.times:
            source = source.index_select(axis, _spread(0, source.size(axis), shape.widths[sequence]).to(source.device))
        result = source.clone()
    else:
        one = source.narrow(role.batch, row, 1)
        result = torch.cat([_row(one, role, sample, shape, index) for index in range(shape.rows)], role.batch)
    return result.requires_grad_(value.requires_grad)


def _spread(first: int, count: int, wanted: int) -> Tensor:
    """``wanted`` positions among ``count``, keeping both ends, where special tokens stand."""
    return torch.from_numpy(first + np.linspace(0, count - 1, wanted).round().astype(np.int64))


def _row(source: Tensor, role: ArgumentRole, sample: Sample, shape: BatchShape, index: int) -> Tensor:
    for dim, sequence in role.times:
        axis, length, width = sample.axes[sequence], shape.lengths[sequence][index], shape.widths[sequence]
        have = max(1, axis.lengths[sample.row]) if axis.lengths else axis.width
        left = axis.side == "left"
        real = _spread(axis.width - have if left else 0, have, length)
        padding = real.new_full((width - length,), 0 if left else axis.width - 1)
        source = source.index_select(dim, torch.cat([padding, real] if left else [real, padding]).to(source.device))
        if have == axis.width and length < width:  # The sample has no padding to copy.
            fill = role.fill or 0
            if source.is_floating_point():
                fill = max(fill, torch.finfo(source.dtype).min)
            source.narrow(dim, 0 if left else length, width - length).fill_(fill)
    return source


def _packed(packed: PackedSequence, lengths: Rows) -> PackedSequence:
    ordered = np.sort(lengths)
    sizes = len(ordered) - ordered.searchsorted(np.arange(ordered[-1]), side="right")
    data = packed.data.detach().index_select(0, _spread(0, len(packed.data), sum(lengths)).to(packed.data.device))
    order = None if packed.sorted_indices is None else torch.arange(len(lengths), device=packed.sorted_indices.device)
    return PackedSequence(data.requires_grad_(packed.data.requires_grad), torch.from_numpy(sizes), order, order)
