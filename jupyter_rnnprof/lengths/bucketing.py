"""How rows of similar length are put into batches: the one method behind the sampler and its what-if figures.

It sees only the lengths in descending order, so the batches' shapes depend on the histogram and not on the order of
the rows in the data set.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..support.arrays import Ints
from ..support.errors import InputError

# Sorting by slightly wrong lengths mixes neighbouring lengths at a cost of about this much padding.
_LENGTH_NOISE = 0.02
# Where lengths are further apart than that, rows still trade places with this many neighbours.
_PLACE_NOISE = 4


class Stream(IntEnum):
    """The uses of randomness, kept apart so that leaving one out does not change another."""

    TIES = 0
    NOISE = 1
    SHORT_BATCH = 2
    BATCH_ORDER = 3


def generator(stream: Stream, seed: int, epoch: int) -> np.random.Generator:
    """A private generator for one use in one epoch."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), epoch)))


def loose_order(descending: NDArray[Any], seed: int, epoch: int) -> Ints:
    """Indices into ``descending`` that leave it nearly sorted, in another way for each seed and epoch."""
    random, count = generator(Stream.NOISE, seed, epoch), descending.size
    keys = random.uniform(-1 - _LENGTH_NOISE, -1 + _LENGTH_NOISE, count)
    keys *= descending
    keys += random.random(count) * 1e-3 if descending[-1] == 0 else 0  # Equal keys would sort by platform.
    order = np.argsort(keys)
    del keys
    # Windows start at a random place, so that any two neighbours can meet.
    first = int(random.integers(_PLACE_NOISE)) if count >= 2 * _PLACE_NOISE else 0
    last = count - (count - first) % _PLACE_NOISE
    windows = order[first:last].reshape(-1, _PLACE_NOISE)
    random.permuted(windows, axis=1, out=windows)
    random.shuffle(order[:first])
    random.shuffle(order[last:])
    return order


def starts_by_size(count: int, batch_size: int, seed: int, epoch: int) -> Ints:
    """Where each batch starts. The one short batch falls at random, which moves the edges of those after it."""
    starts = np.arange(0, count, batch_size)
    short = int(generator(Stream.SHORT_BATCH, seed, epoch).integers(starts.size))
    starts[short + 1 :] -= -count % batch_size
    return starts


def width_stairs(ordered: NDArray[Any]) -> tuple[Ints, Ints]:
    """The longest row still to come, as a staircase over ``ordered``: each stair's height, and where it ends."""
    ahead = np.maximum.accumulate(ordered[::-1])[::-1]
    ends = _run_ends(ahead)
    return ahead[ends - 1].astype(np.int64), ends


def starts_by_budget(stairs: tuple[Ints, Ints], max_tokens: int) -> Ints:
    """Where each batch starts, so that its rows times its longest row never exceed ``max_tokens``."""
    widths, ends = stairs
    capacities = max_tokens // np.maximum(widths, 1)
    last = _run_ends(capacities) - 1
    sizes, repeats, place = [], [], 0
    for capacity, end in zip(capacities[last].tolist(), ends[last].tolist(), strict=True):
        if place < end:
            sizes.append(capacity)
            repeats.append(-((place - end) // capacity))
            place += capacity * repeats[-1]
    each: Ints = np.repeat(sizes, repeats)
    return np.cumsum(each) - each


def check_budget(longest: int, max_tokens: int, row: str = "The longest row") -> None:
    """Refuse a budget that the longest row alone would break."""
    if longest > max_tokens:
        raise InputError(
            f"{row} has length {longest}, longer than the budget max_tokens={max_tokens}. "
            f"Raise max_tokens to at least {longest}, or truncate the rows."
        )


def _run_ends(values: NDArray[Any]) -> Ints:
    return np.append(np.flatnonzero(values[1:] != values[:-1]) + 1, values.size)
