"""Checking a destination before long work, so that the work is not lost."""

import os
from contextlib import suppress
from pathlib import Path

from .files import replacing


class _Probe(Exception):
    """Leaves ``replacing`` before it replaces anything."""


def writable(path: str | os.PathLike[str]) -> Path:
    """The path made absolute, since the working folder may change; ``InputError`` if no file can be written there."""
    with suppress(_Probe), replacing(path):
        raise _Probe
    return Path(path).expanduser().absolute()
