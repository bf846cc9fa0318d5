"""Predicts how long ranks wait for the one with the longest batch.

The waiting cannot be read from a clock: it happens inside backward, where every rank ends at the same moment.

1. Forward time is fitted as a straight line in one measure of a step's work, without the first step, stalled steps and
   slow ranks. The measure is whichever fits best.
2. The rank with the most work in a step waits for nobody, so its times scale that line up to a whole step. If some rank
   is slow for another cause, the one with the shortest backward is taken instead.
3. A rank waits for the difference between its work and the most, on that line, and never longer than its backward took.
4. For bucketing, the same rows are dealt as ``BucketBatchSampler`` deals them, and put on the same line.

Steps under ``no_sync`` count with the next that synchronises. The figure is too high in a short profile where
communication is much of backward. A short profile also understates what bucketing recovers, since the sampler has the
whole data set to choose from. A slow loader or device is no part of it: ``slow_ranks`` measures those.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..lengths.bucketing import loose_order
from ..results.batch import Batch
from ..results.ranks import Ranks, Waiting
from ..results.result import Result
from .meetings import meeting_places, training_steps

Matrix = NDArray[np.float64]  # (ranks, steps)
_MACS = "MACs"
_STEPS_FOR_A_LINE = 10
_VARIETY_FOR_A_LINE = 0.15
_STALL = 5  # Times the median distance from the line.


@dataclass(frozen=True)
class _Line:
    """Forward seconds as a straight line in one measure of a step's work."""

    driver: str
    slope: float
    misfit: float


def predict_waiting(ranks: Ranks, results: Sequence[Result]) -> Ranks:
    """``ranks`` with the waiting filled in, or the reason why it is unknown. ``results`` go with its members."""
    if len(results) < 2:
        return replace(ranks, waiting_unknown="it takes the profiles of at least two ranks")
    trained = [training_steps(result) for result in results]
    meetings = meeting_places(results, trained)
    if not (count := meetings[-1] + 1 if meetings else 0):
        return replace(ranks, waiting_unknown="ranks meet in backward, and not all of them had one timed")
    steps = [[result.steps[index] for index in own[:count]] for result, own in zip(results, trained, strict=True)]
    forward, backward, macs = (
        np.array([[getattr(step, name) for step in own] for own in steps], dtype=np.float64)
        for name in ("forward_seconds", "backward_seconds", "macs")
    )
    batches = _batches(results, [own[:count] for own in trained])
    packed = any(layer.packed for layer in results[0].layers)
    works = {_MACS: macs}
    if batches:
        sizes = [(len(batch.lengths), batch.width, batch.real_positions) for batch in batches]
        rows, widths, real_positions = np.array(sizes, dtype=np.float64).T.reshape(3, *macs.shape)
        works = {**_drivers(rows, widths, real_positions, packed), **works}

    sound = [all(delay.cause not in ("forward", "core") for delay in member.delays) for member in ranks.members]
    fits = [fit for driver, work in works.items() if (fit := _fit(driver, work[sound], forward[sound]))]
    works = {driver: _between(meetings, work) for driver, work in works.items()}
    forward, backward = _between(meetings, forward), _between(meetings, backward)
    even = not any(np.ptp(work, axis=0).any() for work in works.values())
    if not fits and not even:
        return replace(ranks, waiting_unknown="the forward time did not grow with the work in a step")
    best = min(fits, key=lambda fit: fit.misfit, default=_Line(_MACS, 0.0, 0.0))
    work = works[best.driver]
    slowest, uneven = work.argmax(axis=0), np.ptp(work, axis=0) > 0
    whole_step = _whole_step(best, backward.argmin(axis=0) if ranks.slow else slowest, work, forward, backward)
    waits = np.minimum(whole_step * best.slope * _shortfall(work), backward)
    waiting = Waiting(
        best.driver,
        tuple(waits.mean(axis=0).tolist()),
        tuple(ranks.members[index].rank if differs else None for index, differs in zip(slowest, uneven, strict=True)),
        float((forward + backward).mean(axis=0).sum()),
    )
    if shaped := min((fit for fit in fits if fit.driver != _MACS), key=lambda fit: fit.misfit, default=None):
        bucketed = _between(meetings, _bucketed(batches, macs.shape, packed)[shaped.driver])
        waiting = _with_bucketing(waiting, works[shaped.driver], bucketed, whole_step * shaped.slope)
    held_up = np.bincount(slowest[uneven], minlength=len(results))
    members = zip(ranks.members, waits.sum(axis=1).tolist(), held_up.tolist(), strict=True)
    return replace(
        ranks,
        members=tuple(replace(each, waiting_seconds=wait, slowest_steps=times) for each, wait, times in members),
        waiting=waiting,
    )


