"""The only two guards that swallow any exception: one for the user's code, and one for the profiler's own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import InputError
from .formatting import one_line

STRICT = "RNNPROF_STRICT"  # The tests set this environment variable, so that a bug of ours fails them.


class UserCodeError(Exception):
    """The user's code raised, or could not be run. That costs a figure, and is no fault of the profiler's."""


class ProfilerError(Exception):
    """A bug of ours, marked so that it is not blamed on any code of the user's that it passes through."""


@contextmanager
def user_code(only: type[Exception] = Exception) -> Iterator[None]:
    """Turn what the block raises into a ``UserCodeError`` of one line.

    Where our code works on the user's tensors, ``only=RuntimeError`` takes torch's refusals and leaves our own bugs.
    """
    try:
        yield
    except (ProfilerError, UserCodeError):
        raise
    except only as error:
        raise UserCodeError(one_line(error)) from error


class OwnCode:
    """A block of ours whose failure must not reach the user's code: ``report`` gets it in one line instead."""

    def __init__(self, report: Callable[[str], object]) -> None:
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.caught(error)
        return True

    def caught(self, error: Exception) -> None:
        """For the ``except`` of code that runs so often that a ``with`` block would slow it."""
        problem = str(error) if isinstance(error, ProfilerError | InputError) else one_line(error)
        self._report(problem)
        if os.environ.get(STRICT) and not isinstance(error, InputError):
            raise ProfilerError(problem) from error
