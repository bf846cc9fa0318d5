"""Writing a file so that a failure never leaves half of one, and only the contents change of what was there."""

import errno
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

READER_WAIT_SECONDS = 10


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch file, whose contents become those of ``path`` only if the block ends without an error.

    It is renamed into place where nothing else would change by that. Otherwise it is copied in: to a pipe, a device,
    an open descriptor, or a file that has other names or an owner that cannot be given to a new one.
    """
    target = Path(path).expanduser()
    with _explained(target):
        destination = _Destination(target.absolute())
        scratch = destination.new_scratch()
    try:
        mode = scratch.stat().st_mode
        yield scratch
        with _explained(target):
            if scratch.stat().st_mode != mode:  # safetensors puts a private file in the scratch file's place.
                scratch.chmod(mode)
            destination.receive(scratch)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text, all of it or none."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def writable(path: str | os.PathLike[str]) -> Path:
    """The path made absolute, since the working folder may change; ``InputError`` if no file can be written there.

    The path itself is not opened, which would end the input of a pipe's reader.
    """
    target = Path(path).expanduser()
    with _explained(target):
        _Destination(target.absolute()).new_scratch().unlink()
    return target.absolute()


def is_stream(path: Path) -> bool:
    """Whether a second saving would follow the first, as in a pipe, and not replace it."""
    return path.exists() and (not path.is_file() or _descriptor_at(path) is not None)


@contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except IsADirectoryError:
        raise InputError(f"{target} is a folder. Give a file name.") from None
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Choose another path.") from None


class _Destination:
    """What a path leads to. ``OSError`` if that cannot be written."""

    def __init__(self, path: Path) -> None:
        self._old: os.stat_result | None = None
        with suppress(FileNotFoundError):
            self._old = path.stat()
        if path.is_dir():
            raise IsADirectoryError
        self._path, self._descriptor = path, _descriptor_at(path) if self._old else None
        if self._old and self._descriptor is None and (path.is_socket() or not os.access(path, os.W_OK)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        self._real = Path(os.path.realpath(path))
        self._renames = self._old is None or (
            self._descriptor is None
            and stat.S_ISREG(self._old.st_mode)
            and self._old.st_nlink == 1
            and os.access(self._real.parent, os.W_OK)
        )

    def new_scratch(self) -> Path:
        """An empty file, which is private unless it is to be a new file."""
        folder = self._real.parent if self._renames else Path(tempfile.gettempdir())
        scratch = folder / f".{uuid.uuid4().hex}{self._path.suffix}"
        scratch.touch(0o600 if self._old else 0o666, exist_ok=False)
        return scratch

    def receive(self, scratch: Path) -> None:
        if self._old is None:
            scratch.replace(self._real)
        elif not (self._renames and self._swapped_for(scratch, self._old)):
            with scratch.open("rb") as source, self._opened() as sink:
                shutil.copyfileobj(source, sink)

    def _swapped_for(self, scratch: Path, old: os.stat_result) -> bool:
        """False if the system refuses, as for another user's file, or one that is mounted into a container."""
        new = scratch.stat()
        try:
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                os.chown(scratch, old.st_uid, old.st_gid)
            shutil.copystat(self._real, scratch)  # With access lists, which a mode alone would lose.
            os.utime(scratch)
            scratch.replace(self._real)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # A copy would fail too, and only after emptying the old file.
            return False
        return True

    def _opened(self) -> BinaryIO:
        if self._descriptor is None:
            return open(_pipe_with_reader(self._path) if self._path.is_fifo() else self._path, "wb")
        # Opening it again by name would empty a file that the output is redirected to.
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with suppress(OSError, ValueError):
                stream.flush()
        return open(self._descriptor, "wb", closefd=False)


def _descriptor_at(path: Path) -> int | None:
    """The open descriptor that an existing path stands for, as ``/dev/stdout`` does for 1."""
    while os.path.realpath(path.parent) != os.path.realpath("/dev/fd"):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


def _pipe_with_reader(path: Path) -> int:
    """A descriptor for writing. A plain ``open`` would hold up the user's run for ever if no reader came."""
    deadline = time.monotonic() + READER_WAIT_SECONDS
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            if time.monotonic() >= deadline:
                raise OSError(errno.ENXIO, "nothing reads from this pipe") from None
            time.sleep(0.02)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
