"""Gives each stretch of a run's time to the layer, or the backward pass, that was running."""

import copy
from collections import deque
from dataclasses import dataclass, replace
from math import sqrt
from time import perf_counter
from typing import Any

import torch

from ...support.clocks import Clock, clock_for
from .steps import StepLog

BACKWARD = "backward"
_MOST_PENDING = 512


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
    """On CUDA a stretch is a pair of events, read once the device has passed them: it never waits until the end."""

    def __init__(self) -> None:
        self.totals: dict[Any, TimeTotal] = {}
        self.untimed: set[Any] = set()
        self.whole = True  # Whether every stretch could be timed.
        self.steps: dict[StepLog | None, list[float]] = {}  # Forward and backward seconds.
        self.step: StepLog | None = None
        self.clock: Clock | None = None
        self.clocks: dict[torch.device, Clock | None] = {}
        self._owner: Any = None
        self._since: Any = None
        self._pending: deque[tuple[Clock, Any, Any, Any, StepLog | None]] = deque()

    def use(self, device: torch.device) -> None:
        """Time what follows on this device."""
        if device not in self.clocks:
            self.clocks[device] = clock_for(device)
        if self.clocks[device] is not self.clock:
            owner = self._owner
            self.switch(None)
            self.clock = self.clocks[device]
            self.switch(owner)

    def mark(self) -> Any:
        return None if self.clock is None else self.clock.mark()

    def switch(self, owner: Any, at: Any = None) -> Any:
        """From now, or from the mark ``at``, time belongs to ``owner``. Returns the one before."""
        before, clock = self._owner, self.clock
        if before is None and owner is None:
            return None
        now = at if at is not None or clock is None else clock.mark()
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

    def finish(self) -> None:
        self.switch(None)
        for clock in self.clocks.values():
            if clock is not None:
                clock.wait()
        self._read()

    def copy(self) -> "Timeline":
        """Without the stretch that is running. It waits for no device."""
        twin = copy.copy(self)
        twin.totals = {owner: replace(total) for owner, total in self.totals.items()}
        twin.steps = {step: pair.copy() for step, pair in self.steps.items()}
        twin.untimed, twin.clocks, twin._pending = self.untimed.copy(), self.clocks.copy(), self._pending.copy()
        twin._owner = None
        twin._read()
        return twin

    def _read(self) -> None:
        while self._pending:
            clock, start, end, owner, step = self._pending[0]
            if not (clock.reached(end) and clock.reached(start)):
                return
            self._add(owner, max(0.0, clock.seconds(start, end)), step)
            self._pending.popleft()

    def _add(self, owner: Any, seconds: float, step: StepLog | None) -> None:
        total = self.totals.get(owner)
        if total is None:
            total = self.totals[owner] = TimeTotal()
        if step is not total.step:
            total.squares += total.latest**2
            total.step, total.latest = step, 0.0
            total.steps += 1
        total.seconds += seconds
        total.latest += seconds
        pair = self.steps.get(step) or self.steps.setdefault(step, [0.0, 0.0])
        pair[owner is BACKWARD] += seconds


class Stopwatch:
    """Host time, summed over stretches that do not nest."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None

    def start(self) -> None:
        if self._since is None:
            self._since = perf_counter()

    def stop(self, *exception: object) -> None:
        if self._since is not None:
            self.seconds += perf_counter() - self._since
            self._since = None

    __enter__, __exit__ = start, stop


class HostTimes:
    """The parts of the time outside the model that can be told apart."""

    def __init__(self) -> None:
        self.loading, self.optimizer, self.fusable, self.profiler = (Stopwatch() for _ in range(4))
