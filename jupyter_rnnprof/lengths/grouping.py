"""Splits one batch into groups of rows of similar length, each trimmed to its longest, at the least cost."""

from typing import Any, NamedTuple

import numpy as np

from ..results.unpadding import GroupPrices
from ..support.arrays import Ints

_FEWEST_ROWS = 2  # A model that squeezes its tensors would lose the axis of a single row.
_MOST_CUTS = 48
_JOINING = 0.1  # Of a call's price: that of trimming the arguments and padding the outputs again.


class RowGroup(NamedTuple):
    rows: Ints  # Their places in the batch.
    width: int
    skips: bool  # Whether position-wise layers leave out the padding that remains.


def cheapest_groups(lengths: Ints, width: int, prices: GroupPrices) -> list[RowGroup]:
    """The longest rows come first. If nothing is cheaper than the batch as it is, that is the one group."""
    count, every = len(lengths), np.arange(len(lengths))
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order]
    cuts = np.array([0, count])
    if prices.splits and _cost(count, ordered[0], 0, prices)[0] > 2 * prices.call:
        drops = np.flatnonzero(ordered[1:] < ordered[:-1]) + 1
        inner = np.union1d(drops[:: len(drops) // _MOST_CUTS + 1], [_FEWEST_ROWS])
        cuts = np.concatenate(([0], inner[(inner >= _FEWEST_ROWS) & (inner <= count - _FEWEST_ROWS)], [count]))
    widths = ordered[cuts[:-1]]
    widths[0] = width if prices.keeps_width else widths[0]
    before = np.concatenate(([0], ordered.cumsum()))[cuts]
    rows = cuts - cuts[:-1, None]  # From each cut to each other.
    costs, skips = _cost(rows, widths[:, None], before - before[:-1, None], prices)
    costs[rows < min(count, _FEWEST_ROWS)] = np.inf
    least, starts = np.zeros(len(cuts)), [0]
    for end in range(1, len(cuts)):
        totals = least[:end] + costs[:end, end]
        starts.append(int(totals.argmin()))
        least[end] = totals[starts[end]]
    whole, whole_skips = _cost(count, width, before[-1], prices)
    if whole <= least[-1] + _JOINING * prices.call:
        return [RowGroup(every, width, bool(whole_skips))]
    groups, end = list[RowGroup](), len(cuts) - 1
    while end:
        start = starts[end]
        groups.insert(0, RowGroup(order[cuts[start] : cuts[end]], int(widths[start]), bool(skips[start, end])))
        end = start
    return groups if len(groups) > 1 else [groups[0]._replace(rows=every)]


def price_of(lengths: Ints, groups: list[RowGroup], prices: GroupPrices) -> float:
    """Of running these groups, in positions."""
    real = (lengths[group.rows].sum() * group.skips for group in groups)
    return sum(float(_cost(len(one.rows), one.width, each, prices)[0]) for one, each in zip(groups, real, strict=True))


def _cost(rows: Any, width: Any, real: Any, prices: GroupPrices) -> tuple[Any, Any]:
    """Of one group or of many, and whether skipping lowers it. With a ``real`` of 0, it is without skipping."""
    positions = rows * width
    saved = prices.skipped_share * (positions - real) - prices.skipping
    saved = saved - (1 - prices.skipped_share) * 0.1 * positions  # The copies in and out.
    fixed = prices.call + prices.column * width
    return fixed + positions * (1 + prices.pair * width) - np.maximum(saved, 0) * (np.asarray(real) > 0), saved > 0
