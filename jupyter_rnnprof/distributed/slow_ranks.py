"""Finds the ranks that hold a job up, and the cause, from each rank's measured time.

Only a rank's own time counts: loading, its forward, the optimiser, validation and its other code. Backward and
collectives are left out, since that is where a quick rank waits. The time is summed from one meeting of the ranks to
the next, so the warm-up before the first and the saving after the last are left out too. With no backward the ranks do
not meet, and their steps are compared one by one.

For each cause, every rank is compared with a quick one: that at the lower quartile, so that half of a job can be slow.
A rank is named if its excess is large, both beside that rank's time and beside the whole step's, and is either steady
(Student's t, without the highest and the lowest interval) or comes in several long stalls, as from a loader's workers.
One stall names nobody. A forward counts only beyond what a larger batch explains, which ``waiting`` predicts apart.
It is put down to a busy core if that rank, far more than the quick one, was ready to run and had none.

A wait in a collective that was not seen would pass for other code. It only ever makes a rank as late as the one that it
waits for, so any cause but loading must also make the rank's own time longer in all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ..results.ranks import Delay, DelayCause, Pace, Ranks, StepActivities
from ..results.result import Result
from ..support.chance import student_95
from .meetings import meeting_places, training_steps

Matrix = NDArray[np.float64]  # (ranks, intervals)
_CAUSES: list[DelayCause] = [cause for cause in get_args(DelayCause) if cause != "core"]
_LEAST_SHARE = 0.05  # Of the time between meetings.
_LEAST_SECONDS = 0.001
_LEAST_RATIO = {"loading": 1.25}  # Over the quick rank's time.
_LEAST_CORE_RATIO = 1.4  # For the rest, since the cores of one machine can differ by a third for a while.
_LEAST_REACH = 3.0  # Standard errors. Many ranks and causes are tried, and one in twenty would pass at two.
_BUSY_RATIO = 3.0  # On a machine that starves every rank, one can fare this much worse by chance.
_STALLS = 3
_TO_TRIM = 5


def find_slow_ranks(ranks: Ranks, results: Sequence[Result]) -> Ranks:
    """``ranks`` with its pace and its members' delays, or the reason why they are unknown."""
    if len(results) < 2:
        return replace(ranks, pace_unknown="it takes the profiles of at least two ranks")
    activities = [found for result in results if (found := _activities(result))]
    if len(activities) < len(results):
        timed = all(result.timing.outside is not None for result in results)
        reason = "the profiles were saved by an earlier version" if timed else "the model's times are unknown"
        return replace(ranks, pace_unknown=reason)
    trained = [training_steps(result) for result in results]
    meet = any(trained)
    steps = trained if meet else [list(range(len(result.steps))) for result in results]
    if len(places := meeting_places(results, steps)) < 3:
        return replace(ranks, pace_unknown="it takes three steps on every rank, not counting those under no_sync")
    rows = [_by_interval(*each, places) for each in zip(results, activities, steps, strict=True)]
    spent = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    pace = Pace(places[-1] - places[0], float(spent["all"].sum(axis=1).mean()), meet)
    # The stages of a pipeline have different layers, whose times their work does not explain.
    alike = len({sum(layer.parameters for layer in result.layers) for result in results}) == 1
    delays: list[list[Delay]] = [[] for _ in results]
    for cause in _CAUSES:
        if alike or cause not in ("forward", "optimizer"):
            for index, delay in _delays(cause, spent, [member.rank for member in ranks.members]):
                delays[index].append(delay)
    members = [
        replace(member, delays=tuple(sorted(own, key=lambda delay: -delay.seconds)))
        for member, own in zip(ranks.members, delays, strict=True)
    ]
    return replace(ranks, members=tuple(members), pace=pace)


def _activities(result: Result) -> StepActivities | None:
    found = result.ranks.origin.activities if result.ranks and result.ranks.origin else None
    return found if found and len(found.loading) == len(result.steps) and result.timing.outside is not None else None


