"""Chooses the row that is checked, and the small batches in which it is run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...capture.padding.caches import cache_tensor
from ...rerun.axes import Roles
from ...rerun.sample import Sample
from ...rerun.synthesis import BatchShape, SourceRow, arguments_at
from ...results.batch import Side
from ...support.nesting import is_integers, rebuild
from ..setups import ProbeSetup

_LONGEST = 8  # Times the probes' shortest row, which has a few positions after every stride. A longer row is thinned.
SHORTEST = 4  # Of a row that shows most leaks.


@dataclass(frozen=True)
class CheckedBatch:
    shape: BatchShape
    sources: tuple[SourceRow, ...]


class CheckedRow:
    """One of the user's padded rows. It is the last of each batch, so rows that must be sorted by length are."""

    def __init__(self, sample: Sample, setup: ProbeSetup | None) -> None:
        self._sample, axes = sample, sample.axes
        self._layout: Roles = setup.layout if setup else sample.layouts[0]
        self.pinned = setup.pinned if setup else ()
        self.rows = (setup and setup.rows) or min(2, axes[0].rows)
        self._row = _choose(sample, setup.shortest if setup else (1,) * len(axes))
        own = [axis.lengths[self._row] if axis.lengths else axis.width for axis in axes]
        # The sequences in which it has padding that can be taken away.
        self.varied = [i for i, axis in enumerate(axes) if 0 < own[i] < axis.width and i not in self.pinned]
        self.lengths, self.widths = list(own), [axis.width for axis in axes]
        thinned = setup is not None and not _may_hold_positions(sample, self._layout, self._row)
        for index, axis in enumerate(axes):
            if setup and thinned and index not in self.pinned and axis.lengths and not axis.documents:
                # Sequences that are as wide as each other may have to stay so.
                most = _LONGEST * max(
                    n for n, other in zip(setup.shortest, axes, strict=True) if other.width == axis.width
                )
                self.lengths[index] = min(own[index], most)
                self.widths[index] = self.lengths[index] + min(axis.width - own[index], most)
        self.main = axes[self.varied[0] if self.varied else 0]
        self.side: Side = self.main.side
        self.is_ragged = len(set(self.main.lengths or ())) > 1
        self.takes_wider = any(not axes[index].packed for index in self.varied)

    def arguments(self, batch: CheckedBatch) -> dict[str, Any]:
        """A cache that was empty at the call may have been filled since."""
        made = arguments_at(self._sample, self._layout, batch.shape, batch.sources)
        stale = [name for index, name in enumerate(made) if cache_tensor(name, made[name], not index) is not None]
        return made | dict.fromkeys(stale)

    def plain(self) -> CheckedBatch:
        """Copies of the row, with no padding."""
        return self._batch(SourceRow(self._row), self.lengths, self.lengths)

    def wider(self) -> CheckedBatch:
        """The same rows, padded."""
        pairs = zip(self._sample.axes, self.lengths, self.widths, strict=True)
        widths = [length if axis.packed else width for axis, length, width in pairs]
        return self._batch(SourceRow(self._row), self.lengths, widths)

    def beside_others(self) -> CheckedBatch:
        """The row beside others of its own length."""
        return self._batch(self._other(), self.lengths, self.lengths)

    def beside_longer(self) -> CheckedBatch:
        """The row beside longer ones, which fill the width."""
        other, widths = self._other(), []
        for axis, length, width in zip(self._sample.axes, self.lengths, self.widths, strict=True):
            its_own = axis.lengths[other.row] if axis.lengths else width
            widths.append(min(its_own, width) if its_own > length else width)
        return self._batch(other, widths, widths)

    def _other(self) -> SourceRow:
        lengths = self.main.lengths or ()
        others = [row for row in range(len(lengths)) if row != self._row and self._sample.whole]
        return SourceRow(max(others, key=lengths.__getitem__)) if others else SourceRow(self._row, backwards=True)

    def _batch(self, other: SourceRow, its_lengths: list[int], widths: list[int]) -> CheckedBatch:
        axes, final, lengths = self._sample.axes, [], []
        for index, axis in enumerate(axes):
            fixed = index in self.pinned or not self.lengths[index]
            first = (axis.lengths or (axis.width,) * axis.rows)[other.row] if fixed else its_lengths[index]
            final.append(axis.width if fixed else widths[index])
            lengths.append((*[first] * (self.rows - 1), self.lengths[index]))
        return CheckedBatch(
            BatchShape(tuple(final), tuple(lengths)), (*[other] * (self.rows - 1), SourceRow(self._row))
        )


def _may_hold_positions(sample: Sample, layout: Roles, row: int) -> bool:
    """Whether a number that comes with the row may be an index or a length, and so be wrong once it is thinned."""
    values: list[Any] = []
    rebuild(sample.arguments, lambda _, value: values.append(value) or value)  # type: ignore[func-returns-value]
    for value, role in zip(values, layout, strict=True):
        is_whole = is_integers(value) or (isinstance(value, Tensor) and not value.is_floating_point())
        if is_whole and role.holds == "data" and role.batch is not None and not role.times:
            numbers = torch.as_tensor(value).select(role.batch, row if sample.whole else 0)
            if not numbers.is_complex() and (numbers > _LONGEST).any():
                return True
    return False


def _choose(sample: Sample, shortest: tuple[int, ...]) -> int:
    """Padded in the most sequences, long enough for the model, and then with the most padding."""
    known = [
        (axis.lengths, axis.width, least) for axis, least in zip(sample.axes, shortest, strict=True) if axis.lengths
    ]

    def worth(row: int) -> tuple[int, float, int]:
        padded = sum(0 < lengths[row] < width for lengths, width, _ in known)
        enough = min(min(1.0, lengths[row] / max(least, SHORTEST)) for lengths, _, least in known)
        return padded, enough, -known[0][0][row]

    return max(range(sample.axes[0].rows), key=worth) if sample.whole else sample.row
