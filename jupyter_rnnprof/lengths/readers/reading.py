"""``read_lengths``: opens a length file, and tells its format from its content."""

import gzip
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from numbers import Real
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

from ...support.errors import ColumnError, InputError
from ..distribution import Lengths
from ..presets import PRESETS, preset, preset_key
from .binary import npy_columns, parquet_columns, xlsx_columns
from .cells import SAMPLE_ROWS, DataColumn
from .columns import lengths_in
from .records import json_columns
from .tables import text_columns

MAX_FILE_BYTES, MAX_LINE_CHARS = 2 * 2**30, 16 * 2**20
_BINARY = {b"\x93NUM": npy_columns, b"PAR1": parquet_columns, b"PK\x03\x04": xlsx_columns}
_FORMATS = "Give a whole file of text, CSV, JSON, Parquet, .xlsx or .npy."
_DAMAGE = (OSError, EOFError, ValueError, KeyError, OverflowError, SyntaxError, TokenError, BadZipFile, zlib.error)
_JSON = r"""(\{\s*["'}]|\[\s*([\[\]{"']|null|NaN|-?Infinity|true|false|[-+.eE\d]+\s*[,\]]))"""
# Split at its commas, a line of JSON would pass for a row of a table. A list in a table has a delimiter after it.
_JSON_BELOW_TEXT = r"((?:.*\n){1,9}?) *(?=.*[\[\]{},] *(?:\n|$))(?!.*[\]}][\t;|])"


def read_lengths(path: str | os.PathLike[str], column: str | int | None = None, rate: float | None = None) -> Lengths:
    """The sequence lengths in a text, CSV, Kaldi, JSON, JSON Lines, Parquet, ``.xlsx`` or ``.npy`` file, or a preset.

    ``column`` is a name, or a position from 0, for where several columns could hold the lengths. ``rate`` turns
    durations into lengths: it is the positions in a second, and each length is rounded to the nearest.
    The result has ``.count``, ``.total``, ``.longest``, ``.zeros`` and ``.column``. Zeros also give a warning.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"read_lengths takes a file's path, not a value of type {type(path).__name__}.")
    if isinstance(column, bool) or not isinstance(column, str | int | None):
        raise InputError(f"column is {column!r}. Give a column's name, or its position from 0.")
    if rate is not None and (
        isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < float("inf")
    ):
        raise ColumnError(f"The rate is {rate!r}.", "Give the positions in a second, a number above 0, with rate=.")
    if isinstance(path, str) and not os.path.isfile(path):
        if preset_key(path) and rate:
            raise ColumnError(f"The preset {path} holds positions, not seconds.", "Leave out rate=.")
        if preset_key(path):
            return preset(path)
        if path.replace("-", "").isalnum() and not os.path.exists(path):
            raise InputError(f"{path} is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
    label, key = os.fspath(path), None if column is None else str(column)
    try:
        with open(os.path.expanduser(label), "rb") as file:
            lengths = lengths_in(label, [*_columns(file, key)], column, rate and float(rate))
    except ColumnError as error:
        raise error.inside(label) from None
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{label} is nested too deeply. Flatten it.") from None
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {label} needs a package. Run pip install {error.name}.") from None
    except _DAMAGE as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
        raise InputError(f"{label} cannot be read, or is damaged: {cause}. {_FORMATS}") from None
    if lengths.zeros:
        warnings.warn(f"{label}: {note_on_zeros(lengths)}", stacklevel=2)
    return lengths


def note_on_zeros(lengths: Lengths) -> str:
    """What a user should know about a file's rows of length zero."""
    note = f"{lengths.zeros:,} of {lengths.count:,} rows have length zero, which pack_padded_sequence refuses."
    if lengths.zeros == 1 and lengths.has_row_order and lengths.rows()[0] == 0:
        note += " It is the first: if it is the header 0 that pandas gives a column with no name, remove it."
    return note


def _columns(file: Any, key: str | None) -> Iterable[DataColumn]:
    raw: Any = file if file.seekable() else io.BufferedReader(io.BytesIO(file.read(MAX_FILE_BYTES + 1)))
    if reader := _BINARY.get(raw.peek(4)[:4]):
        return reader(raw, key)
    raw = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    # Only the numbers matter, so text in another encoding is no reason to stop.
    stream = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace")
    if "\0\0" in (start := stream.read(2**16)) or {"\0", "\ufffd"} <= set(start):
        raise ColumnError("it is a binary file of another kind, such as a pickle or .xls.", _FORMATS)
    if raw.seek(MAX_FILE_BYTES) and raw.read(1):
        raise ColumnError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB.", "Save a length,count histogram.")
    found = re.match(rf"\ufeff*((?:\s*+(?://|#|```).*+\n)*+)\s*{_JSON}", start)
    if late := not found and re.match(_JSON_BELOW_TEXT + _JSON, start):
        raise ColumnError("JSON starts here.", "Remove the text above it.", f"line {late[1].count(chr(10)) + 1}")
    comments = found[1] if found else ""

    def blocks() -> Iterator[str]:
        stream.seek(0)
        text = "\n" * stream.read(len(comments)).count("\n") + stream.read(2**16).lstrip("\ufeff")
        while text:
            if len(rest := stream.readline(MAX_LINE_CHARS)) == MAX_LINE_CHARS and not found:
                raise ColumnError(f"a line is over the limit of {MAX_LINE_CHARS:,} characters.", "Put one row a line.")
            yield (text + rest).replace("\n```", "\n")  # The end of a fence, as copied from a chat.
            text = stream.read(2**16)

    if found:
        return json_columns(blocks, key)
    head = [*islice(io.StringIO("".join(islice(blocks(), 16))), SAMPLE_ROWS)]
    return text_columns(os.path.basename(file.name), head, lambda: chain.from_iterable(map(io.StringIO, blocks())), key)
