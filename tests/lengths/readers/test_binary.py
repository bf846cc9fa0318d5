import io
from zipfile import ZipFile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jupyter_rnnprof.lengths.readers import binary
from jupyter_rnnprof.support.errors import InputError

ROWS = [12, 7, 30]
IDS = [[5] * n for n in ROWS]


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def computed(content, value):
    """The workbook with this value saved beside each formula, as Excel leaves it."""
    with ZipFile(io.BytesIO(content)) as old, ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            parts = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            new.writestr(name, parts.replace(b"<v></v>", b"<v>%d</v>" % value))
    return buffer.getvalue()


FILES = {
    "length": parquet(id=["a", "b", "c"], length=ROWS, label=[0, 1, 0]),
    "input_ids": parquet(input_ids=IDS, labels=IDS, text=["a", "b", "c"]),
    "attention_mask": parquet(input_ids=[[5] * 32] * 3, attention_mask=[[1] * n + [0] * (32 - n) for n in ROWS]),
    "audio.frames": parquet(audio=[{"bytes": b"RIFF", "frames": n} for n in ROWS]),
    "titled.Length": workbook(titled=[["Report", 2024], [], [None, "id", "Length"], *([None, "u", n] for n in ROWS)]),
    "text.length": workbook(notes=[["Exported today"]], empty=[], text=[["length"], *([f" {n}"] for n in ROWS)]),
    "formulas.length": computed(workbook(formulas=[["length"], [12], ["=A2-5"], [30]]), 7),
}


@pytest.mark.parametrize("column", FILES)
def test_the_column_is_found_and_named(read, column):
    found = read(FILES[column])
    assert (found.rows().tolist(), found.column) == (ROWS, f'column "{column}"')


def test_only_the_chosen_column_of_a_parquet_file_is_read(read):
    content = bytearray(parquet(text=["some words"] * 3, input_ids=IDS))
    content[4:40] = bytes(36)  # The text's first page.
    assert read(bytes(content)).rows().tolist() == ROWS


def test_a_sheet_is_chosen_by_its_name(read):
    content = workbook(train=[["length"], [5]], dev=[["id", "seconds"], ["a", 1.5]], test=[["length"], [9]])
    with pytest.raises(InputError, match=r'ambiguous.*"train.length", "test.length".*column='):
        read(content)
    assert [read(content, column=name).total for name in ("train", "test.length")] == [5, 9]
    assert read(content, column="dev", rate=100).total == 150


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (parquet(length=[5, None]), "item 1"),
        (parquet(input_ids=[[5], [5, 6], None]), "item 2.*missing"),
        (parquet(input_ids=[[5] * 8] * 3), "padding"),
        (parquet(input_features=[[[0.5] * n] * 4 for n in ROWS]), r"\(features, frames\)"),
        (parquet(length=ROWS)[:-20], "damaged"),
        (workbook(a=[["length"], [5], ["=A2+1"]]), "line 3.*never computed"),
        (computed(workbook(a=[["length"], [5], [6], ["=SUM(A2:A3)"]]), 11), "line 4.*total"),
    ],
    ids=range(7),
)
def test_what_gives_no_lengths_is_refused(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_workbook_is_limited_by_its_unpacked_size(read, monkeypatch):
    content = workbook(a=[["length"], *[[5]] * 1000])
    monkeypatch.setattr(binary, "MAX_WORKBOOK_BYTES", 2 * len(content))
    with pytest.raises(InputError, match="limit"):
        read(content)
