"""The model's formulas over one pass under ``unpad``."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..lengths.batching import Epoch, example_batches
from ..lengths.grouping import cheapest_groups
from ..results.formula import Formula, Shapes
from ..results.unpadding import Unpadding
from .epoch_cost import EpochCost, LayerFormulas, Memory

_EXAMPLES = 32


class UnpaddedCost(EpochCost):
    """The useful work, times what some of the pass's batches take over theirs once they are grouped."""

    def __init__(
        self, epoch: Epoch, ratios: Sequence[float], parts: Sequence[LayerFormulas], unpadding: Unpadding | None
    ) -> None:
        super().__init__(epoch, ratios, parts)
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
        epoch, ways = self._epoch, [list[Any](), list[Any]()]
        for rows in example_batches(epoch, _EXAMPLES):
            lengths = np.maximum(rows, 1)
            width = int(epoch.widths[0] if epoch.policy == "fixed" else lengths.max())
            columns, others = self._sequences(lengths), self._sequences(np.array([width]))[0, 1:].tolist()
            for group in cheapest_groups(lengths, width, self._unpadding.prices):
                own = columns[group.rows]
                ways[0].append(([group.width, *others], own.T))
                ways[1] += [([row[0], *others], row[:, None]) for row in own] if group.skips else ways[0][-1:]
        return [Shapes.of(calls) for calls in ways]
