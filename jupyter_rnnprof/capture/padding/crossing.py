"""Tells when the padding lies across the axis that the layers take for time, as after a forgotten ``batch_first``."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .runs import Booleans, inner_runs, trailing

_LEAST = 2  # Stray positions. One may be an unknown word that shares the pad id.
_ODDS = 4
_ENOUGH = 256


@dataclass(slots=True)
class Crossing:
    """For one argument over all calls, the pad values that each reading of its axes leaves unexplained.

    A batch that is sorted by length has clean tails both ways. So it follows the earlier batches, or else the layers.
    """

    along: int = 0
    across: int = 0

    @property
    def is_crossed(self) -> bool:
        return self.along >= _LEAST + _ODDS * self.across

    @property
    def is_settled(self) -> bool:
        return max(self.along, self.across) >= _ENOUGH

    def see(self, is_pad: Booleans) -> Self:
        """``is_pad`` has the rows and positions that the layers took."""
        if self.is_settled or not (count := int(np.count_nonzero(is_pad))):
            return self
        runs = max(trailing(is_pad.T), trailing(is_pad.T[:, ::-1]), key=np.sum)
        runs = runs[runs < len(is_pad)]  # A start token that doubles as padding is no empty row.
        self.across += count - int(runs.sum())
        if runs.max(initial=0) > 1:  # Else it may all be one row's gaps.
            ends = max(trailing(is_pad).sum(), trailing(is_pad[:, ::-1]).sum())
            inner = inner_runs(is_pad, np.zeros(is_pad.shape[1], bool)).sum() if ends < count else 0
            self.along += max(0, count - int(ends + inner))
        return self
