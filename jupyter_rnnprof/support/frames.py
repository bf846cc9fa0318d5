"""Reads Python's running frames."""

import sys
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

PACKAGE_FOLDER = str(Path(__file__).parents[1])


def stack() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def call_site() -> Hashable:
    """The expression outside this package that is running."""
    return running_expression(next(one for one in stack() if not one.f_code.co_filename.startswith(PACKAGE_FOLDER)))


def running_expression(frame: FrameType) -> Hashable:
    """Its place in the source. The instruction would not do, as that can change once Python has specialised it."""
    return _source_range(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _source_range(code: CodeType, instruction: int) -> Hashable:
    return code.co_filename, next(islice(code.co_positions(), max(0, instruction) // 2, None))


def frame_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables that leaves no trace on the frame."""
    live = frame.f_locals
    variables = dict(live)
    # Before Python 3.13, reading f_locals stores a snapshot that would keep the user's deleted tensors alive.
    # A third reference, beside the frame's and ours, means that the user holds it through locals().
    if sys.version_info < (3, 13) and frame.f_code.co_flags & 1 and sys.getrefcount(live) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            live.pop(name, None)
    return variables
