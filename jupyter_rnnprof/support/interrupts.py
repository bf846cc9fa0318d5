"""Holds Ctrl-C's exception back from code that must not be left half done, and raises it afterwards."""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from .patches import patched

IsBusy = Callable[[FrameType | None], bool]

_RETRY_SECONDS = 0.001
_PATIENCE_SECONDS = 5.0  # Code that hangs can be interrupted after all.
_set_handler, _get_handler = _signal.signal, _signal.getsignal
_libc = ctypes.CDLL(None) if os.name == "posix" else None


class _Shield:
    """A SIGINT handler in front of the user's, which the ``signal`` module goes on showing and setting as the only one.

    Theirs is called once, when the signal comes. What it raises waits for as long as any of ``tests`` says busy, which
    costs the shielded code nothing: the signal is sent again a moment later.
    """

    def __init__(self) -> None:
        self.tests: list[IsBusy] = []
        self._handler: Any = None
        self._process = 0  # In a forked child it lets everything through.
        self._patches = ExitStack()
        self._owed: BaseException | None = None
        self._since = 0.0
        self._sending = threading.Lock()

    def add(self, test: IsBusy) -> None:
        if not self.tests and callable(current := _get_handler(signal.SIGINT)) and current is not self:
            self._handler = current
            self._process = os.getpid()
        self.tests.append(test)
        if len(self.tests) == 1:
            try:
                if callable(_get_handler(signal.SIGINT)):
                    _replace_handler(self)
            except BaseException:  # The signal came first.
                self.tests.remove(test)
                raise
            self._patches.enter_context(patched(_signal, "signal", lambda _: self._set))
            self._patches.enter_context(patched(_signal, "getsignal", lambda _: self._get))

    def remove(self, test: IsBusy, caller: FrameType | None) -> None:
        """Raise what is owed, unless another test still holds it back."""
        if self._process != os.getpid():
            self._sending = threading.Lock()
        with self._sending:
            last, owed = self.tests == [test], None
            try:
                if last:
                    self._patches.close()
                    if _get_handler(signal.SIGINT) is self and _in_main_thread():
                        _replace_handler(self._handler)
            finally:
                self.tests.remove(test)
                if last or not self._is_busy(caller):
                    owed, self._owed = self._owed, None
        if owed is not None:
            raise owed

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._owed is None or self._process != os.getpid():
            try:
                self._handler(number, frame)
                return
            except BaseException as error:
                if not self._is_busy(frame):
                    raise
                self._owed, self._since = error, time.monotonic()
        if self._is_busy(frame) and time.monotonic() - self._since < _PATIENCE_SECONDS:
            # threading.Thread takes locks that the interrupted code may hold.
            _thread.start_new_thread(self._send_again, (threading.get_ident(),))
            return
        owed, self._owed = self._owed, None
        if owed is not None:
            raise owed.with_traceback(None)

    def _is_busy(self, frame: FrameType | None) -> bool:
        return self._process == os.getpid() and any(test(frame) for test in self.tests)

    def _send_again(self, main_thread: int) -> None:
        time.sleep(_RETRY_SECONDS)
        with self._sending:
            if self._owed is not None:
                if hasattr(signal, "pthread_kill"):  # Unlike a signal to this thread, it ends a wait in that one.
                    signal.pthread_kill(main_thread, signal.SIGINT)
                else:
                    signal.raise_signal(signal.SIGINT)

    def _get(self, number: int) -> Any:
        return self._handler if (found := _get_handler(number)) is self else found

    def _set(self, number: int, handler: Any) -> Any:
        before = self._get(number)
        shielded = number == signal.SIGINT and callable(handler) and self._process in (0, os.getpid())
        _set_handler(number, self if shielded else handler)
        if shielded:
            self._handler, self._process = handler, os.getpid()
        return before


_SHIELD = _Shield()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _replace_handler(handler: Any) -> None:
    """Python's alone. It also sets the system's, which may be a native one in front of it, such as faulthandler's."""
    action = ctypes.create_string_buffer(512)
    saved = _libc is not None and _libc.sigaction(int(signal.SIGINT), None, action) == 0
    _set_handler(signal.SIGINT, handler)
    if _libc is not None and saved:
        _libc.sigaction(int(signal.SIGINT), action, None)


class InterruptShield:
    """While it is up, Ctrl-C is raised only where ``is_busy(frame)`` is false. No signal interrupts another thread."""

    def __init__(self, is_busy: IsBusy) -> None:
        self._test: IsBusy = lambda frame: is_busy(frame)  # One of its own, to be told from other shields'.

    def put_up(self) -> None:
        if _in_main_thread():
            _SHIELD.add(self._test)

    def take_down(self) -> None:
        if self._test in _SHIELD.tests:
            _SHIELD.remove(self._test, sys._getframe(1))


@contextmanager
def interrupts_held() -> Iterator[None]:
    """For a short block. A Ctrl-C during it takes effect at its end."""
    shield = InterruptShield(lambda frame: True)
    try:
        shield.put_up()
        yield
    finally:
        shield.take_down()
