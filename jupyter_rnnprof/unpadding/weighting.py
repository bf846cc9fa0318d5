"""Makes a batch's loss from those of its groups: a sum, or a mean weighted by what the model averages over.

A loss with class weights or a contrastive one is neither, and its batches are not split.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from ..capture.padding.claims import Leaf
from ..capture.padding.runs import array_of, can_read
from ..lengths.grouping import RowGroup
from ..support.arrays import Floats, Ints
from .arguments import ArgumentLayout


class Weighting(NamedTuple):
    over: Literal["sum", "rows", "positions", "labels", "known values", "weights"]
    skipped: int = 0  # Positions at the start of each row, since a decoder predicts no first token.
    leaf: int = 0  # The argument that has the labels, values or weights.
    ignored: float | None = None  # The label that does not count. With None, any negative one.

    def weights(self, layout: ArgumentLayout, leaves: list[Leaf], lengths: Ints, groups: list[RowGroup]) -> Floats:
        """One for each group. They are NaN if the batch has nothing to average over."""
        if self.over == "sum":
            return np.ones(len(groups))
        counts = np.ones_like(lengths) if self.over == "rows" else lengths - self.skipped
        if self.over not in ("rows", "positions"):
            values = np.moveaxis(array_of(leaves[self.leaf]), layout.roles[self.leaf].batch or 0, 0)
            if self.over == "labels":
                values = values >= 0 if self.ignored is None else values != self.ignored
            values = ~np.isnan(values) if self.over == "known values" else values
            counts = values.reshape(len(values), -1)[:, self.skipped :].sum(axis=1, dtype=np.float64)
        totals = np.array([counts[group.rows].sum() for group in groups], np.float64)
        return totals / (totals.sum() or np.nan)


def weightings_for(layout: ArgumentLayout, leaves: list[Leaf], ignored: Collection[int]) -> Iterator[Weighting]:
    """All that a model with these arguments might use. ``ignored`` are the labels that its losses leave out."""
    yield from (Weighting("sum"), Weighting("rows"), Weighting("positions"), Weighting("positions", 1))
    for index, (role, leaf) in enumerate(zip(layout.roles, leaves, strict=True)):
        value = leaf.value
        if role.batch is None or not isinstance(value, Tensor) or not can_read(value) or value.dim() > 2:
            continue
        if value.is_floating_point():
            yield from (Weighting("weights", 0, index), Weighting("known values", 0, index))
        if value.dim() == 1 and not value.is_floating_point():
            yield from (Weighting("labels", 0, index, label) for label in {None, *ignored})
        elif role.times or not value.is_floating_point():
            labels = {None, role.fill if role.times else 0, *ignored}
            yield from (Weighting("labels", skipped, index, label) for label in labels for skipped in (0, 1))


def weighted(values: Sequence[Any], weights: Floats) -> Any:
    """A group with nothing to average over is left out, as its own mean is NaN."""
    terms = [
        value if weight == 1 else value * weight
        for value, weight in zip(values, weights.tolist(), strict=True)
        if weight
    ]
    return sum(terms[1:], terms[0])
