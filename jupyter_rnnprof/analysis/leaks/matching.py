"""Finds a row's real values in a tensor of a padded run, whatever its layout, and says how far they have moved."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...results.batch import Side
from .trace import Trace, TracedTensor

HIDDEN = -1e3  # A score below this has been masked.
_MOST_GROWN_AXES = 3
_MOST_DISTANCES = 1 << 22
_SKETCH = 8  # Numbers by which a position is looked for.


@dataclass(frozen=True)
class TensorChange:
    """Of one tensor's real values, from the run without padding to one with it."""

    size: float  # The largest, relative to the largest value.
    padded: Tensor  # The real values in the padded run.
    along: tuple[float, ...] = ()  # The size at each real position, if an axis holds them.
    width: int = 0  # Of that axis in the padded run.
    of_rows: bool = True  # Else it follows from the lengths alone, and not from what the rows hold.


class _RowPart(NamedTuple):
    """Where the last row lies in a tensor: rows follow each other along the axis in blocks, or take turns."""

    axis: int
    in_blocks: bool

    def of(self, values: Tensor, rows: int) -> Tensor:
        size = values.size(self.axis)
        positions = torch.arange(size - size // rows, size) if self.in_blocks else torch.arange(rows - 1, size, rows)
        return values.index_select(self.axis, positions)


@dataclass(frozen=True)
class Matcher:
    """``beside_others`` repeats the unpadded run with other values in all rows but the last.

    With it only that row is compared, and only in tensors where the rows have not mixed.
    """

    rows: int
    side: Side
    tolerance: float
    beside_others: Trace | None = None

    def change(self, plain: TracedTensor, padded: TracedTensor) -> TensorChange | None:
        """None if they cannot be compared."""
        before, after = plain.values, padded.values
        if before is None or after is None or before.dim() != after.dim() or not before.numel():
            return None
        if self.beside_others is None:
            return self._best([(before, after)], self.rows)
        other = _values_in(self.beside_others, plain)
        if other is None:
            return None
        of_rows, rows = not self._is_same(before, other), self.rows
        parts = [
            (part.of(before, rows), after if after.size(part.axis) % rows else part.of(after, rows))
            for part in _row_parts(before, rows)
            if self._is_same(part.of(before, rows), part.of(other, rows))
        ]
        return self._best(parts if of_rows else [(before, after), *parts], 1, of_rows)

    def repeats(self, plain: TracedTensor, again: Trace) -> bool:
        """Whether it was the same when the run was repeated."""
        other = _values_in(again, plain)
        return plain.values is not None and other is not None and self._is_same(plain.values, other)

    def _is_same(self, one: Tensor, other: Tensor) -> bool:
        return torch.equal(one, other) or largest_gap(one, other) <= self.tolerance / 10

    def _best(self, pairs: list[tuple[Tensor, Tensor]], rows: int, of_rows: bool = True) -> TensorChange | None:
        """The real values may lie in any of several places, so the likeliest is the one where they are nearest."""
        best: tuple[float, TensorChange] | None = None
        for before, after in pairs:
            grown = [axis for axis in range(before.dim()) if before.size(axis) != after.size(axis)]
            if len(grown) > _MOST_GROWN_AXES or any(after.size(axis) < before.size(axis) for axis in grown):
                continue
            for real, sure in self._readings(before, after, grown, rows):
                gaps, scale = _gaps(before, real)
                if not gaps.max() and not before.isfinite().any():
                    return None
                size, mean = float(gaps.max()) / scale, float(gaps.mean()) / scale
                if size <= self.tolerance:
                    return TensorChange(size, real, of_rows=of_rows)
                if sure and (best is None or mean < best[0]):
                    along = gaps.movedim(grown[0], 0).reshape(before.size(grown[0]), -1).amax(1) if grown else None
                    sizes = () if along is None else tuple((along / scale).tolist())
                    best = mean, TensorChange(size, real, sizes, after.size(grown[0]) if grown else 0, of_rows)
        return best and best[1]

    def _readings(self, before: Tensor, after: Tensor, grown: list[int], rows: int) -> Iterator[tuple[Tensor, bool]]:
        """Each with whether it is one of the usual layouts."""
        choices = [list(self._positions(before.size(axis), after.size(axis), rows)) for axis in grown]
        for choice in product(*choices):
            real = after
            for axis, positions in zip(grown, choice, strict=True):
                real = real.index_select(axis, positions)
            yield real, True
        if len(grown) == 1 and before.size(grown[0]) * after.size(grown[0]) <= _MOST_DISTANCES:
            yield _nearest(before, after, grown[0]), False

    def _positions(self, length: int, width: int, rows: int) -> Iterator[Tensor]:
        """At either end of an axis, or of each row's part of it."""
        for blocks in dict.fromkeys([1, rows]):
            if not length % blocks and not width % blocks:
                grid, real = torch.arange(width).view(blocks, -1), length // blocks
                ends = [grid[:, :real].flatten(), grid[:, -real:].flatten()]
                yield from ends if self.side == "right" else reversed(ends)


def largest_gap(one: Tensor, other: Tensor) -> float:
    """Relative to the largest value of the first."""
    gaps, scale = _gaps(one, other)
    return float(gaps.max()) / scale


def _gaps(before: Tensor, after: Tensor) -> tuple[Tensor, float]:
    """With the largest value. A score that both have masked is not that, and becoming NaN is a change of it all."""
    if before.is_floating_point() and after.is_floating_point():  # Nearly all are plain, and take this short way.
        (low, high), gaps = before.aminmax(), (before - after).abs_()
        if low >= HIDDEN and low < high and gaps.max().isfinite():
            return gaps, float(max(-low, high))
    one, other = _finite(before), _finite(after)
    masked = (one == other) & (one < HIDDEN)
    scale = float(one.masked_fill(masked, 0).abs().max()) or float(other.masked_fill(masked, 0).abs().max())
    return (one - other).abs().masked_fill(before.isfinite() != after.isfinite(), scale or 1.0), scale or 1.0


def _finite(values: Tensor) -> Tensor:
    wide = values.abs() if values.is_complex() else values
    return (wide if wide.dtype is torch.float64 else wide.float()).nan_to_num(0, 0, 0)


def _values_in(trace: Trace, plain: TracedTensor) -> Tensor | None:
    twin = trace.tensors.get(plain.key)
    return twin.values if twin is not None and twin.shape == plain.shape else None


def _row_parts(values: Tensor, rows: int) -> Iterator[_RowPart]:
    for axis, size in enumerate(values.shape):
        if size % rows == 0:
            yield from (_RowPart(axis, in_blocks) for in_blocks in (True, False)[: 1 + (size > rows)])


def _nearest(before: Tensor, after: Tensor, axis: int) -> Tensor:
    """For positions that were sorted, reversed, or joined to others."""
    wanted, offered = (_finite(one).movedim(axis, 0).reshape(one.size(axis), -1) for one in (before, after))
    sketch = torch.randn(wanted.size(1), _SKETCH, generator=torch.Generator().manual_seed(0), dtype=wanted.dtype)
    return after.index_select(axis, torch.cdist(wanted @ sketch, offered.to(wanted.dtype) @ sketch, p=1).argmin(1))
