"""Covering a ragged batch with a few rectangles of steps by rows."""

from dataclasses import dataclass

import numpy as np

from .layout import PackedLayout

# What a kernel call and a time step cost, each in cells (one step of one row).
_CALL_CELLS = 112
_STEP_CELLS = 2
# A rectangle's workspace, 64 bytes for each cell and hidden unit, should stay in the cache between the kernel's passes
# over it, and below the 32 MB from which every allocation comes fresh from the system.
_MOST_CELLS = 2048
_MOST_UNITS = 400_000
_HEIGHTS = 8


@dataclass(frozen=True)
class Rectangle:
    """`steps` time steps from `first`, of the longest `rows` sequences. It may reach past their ends."""

    first: int
    steps: int
    rows: int

    @property
    def cells(self) -> int:
        return self.steps * self.rows


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def cover(layout: PackedLayout, hidden: int) -> list[Rectangle]:
    """Rectangles, in time order, that hold every position at the least cost in padding and calls.

    Their sides lie on a coarse grid, because oneDNN compiles a kernel for each shape that it has not seen.
    """
    longest, batch = len(layout.sizes), layout.batch
    grid = 1 if longest < 16 else 4 if longest < 96 else 8
    granule = -(-batch // _HEIGHTS)
    # A cut pays only at the first grid line after the batch has shrunk by another granule.
    drops = np.searchsorted(-layout.counts, -np.arange(0, batch, granule)).tolist()
    cuts = sorted({0, *(_round_up(step, grid) for step in drops)})
    heights = [min(batch, _round_up(layout.sizes[step], granule)) for step in cuts[:-1]]

    best = [(0, 0)]  # for each cut: the least cost of covering the steps before it, and the cut before it
    for end in range(1, len(cuts)):
        options = ((best[i][0] + (cuts[end] - cuts[i]) * (heights[i] + _STEP_CELLS), i) for i in range(end))
        cost, start = min(options)
        best.append((cost + _CALL_CELLS, start))

    rectangles: list[Rectangle] = []
    end = len(cuts) - 1
    while end:
        start = best[end][1]
        most = max(2 * grid, min(_MOST_CELLS, _MOST_UNITS // hidden) // heights[start] // grid * grid)
        rectangles[:0] = [
            Rectangle(first, min(most, cuts[end] - first), min(batch, _round_up(layout.sizes[first], granule)))
            for first in range(cuts[start], cuts[end], most)
        ]
        end = start
    return rectangles
