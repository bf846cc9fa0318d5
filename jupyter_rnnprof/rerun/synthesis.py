"""Makes a call's arguments at any shape, from the positions and the padding of captured rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence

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


class SourceRow(NamedTuple):
    """The row of the sample that a made row takes its values from."""

    row: int
    backwards: bool = False


@user_code(only=RuntimeError)
def arguments_at(sample: Sample, layout: Roles, shape: BatchShape, sources: Sequence[SourceRow] = ()) -> dict[str, Any]:
    """Without ``sources``, every row is made from the one that the sample names."""
    roles, sources = iter(layout), sources or [SourceRow(sample.row)] * shape.rows
    made: dict[int, Any] = {}

    def change(_: str, value: Any) -> Any:
        role = next(roles)
        if isinstance(value, int):
            return {"width": shape.widths[role.sequence], "rows": shape.rows}.get(role.holds, value)
        if id(value) not in made:
            made[id(value)] = _value(value, role, sample, shape, sources)
        return made[id(value)]

    return rebuild(sample.arguments, change)


def _value(value: Any, role: ArgumentRole, sample: Sample, shape: BatchShape, sources: Sequence[SourceRow]) -> Any:
    lengths, rows = shape.lengths[role.sequence], [source.row for source in sources]
    if isinstance(value, PackedSequence):
        return _packed(value, lengths, sources if sample.whole else ())
    if role.holds in ("lengths", "fractions"):
        numbers = list(lengths) if role.holds == "lengths" else [n / shape.widths[role.sequence] for n in lengths]
        if isinstance(value, Tensor):
            return value.new_tensor(numbers).reshape(-1, *value.shape[1:])
        return np.array(numbers, value.dtype) if isinstance(value, np.ndarray) else type(value)(numbers)
    if not isinstance(value, Tensor):
        if role.batch is None:
            return value.copy() if hasattr(value, "copy") else value
        return value[rows] if isinstance(value, np.ndarray) else type(value)([value[row] for row in rows])
    if role.batch is None:
        result = _shared(value.detach(), role, sample, shape).clone()
    else:
        kept = [value.detach().narrow(role.batch, row if sample.whole else 0, 1) for row in rows]
        made = [_row(one, role, sample, shape, index, sources[index]) for index, one in enumerate(kept)]
        result = torch.cat(made, role.batch)
    return result.requires_grad_(value.requires_grad)


def counts_columns(values: Tensor) -> bool:
    """Whether it holds 0, 1, 2 and so on in every row, as position ids do that take no notice of padding."""
    whole = values.dtype in (torch.int32, torch.int64) and values.dim() in (1, 2) and values.size(-1) > 1
    return whole and bool((values == torch.arange(values.size(-1), device=values.device)).all())


def _spread(first: int, count: int, wanted: int, backwards: bool = False) -> Tensor:
    """``wanted`` positions among ``count``, keeping both ends, where special tokens stand."""
    positions = torch.from_numpy(first + np.linspace(0, count - 1, wanted).round().astype(np.int64))
    return positions.flip(0) if backwards else positions


def _shared(values: Tensor, role: ArgumentRole, sample: Sample, shape: BatchShape) -> Tensor:
    """What all rows share: positions count from the first column, and other values stay beside the real ones."""
    for dim, sequence in role.times:
        have, width = values.size(dim), shape.widths[sequence]
        last = sample.axes[sequence].side == "left" and values.is_floating_point()
        positions = _spread((have - width) * last, width, width) if width <= have else _spread(0, have, width)
        values = values.index_select(dim, positions.to(values.device))
    return values


def _row(
    values: Tensor, role: ArgumentRole, sample: Sample, shape: BatchShape, index: int, source: SourceRow
) -> Tensor:
    for dim, sequence in role.times:
        axis, length, width = sample.axes[sequence], shape.lengths[sequence][index], shape.widths[sequence]
        have = max(1, axis.lengths[source.row]) if axis.lengths else axis.width
        left = axis.side == "left"
        if left and width <= axis.width and counts_columns(values):
            values = values.narrow(dim, 0, width)
            continue
        real = _spread(axis.width - have if left else 0, have, length, source.backwards)
        padding = real.new_full((width - length,), 0 if left else axis.width - 1)
        values = values.index_select(dim, torch.cat([padding, real] if left else [real, padding]).to(values.device))
        if have == axis.width and length < width:  # The sample has no padding to copy.
            fill = role.fill or 0
            if values.is_floating_point():
                fill = max(fill, torch.finfo(values.dtype).min)
            values.narrow(dim, 0 if left else length, width - length).fill_(fill)
    return values


def _packed(packed: PackedSequence, lengths: Rows, sources: Sequence[SourceRow]) -> PackedSequence:
    """A source counts the rows from the longest. Without any, as when the data were cut short, any values will do."""
    ordered = np.sort(lengths)
    sizes = len(ordered) - ordered.searchsorted(np.arange(ordered[-1]), side="right")
    positions = _spread(0, len(packed.data), sum(lengths))
    if sources:
        starts = packed.batch_sizes.cumsum(0) - packed.batch_sizes
        rows = [
            starts[_spread(0, int((packed.batch_sizes > row).sum()), length, backwards)] + row
            for (row, backwards), length in zip(sources, lengths, strict=True)
        ]
        positions = pack_sequence(rows, enforce_sorted=False).data
    data = packed.data.detach().index_select(0, positions.to(packed.data.device))
    order = None if packed.sorted_indices is None else torch.arange(len(lengths), device=packed.sorted_indices.device)
    return PackedSequence(data.requires_grad_(packed.data.requires_grad), torch.from_numpy(sizes), order, order)
