"""Counting the shapes of the batches that each policy forms, from a histogram."""

from typing import NamedTuple

import numpy as np

from ..support.arrays import Floats, Ints
from .distribution import Lengths


class ShapeCounts(NamedTuple):
    """For each distinct (rows, width): how many batches have it, and their mean real positions."""

    rows: Ints
    widths: Ints
    batches: Floats
    mean_real_positions: Floats


def merged(rows: Ints, widths: Ints, batches: Floats | Ints, real_positions: Floats | Ints) -> ShapeCounts:
    """Add up the entries of equal shape. ``real_positions`` is the sum over an entry's batches."""
    used = batches > 0
    rows, widths = rows[used], widths[used]
    distinct_rows = np.unique(rows[np.append(True, rows[1:] != rows[:-1])])
    stride = int(widths.max()) + 1
    keys = np.searchsorted(distinct_rows, rows) * stride + widths
    if distinct_rows.size * stride <= 4 * keys.size:  # Counting beats sorting when shapes repeat.
        present = np.bincount(keys) > 0
        distinct, slots = np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    else:
        distinct, slots = np.unique(keys, return_inverse=True)
    number = np.bincount(slots, weights=batches[used]).astype(np.float64)
    positions = np.bincount(slots, weights=real_positions[used])
    return ShapeCounts(distinct_rows[distinct // stride], distinct % stride, number, positions / number)


def of_batches(ordered: Ints, starts: Ints) -> ShapeCounts:
    """The shapes of real batches: ``ordered`` cut at ``starts``."""
    rows = np.diff(starts, append=ordered.size)
    if starts.size == ordered.size:
        return merged(rows, ordered, rows, ordered)
    return merged(rows, np.maximum.reduceat(ordered, starts), np.ones(starts.size), np.add.reduceat(ordered, starts))


def of_fixed(lengths: Lengths, batch_size: int, width: int) -> ShapeCounts:
    """Every batch has the same width. Which rows fall in the short last batch is unknown, so it holds mean rows."""
    full, rest = divmod(lengths.count, batch_size)
    rows, batches = np.array([batch_size, rest]), np.array([full, rest > 0])
    return merged(rows, np.array([width, width]), batches, rows * batches * lengths.mean)


def of_sorted(lengths: Lengths, batch_size: int) -> ShapeCounts:
    """Ascending order, so the short last batch holds the longest rows."""
    ends = np.cumsum(lengths.counts)
    positions = np.cumsum(lengths.values * lengths.counts.astype(np.float64))
    # A batch is as wide as its last row, so the batches no wider than a length are those that end within its rows.
    closed = ends // batch_size
    slots = np.searchsorted(ends, closed * batch_size)
    positions_closed = positions[slots] - (ends[slots] - closed * batch_size) * lengths.values[slots].astype(np.float64)
    rest = lengths.count % batch_size
    return merged(
        np.append(np.full(ends.size, batch_size), rest),
        np.append(lengths.values, lengths.longest),
        np.append(np.diff(closed, prepend=0), rest > 0),
        np.diff(positions_closed, prepend=0, append=positions[-1]),
    )


def shuffle_matters(lengths: Lengths, batch_size: int) -> bool:
    """Whether two shuffles can give batches of different shapes."""
    return 1 < batch_size < lengths.count and lengths.values.size > 1


def of_random(lengths: Lengths, batch_size: int) -> ShapeCounts:
    """The expectation over all shuffles: each batch is a draw without replacement."""
    if not shuffle_matters(lengths, batch_size):
        return of_sorted(lengths, batch_size)  # The same shapes, with no rounding.
    full, rest = divmod(lengths.count, batch_size)
    within = np.cumsum(lengths.counts).astype(np.float64)
    mean_within = np.cumsum(lengths.values * lengths.counts.astype(np.float64)) / within
    parts = []
    for rows, number in ((batch_size, full), (rest, 1)):
        if rows and number:
            chance = _all_within(within, rows)
            # Given that all its rows are no longer than a length, a batch is a fair draw from those rows.
            positions = np.diff(chance * mean_within * rows, prepend=0)
            exactly = np.diff(chance, prepend=0)
            exactly[exactly < 1e-18] = 0
            parts.append((np.full(within.size, rows), lengths.values, number * exactly, number * positions))
    return merged(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _all_within(within: Floats, rows: int) -> Floats:
    """C(within, rows) / C(all, rows): the chance that a draw stays among the first ``within`` rows."""
    possible = within >= rows
    logs = _log_falling_factorial(within[possible], rows)
    chance = np.zeros(within.size)
    chance[possible] = np.exp(logs - logs[-1])
    return chance


_LOG_FACTORIALS = np.append(0, np.cumsum(np.log(np.arange(1, 32))))


def _log_falling_factorial(n: Floats, k: int) -> Floats:
    """log(n! / (n - k)!) by Stirling's series, arranged so that nothing large cancels when n is in the millions."""

    def remainder(x: Floats) -> Floats:  # log(x!) - (x log x - x)
        safe = np.maximum(x, 1)
        inverse = 1 / safe
        square = inverse * inverse
        series = 0.5 * np.log(2 * np.pi * safe) + inverse * (1 / 12 - square * (1 / 360 - square / 1260))
        small = x < _LOG_FACTORIALS.size
        series[small] = _LOG_FACTORIALS[x[small].astype(np.int64)] - x[small] * (np.log(safe[small]) - 1)
        return np.asarray(series)

    left = n - k
    leading: Floats = k * np.log(n) - k + left * np.log1p(k / np.maximum(left, 1))
    return leading + remainder(n) - remainder(left)
