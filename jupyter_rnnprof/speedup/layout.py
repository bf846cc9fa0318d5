"""Where each step of each row lies in packed data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Chunk:
    """Consecutive time steps: their batch sizes, and the packed positions `start:stop` that they fill."""

    start: int
    stop: int
    sizes: list[int]


class PackedLayout:
    """Index maps of one packed batch. A position is a row of the packed data.

    Reversing every sequence leaves the batch sizes as they are. So the reverse direction of a layer is the forward
    direction run on `data[mirror]`, and no strategy needs a second code path for it.
    """

    def __init__(self, batch_sizes: Tensor) -> None:
        self.sizes: list[int] = batch_sizes.tolist()
        self.batch = self.sizes[0]
        self.counts: Indices = np.array(self.sizes, dtype=np.int64)
        self.starts: Indices = self.counts.cumsum() - self.counts
        self.positions = int(self.starts[-1]) + self.sizes[-1]

    @cached_property
    def lengths(self) -> Indices:
        """The length of each sequence, longest first."""
        return np.searchsorted(-self.counts, -np.arange(self.batch))

    @cached_property
    def last(self) -> Tensor:
        """The position of each sequence's last step."""
        return torch.from_numpy(self.starts[self.lengths - 1] + np.arange(self.batch))

    @cached_property
    def previous(self) -> Tensor:
        """For each position, the row of its previous state in a buffer that starts with the initial states."""
        shift = self.batch - np.concatenate(([self.batch], self.counts[:-1]))
        return torch.from_numpy(np.arange(self.positions) + shift.repeat(self.counts))

    @cached_property
    def mirror(self) -> Tensor:
        """For each position, the one as far from the same sequence's other end. It is its own inverse."""
        step = np.arange(len(self.sizes)).repeat(self.counts)
        row = np.arange(self.positions) - self.starts[step]
        return torch.from_numpy(self.starts[self.lengths[row] - 1 - step] + row)

    def chunks(self, limit: int) -> Iterator[Chunk]:
        """The steps in order, in runs of at most `limit` positions, or of one step if that holds more."""
        stops = self.starts + self.counts
        step = start = 0
        while start < self.positions:
            end = max(step + 1, int(stops.searchsorted(start + limit, side="right")))
            stop = int(stops[end - 1])
            yield Chunk(start, stop, self.sizes[step:end])
            step, start = end, stop
