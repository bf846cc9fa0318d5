"""What a run's generation would cost with its inputs sorted by length, from each row's own input and answer.

The formulas that price the sorted batches are first held to the batches that ran. If they miss those, it is unknown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np

from ..capture.ledger.generations import STOP_TEST, Generation
from ..capture.ledger.groups import CallEntry
from ..rerun.axes import SequenceAxis
from ..results.decoding import SortedInputs
from ..results.formula import Array, Formula, Shapes
from .figures import GroupAnalysis

_TOLERANCE = 0.01
_LEAST_TIMED = 3  # Loops.
# The least, the likely and the most: of prefill's time that follows its MACs, and of a turn's that follows its context.
_PREFILL_SHARES, _CONTEXT_SHARES = (0.7, 1.0, 1.1), (0.0, 0.1, 0.4)
_DRIFT = 1.05


class _Unknown(Exception):
    """Some of the work cannot be priced on other batches."""


@dataclass(frozen=True, eq=False)
class _RowBatch:
    """The rows of one call, or of one loop's first turn."""

    lengths: Array  # (rows, sequences)
    widths: Array  # (sequences,)
    ends: Array  # The turns that each row needs.
    turns: int = 1

    @classmethod
    def of(cls, axes: Sequence[SequenceAxis], ends: Sequence[int] | None = None, turns: int = 1) -> "_RowBatch":
        if any(not axis.lengths or axis.rows != axes[0].rows or axis.documents or axis.inner for axis in axes):
            raise _Unknown
        lengths, widths = np.array([axis.lengths for axis in axes]).T, np.array([axis.width for axis in axes])
        return cls(lengths, widths, np.array(ends or [1] * len(lengths)), turns)


def if_sorted(loops: Sequence[Generation], analyses: Sequence[GroupAnalysis]) -> SortedInputs | None:
    """None if it is unknown."""
    try:
        return _if_sorted(loops, analyses)
    except _Unknown:
        return None


def _if_sorted(loops: Sequence[Generation], analyses: Sequence[GroupAnalysis]) -> SortedInputs:
    if len({(loop.model, len(loop.first)) for loop in loops}) > 1 or any(loop.ends is None for loop in loops):
        raise _Unknown
    now = [_RowBatch.of(loop.first, loop.ends, loop.turns) for loop in loops]
    key = int(sum(batch.lengths.sum(axis=0) for batch in now).argmax())  # type: ignore[union-attr]
    after = _sorted(now, key, _fixed_turns(loops, now, key))
    later = [_later_turns(batches, loops) for batches in (now, after)]
    inputs = {(int(batch.widths[key]), frozenset(batch.lengths[:, key].tolist())) for batch in now}
    first: list[GroupAnalysis] = []
    rest: list[GroupAnalysis] = []
    prefill, others = np.zeros(2, object), np.zeros(2, object)  # MACs now and afterwards.
    for analysis in (one for one in analyses if one.total().macs):
        group, leads = analysis.group, any(entry.prefill for entry in analysis.group.entries)
        if group.turns:
            (first if leads else rest).append(analysis)
        elif leads or all(_takes(entry, inputs) for entry in group.entries):  # An encoder, or a loss on each batch.
            calls = [_RowBatch.of(entry.axes) for entry in group.entries]
            (prefill if leads else others)[:] += _priced([analysis], _shapes(calls), _shapes(_sorted(calls, 0)))
        elif group.model is loops[0].model and not any(entry.passes for entry in group.entries):
            raise _Unknown  # It may be a loop in which no row was seen to end.
    prefill += _priced(first, _shapes(now), _shapes(after))
    macs_now, macs = prefill + others + _priced(rest, *later)
    return SortedInputs(
        max(0, macs_now - macs),
        all(_is_in_order(batches, key) for batches in _passes(now, key)),
        _time_ratios(loops, now, key, prefill[1] / max(1, prefill[0]), later),
    )


def _time_ratios(
    loops: Sequence[Generation], batches: list[_RowBatch], key: int, prefill_ratio: float, later: list[Shapes]
) -> tuple[float, float, float] | None:
    """A turn costs much the same whatever it holds, and prefill costs a turn and then follows its MACs.

    The rates are medians, since the first loop also loads the weights and the kernels.
    """
    timed = [(loop.seconds, batch) for loop, batch in zip(loops, batches, strict=True) if loop.turns > 1]
    seconds = [(*each, batch) for each, batch in timed if each is not None]
    if len(seconds) < max(len(timed), _LEAST_TIMED):
        return None
    turn = median(decode / (batch.turns - 1) for _, decode, batch in seconds)
    position = median(max(0.0, first - turn) / (len(batch.lengths) * batch.widths[key]) for first, _, batch in seconds)
    prefill = position * sum(len(batch.lengths) * batch.widths[key] for batch in batches)
    turns = [len(shapes.rows) for shapes in later]
    context = [(shapes.rows @ shapes.widths[:, 1:].sum(axis=1)) / max(1, len(shapes.rows)) for shapes in later]
    now = prefill + turn * (len(loops) + turns[0])
    if not now:
        return None

    def ratio(prefill_share: float, context_share: float) -> float:
        decode = turn * turns[1] * (1 + context_share * (context[1] / context[0] - 1))
        return float((prefill * (1 + prefill_share * (prefill_ratio - 1)) + turn * len(loops) + decode) / now)

    least, likely, most = sorted(map(ratio, _PREFILL_SHARES, _CONTEXT_SHARES))
    return least / _DRIFT, likely, most * _DRIFT


