"""``read_lengths``: opens a length file, and tells its format from its content."""

import codecs
import gzip
import io
import os
import warnings
import zlib
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from ...support.errors import ColumnError, InputError
from ..distribution import Lengths
from ..presets import PRESETS, preset, preset_key
from .columns import ColumnKey, choose_columns
from .json_lengths import as_json, read_json
from .tables import read_table
from .tally import MAX_LINE_CHARS, SAMPLE_ROWS, check_bytes, check_rows

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive (such as .xlsx, .npz or .pt)",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"\x80": "a pickle, which could run code",
}


def read_lengths(path: str | os.PathLike[str], column: str | int | None = None) -> Lengths:
    """The sequence lengths in a text, CSV, TSV, Kaldi, JSON, JSON Lines or ``.npy`` file, or in a named preset.

    ``column`` is a name, or a position from 0, and is needed only where several columns could hold the lengths.
    The result has ``.count``, ``.total``, ``.longest`` and ``.zeros``. Rows of length zero also give a warning.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"read_lengths takes a file's path, not a value of type {type(path).__name__}.")
    if isinstance(column, bool) or not isinstance(column, str | int | None):
        raise InputError(f"column is {column!r}. Give a column's name, or its position from 0.")
    if isinstance(path, str) and not os.path.isfile(path):
        if preset_key(path):
            return preset(path)
        if path.replace("-", "").isalnum() and not os.path.exists(path):
            raise InputError(f"{path} is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
    label = os.fspath(path)
    try:
        lengths = _read(Path(os.path.expanduser(label)), label, column)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{label} cannot be read: {cause}. Check the path and the file.") from None
    if lengths.zeros:
        warnings.warn(f"{label}: {note_on_zeros(lengths)}", stacklevel=2)
    return lengths


def note_on_zeros(lengths: Lengths) -> str:
    """What a user should know about a file's rows of length zero."""
    note = f"{lengths.zeros:,} of {lengths.count:,} rows have length zero, which pack_padded_sequence refuses."
    if lengths.zeros == 1 and lengths.has_row_order and lengths.rows()[0] == 0:
        note += " It is the first: if it is the header 0 that pandas gives a column with no name, remove it."
    return note


def _read(path: Path, label: str, column: ColumnKey) -> Lengths:
    with ExitStack() as stack:
        raw: Any = stack.enter_context(path.open("rb"))
        check_bytes(label, os.fstat(raw.fileno()).st_size)
        if raw.peek(6).startswith(b"\x93NUMPY"):
            return _read_npy(path, label, column)
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
        # Only the numbers matter, so text in an unknown encoding is no reason to stop.
        stream = stack.enter_context(io.TextIOWrapper(raw, _encoding(label, raw.peek(1024)), errors="replace"))
        start = stream.read(2**16).lstrip("\ufeff")
        if "\0" in start:
            raise InputError(f"{label} is a binary file, not text. Save the lengths as text, CSV, JSON or .npy.")
        if (opening := as_json(label, start)) is None:
            return read_table(label, start, stream, column)
        if opening.lstrip().startswith("{"):  # Telling JSON from JSON Lines takes the first line and a little more.
            opening += stream.readline(MAX_LINE_CHARS) + stream.read(2**12)
        return read_json(label, opening, stream, column)


def _encoding(label: str, first: bytes) -> str:
    for mark, kind in _OTHER_FORMATS.items():
        if first.startswith(mark):
            raise InputError(f"{label} is {kind}. Save the lengths as text, CSV, JSON or .npy.")
    if first.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = first[0::2].count(0), first[1::2].count(0)
    if 4 * max(even, odd) > len(first) and 8 * min(even, odd) < max(even, odd):  # UTF-16 without its mark.
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _read_npy(path: Path, label: str, column: ColumnKey) -> Lengths:
    try:
        # Mapping reads nothing yet, so a header that claims a huge array costs nothing.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OverflowError, SyntaxError, TokenError):
        raise InputError(
            f"{label} is damaged, or holds Python objects, which could run code. Save an array of integers."
        ) from None
    check_rows(label, array.size)
    if array.dtype.names and array.ndim == 1:
        names, columns = list(array.dtype.names), [array[name] for name in array.dtype.names]
    elif array.ndim == 2 and array.shape[0] > 1 and 1 < array.shape[1] <= SAMPLE_ROWS:
        names, columns = None, list(array.T)
    else:
        return Lengths.from_rows(np.atleast_1d(array), label)
    rows = [[str(each[index]) for each in columns] for index in range(min(len(array), SAMPLE_ROWS))]
    if names is None and column is None:
        raise ColumnError(
            f"{label} is ambiguous: it has shape {array.shape}.",
            "Save one length for each row, or choose with column=.",
        )
    choice = choose_columns(label, names, rows, column)
    if choice.count_column is None:
        return Lengths.from_rows(columns[choice.length], label)
    return Lengths.from_histogram(columns[choice.length], columns[choice.count_column], label)
