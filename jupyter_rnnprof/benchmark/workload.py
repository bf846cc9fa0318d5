"""Something that can be timed on a batch of any shape, and the shapes it is given."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from ..results.batch import Batch


class TimedRun(NamedTuple):
    seconds: float
    finished: bool = True  # If not, it was stopped in backward, and ``seconds`` is projected from its pace until then.


class Workload(ABC):
    """A layer run in one variant, or a whole model."""

    linear = True  # Whether its time, less ``gradient_seconds``, is known to grow no faster than the batch.
    stoppable = False  # Whether ``time`` heeds ``limit`` in a batch that has ``gradient_seconds``.
    shortest = 1  # The least length of a row.

    @abstractmethod
    def time(self, batch: Batch, limit: float = math.inf) -> TimedRun:
        """Run once. ``UserCodeError`` if the user's model or torch refuses the batch."""

    def work(self, batch: Batch) -> float:
        """A number that the time is roughly proportional to, among batches with the same rows."""
        return batch.padded_positions

    def gradient_seconds(self, batch: Batch) -> float:
        """The part of the time that goes on a full-size gradient at every position. See ``packed_backward``."""
        return 0.0

    def project(self, timed: Batch, seconds: float, target: Batch) -> float:
        """The time of ``target``, given that of a similar or shortened batch."""
        if target == timed:
            return seconds
        gradients = self.gradient_seconds(timed)
        rest = max(seconds - gradients, seconds / 10)
        growth = self.work(target) / self.work(timed)
        return seconds * (rest * growth + self.gradient_seconds(target)) / (rest + gradients)


def is_ragged(batch: Batch) -> bool:
    """Whether its rows differ in length. A packed batch that is not ragged can take the dense kernel."""
    return min(batch.lengths) < max(batch.lengths)


def resized(batch: Batch, width: int, shortest: int = 1) -> Batch:
    """The same rows with the same share of padding at another width, and ragged if they were."""
    width = max(width, shortest)
    if width == batch.width and min(batch.lengths) >= shortest:
        return batch
    lengths = [min(width, max(shortest, round(length * width / batch.width))) for length in batch.lengths]
    if is_ragged(batch) and shortest < min(lengths) == max(lengths):
        lengths[batch.lengths.index(min(batch.lengths))] -= 1
    return Batch(tuple(lengths), width)
