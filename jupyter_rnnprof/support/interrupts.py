"""Holds Ctrl-C back from code that must not be left half done, and passes it on afterwards."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.001
_REPEAT_SECONDS = 0.05
_PATIENCE_SECONDS = 5.0  # Code that hangs can be interrupted after all.


class InterruptShield:
    """A SIGINT handler in front of the user's, which gets each signal as soon as ``is_busy(frame)`` is false.

    The shielded code pays nothing for it: a signal that comes at a bad moment is sent again a moment later. It does
    nothing outside the main thread, which no signal interrupts.
    """

    def __init__(self, is_busy: Callable[[FrameType | None], bool]) -> None:
        self._is_busy = is_busy
        self._next: Any = None
        self._process: int | None = None  # Set while it is up. In a forked child it lets everything through.
        self._owed = False  # A signal was held back, and has not been sent again.
        self._underway = False  # It has been, and has not yet arrived.
        self._waiting_since: float | None = None
        self._sending = threading.Lock()

    def put_up(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._next, self._process = handler, os.getpid()
            signal.signal(signal.SIGINT, self)

    def take_down(self) -> None:
        """Put the user's handler back, unless they have set another since, and call it if a signal is owed."""
        if self._process != os.getpid():
            return
        with self._sending:
            handler = self._next
            while isinstance(handler, InterruptShield) and handler._process is None:
                handler = handler._next
            try:
                if signal.getsignal(signal.SIGINT) is self and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGINT, handler)
            finally:
                owed = self._owed
                self._process, self._owed, self._underway = None, False, False
        if owed:
            handler(signal.SIGINT, sys._getframe(1))

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._underway = False
        if self._process == os.getpid() and self._is_busy(frame):
            now = time.monotonic()
            self._waiting_since = self._waiting_since or now
            if now - self._waiting_since < _PATIENCE_SECONDS:
                self._owed = True
                # threading.Thread takes locks that the interrupted code may hold.
                _thread.start_new_thread(self._send_again, (threading.get_ident(),))
                return
        self._waiting_since, self._owed = None, False
        self._next(number, frame)

    def _send_again(self, main_thread: int) -> None:
        time.sleep(_RETRY_SECONDS)
        with self._sending:
            if not self._owed:
                return
            self._owed, self._underway = False, True
            _send(main_thread)
        # This thread often runs just as that one goes to wait, and a signal from before a wait does not end it.
        while self._underway:
            time.sleep(_REPEAT_SECONDS)
            with self._sending:
                self._underway &= signal.getsignal(signal.SIGINT) is self  # No other handler would say that it came.
                if self._underway:
                    _send(main_thread)


def _send(thread: int) -> None:
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(thread, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupts_held() -> Iterator[None]:
    """For a short block. A Ctrl-C during it takes effect at its end."""
    shield = InterruptShield(lambda frame: True)
    try:
        shield.put_up()
        yield
    finally:
        shield.take_down()
