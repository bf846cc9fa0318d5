"""Chooses the rows that are checked, and the small batches in which they are run."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...rerun.axes import ArgumentRole, Roles
from ...rerun.sample import Sample
from ...rerun.synthesis import BatchShape, SourceRow, arguments_at
from ...results.batch import Side
from ...support.nesting import is_integers, rebuild
from ..setups import ProbeSetup

SHORTEST = 4  # Of a row that shows most leaks.
_LONGEST = 8  # Times the probes' shortest row, which has a few positions after every stride. A longer row is thinned.
_STRIDES = 4  # A thinned row keeps its remainder by this, since a strided layer leaks at some remainders only.
_WHOLE = (torch.int32, torch.int64)
_SHORT_ROWS = 3
_MOST_CLASSES = 8  # A larger number that comes with a row may be an index into it.


@dataclass(frozen=True)
class CheckedBatch:
    sample: Sample
    layout: Roles
    shape: BatchShape
    sources: tuple[SourceRow, ...]

    def arguments(self) -> dict[str, Any]:
        return arguments_at(self.sample, self.layout, self.shape, self.sources)

    def unsure(self, arguments: dict[str, Any]) -> set[int]:
        """The ids of the tensors that may be wrong at this width."""
        leaves = zip(_leaves(arguments), _leaves(self.sample.arguments), self.layout, strict=True)
        data = [(made, own, role) for made, own, role in leaves if isinstance(own, Tensor) and role.holds == "data"]
        inputs = next((made for made, _, role in data if role.times), None)
        return {id(made) for made, own, role in data if made is not inputs and self._is_unexplained(own, role)}

    def _is_unexplained(self, tensor: Tensor, role: ArgumentRole) -> bool:
        """Indices, a mask with no known rows, or a table that shows no padding and may be as wide by chance."""
        if not role.times:
            return tensor.dtype in _WHOLE and tensor.numel() > 1
        if role.batch is None:
            return tensor.dim() > 2 and len(tensor) > 1
        axis, row = self.sample.axes[role.times[0][1]], self.sources[-1].row
        if tensor.dim() != 2 or not tensor.is_floating_point() or not axis.lengths:
            return False
        values, length = tensor.select(role.batch, row if self.sample.whole else 0), axis.lengths[row]
        padding = values[length:] if axis.side == "right" else values[: axis.width - length]
        return len(padding.nan_to_num().unique()) > 1


class CheckedRow:
    """One of the user's padded rows. It is the last of each batch, so rows that must be sorted by length are.

    One that comes ``after`` another is as unlike it as can be: padded in other sequences, of another remainder, and
    thinned to the least length, where the padding is likeliest to win a maximum. Other rows go with it.
    """

    def __init__(
        self, sample: Sample, setup: ProbeSetup | None, after: "CheckedRow | None" = None, thin: bool = True
    ) -> None:
        self._sample, axes = sample, sample.axes
        self._layout: Roles = setup.layout if setup else sample.layouts[0]
        self.pinned = setup.pinned if setup else ()
        # Sequences that are as wide as each other may have to stay so.
        shortest = list(zip(setup.shortest if setup else [SHORTEST] * len(axes), axes, strict=True))
        self._least = [max(n for n, other in shortest if other.width == axis.width) for axis in axes]
        self._may_thin = thin and setup is not None and not _may_hold_positions(sample, self._layout)
        candidates = range(axes[0].rows) if sample.whole else [sample.row]
        self._row = max(candidates, key=lambda row: self._worth(row, after))
        self.varied = self._padded_in(self._row)  # The sequences in which it has padding that can be taken away.
        own = [axis.lengths[self._row] if axis.lengths else axis.width for axis in axes]
        self.lengths, self.widths = list(own), [axis.width for axis in axes]
        for index, (axis, least) in enumerate(zip(axes, self._least, strict=True)):
            if self._may_thin and index not in self.pinned and axis.lengths and not axis.documents:
                most = least + 1 + _STRIDES if after else _LONGEST * least
                self.lengths[index] = min(own[index], most - (most - own[index]) % _STRIDES)
                self.widths[index] = self.lengths[index] + min(axis.width - own[index], _LONGEST * least)
        self.rows = (setup and setup.rows) or min(_SHORT_ROWS if after else 2, axes[0].rows)
        alike = [row for row in candidates if row != self._row and set(self.varied) <= set(self._padded_in(row))]
        self._beside = alike if after and alike and self._may_thin and not self.pinned else [self._row]
        self.thinned = self.lengths != own or self._beside != [self._row]
        self.main = axes[self.varied[0] if self.varied else 0]
        self.side: Side = self.main.side
        self.is_ragged = len(set(self.main.lengths or ())) > 1
        self.takes_wider = any(not axes[index].packed for index in self.varied)

    def plain(self) -> CheckedBatch:
        """With no padding."""
        return self._batch(list(map(SourceRow, self._beside)), self.lengths, self.lengths)

    def wider(self) -> CheckedBatch:
        """The same rows, padded."""
        pairs = zip(self._sample.axes, self.lengths, self.widths, strict=True)
        widths = [length if axis.packed else width for axis, length, width in pairs]
        return self._batch(list(map(SourceRow, self._beside)), self.lengths, widths)

    def beside_others(self) -> CheckedBatch:
        """The row beside others of its own length."""
        return self._batch([self._other()], self.lengths, self.lengths)

    def beside_longer(self) -> CheckedBatch:
        """The row beside longer ones, which fill the width."""
        other, widths = self._other(), []
        for axis, length, width in zip(self._sample.axes, self.lengths, self.widths, strict=True):
            its_own = axis.lengths[other.row] if axis.lengths else width
            widths.append(min(its_own, width) if its_own > length else width)
        return self._batch([other], widths, widths)

    def _padded_in(self, row: int) -> list[int]:
        axes = enumerate(self._sample.axes)
        return [i for i, axis in axes if axis.lengths and 0 < axis.lengths[row] < axis.width and i not in self.pinned]

    def _worth(self, row: int, after: "CheckedRow | None") -> tuple[float, ...]:
        """Long enough for the model, padded in the most sequences, and then with the most padding."""
        axes, padded = self._sample.axes, self._padded_in(row)
        lengths = [axis.lengths[row] if axis.lengths else axis.width for axis in axes]
        enough = min(min(1.0, length / (least + 1)) for length, least in zip(lengths, self._least, strict=True))
        if after is None:
            return bool(padded), enough, len(padded), -sum(lengths)
        gap = (lengths[after.varied[0]] - after.lengths[after.varied[0]]) % _STRIDES
        return len(set(padded) - set(after.varied)), bool(padded), enough, len(padded), gap % 2, gap, -sum(lengths)

    def _other(self) -> SourceRow:
        """The longest, or the row itself backwards where another's indices might not fit its length."""
        lengths = self.main.lengths or ()
        others = [row for row in range(len(lengths)) if row != self._row and self._sample.whole and self._may_thin]
        return SourceRow(max(others, key=lengths.__getitem__)) if others else SourceRow(self._row, backwards=True)

    def _batch(self, others: list[SourceRow], their_lengths: list[int], widths: list[int]) -> CheckedBatch:
        final, lengths = [], []
        for index, axis in enumerate(self._sample.axes):
            fixed = index in self.pinned or not self.lengths[index]
            theirs = (axis.lengths or (axis.width,) * axis.rows)[others[0].row] if fixed else their_lengths[index]
            final.append(axis.width if fixed else widths[index])
            lengths.append((*[theirs] * (self.rows - 1), self.lengths[index]))
        sources = (*islice(cycle(others), self.rows - 1), SourceRow(self._row))
        return CheckedBatch(self._sample, self._layout, BatchShape(tuple(final), tuple(lengths)), sources)


def _leaves(arguments: dict[str, Any]) -> list[Any]:
    values: list[Any] = []
    rebuild(arguments, lambda _, value: values.append(value) or value)  # type: ignore[func-returns-value]
    return values


def _may_hold_positions(sample: Sample, layout: Roles) -> bool:
    """Whether a number that comes with each row may be an index or a length, and so be wrong for a thinned one."""
    for value, role in zip(_leaves(sample.arguments), layout, strict=True):
        is_whole = is_integers(value) or (isinstance(value, Tensor) and value.dtype in _WHOLE)
        by_row = role.holds == "data" and role.batch is not None and not role.times
        if is_whole and by_row and (torch.as_tensor(value) > _MOST_CLASSES).any():
            return True
    return False
