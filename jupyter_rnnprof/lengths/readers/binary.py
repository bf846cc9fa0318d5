"""The columns of ``.npy``, Parquet and ``.xlsx`` files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, BinaryIO
from zipfile import ZipFile

import numpy as np

from ...support.errors import ColumnError
from .cells import SAMPLE_ROWS, DataColumn
from .tables import Cells, grid_columns

MAX_WORKBOOK_BYTES = 256 * 2**20
_TOTAL = re.compile(r"=(SUM|SUBTOTAL|AVERAGE|MEDIAN|MAX|MIN|COUNTA?)\((\d+,)?(([A-Z]+)\d+:\4\d+|\w*\[[^@]+\])\)")


def npy_columns(raw: BinaryIO, key: str | None) -> list[DataColumn]:
    # Mapping reads nothing yet, so a header that claims a huge array costs nothing.
    array = np.asarray(np.atleast_1d(np.load(raw.name, mmap_mode="r", allow_pickle=False)))
    if array.dtype.names and array.ndim == 1:
        return [DataColumn(name, array[name].view) for name in array.dtype.names]
    is_flat = array.size <= max(array.shape)
    if array.ndim > 2 or not (is_flat or (key and array.shape[1] <= SAMPLE_ROWS)):
        raise ColumnError(f"it is ambiguous: it has shape {array.shape}.", "Flatten it, or choose with column=.")
    return [DataColumn(None, each.view) for each in ([array.ravel()] if is_flat else array.T)]


def parquet_columns(raw: BinaryIO, key: str | None) -> Iterator[DataColumn]:
    """Only the columns that are looked at are read, a batch at a time."""
    import pyarrow.parquet

    def flat(table: Any) -> Any:
        return table if table.schema == table.flatten().schema else flat(table.flatten())

    def cells(path: str) -> Iterator[Any]:
        for batch in file.iter_batches(SAMPLE_ROWS, columns=[path], use_threads=False):
            yield from flat(pyarrow.table(batch)).column(path).to_numpy().tolist()

    file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    for field in flat(file.schema_arrow.empty_table()).schema:
        group, dot, name = field.name.rpartition(".")
        yield DataColumn(
            name, partial(cells, field.name), group + dot, sample=[] if "binary" in str(field.type) else None
        )


def xlsx_columns(raw: BinaryIO, key: str | None) -> Iterator[DataColumn]:
    """The columns of every sheet that has numbers. A formula stands for the value that was saved with it."""
    import openpyxl

    def text(value: object, formula: object) -> str:
        if value is None:
            return f"{formula}, never computed," if formula else ""
        return f"{formula}, a total," if _TOTAL.fullmatch(str(formula)) else str(value)

    def rows(sheets: tuple[Any, ...], width: int = 0) -> Iterator[Cells]:
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state too small a range.
        for values, formulas in zip(*(sheet.values for sheet in sheets), strict=True):
            yield [*map(text, values, formulas), *[""] * (width - len(values))][: width or None]

    if sum(each.file_size for each in ZipFile(raw).infolist()) > MAX_WORKBOOK_BYTES:
        raise ColumnError(f"it unpacks to over the limit of {MAX_WORKBOOK_BYTES >> 20} MiB.", "Save it as CSV.")
    books = [openpyxl.load_workbook(raw, read_only=True, data_only=saved) for saved in (True, False)]
    for sheets in zip(*(book.worksheets for book in books), strict=True):
        padded = partial(rows, sheets, max(map(len, islice(rows(sheets), SAMPLE_ROWS)), default=1))
        columns = grid_columns([*islice(padded(), SAMPLE_ROWS)], padded, key, "\t")
        if any(each.numbers or each.means & {"length", "time"} for each in columns):
            yield from (replace(each, group=sheets[0].title.replace(".", " ") + ".") for each in columns)
