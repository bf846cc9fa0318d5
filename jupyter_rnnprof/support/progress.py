"""Shows that the profiler is at work: an updated output in a notebook, and elsewhere a line on standard error."""

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from html import escape
from typing import TextIO

from .formatting import percent
from .notebook_output import NotebookOutput, in_kernel

_DELAY = 0.7  # A shorter wait shows nothing.
_INTERVAL = 0.2  # Seconds between repaints, which take time from what is being measured.
_WIDTH = 20


class ProgressBar:
    """For one wait, which may have several stages. Between stages and after them it is blank."""

    def __init__(self, output: NotebookOutput | None = None) -> None:
        self._began = time.monotonic()
        self._screen = _screen(output)
        self._painting = threading.RLock()
        self._painted_at = 0.0
        self._label: str | None = None
        self._done: float | None = None

    @contextmanager
    def stage(self, label: str) -> Iterator[Callable[[float], None]]:
        """Gives a function that takes the fraction done. Work that never calls it is shown too."""
        ended = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(ended,), daemon=True)
        try:
            self._label, self._done = f"rnnprof: {label}", None
            with suppress(RuntimeError):  # No thread starts in an exit handler.
                ticker.start()
            yield self._report
        finally:
            self._label = None
            ended.set()
            with self._painting, suppress(OSError, ValueError):
                self._screen.clear()
            if ticker.is_alive():
                ticker.join()

    def _report(self, done: float) -> None:
        self._done = min(max(done, 0.0), 1.0)
        self._paint()

    def _tick(self, ended: threading.Event) -> None:
        while not ended.wait(_INTERVAL / 2):
            self._paint()

    def _paint(self) -> None:
        with self._painting, suppress(OSError, ValueError):  # The stream may be closed, or its reader gone.
            now, label = time.monotonic(), self._label
            if label is not None and now - self._began >= _DELAY and now - self._painted_at >= _INTERVAL:
                self._painted_at = now
                self._screen.show(label, self._done, now - self._began)


_CURRENT = contextvars.ContextVar[ProgressBar | None]("bar", default=None)


@contextmanager
def one_bar(output: NotebookOutput | None = None) -> Iterator[ProgressBar]:
    """The bar of the outermost such block, so that a cell is left with one empty output at most.

    ``output`` is one that the cell has already.
    """
    outer = _CURRENT.get()
    try:
        _CURRENT.set(bar := outer or ProgressBar(output))
        yield bar
    finally:
        _CURRENT.set(outer)


class _Log:
    """A file or a pipe, where nothing can be taken back. It gets one line for each stage."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._shown = ""

    def show(self, label: str, done: float | None, seconds: float) -> None:
        if self._stream is not None and label != self._shown:
            self._shown = label
            print(f"{label}...", file=self._stream, flush=True)

    def clear(self) -> None:
        pass


class _Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._columns = os.get_terminal_size(stream.fileno()).columns or 80
        self._shown = ""

    def show(self, label: str, done: float | None, seconds: float) -> None:
        self._write(_line(label, done, seconds)[: self._columns - 1])  # A line that wrapped could not be rewritten.

    def clear(self) -> None:
        if self._shown:
            self._write("")

    def _write(self, line: str) -> None:
        # Set first, so that an interrupt just after the painting leaves no bar behind.
        before, self._shown = self._shown, line
        self._stream.write(f"\r{line:<{len(before)}}\r")
        self._stream.flush()


class _Notebook:
    def __init__(self, output: NotebookOutput) -> None:
        self._output, self.clear = output, output.clear

    def show(self, label: str, done: float | None, seconds: float) -> None:
        value = "" if done is None else f' value="{done:.3f}"'
        html = f'<progress{value} max="1" style="vertical-align:middle"></progress> {escape(label)}… {seconds:.0f} s'
        self._output.show({"text/plain": _line(label, done, seconds), "text/html": html})


def _screen(output: NotebookOutput | None) -> _Log | _Terminal | _Notebook:
    if output := output or NotebookOutput.of_this_cell():
        return _Notebook(output)
    if in_kernel():  # Its outputs are being captured.
        return _Log(None)
    stream = sys.__stderr__  # The user may have pointed sys.stderr at their own output.
    with suppress(OSError, ValueError):
        if stream is not None and stream.isatty():
            return _Terminal(stream)
    return _Log(stream)


def _line(label: str, done: float | None, seconds: float) -> str:
    share = "" if done is None else percent(done, 0)
    return f"[{'#' * round((done or 0) * _WIDTH):<{_WIDTH}}] {share:>4} {label}, {seconds:.0f} s"
