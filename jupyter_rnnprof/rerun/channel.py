"""Messages over a pipe. It is unbuffered, since a buffer's lock would be held by whichever thread waits on it."""

from enum import Enum, auto
from io import FileIO

# A fresh interpreter may print before the child's own code runs, so the parent reads nothing until it has seen this.
GREETING = b"\0rnnprof\0"
IDLE_SECONDS = 30.0  # A child that gets no request for this long ends.


class Reply(Enum):
    """What a child sends, each with a value. The last four end a request."""

    ALIVE = auto()
    PROGRESS = auto()
    DONE = auto()
    REFUSED = auto()  # With an exception of ``errors``.
    FAILED = auto()  # A bug of ours, as one line and a traceback.
    ENDED = auto()  # With the exit status. The parent makes this one itself.


def send(pipe: FileIO, message: bytes) -> None:
    left = memoryview(len(message).to_bytes(8) + message)
    while left:
        left = left[pipe.write(left) :]


def receive(pipe: FileIO) -> bytes:
    """``EOFError`` once the other end is closed."""
    return _read(pipe, int.from_bytes(_read(pipe, 8)))


def await_greeting(pipe: FileIO) -> None:
    seen = b""
    while seen != GREETING:
        seen = (seen + _read(pipe, 1))[-len(GREETING) :]


def _read(pipe: FileIO, size: int) -> bytes:
    parts = []
    while size:
        parts.append(pipe.read(size))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)
