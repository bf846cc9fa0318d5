"""A column's cells as whole numbers. Lengths repeat, so each spelling is parsed once."""

import re
from array import array
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from ...support.errors import ColumnError
from ..distribution import MAX_LENGTH, fault_of
from .cells import DataColumn, is_list, number_in, quoted, tidy

MAX_FILE_ROWS = 50_000_000
_LONG_SECONDS = 300  # Whole numbers above this are more likely milliseconds, frames or samples.
_EITHER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_ASK_RATE = "the positions in a second (100 for 10 ms frames) with rate=."


def scale_of(column: DataColumn, title: str, rate: float | None, asked: bool) -> float | None:
    """The positions in one unit of a column of times, or None for a column of positions."""
    means = column.means
    if rate is None:
        if "time" in means and not column.sizes and not (asked and column.whole):
            raise ColumnError(f"{title} holds durations, not positions.", f"Give {_ASK_RATE}")
        return None
    if column.sizes or means & {"positions", "other time", "moment"} or ("length" in means and column.whole > asked):
        raise ColumnError(f"{title} holds no durations in seconds.", "Leave out rate=, or choose with column=.")
    usual = np.median(column.numbers or [0])
    is_odd = usual > _LONG_SECONDS if column.whole else 0 < usual < 0.005  # In a sheet, a Timedelta is in days.
    if is_odd and rate != 1 and not means & {"seconds", "milliseconds"}:
        way_out = "Head it seconds or milliseconds. If they are positions, give rate=1."
        raise ColumnError(f"{title} has numbers like {column.numbers[0]:g}, which may not be seconds.", way_out)
    return rate / 1000 if "milliseconds" in means else rate


def numbers_of(column: DataColumn, scale: float | None, noun: str = "length", limit: int = MAX_LENGTH) -> Any:
    """Times are rounded half up, as lhotse rounds them. A list counts its items, and a mask its ones."""
    # In 1.000 the mark is for decimals if another cell shows it, or if there are many such and no others.
    texts = {tidy(cell) for cell in column.first}
    marks = "".join(mark[1] for text in texts if (mark := re.fullmatch(r"(?![1-9]\d?\d?.\d{3}$)\d+([.,])\d+", text)))
    if scale and "milliseconds" not in column.means and not any(re.fullmatch(r"\d{3}", text) for text in texts):
        marks = marks or ".,"[: 1 + column.european]
    marks += "." * (len(texts) > 20 and all(text.endswith(".000") for text in texts))

    @lru_cache(2**17, typed=float in map(type, column.first))  # Slower, but True equals 1.0.
    def convert(cell: object) -> int:
        text, number = tidy(cell), number_in(cell)
        if not text:
            raise ColumnError(f"the {noun} is missing.", "Fill it in, or remove the row.")
        if number is None:
            raise ColumnError(f"{quoted(text)} is not a {noun}.", "Remove the row, or choose another with column=.")
        if isinstance(cell, str) and (either := _EITHER.fullmatch(text)):
            if either[1] in marks:
                number = float(text.replace(",", "."))
            elif either[1] == "." or column.european or scale:
                way_out = f"Write digits only or, for seconds, give {_ASK_RATE}"
                raise ColumnError(f"{quoted(text)} is ambiguous: its mark may be for thousands or decimals.", way_out)
        if scale and 0 <= number * scale < limit:
            return int(round(number * scale, 6) + 0.5)
        if fault := fault_of(number * (scale or 1), limit):
            way_out = f"For seconds, give {_ASK_RATE}" if number > 0 < number % 1 else "Correct or remove the row."
            raise ColumnError(f"the {noun} {quoted(text)} is {fault}.", way_out)
        return int(number)

    measure: Any = column.sizes and (np.count_nonzero if "mask" in column.means else len)
    found, cells = array("i" if limit == MAX_LENGTH else "q"), column.cells()
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iu" and not scale and len(cells) <= MAX_FILE_ROWS:
        return cells
    if measure:
        cells = (measure(cell) if is_list(cell) else None for cell in cells)
    try:
        found.extend(map(convert, islice(cells, MAX_FILE_ROWS + 1)))
    except ColumnError as error:
        raise ColumnError(error.cause, error.way_out, error.place or column.place(len(found))) from None
    except TypeError:  # The cache takes nothing that can change, and only a record has fields.
        raise ColumnError(
            f"this is not a {noun}, or is missing one.", "Correct it.", column.place(len(found))
        ) from None
    if len(found) > MAX_FILE_ROWS:
        raise ColumnError(f"it is over the limit of {MAX_FILE_ROWS:,} rows.", "Save a length,count histogram.")
    return np.asarray(found)
