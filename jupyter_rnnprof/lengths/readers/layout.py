"""Working out a text table's delimiter and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ...support.errors import InputError
from .columns import ColumnKey, names_a_length, words_of
from .fields import is_missing, is_plain_number, number_in, tidy

TextRow = list[str]
Numbered = list[tuple[int, TextRow]]
Splitter = Callable[[Iterable[str]], Iterator[TextRow]]

_MAX_TITLE_ROWS = 100


@dataclass(frozen=True)
class TableLayout:
    split: Splitter
    delimiter: str
    width: int
    names: TextRow | None
    skipped_lines: int
    first_rows: list[TextRow]


def is_comment(row: TextRow) -> bool:
    return row[0].lstrip().startswith("#") and not is_missing(row[0])


def is_blank(row: TextRow) -> bool:
    # pandas writes a missing value in a lone column as "", to tell it from an empty line.
    return row != ['""'] and not any(map(tidy, row))


def find_layout(label: str, head: list[str], column: ColumnKey) -> TableLayout:
    """The split under which most lines agree on a number of cells, and the header and first rows that it gives."""

    def is_name(cell: str) -> bool:
        asked = isinstance(column, str) and not is_plain_number(cell) and words_of(cell) == words_of(column)
        return asked or names_a_length(cell)

    best: tuple[int, int, str, Splitter, Numbered] | None = None
    for delimiter, split in _splitters(head):
        rows = _numbered(split, head)
        is_number = is_plain_number if not delimiter else lambda cell: number_in(cell) is not None
        ends = [*(before for before, _ in rows[1:]), len(head)]
        widths: Counter[int] = Counter()
        for (before, row), end in reversed(list(zip(rows, ends, strict=False))):
            if any(is_number(cell) or is_name(cell) for cell in row):
                widths[len(row)] += sum(not line.isspace() for line in head[before:end]) if "\n" in "".join(row) else 1
        width, score = widths.most_common(1)[0] if widths else (1, 0)
        if best is None or (width > 1 and score > best[0]):
            best = (score, width, delimiter, split, rows)
    assert best is not None
    _, width, delimiter, split, rows = best
    if not rows:
        raise InputError(f"{label} holds no lengths: it is empty. Give a file with at least one.")
    names, start = _header(label, rows, width, is_name)
    body = [row for _, row in rows[start:] if len(row) == width and row != names]
    if names and delimiter == " " and len(body) > 1 and _names_only_text(names, body):
        names = None  # A title that happens to have as many words as the rows have cells.
    return TableLayout(split, delimiter, width, names, rows[start][0] if start < len(rows) else len(head), body)


def _names_only_text(names: TextRow, body: list[TextRow]) -> bool:
    return names_a_length(names[0]) and all(number_in(row[0]) is None and not is_missing(row[0]) for row in body)


def _splitters(head: list[str]) -> Iterator[tuple[str, Splitter]]:
    """The ways to split these lines, with those that win a tie first."""
    filled = [line.strip("\r\n") for line in head if line.strip()]
    if len(filled) > 1 and all(re.fullmatch(r"[^\s,]+\s+[0-9]+(,[0-9]+)+\s*", line) for line in filled):
        yield " ", lambda lines: (line.replace(",", " ").split() for line in lines)  # "id frames,features"
        return
    yield "", lambda lines: ([line.strip()] for line in lines)
    if len(filled) > 1 and names_a_length(filled[0]) and all(re.fullmatch(r"[0-9]+,00?", line) for line in filled[1:]):
        return  # One column, with decimal commas.
    for delimiter in "\t;,|":
        if any(delimiter in line for line in filled):
            # Tab- and bar-separated text is seldom quoted, and a stray quote in it would swallow the lines after it.
            bare = delimiter in "\t|" and len({line.count(delimiter) for line in filled} - {0}) == 1
            bare = bare and not any(line.count('"') % 2 and delimiter not in line for line in filled)
            yield delimiter, partial(_split_bare if bare else _split_quoted, delimiter)
    yield " ", partial(map, str.split)


def _split_bare(delimiter: str, lines: Iterable[str]) -> Iterator[TextRow]:
    return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)


def _split_quoted(delimiter: str, lines: Iterable[str]) -> Iterator[TextRow]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _numbered(split: Splitter, head: list[str]) -> Numbered:
    """The rows that are not blank, each with the number of lines before it."""
    rows, before, reader = [], 0, split(head)
    while before < len(head):
        with suppress(csv.Error):  # The head may end inside quotes. A real fault is reported when the body is read.
            if not is_blank(row := next(reader)):
                rows.append((before, row))
        before = getattr(reader, "line_num", before + 1)
    return rows


def _header(label: str, rows: Numbered, width: int, is_name: Callable[[str], bool]) -> tuple[TextRow | None, int]:
    """The header, if there is one, and the index in ``rows`` at which the data starts."""
    data = [row for _, row in rows if len(row) == width and any(number_in(cell) is not None for cell in row)]
    numeric = [i for i in range(width) if 2 * sum(number_in(row[i]) is not None for row in data) > len(data)]

    def has_numbers(row: TextRow) -> bool:
        return len(row) == width and any(number_in(row[i]) is not None for i in numeric)

    def as_header(row: TextRow) -> TextRow:
        cells = [row[0].lstrip("#% "), *row[1:]] if row[0] != "#" or len(row) == width else row[1:]
        if len(cells) == width - 1 > 0:
            if data and not any(tidy(each[-1]) for each in data):
                cells = [*cells, ""]  # A delimiter ends each row.
            elif width > 2 or cells[0].startswith('"'):
                cells = ["", *cells]  # R leaves its row names without a heading.
        while len(cells) > width and not tidy(cells[-1]):
            cells = cells[:-1]
        return [tidy(cell) for cell in cells]

    named = None
    for index, (_, row) in enumerate(rows[:_MAX_TITLE_ROWS]):
        cells = as_header(row)
        # In a row that could be data, a name counts only where a number would stand.
        places = numeric if numeric and (named or has_numbers(row)) else range(width)
        if len(cells) == width and any(is_name(cells[i]) for i in places):
            named = cells, index + 1
        elif has_numbers(row):
            # A spreadsheet pads a title with empty cells, so the header may be yet to come.
            is_settled = named is not None and (width == 1 or any(named[0][1:]))
            if is_settled or all(number_in(cell) is not None for cell in row):
                break
    if named:
        return named

    start = next((i for i, (_, row) in enumerate(rows) if has_numbers(row) and not is_comment(row)), None)
    if start is None:
        return None, next((i for i, (_, row) in enumerate(rows) if not is_comment(row)), len(rows))
    first = rows[start][1]
    if width > 1 and [tidy(cell) for cell in first] == ["", *map(str, range(width - 1))]:
        return as_header(first), start + 1  # pandas numbers the columns that have no name.
    while start and _is_broken_data(rows[start - 1][1], first, numeric):
        start -= 1
    if start and len(above := as_header(rows[start - 1][1])) == width and (len(rows[start - 1][1]) > 1 or width == 1):
        return above, start
    has_digits = [bool(re.search(r"\d", row[0])) for row in data]
    if len(data) > 3 and not has_digits[0] and all(has_digits[1:]):
        raise InputError(
            f"{label}, line {rows[start][0] + 1}: this could be a title or a row. Remove it, or add a header."
        )
    return None, start


def _is_broken_data(row: TextRow, first: TextRow, numeric: list[int]) -> bool:
    """Whether a row above the first good one is a row with a bad length, which must not pass for a title."""
    if is_comment(row):
        return False
    if len(first) > 1 and 0 not in numeric and re.search(r"\d", first[0]):
        pattern = partial(re.sub, r"\d+", "0")
        if pattern(tidy(row[0])) == pattern(tidy(first[0])):
            return True
    if len(row) != len(first):
        return all(number_in(cell) is not None for cell in row)
    return all(is_missing(row[i]) or re.fullmatch(r"[-+.]?\d\S{0,8}", tidy(row[i])) for i in numeric)
