"""Runs a script or a module in this process, as ``python`` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NoReturn

from ..support.errors import InputError
from ..support.guards import UserCodeError, user_code
from ..support.tracebacks import hide_profiler

_COMMANDS = str(Path(__file__).parent) + os.sep


class Script:
    """A file, a folder or archive with a ``__main__.py``, or with ``as_module`` a module's name."""

    def __init__(self, target: str, arguments: Sequence[str], *, as_module: bool) -> None:
        self._target, self._arguments, self._as_module = target, list(arguments), as_module
        self._source: bytes | None = None
        self._replaced = sys.modules["__main__"]  # Its frames are still running.
        self.main = types.ModuleType("__main__")
        vars(self.main).update(__builtins__=builtins, __annotations__={})
        self._path = os.path.join(os.getcwd(), target)
        if as_module:
            self.folder = os.getcwd()
        elif pkgutil.get_importer(self._path) is not None:
            self.folder = self._path
        else:
            self.folder = os.path.dirname(os.path.realpath(target))
            try:
                self._source = Path(target).read_bytes()
            except OSError as error:
                raise InputError(f"{target} cannot be read: {error.strerror}. Check the script's path.") from None

    def run(self) -> None:
        """Whatever the script raises passes through. It stays ``__main__`` afterwards, for its exit handlers."""
        sys.argv = ["-m" if self._as_module else self._target, *self._arguments]
        sys.orig_argv = [sys.executable, *["-m"] * self._as_module, self._target, *self._arguments]
        if not sys.flags.safe_path:
            sys.path[0] = self.folder
        elif self.folder == self._path:
            sys.path.insert(0, self.folder)
        sys.modules["__main__"] = self.main
        if self._source is None:
            # What the interpreter calls for -m. The public run_module puts the old __main__ back too early.
            name = self._target if self._as_module else "__main__"
            vars(runpy)["_run_module_as_main"](name, alter_argv=self._as_module)
        else:
            loader = SourceFileLoader("__main__", self._path)
            vars(self.main).update(__file__=self._path, __cached__=None, __loader__=loader)
            exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(self.main))

    @contextmanager
    def unshadowed(self) -> Iterator[None]:
        """For the profiler's own imports, which a ``statistics.py`` beside the script would capture."""
        if sys.path[:1] != [self.folder]:
            yield
            return
        sys.path.append(sys.path.pop(0))
        place = len(sys.path) - 1
        try:
            yield
        finally:
            sys.path.insert(0, sys.path.pop(place))

    def die_interrupted(self) -> NoReturn:
        """The interpreter runs its exit handlers and then dies of SIGINT, which a shell needs to see to stop a loop."""
        sys.excepthook = lambda *_: None  # The traceback has been printed.
        raise KeyboardInterrupt


def print_error(error: BaseException) -> None:
    """Report an uncaught exception as the interpreter does, without the profiler's frames."""
    hide_profiler(error)
    error.__traceback__ = _without_our_frames(error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    try:
        with user_code():
            sys.excepthook(type(error), error, error.__traceback__)
    except UserCodeError:
        sys.__excepthook__(type(error), error, error.__traceback__)


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_COMMANDS):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = types.TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
