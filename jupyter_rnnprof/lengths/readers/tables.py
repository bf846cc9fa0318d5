"""The columns of a text table or a sheet, below any titles and without its comments and empty rows."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from ...support.errors import ColumnError
from .cells import MISSING, DataColumn, meanings, number_in, quoted, tidy, words_of

Cells = list[str]
# Kaldi's files have no header, and their ids may be numbers.
_KALDI = {
    "2dur": "id duration",
    "utt2num_f": "id frames",
    "utt2spk": "id speaker",
    "utt2": "id value",
    "segments": "id file start end",
}
_QUOTED_OR_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_SUMMARY = re.compile(r"(?i)(totals?|grand total|sum|mean|average):?")


def text_columns(name: str, head: list[str], lines: Callable[[], Iterable[str]], key: str | None) -> list[DataColumn]:
    """Split in the way under which most of the first lines, ``head``, agree on a number of cells."""
    filled = [line for line in head if line.strip()]
    if len(filled) == 1 and re.fullmatch(r"\s*([-+.eE\d\"]++\s*+[,;]?\s*+){3,}+", filled[0]):  # All on one line.
        return [DataColumn(None, lambda: (cell[0] for cell in re.finditer(r"[^\s,;]+", filled[0])))]
    ways = {mark: (split, _first_rows(split(head))) for mark, split in _splitters(filled)}
    widths = {mark: _width(rows, key, mark) for mark, (_, rows) in ways.items()}
    mark = max(ways, key=lambda mark: widths[mark][1] if widths[mark][0] > 1 or not mark else -1)
    columns = grid_columns(ways[mark][1], lambda: ways[mark][0](lines()), key, mark)
    names = next((names.split() for part, names in _KALDI.items() if part in name), [])
    for column, heading in zip(columns, names if len(names) == len(columns) else [], strict=False):
        column.name = column.name or heading
    return columns


def _splitters(lines: list[str]) -> Iterator[tuple[str, Callable[[Iterable[str]], Iterator[Cells]]]]:
    """The delimiters to try, with those that win a tie first."""
    if len(lines) > 1 and all(re.fullmatch(r"[^\s,]+\s+\d+(,\d+)+\s*", line) for line in lines):  # ESPnet's shapes.
        yield " ", lambda lines: (line.replace(",", " ").split() for line in lines)
        return
    yield "", lambda lines: map(str.splitlines, map(str.strip, lines))
    decimals = r"\d+(,\d+)?\s*" if lines and "time" in meanings(lines[0]) else r"\d+,00?\s*"
    if lines and _is_name(lines[0], None) and all(re.fullmatch(decimals, line) for line in lines[1:]):
        return  # One column, with decimal commas.
    for mark in "\t;,|":
        if counts := {line.count(mark) for line in lines} - {0}:
            # Tab- and bar-separated text is seldom quoted, and a stray quote in it would swallow the lines after it.
            bare = mark in "\t|" and len(counts) == 1 and all(mark in line for line in lines if line.count('"') % 2)
            quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
            yield mark, partial(csv.reader, delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True)
    if any('" ' in line or ' "' in line for line in lines) and not any(line.count('"') % 2 for line in lines):
        yield " ", lambda lines: map(_QUOTED_OR_WORD.findall, lines)  # As R writes a table.
    else:
        yield " ", partial(map, str.split)


def _first_rows(reader: Iterator[Cells]) -> list[Cells]:
    rows: list[Cells] = []
    while True:
        with suppress(csv.Error):  # The head may end inside quotes. A real fault is reported when the body is read.
            rows.extend(reader)
            return rows


def _is_name(cell: str, key: str | None) -> bool:
    return bool(meanings(cell) & {"length", "time"} or (key and not key.isdigit() and words_of(cell) == words_of(key)))


def _width(rows: list[Cells], key: str | None, mark: str) -> tuple[int, int]:
    """The usual number of cells in the rows that have a number or a length's name, and how many lines have it."""
    telling = [row for row in rows if any(number_in(cell) is not None or _is_name(cell, key) for cell in row)]
    telling = [row for row in telling if mark != " " or not _is_comment(row)]
    telling = [row for row in telling if mark or not re.search(r"\d[, ]\d", row[0])]
    widths = Counter(len(row) for row in telling[::-1] for line in "".join(row).split("\n") if line.strip())
    return (widths.most_common(1) or [(1, 0)])[0]


