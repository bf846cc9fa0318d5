"""Lets something be done about once a second in the run's own thread, between two layers."""

import math
import os
from collections.abc import Callable
from time import perf_counter, thread_time

from ...support.garbage import gc_paused

_INTERVAL = 1.0
_MOST_SHARE = 0.008  # Of the time. If the work takes longer than that allows, it is done less often.


class Alarm:
    """``work`` says whether it is to be done again. Without any, the alarm is never due.

    It is silent in a forked process, such as a loader's worker that runs a transform under the hooks.
    """

    def __init__(self, work: Callable[[], bool] | None = None) -> None:
        self._work, self._process = work, os.getpid()
        self.due = math.inf

    def start(self) -> None:
        if self._work is not None:
            self.due = perf_counter() + _INTERVAL

    def ring(self) -> None:
        began, cost, self.due = perf_counter(), thread_time(), math.inf
        with gc_paused():  # A full collection would be taken for the work's own cost.
            if self._work is not None and self._process == os.getpid() and self._work():
                self.due = began + max(_INTERVAL, (thread_time() - cost) / _MOST_SHARE)
