"""One child process as its parent sees it: starting it, asking it, and ending it."""

import _thread
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from time import monotonic
from typing import Any, NoReturn

import psutil

from ..support.formatting import one_line
from ..support.garbage import gc_paused
from ..support.guards import ProfilerError
from ..support.interrupts import interrupts_held
from . import channel, memory, serving
from .channel import Reply
from .errors import ChildLost
from .forking import fork, is_plain_thread, rest_openmp
from .isolation import isolate

_TICK = 0.1  # Waits are counted in these, so that time in which this process is suspended is not held against a child.
_STARTING_SECONDS = 300.0  # To import torch and the user's libraries from a cold network disk, and to load the model.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; from {serving.__name__} import main; main()"


class ChildProcess:
    """With ``load`` it is forked, and that function reads its requests. Without, it is a fresh interpreter."""

    def __init__(self, load: serving.Load | None = None) -> None:
        self.forked, self._load, self._parent = load is not None, load, os.getpid()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._process: psutil.Process | None = None
        self._last_used, self._thread = monotonic(), threading.current_thread()

    @property
    def usable(self) -> bool:
        """With a margin, so that a request never crosses the child's own end."""
        # Linux ends it with the thread that started it.
        lasting = self._thread in (threading.main_thread(), threading.current_thread())
        ours = self._parent == os.getpid() and self._process is not None and lasting
        return ours and not self._ended.is_set() and monotonic() - self._last_used < channel.IDLE_SECONDS - 5

    def ask(self, request: bytes, progress: Callable[[float], None] | None, patience: float, least_free: float) -> Any:
        """The child's answer. It may be silent for ``patience`` seconds, and must leave ``least_free`` bytes."""
        at_first = patience if self.forked else _STARTING_SECONDS
        if self._process is None:
            self._start()
            self._next(at_first, least_free)
        with suppress(BrokenPipeError):  # Its end is the next reply.
            channel.send(self._requests, request)
        kind, value = self._next(at_first, least_free)
        while kind in (Reply.ALIVE, Reply.PROGRESS):
            if kind is Reply.PROGRESS and progress is not None:
                progress(value)
            kind, value = self._next(patience, least_free)
        self._last_used = monotonic()
        if kind is Reply.FAILED:
            failure = ProfilerError(value[0])
            failure.add_note(value[1])
            raise failure
        if kind is Reply.REFUSED:
            raise value
        return value

    def end(self) -> None:
        """It has gone, with whatever it started, when this returns."""
        if self._process is None or self._parent != os.getpid():
            return
        if not self._ended.is_set():
            with interrupts_held(), suppress(psutil.Error):
                for process in (*self._process.children(recursive=True), self._process):
                    with suppress(psutil.Error):
                        process.kill()
            self._ended.wait(5)
        self._requests.close()

    def _next(self, patience: float, least_free: float) -> tuple[Reply, Any]:
        for _ in range(round(patience / _TICK)):
            with suppress(queue.Empty):
                kind, value = pickle.loads(self._replies.get(timeout=_TICK))
                if kind is Reply.ENDED:
                    raise ChildLost(f"its process crashed ({_cause(value)})")
                return kind, value
            if memory.free_bytes() < least_free:
                raise ChildLost("it ran out of memory")
        raise ChildLost(f"it hung: there was no answer for {patience:.0f} s")

    def _start(self) -> None:
        try:
            with interrupts_held():
                (inbox, requests), (replies, outbox) = os.pipe(), os.pipe()
                self._requests, replied = FileIO(requests, "w"), FileIO(replies, "r")
                with FileIO(inbox, "r") as their_requests, FileIO(outbox, "w") as their_replies:
                    self._process = (self._fork if self.forked else _spawn)(their_requests, their_replies)
                self._load = None  # It leads to the model.
                # Unlike a Thread, this does not show in the user's threading.enumerate().
                _thread.start_new_thread(self._listen, (self._process, replied))
        except OSError as error:
            raise ChildLost(f"no process could be started for it ({one_line(error)})") from None

    def _fork(self, requests: FileIO, replies: FileIO) -> psutil.Process:
        rested = rest_openmp()
        with gc_paused():
            if not (child := fork()):
                self._become_child(requests, replies, rested)
        return psutil.Process(child)

    def _become_child(self, requests: FileIO, replies: FileIO, rested: bool) -> NoReturn:
        try:
            for clear in (sys.settrace, sys.setprofile, threading.settrace, threading.setprofile):
                clear(None)
            serving.end_with_parent()
            isolate(keep=(requests.fileno(), replies.fileno()))
            gc.enable()
            assert self._load is not None
            # This thread allocates as the parent does, with the same page faults. But it would hang on a lost pool.
            serving.serve(requests, replies, self._load, forked=True, in_this_thread=rested and is_plain_thread())
        finally:
            os._exit(1)

    def _listen(self, process: psutil.Process, replies: FileIO) -> None:
        with replies, suppress(EOFError, OSError):
            channel.await_greeting(replies)
            self._replies.put(pickle.dumps((Reply.ALIVE, None)))
            while True:
                self._replies.put(channel.receive(replies))
        status = process.wait()
        self._ended.set()
        self._replies.put(pickle.dumps((Reply.ENDED, None if status is None else int(status))))


def _spawn(requests: FileIO, replies: FileIO) -> psutil.Process:
    """In a session of its own, so that only the parent gets the terminal's or the notebook's interrupt."""
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, sys.path)]
    return psutil.Popen(command, stdin=requests, stdout=replies, stderr=subprocess.DEVNULL, start_new_session=True)


def _cause(status: int | None) -> str:
    if status is None:
        return "its exit status is unknown"
    if status >= 0:
        return f"exit status {status}"
    return f"{signal.strsignal(-status)}{', as for lack of memory' * (-status == 9)}".lower()