def grid_columns(
    head: list[Cells], rows: Callable[[], Iterator[Cells]], key: str | None, mark: str
) -> list[DataColumn]:
    """``head`` has the first rows, and each call of ``rows`` gives them all."""
    width, reader, count = _width(head, key, mark)[0], iter(head), 0
    names, skipped = _header(head, width, key, mark)

    def is_data(row: Cells) -> bool:
        """It is not empty, the header again, or a comment. In a wide table, a whole row that starts with # is text."""
        is_wide = len(row) == width > 1 and mark != " "
        return _is_filled(row) and [*map(tidy, row)] != names and (is_wide or not _is_comment(row))

    def cells(at: int) -> Iterator[str]:
        nonlocal reader, count
        reader, last, last_count = rows(), [""], 0
        try:
            for count, row in enumerate(islice(reader, skipped, None), skipped + 1):
                if len(row) != width or not "0" <= row[at] < ":" or "#" in row[0]:  # Most cells start with a digit.
                    if not is_data(row):
                        continue
                    # Only empty cells at the end may come or go: any other change could have shifted the columns.
                    if at < len(row) < used or any(map(tidy, row[width:])):
                        raise ColumnError(f"this row has {len(row)} cells, not {width}.", "Correct or remove it.")
                    row += [""] * (width - len(row))
                last, last_count = row, count
                yield row[at]
        except csv.Error as error:
            raise ColumnError(f"this is not valid CSV ({error}).", "Check its quotes.") from None
        if _SUMMARY.fullmatch(tidy(last[0])) or (not names and last[1:] == ["total"]):  # As wc ends.
            place = f"line {getattr(reader, 'line_num', count) - count + last_count}"
            raise ColumnError(f"{quoted(' '.join(last))} looks like a summary, not a row.", "Remove it.", place)

    def line(_: int) -> str:
        return f"line {getattr(reader, 'line_num', count)}"

    first = [row for row in head[skipped:] if len(row) == width and is_data(row)]
    if names and mark == " " and _is_title(names, [number_in(row[0]) for row in first]):
        names = None
    used = max((at + 1 for row in first for at in range(width) if row[at].strip()), default=0)
    return [
        DataColumn(names[at] if names else None, partial(cells, at), "", line, [row[at] for row in first], mark == ";")
        for at in range(width)
    ]


def _is_title(words: Cells, leading: list[float | None]) -> bool:
    """A title can have as many words as the rows have cells: "Lengths of utterances", or "Sequence lengths"."""
    if _is_name(words[0], None):
        return len(leading) > 1 and not any(leading)
    are_ids = None in leading or leading in ([*range(len(leading))], [*range(1, len(leading) + 1)])
    return "the length" in meanings(" ".join(words)) and (len(words) > 2 or not are_ids)


def _is_comment(row: Cells) -> bool:
    return row[0].lstrip().startswith("#") and not MISSING.fullmatch(tidy(row[0]))


def _is_filled(row: Cells) -> bool:
    return row == ['""'] or any(map(tidy, row))  # pandas writes "" for a missing value in a lone column.


def _header(head: list[Cells], width: int, key: str | None, mark: str) -> tuple[Cells | None, int]:
    """The header, if there is one, and the number of rows above the data."""
    rows = {at: row for at, row in enumerate(head) if _is_filled(row)}
    data = [row for row in rows.values() if len(row) == width and any(number_in(cell) is not None for cell in row)]
    numeric = [at for at in range(width) if 2 * sum(number_in(row[at]) is not None for row in data) > len(data)]

    def has_numbers(row: Cells) -> bool:
        return len(row) == width and any(number_in(row[at]) is not None for at in numeric)

    def as_header(row: Cells) -> Cells | None:
        cells = [*map(tidy, row[1:] if row[0] == "#" and len(row) > width else [row[0].lstrip("#% "), *row[1:]])]
        if len(cells) == width - 1 > 0 and data and not any(tidy(each[-1]) for each in data):
            return [*cells, ""]  # A delimiter ends each row.
        if len(cells) == width - 1 > 0 and (width > 2 or row[0].startswith('"')):
            return ["", *cells]  # R leaves its row names without a heading.
        return cells[:width] if len(cells) >= width and not any(cells[width:]) else None

    names, start = None, 0
    for index, row in islice(rows.items(), 100):
        # In a row that could be data or a title, a name counts only where a number would stand.
        places = numeric if numeric and (names or has_numbers(row)) else range(width)
        if (cells := as_header(row)) and any(_is_name(cells[at], key) for at in places):
            names, start = cells, index + 1
        elif has_numbers(row) and ((names and any(names[1:])) or None not in map(number_in, row)):
            break  # Until here it may be a title, which a spreadsheet pads with empty cells.
    start = start or next((at for at, row in rows.items() if has_numbers(row) and not _is_comment(row)), 0)
    if names or start not in rows:
        return names, start
    if width > 1 and [*map(tidy, rows[start])] == ["", *map(str, range(width - 1))]:
        return as_header(rows[start]), start + 1  # pandas numbers the columns that have no name.
    above = [at for at in rows if at < start]
    while above and not _is_comment(rows[above[-1]]) and _is_broken(rows[above[-1]], rows[start], numeric):
        start = above.pop()
    names = as_header(rows[above[-1]]) if above and (len(rows[above[-1]]) > 1 or width == 1) else None
    if not names and len(data) > 3 and [row for row in data if not re.search(r"\d", row[0])] == data[:1]:
        raise ColumnError("this could be a title or a row.", "Remove it, or add a header.", f"line {start + 1}")
    return names, start


def _is_broken(row: Cells, below: Cells, numeric: list[int]) -> bool:
    """Whether a row above the first good one is a row with a bad length, which must not pass for a title."""
    own, other = (re.sub(r"\d+", "0", tidy(each[0])) for each in (row, below))
    if (0 not in numeric and own == other and "0" in own) or None not in map(number_in, row):
        return True
    pattern = re.compile(rf"{MISSING.pattern}|[-+.]?\d\S{{0,8}}|=.*")
    return len(row) == len(below) and all(pattern.fullmatch(tidy(row[at])) for at in numeric)
