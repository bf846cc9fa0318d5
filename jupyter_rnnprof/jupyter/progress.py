"""The progress bar of the timed re-runs: an updated output in a notebook, a rewritten line in a terminal."""

import sys
import time
import uuid
from collections.abc import Callable
from html import escape

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from ..support.formatting import percent

_INTERVAL = 0.2  # Seconds between repaints, which take time from what is being measured.
_WIDTH = 20


class ProgressBar:
    """A context manager. It appears only for work that takes a while, and is blank when it exits."""

    def __init__(self, shell: InteractiveShell) -> None:
        # A widget would be saved with the notebook, and would read "model not found" once closed.
        self._output = uuid.uuid4().hex if getattr(shell, "kernel", None) is not None else None
        self._terminal = sys.stderr if sys.stderr.isatty() else None
        self._painted_at = time.monotonic()
        self._line = ""

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            self._paint("", {"text/plain": ""})

    def stage(self, label: str, index: int, stages: int) -> Callable[[float], None]:
        """The callback for one of several equal parts of the bar. It takes the fraction of that part that is done."""
        return lambda done: self._show(label, (index + min(max(done, 0.0), 1.0)) / stages)

    def _show(self, label: str, done: float) -> None:
        if time.monotonic() - self._painted_at < _INTERVAL:
            return
        line = f"[{'#' * round(done * _WIDTH):<{_WIDTH}}] {percent(done, 0):>4} {label}"
        html = f'<progress value="{done:.3f}" max="1" style="vertical-align:middle"></progress> {escape(label)}…'
        self._paint(line, {"text/plain": line, "text/html": html})
        self._painted_at = time.monotonic()

    def _paint(self, line: str, bundle: dict[str, str]) -> None:
        # Set first, so that an interrupt just after the painting leaves no bar behind.
        before, self._line = self._line, line
        if self._output is not None:
            display(bundle, raw=True, display_id=self._output, update=bool(before))
        elif self._terminal is not None:
            self._terminal.write(f"\r{line:<{len(before)}}\r")
            self._terminal.flush()
