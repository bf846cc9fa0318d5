"""Gives each stretch of a run's time to the layer, the backward pass or the other activity that was running.

On CUDA a stretch is the time that its work added to the run. So loading, or a layer on the CPU, takes only the time in
which the device had nothing to do, and a loader that keeps ahead of it takes none. The hooks inside a call are not
taken off, so a run that waits on its launches is slower watched. Nor is bookkeeping that the device hid, even if the
host falls behind later because of it. Layers that run side by side on several streams are each charged the shared time.
"""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import sqrt
from time import perf_counter
from typing import Any

import torch

from ...results.notes import Note, NoteKind
from ...results.timing import NO_CLOCK, Span
from ...support import formatting
from ...support.clocks import Clock, HostClock, accelerator_may_be_busy, clock_for
from ..hooks.node_makers import NodeMakers
from .alarm import Alarm
from .backward_times import BackwardPart, BackwardTimes
from .steps import StepLog

BACKWARD = "backward"
# The activities outside the model that can be told apart. An optimiser's step is the second or the third.
LOADING, OPTIMIZER, FUSABLE, PROFILER, COLLECTIVES = "loading", "optimizer", "fusable", "profiler", "collectives"
ACTIVITIES = LOADING, OPTIMIZER, FUSABLE, PROFILER, COLLECTIVES
_ASIDE = LOADING, COLLECTIVES  # They may use a queue of their own, and cost what they hold up that of the model.
MOST_SPANS = 5000
_MOST_PENDING = 512
_NOTABLE_SHARE = 0.1  # Of the run's time.


@dataclass(slots=True)
class TimeTotal:
    """Seconds, with the sum of each step's squared for their spread."""

    seconds: float = 0.0
    step: StepLog | None = None
    steps: int = 0
    latest: float = 0.0
    squares: float = 0.0

    @property
    def error(self) -> float | None:
        """The standard error of ``seconds``."""
        if self.steps < 2:
            return None
        variance = (self.squares + self.latest**2 - self.seconds**2 / self.steps) / (self.steps - 1)
        return sqrt(max(variance, 0.0) * self.steps)


