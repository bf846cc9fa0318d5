"""Choosing the batches of a calibration, and timing them.

It starts small. Each next batch is the one least like any so far, among those that are sure to be quick, with a bias
towards the run's own batch size and towards cheap ones. So it covers as much as the budget can pay for.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from ..rerun.memory import ran_out
from ..results.batch import Batch
from ..support.guards import UserCodeError
from .budget import BudgetTimer
from .workload import Workload

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# The kinds of batch that the policies make: (longest row over width, mean row over longest row).
_EVEN, _BUCKETED, _SHUFFLED, _FIXED = (1.0, 1.0), (1.0, 0.9), (1.0, 0.4), (0.4, 0.4)
_MOST_SHAPES = 48
_MOST_REFUSALS = 40
_RUNS_A_SHAPE = 2.7
ENOUGH_SHAPES = 8


@dataclass(frozen=True)
class SweepRange:
    """The batches to cover."""

    rows: int  # The run's own batch size.
    widths: tuple[int, ...]  # The run's own widths: the least, a typical one, and the greatest.
    widest: int
    most_positions: float


class ShapeSweep:
    """One workload's times on batches of many shapes."""

    def __init__(self, workload: Workload, extent: SweepRange, timer: BudgetTimer, kinds: int = 4) -> None:
        self.workload, self._timer = workload, timer
        self.runs: dict[Batch, list[float]] = {}
        self.refusal: str | None = None  # The last thing that it raised.
        ladder = [size << power for power in range(31) for size in (2, 3)]
        widths = {width for width in ladder if workload.shortest <= width <= extent.widest} | set(extent.widths)
        shapes = itertools.product({*_ROWS, extent.rows}, widths, (_SHUFFLED, _EVEN, _FIXED, _BUCKETED)[:kinds])
        self._grid = np.array(
            [
                (rows, width, *kind)
                for rows, width, kind in sorted(shapes)
                if rows * width <= extent.most_positions
                and (kind == _EVEN or (rows > 1 and kind[0] * kind[1] * width >= workload.shortest))
            ]
        )
        rows, widths_, span, fill = self._grid.T
        self._points = np.stack([0.8 * np.log2(rows), np.log2(widths_), 4 * span, 2 * fill, 2.0 * (fill < 1)], axis=1)
        own_width = (extent.widths[0] / 8 <= widths_) & (widths_ <= 2 * extent.widths[-1])
        self._bias = np.where(rows == extent.rows, 2.0, np.where(rows == 32, 1.3, 1.0)) * np.where(own_width, 1, 0.7)
        self._own_rows, self._own_width = rows == extent.rows, widths_ == extent.widths[-1]
        self._open = np.ones(len(self._grid), dtype=bool)
        self._distance = np.full(len(self._grid), 8.0)
        self._bound = np.full(len(self._grid), np.inf)  # On the time, less the gradients.

    def explore(self, allowance: float, at_most: float) -> None:
        """Add batches until timing each a few times would use ``allowance``, or ``at_most`` if there are too few."""
        timer, refusals = self._timer, 0
        began = timer.spent
        while len(self.runs) < _MOST_SHAPES and refusals < _MOST_REFUSALS:
            best = [min(runs) for runs in self.runs.values()]
            enough = len(best) >= ENOUGH_SHAPES
            room = allowance - (_RUNS_A_SHAPE - 1) * sum(best) if enough else at_most - sum(best) / 2
            room = min(room - (timer.spent - began), timer.left)
            cap = min(max(allowance / 10, 4 * min(best, default=0.0)), room / (_RUNS_A_SHAPE if enough else 1))
            index = (self._next(cap) if self.runs else self._first(refusals)) if room > 0 else None
            if index is None:
                return
            refusals += not self._try(index, cap)
            timer.report()

    def repeat(self, batch: Batch) -> None:
        """Time it again, if the budget allows."""
        if 1.2 * min(self.runs[batch]) < self._timer.left:
            try:
                self.runs[batch].append(self.workload.time(batch).seconds)
            except UserCodeError as error:
                self.refusal = str(error)
            self._timer.report()

    def _first(self, refusals: int) -> int | None:
        """A small batch. After refusals, ones with the run's own rows or width, in case the model insists on those."""
        rows, widths, _, fill = self._grid.T
        small = rows <= 2
        choices = [small, self._own_rows, small & self._own_width, self._own_rows & self._own_width]
        wanted = choices[min(refusals, 3)]
        allowed = np.flatnonzero(self._open & (wanted if (wanted & self._open).any() else self._own_rows))
        if not allowed.size or refusals > 5:
            return None
        return int(allowed[np.argmin((rows * np.maximum(widths, 8) / widths**0.01 * (1 + 2 * (fill == 1)))[allowed])])

    def _next(self, cap: float) -> int | None:
        score = self._distance * self._bias / (1 + self._bound / cap) ** 0.5 * (self._open & (self._bound <= cap))
        for index in np.argsort(-score)[: np.count_nonzero(score)].tolist():
            if self._bound[index] + 2 * self.workload.gradient_seconds(self._batch(index)) <= cap:
                return int(index)
            self._open[index] = False
        return None

    def _try(self, index: int, cap: float) -> bool:
        batch = self._batch(index)
        self._open[index] = False
        self._distance = np.minimum(self._distance, np.linalg.norm(self._points - self._points[index], axis=1))
        rows, widths, span, fill = self._grid.T
        if batch in self.runs:
            return True
        try:
            runs = [self.workload.time(batch).seconds]
            # A cold run overstates the cost, which would hold the sweep back.
            if (not self.runs or runs[0] < cap / 10) and runs[0] < self._timer.left:
                runs.append(self.workload.time(batch).seconds)
        except UserCodeError as error:
            if ran_out(error):
                self._open &= rows * widths < batch.padded_positions / 2
                self.refusal = "they do not fit in the free memory"
            else:
                self._close_like(batch)
                self.refusal = str(error)
            return False
        self.runs[batch] = runs
        seconds = max(min(runs) - self.workload.gradient_seconds(batch), min(runs) / 4)
        longer, more = np.maximum(1, widths / batch.width), np.maximum(1, rows / len(batch.lengths))
        # Attention may be lurking, a fuller batch may take longer, and a ragged one may lose a fused kernel.
        growth = longer ** (1.0 if self.workload.linear else 1.3) * more
        growth *= np.maximum(1, span * fill / (span * fill)[index]) ** 0.5 * (1 + (fill < 1) * (fill[index] == 1))
        self._bound = np.minimum(self._bound, seconds * growth)
        return True

    def _close_like(self, refused: Batch) -> None:
        """If only its rows or only its width were new to the model, do not ask for the like again."""
        rows, widths = self._grid.T[:2]
        good_rows, good_widths = {len(batch.lengths) for batch in self.runs}, {batch.width for batch in self.runs}
        if len(refused.lengths) in good_rows and refused.width not in good_widths:
            longer, shorter = refused.width > max(good_widths), refused.width < min(good_widths)
            self._open &= (widths != refused.width) & ~(longer & (widths > 2 * refused.width))
            self._open &= ~(shorter & (widths < refused.width / 2))
        elif refused.width in good_widths and len(refused.lengths) not in good_rows:
            self._open &= rows != len(refused.lengths)

    def _batch(self, index: int) -> Batch:
        """Its lengths rise to the longest along a power curve with the mean that is asked for, and are then mixed."""
        rows, width, span, fill = self._grid[index]
        longest = max(self.workload.shortest, round(span * width))
        curve = (np.arange(1, rows + 1) / rows) ** (1 / fill - 1)
        lengths = np.clip(np.floor(longest * curve), self.workload.shortest, longest).astype(np.int64)
        return Batch(tuple(np.random.default_rng(index).permutation(lengths).tolist()), int(width))