def _by_interval(
    result: Result, activities: StepActivities, steps: Sequence[int], places: Sequence[int]
) -> dict[str, NDArray[np.float64]]:
    """One rank's seconds and work from each meeting to the next. ``steps`` are those that are no validation."""
    meetings = np.array(steps)[places]
    start, forward, backward, macs = np.array(
        [(step.start, step.forward_seconds or 0, step.backward_seconds or 0, step.macs) for step in result.steps],
        dtype=np.float64,
    ).T
    main, widths = np.isin(np.arange(len(start)), steps), np.zeros(len(start))
    for batch in result.batches:
        widths[batch.step : batch.step + 1] = batch.width
    named = np.array([activities.loading, activities.optimizer, activities.collectives, activities.profiler])
    whole = np.diff(start, append=start[-1])

    def after(values: Any) -> Any:
        """What follows a step's backward makes the rank late for the next meeting."""
        return np.diff(np.concatenate([[0], np.cumsum(values)])[meetings])

    def before(values: Any) -> Any:
        return np.diff(np.cumsum(values)[meetings])

    return {
        "all": after(whole),
        "loading": after(activities.loading),
        "optimizer": after(activities.optimizer),
        "other": after(whole - forward - backward - named.sum(axis=0)),
        "queued": after(activities.queued if len(activities.queued) == len(start) - 1 else 0 * start),
        "forward": before(forward * main),
        "validation": before(forward * ~main),
        "macs": before(macs * main),
        "widths": before(widths * main),
    }


def _delays(cause: DelayCause, spent: dict[str, Matrix], numbers: Sequence[int]) -> Iterator[tuple[int, Delay]]:
    """Each slow rank's place among the members, and its delay."""
    own, period = spent[cause], spent["all"].mean()
    slowness = own / np.maximum(spent["macs"], 1) if cause == "forward" else own
    quick = int(np.argsort(_trimmed(slowness).sum(axis=1), kind="stable")[(len(own) - 1) // 4])
    excess = _excess(cause, spent, quick)
    mean, kept = excess.mean(axis=1), _trimmed(excess)
    usual, typical, count = own.mean(axis=1) - mean, kept.mean(axis=1), kept.shape[1]
    least = np.maximum((_LEAST_RATIO.get(cause, _LEAST_CORE_RATIO) - 1) * usual, _LEAST_SHARE * period)
    large = np.minimum(mean, typical) >= np.maximum(least, _LEAST_SECONDS)
    steady = typical > max(_LEAST_REACH, student_95(count - 1)) * kept.std(axis=1, ddof=1) / np.sqrt(count)
    stalls = (excess > np.median(spent["all"]) / 2).sum(axis=1) >= _STALLS
    slow = large & (steady | (stalls & (typical >= np.maximum(usual, 2 * _LEAST_SHARE * period))))
    queued = spent["queued"].sum(axis=1)
    starved = queued >= excess.sum(axis=1) / 2
    alone = queued >= _BUSY_RATIO * queued[quick]
    if cause != "loading":
        slow &= sum(_excess(each, spent, quick).mean(axis=1) for each in _CAUSES) >= mean / 2
        slow &= ~starved | alone | (mean >= (_BUSY_RATIO - 1) * usual)
    for index in np.flatnonzero(slow).tolist():
        seconds = float(excess[index].sum())
        if cause == "forward" and starved[index] and alone[index]:
            yield index, Delay("core", seconds, float(queued[index]), float(queued[quick]), numbers[quick])
        else:
            its, quicks = (max(0.0, float(own[each].sum())) for each in (index, quick))
            yield index, Delay(cause, seconds, its, quicks, numbers[quick])


def _excess(cause: DelayCause, spent: dict[str, Matrix], quick: int) -> Matrix:
    """Over the quick rank's. A forward's time grows at most as its work does, or for a recurrent layer its width."""
    allowed: Any = 1.0
    if cause == "forward":
        allowed = np.maximum(
            1.0, np.maximum(*(spent[one] / np.maximum(spent[one][quick], 1) for one in ("macs", "widths")))
        )
    excess: Matrix = spent[cause] - allowed * spent[cause][quick]
    return excess


def _trimmed(grid: Matrix) -> Matrix:
    return np.sort(grid, axis=1)[:, 1:-1] if grid.shape[1] >= _TO_TRIM else grid