def _between(meetings: Sequence[int], grid: Matrix) -> Matrix:
    """Summed from one meeting to the next, since a short batch makes up for a long one in between."""
    return np.add.reduceat(grid, [0, *(place + 1 for place in meetings[:-1])], axis=1)


def _batches(results: Sequence[Result], steps: Sequence[Sequence[int]]) -> list[Batch]:
    """The first batch of each of those steps, rank after rank; empty unless every one is known."""
    found = []
    for result, indices in zip(results, steps, strict=True):
        by_step = {batch.step: batch for batch in reversed(result.batches)}
        if not by_step.keys() >= set(indices):
            return []
        found += [by_step[index] for index in indices]
    return found


def _drivers(rows: Matrix, widths: Matrix, real_positions: Matrix, packed: bool) -> dict[str, Matrix]:
    """The sizes of a batch that time can follow. A dense model's time does not depend on its real steps."""
    return {"padded steps": rows * widths, **({"longest row": widths, "real steps": real_positions} if packed else {})}


def _settled(grid: Matrix) -> Matrix:
    """Without the first step, which warms up, if there are enough others."""
    return grid[:, 1:] if grid.shape[1] > 2 else grid


def _fit(driver: str, work: Matrix, seconds: Matrix) -> _Line | None:
    """Least squares, less the stalled steps: those far from the line through the light and heavy steps' medians."""
    work, seconds = _settled(work).ravel(), _settled(seconds).ravel()
    heavy = work > work.mean()
    if heavy.all() or not heavy.any():
        return None
    rise, run = (float(np.median(each[heavy]) - np.median(each[~heavy])) for each in (seconds, work))
    slope = rise / run
    line = slope * work + np.median(seconds - slope * work)
    distances = np.abs(seconds - line) / np.maximum(line, seconds.min())
    sound = distances <= _STALL * np.median(distances)
    if heavy[sound].any() and not heavy[sound].all():
        centred = work[sound] - work[sound].mean()
        slope = float(centred @ (seconds[sound] - seconds[sound].mean()) / (centred @ centred))
    residuals = seconds - slope * work
    return _Line(driver, slope, float(np.abs(residuals - np.median(residuals)).mean())) if slope > 0 else None


def _whole_step(fit: _Line, last: NDArray[np.intp], work: Matrix, forward: Matrix, backward: Matrix) -> float:
    """The time that more work adds to a step, over what it adds to the forward. The ``last`` ranks did not wait."""
    most, ahead, back = (np.take_along_axis(grid, last[None], axis=0) for grid in (work, forward, backward))
    ratio = 1 + float(np.median(_settled(back / ahead)))
    # That counts communication as work. Where the slowest batch varies enough, its own line tells the two apart.
    varied = most.size >= _STEPS_FOR_A_LINE and most.std() >= _VARIETY_FOR_A_LINE * most.mean()
    if varied and fit.slope and (whole := _fit(fit.driver, most, ahead + back)):
        return min(ratio, max(1.0, whole.slope / fit.slope))
    return ratio


def _shortfall(work: Matrix) -> Matrix:
    """How much less each rank had to do than the step's slowest."""
    shortfall: Matrix = work.max(axis=0) - work
    return shortfall


def _bucketed(batches: Sequence[Batch], shape: tuple[int, ...], packed: bool) -> Mapping[str, Matrix]:
    """The same rows in as many batches, dealt as the sampler does: a step takes batches of neighbouring lengths."""
    lengths = np.sort(np.fromiter(chain.from_iterable(batch.lengths for batch in batches), np.int32))[::-1]
    lengths = lengths[loose_order(lengths, seed=0, epoch=0)]
    edges = np.arange(len(batches) + 1) * len(lengths) // len(batches)
    sizes: Any = (
        np.diff(edges),
        np.maximum.reduceat(lengths, edges[:-1]),
        np.add.reduceat(lengths, edges[:-1], dtype=float),
    )
    rows, widths, real_positions = (each.astype(np.float64).reshape(shape[::-1]).T for each in sizes)
    return _drivers(rows, widths, real_positions, packed)


def _with_bucketing(waiting: Waiting, now: Matrix, bucketed: Matrix, seconds_each: float) -> Waiting:
    short_now, short_then = (float(_shortfall(work).mean(axis=0).sum()) for work in (now, bucketed))
    most_now, most_then = (float(work.max(axis=0).sum()) for work in (now, bucketed))
    return replace(
        waiting,
        bucketed_seconds=short_then * (waiting.seconds / short_now if short_now else seconds_each),
        # A line that is steeper than proportional would promise more than all of the time.
        bucketed_saving=(most_now - most_then) * min(seconds_each, waiting.model_seconds / most_now),
    )