def _takes(entry: CallEntry, inputs: set[tuple[int, frozenset[int]]]) -> bool:
    """Whether the call was made on a batch that was generated from. Beams repeat that batch's rows."""
    return any((axis.width, frozenset(axis.lengths or ())) in inputs for axis in entry.axes[:1])


def _fixed_turns(loops: Sequence[Generation], batches: list[_RowBatch], key: int) -> int | None:
    """The turns that every loop takes; None if each stops when its rows have ended."""
    if not any(loop.first[0].source == STOP_TEST for loop in loops) or any(b.turns > b.ends.max() for b in batches):
        if len({loop.turns for loop in loops}) > 1:
            raise _Unknown
        return loops[0].turns
    # A limit that follows the padded width, as max_length does, cuts the rows elsewhere once they are sorted.
    for sign in (1, -1):
        totals = [batch.turns + sign * int(batch.widths[key]) for batch in batches]
        at_limit = [batch for batch, total in zip(batches, totals, strict=True) if total == max(totals)]
        cut = [batch for batch in at_limit if len(set(batch.lengths[batch.ends == batch.turns, key].tolist())) > 1]
        if len({batch.turns for batch in (at_limit if len(at_limit) == len(batches) > 2 else cut)}) > 1:
            raise _Unknown
    return None


def _passes(batches: list[_RowBatch], key: int) -> Iterator[list[_RowBatch]]:
    """Those that can be sorted together. A pass ends with a short batch, or where its batches come again."""
    seen = [batch.lengths[:, key].tobytes() for batch in batches]
    again = (size for size in range(1, len(seen)) if seen[size] == seen[0] and seen[size:] == seen[:-size])
    period, rows, start = next(again, len(seen)), max(len(batch.lengths) for batch in batches), 0
    for end, batch in enumerate(batches, 1):
        if end % period == 0 or end == len(batches) or len(batch.lengths) < rows:
            yield batches[start:end]
            start = end


def _is_in_order(batches: list[_RowBatch], key: int) -> bool:
    columns = [batch.lengths[:, key] for batch in batches]
    return any(all(a.max() <= b.min() for a, b in pairwise(order)) for order in (columns, columns[::-1]))


def _sorted(batches: list[_RowBatch], key: int, turns: int | None = None) -> list[_RowBatch]:
    """Shortest first, with equals in the order in which they came."""
    found = []
    for together in _passes(batches, key):
        lengths, ends = (np.concatenate([getattr(batch, name) for batch in together]) for name in ("lengths", "ends"))
        order, size = np.argsort(lengths[:, key], kind="stable"), len(together[0].lengths)
        for rows in np.split(order, range(size, len(order), size)):
            found.append(_RowBatch(lengths[rows], lengths[rows].max(axis=0), ends[rows], turns or ends[rows].max()))
    return found


def _shapes(batches: list[_RowBatch]) -> Shapes:
    return Shapes.of([(batch.widths.tolist(), batch.lengths.T.tolist()) for batch in batches])


def _later_turns(batches: list[_RowBatch], loops: Sequence[Generation]) -> Shapes:
    """A context grows by a position each turn, up to the size at which it was seen to stop. A source does not grow."""
    first, last = (
        np.array([[axis.width for axis in getattr(loop, end)] for loop in loops]) for end in ("first", "last")
    )
    grows = (last > first).any(axis=0)
    stopped = last < first + np.array([[loop.turns - 1] for loop in loops])
    most = np.where(grows & stopped.any(axis=0), last.max(axis=0), np.iinfo(np.int64).max)
    turns = [np.minimum(batch.widths + np.arange(1, batch.turns)[:, None] * grows, most) for batch in batches]
    rows = np.repeat([len(batch.lengths) for batch in batches], list(map(len, turns)))
    widths = np.concatenate(turns)
    return Shapes(rows, widths, widths, np.ones_like(rows), widths[:0], rows[:0], rows[:0])


def _priced(analyses: list[GroupAnalysis], now: Shapes, after: Shapes) -> tuple[int, int]:
    """The forward MACs, now and afterwards, of groups that do the same work."""
    macs = sum(analysis.total().macs for analysis in analyses)
    if not macs:
        return 0, 0
    largest = max(analyses, key=lambda analysis: len(analysis.group.entries))
    group, pooled = largest.group, largest.pooled()
    alone = (largest.layers[layer] for layer in group.tallies if layer not in pooled)
    formulas = [each.turn if group.turns else each.forward for each in (*largest.pools.values(), *alone)]
    whole = sum(filter(None, formulas), Formula())
    if any(entry.passes for entry in group.entries) or abs(whole.total(now) - macs) > _TOLERANCE * macs:
        raise _Unknown
    return macs, macs * whole.total(after) // whole.total(now)
