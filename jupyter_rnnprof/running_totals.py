"""The figures so far, at a cost that follows the calls since the last reading and not the length of the run."""

from collections.abc import Sequence
from itertools import takewhile
from time import perf_counter

from .analysis.figures import sum_if_known
from .analysis.given import has_misplaced
from .analysis.positions import PositionCount, PositionTally
from .capture.generation.outer_loop import OuterLoop
from .capture.ledger.groups import CallEntry, CallGroup
from .capture.ledger.ledger import Ledger
from .capture.ledger.timeline import PROFILER
from .capture.watcher import Watcher
from .results.batch import common_unit
from .results.so_far import Bounded, SoFar, WarmingUp

_ENOUGH_CALLS = 16  # For a rate within one step. With fewer, the call that is under way would distort it.
_Calls = list[tuple[CallGroup, list[CallEntry]]]


class RunningTotals:
    """Reads the open ledger from the run's own thread. It changes nothing, and waits for no device.

    Steps that can no longer change are added up once. The latest are added anew each time, since a backward may yet
    join them, and a generating loop take back their calls.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._positions = PositionTally()
        self._added: dict[CallGroup, int] = {}  # How many of each group's calls are in it.
        self._steps = self._macs = self._loops = 0
        self._generated: int | None = 0
        self._trained = self._doubted = False  # The second: lengths that the calls were filed with may yet be changed.

    def read(self) -> SoFar | WarmingUp | None:
        """None while there is nothing to tell."""
        window, ledger, loop = self._watcher.window, self._watcher.ledger, self._watcher.open_loop
        step = window.steps.current
        if step is None or window.is_full:
            return None
        if window.is_warming_up:
            return WarmingUp(step.earliest + window.steps.skip + 1, window.steps.skip)
        self._add_steps(ledger)
        macs = self._macs + ledger.steps[-1].macs
        if not macs:
            return None
        behind = ledger.timeline.step_behind()
        running = (behind or step).index
        latest = self._settle(ledger, min(step.earliest, running) - 1)
        generating = bool(loop or ledger.generations) and not self._trained
        whole = generating or running <= 0  # Otherwise the figures are those of the steps that have ended.
        if not whole:
            latest = [(group, [one for one in calls if one.step.index < running]) for group, calls in latest]
        turns = sum(not one.axes for group, calls in latest if group.turns for one in calls)
        early = whole and not generating and (behind or sum(len(calls) for _, calls in latest) < _ENOUGH_CALLS)
        # Only a later call of the step may show whose the given lengths are.
        unsure = self._doubted or (early and self._watcher.batches.has_given_lengths)
        counts = {} if unsure else self._counts(latest, loop if whole else None, turns)

        seconds, busy = _seconds(ledger, perf_counter() if whole or behind else step.whole.start)
        real = None if early else _first(counts)
        if generating:
            real = None if ledger.checks_drafts else self._tokens(ledger, loop, turns)
        return SoFar(
            Bounded(min(step.index, max(step.earliest, 0)) + 1, "≥" if step.index > step.earliest + 1 else ""),
            Bounded(macs, "≥" if ledger.uncounted else ""),
            seconds,
            Bounded(real.value / busy, real.bound) if real and busy else None,
            _padding(list(counts.values())),
            common_unit(ledger.units),
            generating,
            next(iter(counts)) if len(counts) > 1 and not generating else "",
        )

    def _add_steps(self, ledger: Ledger) -> None:
        """Work goes only to the last."""
        ended = ledger.steps[self._steps : -1]
        self._steps += len(ended)
        self._macs += sum([step.macs for step in ended])
        self._trained = self._trained or any(step.backward for step in ended)

    def _settle(self, ledger: Ledger, before: int) -> _Calls:
        """Add the calls of the steps before that one to the tally, and give the others."""
        settled: _Calls = []
        latest: _Calls = []
        for group in ledger.groups.values():
            calls = group.entries[self._added.get(group, 0) :]
            waiting = sum(1 for _ in takewhile(lambda one: one.step.index >= before, reversed(calls)))
            ready = len(calls) - waiting
            self._added[group] = self._added.get(group, 0) + ready
            settled.append((group, calls[:ready]))
            latest.append((group, calls[ready:]))
            # Where a loss decides which of a loop's turns count, their lengths are withdrawn at the end.
            self._doubted |= group.turns and any(one.passes for one in calls)
        if self._watcher.batches.has_given_lengths:
            calls = [one for _, each in (*settled, *latest) for one in each]
            self._doubted |= self._watcher.batches.given_lengths_may_move or has_misplaced(calls)
        self._positions.add(settled)
        return latest + ledger.open_work()

    def _counts(self, latest: _Calls, loop: OuterLoop | None, turns: int) -> dict[str, PositionCount]:
        """Of a loop that is still open only the prompts are known, as nothing has yet shown which rows have ended."""
        if loop is None:
            return self._positions.copy().add(latest).counts
        prompts = CallEntry((loop.first.prompt, *loop.first.memory), loop.call_log.step)
        counts = self._positions.copy().add([*latest, (CallGroup(loop.layer, turns=True), [prompts])]).counts
        for count in list(counts.values())[:1]:
            count.unrevealed += (turns + 1) * _rows(loop)
        return counts

    def _tokens(self, ledger: Ledger, loop: OuterLoop | None, turns: int) -> Bounded | None:
        ended = ledger.generations[self._loops :]
        self._loops += len(ended)
        self._generated = sum_if_known([self._generated, *(each.tokens for each in ended)])
        if self._generated is None or self._doubted:
            return None
        return Bounded(self._generated + turns * _rows(loop), "≤") if loop else Bounded(self._generated)


def _rows(loop: OuterLoop) -> int:
    return max(loop.first.prompt.rows, loop.feedback.rows)


def _seconds(ledger: Ledger, until: float) -> tuple[float | None, float | None]:
    """The run's time, and that from its first step's start ``until`` then, both without the profiler's share."""
    timeline, now = ledger.timeline, perf_counter()
    if timeline.clock is None or timeline.other_threads:
        return None, None
    own, first = timeline.activities[PROFILER], ledger.steps[0].start
    return now - ledger.began - own, (until - first) * max(0.0, 1 - own / (now - first)) if now > first else None


def _first(counts: dict[str, PositionCount]) -> Bounded | None:
    count = next(iter(counts.values()), None)
    return Bounded(count.real, "≥" if count.unrevealed else "") if count and count.padded else None


def _padding(counts: Sequence[PositionCount]) -> Bounded | None:
    """Batches that revealed no lengths may turn out to have had no padding."""
    if not counts or not all(count.padded for count in counts):
        return None
    unrevealed = sum(count.unrevealed for count in counts)
    padding = sum(count.padded - count.real for count in counts)
    if unrevealed and not padding:
        return None
    return Bounded(padding / (sum(count.padded for count in counts) + unrevealed), "≥" if unrevealed else "")
