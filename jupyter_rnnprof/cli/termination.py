"""Saves on SIGTERM, and then lets the signal end the process as it would have: at once, with no clean-up code run."""

import _thread
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

# torchrun and most schedulers send SIGKILL 30 seconds after SIGTERM.
GRACE_SECONDS = 15.0
_MAIN_THREAD_SECONDS = 0.5


class Termination:
    """Handles SIGTERM for as long as the script has no handler of its own.

    Python runs a handler only between the main thread's instructions, so never while that thread waits in a collective
    for a rank that has died. A second thread therefore listens for the signal too.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._claimed, self._saved = threading.Lock(), threading.Event()
        self._deferring = self._received = False

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM):
            return
        signal.signal(signal.SIGTERM, self._handle)
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        # Unlike a Thread, this does not show in the script's threading.enumerate().
        _thread.start_new_thread(self._listen, ())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_child_alone)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For a block that is itself saving: the signal takes effect when it ends."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
            if self._received:
                self._finish()

    def _is_ours(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _leave_child_alone(self) -> None:
        if self._is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (other := signal.set_wakeup_fd(-1)) != self._writer.fileno():
            signal.set_wakeup_fd(other)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A script's own handler may call the one that it replaced, which without the profiler would be nothing.
        if self._is_ours():
            self._received = True
            if not self._deferring:
                self._finish()

    def _listen(self) -> None:
        try:
            while numbers := self._reader.recv(64):
                if signal.SIGTERM in numbers and self._is_ours():
                    time.sleep(_MAIN_THREAD_SECONDS)
                    if self._deferring:
                        time.sleep(GRACE_SECONDS)
                        _die()
                    if self._is_ours():
                        self._finish()
        except OSError:
            return  # The script has closed every descriptor.

    def _finish(self) -> None:
        # The main thread may have stopped anywhere: inside an operator, under no_grad, holding a lock. So the saving
        # gets a clean thread, and a time limit.
        if self._claimed.acquire(blocking=False):
            _thread.start_new_thread(self._save_once, ())
        deadline = time.monotonic() + GRACE_SECONDS
        while not self._saved.is_set() and (left := deadline - time.monotonic()) > 0:
            # Other signals' handlers still run here, and torch's raises if a DataLoader's worker was terminated too.
            with suppress(BaseException):
                self._saved.wait(left)
        _die()

    def _save_once(self) -> None:
        try:
            self._save()
        finally:
            self._saved.set()


def _die() -> None:
    # signal.signal works in the main thread only.
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # The first process of a container ignores signals that have no handler.
