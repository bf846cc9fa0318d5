"""Lengths from lines of text: one number a line, CSV, TSV, or Kaldi's ``id length``."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import TextIO

from ...support.errors import InputError
from ..distribution import MAX_ROWS, Lengths
from .columns import ChosenColumns, ColumnKey, choose_columns
from .fields import BadField, WholeNumbers, is_plain_number, quoted, tidy
from .layout import TableLayout, TextRow, find_layout, is_blank, is_comment
from .tally import MAX_LINE_CHARS, SAMPLE_ROWS, LengthTally, check_bytes

_BLOCK_CHARS = 2**18
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


def blocks_of_lines(label: str, start: str, stream: TextIO, check: Callable[[], None]) -> Iterator[str]:
    """``start`` and then the rest of the stream, in pieces that end with a line. ``check`` runs before each."""
    size, block = 0, start
    while block:
        rest = stream.readline(MAX_LINE_CHARS)
        if len(rest) == MAX_LINE_CHARS:
            raise InputError(f"{label} has a line over the limit of {MAX_LINE_CHARS:,} characters. Put one row a line.")
        size += len(block) + len(rest)
        check_bytes(label, size)
        check()
        yield block + rest
        block = stream.read(_BLOCK_CHARS)


def read_table(label: str, start: str, stream: TextIO, column: ColumnKey) -> Lengths:
    """Read a table whose first characters, ``start``, have already been taken from ``stream``."""
    tally = LengthTally(label)
    lines = chain.from_iterable(map(io.StringIO, blocks_of_lines(label, start, stream, tally.check_size)))
    head = _head(lines)
    if (flat := _one_line_of_numbers(head, tally)) is not None:
        return flat
    layout = find_layout(label, head, column)
    if column is None and layout.names is None and layout.width == 2 and PurePath(label).name.startswith("utt2"):
        column = 1  # Kaldi's own files, whose ids may be numbers.
    if layout.first_rows or layout.names:
        choice = choose_columns(label, layout.names, layout.first_rows, column)
    else:
        choice = ChosenColumns(0)
    _read_rows(islice(chain(head, lines), layout.skipped_lines, None), layout, choice, tally)
    return tally.result()


def _head(lines: Iterator[str]) -> list[str]:
    head, filled, size = [], 0, 0
    for line in lines:
        head.append(line)
        filled += not line.isspace()
        size += len(line)
        if filled == SAMPLE_ROWS or (size > _BLOCK_CHARS * 4 and filled > 1) or len(head) > 100 * SAMPLE_ROWS:
            break
    return head


def _one_line_of_numbers(head: list[str], tally: LengthTally) -> Lengths | None:
    """A whole file like ``5, 7, 9``. Two numbers could be a row of a table, so there must be more."""
    filled = [(number, line) for number, line in enumerate(head, 1) if not line.isspace()]
    if len(filled) != 1 or len(head) > SAMPLE_ROWS or re.search(r"[,;]\s*[,;]", filled[0][1]):
        return None
    number, line = filled[0]
    cells = line.replace(",", " ").replace(";", " ").split()
    if len(cells) < 3 or not all(map(is_plain_number, set(cells))):
        return None
    try:
        tally.lengths.extend(map(WholeNumbers().__getitem__, cells))
    except BadField as fault:
        raise fault.at(f"{tally.label}, line {number}") from None
    return tally.result()


def _read_rows(lines: Iterator[str], layout: TableLayout, choice: ChosenColumns, tally: LengthTally) -> None:
    european = layout.delimiter == ";"
    lengths, counts = WholeNumbers(unknown_locale=european), WholeNumbers("count", MAX_ROWS, european)
    width, (length_at, count_at), add = layout.width, choice, tally.lengths.append
    reader, number, last, last_number = layout.split(lines), 0, None, 0
    try:
        for number, row in enumerate(reader, 1):
            try:
                if len(row) != width or row[0] == "#":
                    if _is_no_data(row, layout):
                        continue
                    _check_width(row, layout, length_at)
                length = lengths[row[length_at]]
                if count_at is not None:
                    tally.counts.append(counts[row[count_at]])
                add(length)
                last, last_number = row, number
            except BadField:
                if not _is_no_data(row, layout):
                    raise
    except (BadField, csv.Error) as fault:
        line = layout.skipped_lines + getattr(reader, "line_num", number)
        cause = (
            fault if isinstance(fault, BadField) else BadField(f"this is not valid CSV ({fault}). Check its quotes.")
        )
        raise cause.at(f"{tally.label}, line {line}") from None
    if last and (summary := _summary_in(last, tally)):
        line = layout.skipped_lines + getattr(reader, "line_num", number) - (number - last_number)
        raise InputError(f"{tally.label}, line {line}: {quoted(summary)} looks like a summary, not a row. Remove it.")


def _summary_in(row: TextRow, tally: LengthTally) -> str | None:
    """The cell that marks a last row as a summary. ``wc`` puts it last, where it could also be a row's own text."""
    first, last = (tidy(cell).lower().rstrip(":") for cell in (row[0], row[-1]))
    if first in _SUMMARIES:
        return row[0]
    return row[-1] if last == "total" and len(row) == 2 and tally.ends_in_its_sum() else None


def _is_no_data(row: TextRow, layout: TableLayout) -> bool:
    """An empty row, a comment, or the header again, as in files joined end to end."""
    if is_blank(row) or [tidy(cell) for cell in row] == layout.names:
        return True
    # In a wide table, a whole row that starts with "#" is more likely text than a comment.
    return is_comment(row) and (len(row) != layout.width or layout.width == 1 or layout.delimiter == " ")


def _check_width(row: TextRow, layout: TableLayout, length_at: int) -> None:
    """Only empty cells at the end may come or go: any other change could have shifted the columns."""
    if len(row) <= length_at:
        raise BadField(f"the length is missing after {quoted(row[-1])}. Fill it in, or remove the row.")
    if len(row) < layout.width and not any(tidy(cell) for each in layout.first_rows for cell in each[len(row) :]):
        row.extend([""] * (layout.width - len(row)))
    if len(row) < layout.width or any(map(tidy, row[layout.width :])):
        shown = quoted(layout.delimiter.join(row))
        raise BadField(f"{shown} has {len(row)} cells where other rows have {layout.width}. Correct or remove the row.")
