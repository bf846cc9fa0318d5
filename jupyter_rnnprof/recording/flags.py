"""The flags that ask for a recording, which the magic and ``rnnprof run`` share. It needs no torch."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..support.errors import InputError
from ..support.flag_types import positive, whole_number
from .limits import DEFAULT_BYTES, MAX_FILE_BYTES

if TYPE_CHECKING:
    from .recorder import Recorder


def add_recording_flags(add: Callable[..., object]) -> None:
    """``add`` is a parser's ``add_argument``."""
    add("--record", metavar="PATH", help="also store layers' tensors there, for rnnprof inspect and rnnprof replay")
    add("--record-layers", action="append", metavar="NAMES", help="names, patterns or classes, with commas between")
    add("--record-steps", type=whole_number(1), metavar="N", help="the steps to record (default: 1)")
    add("--record-limit", type=positive, metavar="MIB", help=f"the size cap (default: {DEFAULT_BYTES >> 20})")


def check_recording_flags(flags: argparse.Namespace) -> None:
    if flags.record is None and (flags.record_layers or flags.record_steps or flags.record_limit):
        raise InputError("The recording has no file to go to. Add --record PATH.")
    if (flags.record_limit or 0) > MAX_FILE_BYTES >> 20:
        raise InputError(f"--record-limit is above {MAX_FILE_BYTES >> 20:,} MiB, the most that a recording can hold.")


def recorder_for(flags: argparse.Namespace, path: str | os.PathLike[str], namespace: Mapping[str, Any]) -> "Recorder":
    from .recorder import Recorder

    layers = [name.strip() for names in flags.record_layers or () for name in names.split(",") if name.strip()]
    max_bytes = round(flags.record_limit * 2**20) if flags.record_limit else DEFAULT_BYTES
    return Recorder(path, layers=layers, steps=flags.record_steps or 1, max_bytes=max_bytes, namespace=namespace)
