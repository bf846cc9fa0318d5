"""A fresh child imports the user's modules anew, and their top-level code must not wipe what the run has written."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from .errors import ChildProblem

# The audit events that destroy a file, with the place of its path among their arguments.
_DESTROYING = {"open": 0, "os.remove": 0, "os.truncate": 0, "shutil.rmtree": 0, "os.rename": 1}
_since: list[float] = []


@contextmanager
def files_protected() -> Iterator[None]:
    """Emptying, replacing or deleting a file that was there before the block raises ``ChildProblem``."""
    _install()
    sys.dont_write_bytecode = True
    _since.append(time.time() - 0.05)  # A file's times come from a coarser clock.
    try:
        yield
    finally:
        _since.pop()


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _since and event in _DESTROYING and (event != "open" or arguments[2] & os.O_TRUNC):
        path = arguments[_DESTROYING[event]]
        with suppress(OSError):
            if not isinstance(path, int) and (found := os.stat(path)).st_size and found.st_mtime < _since[0]:
                raise ChildProblem(f"importing its modules in another process would wipe {os.fsdecode(path)}")
