"""Times what one rank of a job needs to be compared with the others: its collectives, and each step's activities.

A rank that is early waits in its next collective, and that must not pass for slow code of its own. So the time in one
is taken from whatever it interrupted. Backward keeps its own, which run in the autograd engine. Not seen are a wait on
the handle of an asynchronous call, and a function that was imported by name before the profile began.
"""

import functools
import operator
from collections.abc import Callable
from itertools import groupby, pairwise
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from ..results.ranks import StepActivities
from ..support.clocks import queued_seconds
from ..support.patches import patched
from .hooks.installation import Hooks
from .ledger.steps import StepLog
from .ledger.timeline import COLLECTIVES, FUSABLE, LOADING, OPTIMIZER, PROFILER
from .ledger.window import StepWindow

_BLOCKING = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "recv", "reduce", "scatter", "send")
_DIGITS = 6


class _TimedCollective:
    """It equals the function that it stands for and is pickled as that one, which no plain wrapper can do.

    A script may keep it past the profile's end, as a model's attribute or a key in a ``__torch_function__`` table.
    """

    def __init__(self, original: Callable[..., Any], timed: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._timed = original, timed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return (self._original if is_dynamo_compiling() else self._timed)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other == self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)


class RankTimer:
    def __init__(self, hooks: Hooks, window: StepWindow) -> None:
        self._hooks, self._window = hooks, window
        self._queued: dict[StepLog, float] = {}  # The thread's time without a core, up to each step's start.

    def install(self) -> None:
        functions = [name for name, value in vars(torch.distributed).items() if _is_blocking(name, value)]
        enter = self._hooks.cleanup.enter_context
        for name in functions:
            enter(patched(torch.distributed, name, lambda original: _TimedCollective(original, self._timed(original))))
        enter(patched(DistributedDataParallel, "_pre_forward", self._timed))  # It broadcasts the buffers, in C++.

    def begin_step(self, step: StepLog) -> None:
        self._window.ledger.timeline.step_activities[step] = {}
        if queued := queued_seconds():
            self._queued[step] = queued[1]

    def activities(self) -> StepActivities | None:
        """For each step of the result. None if no one clock followed the run."""
        ledger = self._window.ledger
        if not ledger.timeline.whole:
            return None
        steps = [list(parts) for _, parts in groupby(ledger.steps, operator.attrgetter("index"))]
        spent = [[ledger.timeline.step_activities.get(part, {}) for part in parts] for parts in steps]

        def column(*names: str) -> tuple[float, ...]:
            return tuple(round(sum(part.get(name, 0.0) for part in one for name in names), _DIGITS) for one in spent)

        starts = [self._queued[parts[0]] for parts in steps if parts[0] in self._queued]
        queued = tuple(round(max(0.0, end - start), _DIGITS) for start, end in pairwise(starts))
        return StepActivities(
            column(LOADING), column(OPTIMIZER, FUSABLE), column(COLLECTIVES), column(PROFILER), queued
        )

    def _timed(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_dynamo_compiling() or not self._is_watched():
                return collective(*args, **kwargs)
            interrupted = self._switch(COLLECTIVES)
            try:
                return collective(*args, **kwargs)
            finally:
                self._switch(interrupted)

        return stand_in

    def _is_watched(self) -> bool:
        """Those before the first step belong to the job's set-up."""
        stack = self._hooks.stack
        return stack.is_ours() and not stack.backward_depth and self._window.ledger.timeline.step is not None

    def _switch(self, owner: Any) -> Any:
        if self._hooks.state.active:
            with self._hooks.state.guard:
                return self._window.ledger.timeline.switch(owner)
        return None


def _is_blocking(name: str, value: object) -> bool:
    """``isinstance`` would make the deprecated ``reduce_op`` warn."""
    return name.startswith(_BLOCKING) and type(value) in (FunctionType, _TimedCollective)
