"""The layers as a table: a DataFrame, or CSV."""

import csv
import io
import os
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from ..results.layer import Layer
from ..results.result import Result
from ..support.files import write_text

_INT64 = 2**63
# A spreadsheet runs a field that starts with one of these, full-width forms included.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def _shape(field: str) -> Callable[[Layer], str | None]:
    return lambda layer: None if (shape := getattr(layer, field)) is None else str(shape)


def _fields(dtype: str, *paths: str) -> dict[str, tuple[str, Callable[[Layer], Any]]]:
    return {path.replace(".", "_"): (dtype, attrgetter(path)) for path in paths}


_COLUMNS = {
    **_fields("string", "name", "kind"),
    **_fields("Int64", "calls", "parameters", "forward.macs", "forward.flops", "forward.useful_macs"),
    **_fields("Float64", "forward.waste"),
    **_fields("Int64", "backward.macs", "backward.flops", "backward.useful_macs"),
    **_fields("Float64", "seconds", "seconds_error"),
    **_fields("string", "formula", "shape"),
    "input_shape": ("string", _shape("input_shape")),
    "output_shape": ("string", _shape("output_shape")),
    **_fields("Int64", "total_macs", "recomputed_macs", "saved_macs", "deepspeed_flops"),
    **_fields("Int64", "activation_bytes", "activation_padding_bytes"),
    **_fields("boolean", "packed", "accelerated"),
    **_fields("Float64", "backward_seconds"),
}


def to_dataframe(result: Result) -> Any:
    """A row for each layer. Unknown is missing, and counts stay exact: as Python integers, if they pass 64 bits."""
    import pandas as pd

    columns = {}
    for name, (dtype, read) in _COLUMNS.items():
        values = [read(layer) for layer in result.layers]
        if dtype == "Int64" and any(value is not None and value >= _INT64 for value in values):
            columns[name] = pd.Series([pd.NA if value is None else value for value in values], dtype=object)
        else:
            columns[name] = pd.Series(values, dtype="string[python]" if dtype == "string" else dtype)
    return pd.DataFrame(columns)


def write_csv(result: Result, path: str | os.PathLike[str]) -> None:
    """The same table in UTF-8. Unknown is empty, and text that a spreadsheet would run gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_COLUMNS)
    writer.writerows([_csv_field(read(layer)) for _, read in _COLUMNS.values()] for layer in result.layers)
    write_text(path, buffer.getvalue())


def _csv_field(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n")) else text
