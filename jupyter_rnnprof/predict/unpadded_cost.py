"""The model's formulas over one pass under ``unpad``.

It is an estimate. The waste that it promises has been too low for a ``Trainer`` job that also evaluates.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..lengths.batching import Epoch, example_batches
from ..lengths.grouping import cheapest_groups
from ..results.batch import Batch
from ..results.formula import Formula, Shapes
from ..results.unpadding import Unpadding
from ..support.arrays import Ints
from .epoch_cost import EpochCost, LayerFormulas, Memory

_EXAMPLES = 32


class UnpaddedCost(EpochCost):
    """The useful work, times what some of the pass's batches take over theirs once they are grouped."""

    def __init__(
        self,
        epoch: Epoch,
        ratios: Sequence[float],
        parts: Sequence[LayerFormulas],
        unpadding: Unpadding | None,
        listed: Sequence[Batch] = (),
    ) -> None:
        super().__init__(epoch, ratios, parts, None, listed)
        self._unpadding, self.known, self.exact = unpadding, unpadding is not None, False

    def memory(self) -> Memory | None:
        return None

    def _of_part(self, formula: Formula, part: LayerFormulas) -> int:
        shapes = self._examples[part.position_wise]
        useful = formula.total(self._examples[False].alone())
        return round(formula.total(self._alone) * formula.total(shapes) / useful) if useful else 0

    @cached_property
    def _examples(self) -> list[Shapes]:
        """The groups, and the same with those that skip their padding taken row by row."""
        assert self._unpadding is not None
        ways = [list[Any](), list[Any]()]
        for columns, (width, *others) in self._batches():
            for group in cheapest_groups(columns[:, 0], width, self._unpadding.prices):
                own = columns[group.rows]
                ways[0].append(([group.width, *others], own.T))
                ways[1] += [([row[0], *others], row[:, None]) for row in own] if group.skips else ways[0][-1:]
        return [Shapes.of(calls) for calls in ways]

    def _batches(self) -> Iterator[tuple[Ints, list[int]]]:
        """Some of the pass's: a column of lengths for each sequence, and their widths."""
        ordered = sorted(self._listed, key=lambda batch: batch.padded_positions)
        stride = len(ordered) // (2 * _EXAMPLES) + 1
        for widths, lengths in (batch.sequences for batch in ordered[stride // 2 :: stride]):
            yield np.maximum(np.array(lengths).T, 1), [max(1, width) for width in widths]
        for rows in () if ordered else example_batches(self._epoch, _EXAMPLES):
            width = int(self._epoch.widths[0]) if self._epoch.policy == "fixed" else max(*rows, 1)
            yield self._sequences(np.maximum(rows, 1)), self._sequences(np.array([width]))[0].tolist()