class Timeline:
    """All stretches are on one clock, so they add up: the host's, until the run is seen to use an accelerator.

    On CUDA a stretch is a pair of events, read once the device has passed them: it never waits until the end.
    ``busy`` are the devices that may still have work from before the run.
    """

    def __init__(self, busy: Iterable[torch.device] = ()) -> None:
        self.totals: dict[Any, TimeTotal] = {}  # Of each layer, and of backward.
        self.backward, self.makers = BackwardTimes(), NodeMakers()
        self.activities = dict.fromkeys(ACTIVITIES, 0.0)
        self.on_host = dict.fromkeys(ACTIVITIES, 0.0)  # The same by the host's clock, with its waits for the device.
        self.untimed: set[Any] = set()
        self.whole = True  # Whether every stretch could be timed.
        self.other_threads = False  # Whether layers ran in any.
        self.steps: dict[StepLog | None, list[float]] = {}  # Forward and backward seconds.
        # Before the first step, and in those that are entered here.
        self.step_activities: dict[StepLog | None, dict[str, float]] = {None: {}}
        self.calls: list[tuple[str, float, float]] = []  # The first of them: name, start and end on the host.
        self.step: StepLog | None = None
        self.alarm = Alarm()
        self.clock: Clock | None = HostClock()
        self.clocks: dict[torch.device, Clock | None] = {}
        # Set by ``finish`` and in a copy: the whole run's seconds, and the clock that they are true by.
        self.elapsed, self.elapsed_by = 0.0, HostClock.name
        self._overlapped = False
        self._owner: Any = None
        self._since: Any = None
        self._interrupted: tuple[Any, float] = (None, 0.0)  # Whose time the running activity interrupted, and when.
        self._pending: deque[tuple[Clock, Any, Any, Any, StepLog | None]] = deque()
        self._read_up_to: Any = None
        self._origins = _marks((device, clock_for(device)) for device in busy)
        self._ends: dict[torch.device, Any] | None = None  # Where a copy was made.
        self._finished = False
        self.began = perf_counter()

    def use(self, device: torch.device) -> None:
        """The run works on this device too. An accelerator's clock also times the host's work, but no other's."""
        if device not in self.clocks:
            clock = self.clocks[device] = clock_for(device)
            if device.type != "cpu":
                owner = self.switch(None)
                self.clock = clock if len(self._accelerators()) == 1 else None
                self.switch(owner)

    def mark(self) -> Any:
        return None if self.clock is None else self.clock.mark()

    def switch(self, owner: Any, at: Any = None) -> Any:
        """From now, or from the mark ``at``, time belongs to ``owner``. Returns the one before."""
        before, clock = self._owner, self.clock
        if before is None and owner is None:
            return None
        now = at if at is not None or clock is None else clock.mark(before in _ASIDE or owner in _ASIDE)
        if before is not None:
            if clock is None or now is None or self._since is None:
                self.untimed.add(before)
                self.whole = False
            elif type(now) is float:
                self._add(before, now - self._since, self.step)
            else:
                self._pending.append((clock, self._since, now, before, self.step))
                if len(self._pending) > _MOST_PENDING:
                    self._read()
        self._owner, self._since = owner, now
        return before

    def hand_over(self, owner: Any, ended: Any = None, began: float = 0.0) -> float:
        """As ``switch`` to a layer or to none, but it returns the host's time, and is quick on the host's clock.

        A call that ends here gives its layer as ``ended``, and the host's time at its start.
        """
        self.makers.running(owner)
        now, step, total = perf_counter(), self.step, self.totals.get(self._owner)
        if total is not None and type(self.clock) is HostClock and (pair := self.steps.get(step)) is not None:
            seconds = now - self._since
            if total.step is step:
                total.latest += seconds
            else:
                total.squares += total.latest * total.latest
                total.step, total.latest = step, seconds
                total.steps += 1
            total.seconds += seconds
            pair[0] += seconds
            self._owner, self._since = owner, now
        else:
            self.switch(owner)
        if ended is not None and len(self.calls) < MOST_SPANS:
            self.calls.append((ended.name, began, now))
        return now if now < self.alarm.due else self.ring_if_due()

    def ring_if_due(self) -> float:
        """What the alarm does is the profiler's own time. Returns the host's time afterwards."""
        if perf_counter() >= self.alarm.due and self._owner not in ACTIVITIES:
            self.begin(PROFILER)
            try:
                self.alarm.ring()
            finally:
                self.end(PROFILER)
        return perf_counter()

    def step_behind(self) -> StepLog | None:
        """The earlier step that the device is still on, if the host has got ahead of it. It does not wait."""
        self._read()
        step = next((step for *_, step in self._pending if step is not None), None)
        return step if step is not None and self.step is not None and step.index < self.step.index else None

    def spans(self) -> tuple[Span, ...]:
        return tuple(Span(name, max(0.0, start - self.began), end - start) for name, start, end in self.calls)

    def begin(self, activity: str) -> None:
        """Activities do not nest: one inside another is part of that."""
        if self._owner not in ACTIVITIES:
            self._interrupted = self.switch(activity), perf_counter()

    def end(self, *activities: str) -> None:
        """End whichever of these is running, if any."""
        if self._owner in activities:
            before, began = self._interrupted
            self.on_host[self.switch(before)] += perf_counter() - began

    def finish(self) -> None:
        """Wait for the devices. The run lasted from when they had done all earlier work until they had done its own."""
        self.switch(None)
        if self._ends is None:
            self.elapsed = perf_counter() - self.began
        # After an error on the device, waiting raises, and this is how things stay.
        whole, self.whole, self.elapsed_by, self._finished = self.whole, False, NO_CLOCK, True
        accelerators = self._accelerators()
        spans = [span for device, clock in accelerators.items() if clock and (span := self._span_on(device, clock))]
        self._read()
        self.untimed.update(owner for *_, owner, _ in self._pending)
        self.whole = whole and not self._pending
        self._settle()
        if len(spans) < len(accelerators):
            self.elapsed_by = NO_CLOCK
        elif spans:
            starts, ends, names = zip(*spans, strict=True)
            self.elapsed = max(0.0, max(ends) - max(starts))
            # While one device was on earlier work, another may have been on this run's, or waiting for it.
            self.elapsed_by = names[0] if max(starts) - min(starts) <= _NOTABLE_SHARE * self.elapsed else NO_CLOCK
        stretches = sum(self.activities.values()) + sum(total.seconds for total in self.totals.values())
        if self.clock is not None and self.clock.several_queues and stretches > (1 + _NOTABLE_SHARE) * self.elapsed:
            self.whole, self._overlapped = False, True
            self.untimed.update(self.totals)

    def copy(self) -> "Timeline":
        """One that ends here. It waits for no device: until it is finished, it covers what the device has done."""
        twin = copy.copy(self)
        twin.totals = {owner: replace(total) for owner, total in self.totals.items()}
        twin.steps = {step: pair.copy() for step, pair in self.steps.items()}
        twin.activities, twin.on_host = self.activities.copy(), self.on_host.copy()
        twin.step_activities = {step: spent.copy() for step, spent in self.step_activities.items()}
        twin.untimed, twin.clocks, twin._pending = self.untimed.copy(), self.clocks.copy(), self._pending.copy()
        twin.calls, twin.backward = self.calls.copy(), self.backward.copy()
        if self._finished:
            return twin
        twin.switch(None)
        accelerators = twin._accelerators()
        if twin._ends is None:
            twin._ends, twin.elapsed = _marks(accelerators.items()), perf_counter() - self.began
        twin._read()
        twin._settle()
        for device, clock in accelerators.items():
            origin, latest = twin._origins.get(device), twin._read_up_to
            if clock is not None and clock is twin.clock and origin is not None:
                twin.elapsed = clock.seconds(origin, latest) if latest is not None and clock.reached(origin) else 0.0
        return twin

    def notes(self) -> Iterator[Note]:
        """Why times are unknown, or may differ from an unwatched run's."""
        accelerators = self._accelerators()
        unknown = "so the model's times are unknown."
        if self.other_threads:
            yield Note(
                NoteKind.OTHER_THREADS,
                f"Layers ran in other threads, as DataParallel's replicas do. Only one thread is watched, {unknown} "
                "Profile the model in the thread that calls it: on one device, or under DistributedDataParallel.",
            )
        elif unclocked := [str(device) for device, clock in accelerators.items() if clock is None]:
            yield Note(NoteKind.UNTIMED, f"There is no timer for {formatting.listed(unclocked)}, {unknown}")
        elif len(accelerators) > 1:
            devices = formatting.listed(list(map(str, accelerators)))
            yield Note(NoteKind.UNTIMED, f"The run is split over {devices}, whose work can overlap, {unknown}")
        elif self._overlapped:
            yield Note(NoteKind.UNTIMED, f"Work ran side by side on several CUDA streams, {unknown}")
        elif self.untimed and not self.whole:
            yield Note(NoteKind.UNTIMED, f"No timer can run while a CUDA graph is captured, {unknown}")
        elif accelerators and self.whole and not self._pending:
            waited = self.on_host[PROFILER] - self.activities[PROFILER]
            outside = self.elapsed - self.activities[PROFILER] - sum(total.seconds for total in self.totals.values())
            if (doubtful := min(waited, outside)) > _NOTABLE_SHARE * self.elapsed:
                yield Note(
                    NoteKind.TIMING,
                    "Reading each batch's lengths kept the host from running ahead of the device. Unwatched, "
                    f"up to {formatting.seconds(doubtful)} of the time outside the model may overlap the model's.",
                )

    def _accelerators(self) -> dict[torch.device, Clock | None]:
        return {device: clock for device, clock in self.clocks.items() if device.type != "cpu"}

    def _span_on(self, device: torch.device, clock: Clock) -> tuple[float, float, str] | None:
        """When the run began and ended on a device, on the host's clock. The two agree once the device is idle."""
        idle, now = clock.wait(), perf_counter()
        origin, end = self._origins.get(device), idle if self._ends is None else self._ends.get(device)
        if idle is None or end is None:
            return None
        start = self.began if origin is None else now - clock.seconds(origin, idle)
        return start, now - clock.seconds(end, idle), clock.name

    def _settle(self) -> None:
        """Withdraw the times that work beyond the clock's reach makes wrong."""
        if self.other_threads or self.clock is None:
            self.whole = False
            self.untimed.update(self.totals)
        # Another thread may have queued work, or this one without running a model, as by replaying a CUDA graph.
        queued = accelerator_may_be_busy() if self.other_threads else bool(self._origins) and not self.clocks
        unseen = queued and not self._accelerators()
        self.elapsed_by = NO_CLOCK if self.clock is None or unseen else self.clock.name

    def _read(self) -> None:
        while self._pending:
            clock, start, end, owner, step = self._pending[0]
            if not (clock.reached(end) and clock.reached(start)):
                return
            self._add(owner, max(0.0, clock.seconds(start, end)), step)
            self._read_up_to = end
            self._pending.popleft()

    def _add(self, owner: Any, seconds: float, step: StepLog | None) -> None:
        if type(owner) is BackwardPart:
            self.backward.seconds[owner] = self.backward.seconds.get(owner, 0.0) + seconds
            owner = BACKWARD
        total = self.totals.get(owner)
        if total is None:
            if owner in self.activities:
                self.activities[owner] += seconds
                if (spent := self.step_activities.get(step)) is not None:
                    spent[owner] = spent.get(owner, 0.0) + seconds
                return
            total = self.totals[owner] = TimeTotal()
        if step is not total.step:
            total.squares += total.latest**2
            total.step, total.latest = step, 0.0
            total.steps += 1
        total.seconds += seconds
        total.latest += seconds
        pair = self.steps.get(step) or self.steps.setdefault(step, [0.0, 0.0])
        pair[owner is BACKWARD] += seconds


def _marks(clocks: Iterable[tuple[torch.device, Clock | None]]) -> dict[torch.device, Any]:
    marks = {}
    for device, clock in clocks:
        with suppress(RuntimeError):  # A GPU that an earlier error has lost must not stop a run on the CPU.
            if clock is not None and (mark := clock.mark()) is not None:
                marks[device] = mark
    return marks
