"""Keeps a ledger of just the steps that were asked for: after ``skip``, and for ``steps``.

Skipped steps still have to be told apart, so their outermost calls and the code between those are watched, and compiled
code runs eagerly in them too. A loop that keeps every output's graph and runs no backward leaves each step in doubt. It
is watched to its end, and what came after the last step asked for is then dropped.
"""

from collections.abc import Callable

from ...results.notes import NoteKind
from ..naming.layers import LayerId, LayerNames
from .alarm import Alarm
from .ledger import Ledger
from .options import WatchOptions
from .steps import StepCounter, StepLog


class StepWindow:
    """Warm-up is left out by starting a new ledger. ``on_full`` is called once the last step has surely ended."""

    def __init__(self, names: LayerNames, options: WatchOptions, on_full: Callable[[], None]) -> None:
        self._options, self._on_full = options, on_full
        self.steps, self.alarm = StepCounter(options.skip), Alarm(options.on_alarm)
        self.ledger = Ledger(names)
        # While a step past the limit is in doubt, the counting goes on. This is the ledger from just before that step.
        self._at_limit: tuple[StepLog, Ledger] | None = None

    def reopen(self) -> None:
        """Start the books, and their clock, anew."""
        self.ledger = Ledger(self.ledger.names)
        self.ledger.timeline.alarm = self.alarm

    def begin_call(self, model: LayerId | None, training: bool = False) -> None:
        last, step = self.steps.current, self.steps.begin(model, training)
        if step is None:
            return
        if not self.is_full:
            if last is not None and last.backward:
                self.ledger.file_loose()
            if self._is_past(step.index) and not self._is_past(step.earliest):
                self._at_limit = step, self.ledger.copy()
        if self._is_past(step.earliest):
            self._on_full()
            return
        if step.index == 0 and self._options.skip:
            self.reopen()
        self.ledger.begin_step(step)
        if self._options.on_step is not None:
            self._options.on_step(step)

    def snapshot(self) -> Ledger:
        """A closed copy of what has been kept so far."""
        ledger = Ledger(self.ledger.names) if self.is_warming_up else self._kept().copy()
        ledger.file_loose()
        ledger.stop_clock()
        return ledger

    @property
    def is_full(self) -> bool:
        """Whether the steps asked for have ended, unless the one after them is yet joined to the last."""
        return self._kept() is not self.ledger

    def close(self) -> None:
        """Make ``ledger`` the one with the steps asked for."""
        self.ledger, self._at_limit = self._kept(), None
        if self.is_warming_up:
            self.ledger = Ledger(self.ledger.names)
            self.ledger.stop_clock()
            words = f"The run ended within its {self._options.skip} warm-up steps, so nothing was counted."
            self.ledger.notes.add(NoteKind.WARM_UP_ONLY, words)

    def _kept(self) -> Ledger:
        return self._at_limit[1] if self._at_limit and self._is_past(self._at_limit[0].index) else self.ledger

    def _is_past(self, index: int) -> bool:
        return self._options.steps is not None and index >= self._options.steps

    @property
    def is_warming_up(self) -> bool:
        """Whether the current step is one to skip. If so it stays one, as joining only lowers an index."""
        return self._options.skip > 0 and (self.steps.current is None or self.steps.current.index < 0)
