"""Writing a file so that a failure never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path beside ``path``, which takes its place only if the block ends without an error."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give a file name.")
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        scratch.touch()
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Choose another folder.") from None
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text, all of it or none."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


class _Abandon(Exception):
    """Leaves ``replacing`` before it replaces anything."""


def writable(path: str | os.PathLike[str]) -> Path:
    """The path made absolute, since the working folder may change; ``InputError`` if no file can be written there."""
    with suppress(_Abandon), replacing(path):
        raise _Abandon
    return Path(path).expanduser().absolute()
