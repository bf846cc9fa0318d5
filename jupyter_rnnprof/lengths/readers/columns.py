"""Which column holds the lengths, and whether another counts them. Doubt is an error.

Names decide first. A column whose name says nothing is taken only if no other could be meant, and if its values do
not look like class labels.
"""

import re
from collections.abc import Iterator, Sequence

from ...support.errors import ColumnError
from ..distribution import MAX_ROWS, Lengths
from .cells import SAMPLE_ROWS, DataColumn, is_list, meanings, quoted, tidy, words_of
from .values import numbers_of, scale_of

PATH = re.compile(r"\S*[/\\]\S+|.{0,250}\w\.(wav|flac|mp[34]|ogg|opus|sph|m4a|avi|npy|npz|pt|h5|txt|png|jpe?g)", re.I)


def lengths_in(
    label: str, columns: list[DataColumn], key: str | int | None = None, rate: float | None = None
) -> Lengths:
    """The lengths in the column that ``key`` names, or else in the only one that can hold them."""
    column, asked = _chosen(columns, key, rate is not None)
    title = f"column {_titles(columns, [column])}"
    beside = [each for each in columns if each is not column and each.group == column.group]
    counts = _counts_of(column, beside, asked)
    if column.keys and (key == "keys" if key in ("keys", "values") else _is_tally(column, column.keys, beside)):
        column, counts, title = column.keys, column, "the keys"
    lengths = numbers_of(column, scale_of(column, title, rate, asked))
    title += f" at {rate:g} positions a second" if rate else ""
    if counts is None:
        return Lengths.from_rows(lengths, label, title)
    return Lengths.from_histogram(lengths, numbers_of(counts, None, "count", MAX_ROWS), label, title)


def _like_labels(numbers: Sequence[float], beside_paths: bool) -> bool:
    """Classes are few, small and repeated, and are numbered from 0 or 1. No file is as short as the first of them."""
    kinds, least, most = len(set(numbers)), min(numbers), max(numbers)
    if beside_paths:
        return least <= max(1, len(numbers) / 100) or most < (100 if 2 * kinds <= len(numbers) else 10)
    return most - least < kinds < 20 and (least == 0 or (least == 1 and kinds < len(numbers)))


def _chosen(columns: list[DataColumn], key: str | int | None, timed: bool) -> tuple[DataColumn, bool]:
    """The column, and whether it was asked for. ``key`` may also name a sheet or record to choose in."""
    found = [] if key is None else next(filter(None, _asked_for(columns, key)), [])
    among = [each for each in columns if key is None or each.group.lower().startswith(f"{key}.".lower())]
    asked, found = bool(found), found or (among and next(filter(None, _candidates(among, timed)), []))
    if not found:
        wanted = "of lengths" if key is None else quoted(str(key))
        cause = f"there is no column {wanted} among {_titles(columns, columns) or 'none'}."
        raise ColumnError(cause, "Add one, or give a name or a position from 0 with column=.")
    column, cause = found[0], f"it is ambiguous: the lengths could be in column {_titles(columns, found)}"
    if len(found) > 1:
        histogram = " For a histogram, add the header length,count." if column.name is None else ""
        rate = ", or the durations with rate=" if "time" in column.means and not timed else ""
        raise ColumnError(f"{cause}.{histogram}", f"Choose one with column={rate}.")
    is_nested = any(is_list(cell) and len(cell) and is_list(cell[0]) for cell in column.first)
    if len(column.sizes) == 1 and (is_nested or column.sizes == {2}):
        raise ColumnError(f"{cause}, but its items may be (features, frames).", "Add a column of lengths.")
    if not asked and column.sizes and "mask" not in column.means:
        if not column.means & {"tokens", "length"} or len(column.sizes) == 1:
            raise ColumnError(f"{cause}, of lists.", "If each is one row with no padding, choose it with column=.")
    elif not asked and column.numbers and column.whole and not column.means & {"length", "frames", "time", "index"}:
        beside = [column.keys] if column.keys else among
        texts = [tidy(each.first[0]) for each in beside if each.first and not (each.numeric or "index" in each.means)]
        if (texts or "id" in column.means) and _like_labels(column.numbers, any(map(PATH.fullmatch, texts))):
            raise ColumnError(f"{cause}, which looks like labels.", "If it holds lengths, choose it with column=.")
    return column, asked


def _asked_for(columns: list[DataColumn], key: str | int) -> Iterator[list[DataColumn]]:
    for spell in (str, words_of) if isinstance(key, str) else ():
        yield [each for each in columns if each.name and spell(each.group + each.name) == spell(str(key))]
        yield [each for each in columns if each.name and spell(each.name) == spell(str(key))]
    if key in ("keys", "values") and (mapped := [each for each in columns if each.keys]):
        yield next(filter(None, _candidates(mapped, timed=False)), [])
    yield [each for each in columns if key == "index" and key in each.means and each.numbers]
    if re.fullmatch(r"-?[0-9]{1,9}", str(key)) and -len(columns) <= int(key) < len(columns):
        yield [columns[int(key)]]


def _candidates(columns: list[DataColumn], timed: bool) -> Iterator[list[DataColumn]]:
    """Ever weaker grounds for taking a column."""

    def named(meaning: str, among: list[DataColumn]) -> list[DataColumn]:
        return [each for each in among if meaning in each.means and each.numbers]

    # What is nested in a lhotse cut describes the whole recording, and not the cut.
    depth = min(each.group.count(".") for each in columns)
    top = [each for each in columns if each.group.count(".") == depth]
    times = [each for each in top if words_of(each.name or "") == "duration" and not each.sizes] or named("time", top)
    yield columns if len(columns) == 1 else times * timed
    yield [each for each in top if "the length" in each.means]
    yield times and (named("frames", top) or times + named("length", top))
    yield [each for each in columns if "length" in meanings(f"{each.group}{each.name}") and each.numbers]
    yield named("time", columns) or named("length", columns)
    yield from ([each for each in top if meaning in each.means and each.sizes] for meaning in ("mask", "tokens"))
    if len(columns) == 2 and columns[1].name == "count" and not _counts_up(columns[0]):
        yield named("index", columns)  # pandas' value_counts() of a column with no name.
    found = [each for each in columns if each.numeric and not each.means & {"index", "id", "moment"}]
    if len(found) > 1 and (first := columns[0]) is found[0] and first.name is None:
        # A histogram that starts at length 0 also counts from zero, but nearly always has a count of 0.
        is_numbered = _counts_up(first) and len(first.numbers) > 2 and 0 not in found[1].numbers
        yield found[1:] if is_numbered or any(re.fullmatch(r"0\d+", tidy(cell)) for cell in first.first) else []
    yield found + [each for each in top if each.sizes and not (found and each.name)]


def _counts_up(column: DataColumn, start: int = 0) -> bool:
    return column.numbers == list(range(start, start + len(column.first)))


def _is_tally(values: DataColumn, keys: DataColumn, beside: list[DataColumn]) -> bool:
    """``{"utt1": 12}`` gives lengths by id, but ``{"12": 3}`` may be a histogram."""
    if not keys.numeric or any(each.keys and each.keys.first == keys.first for each in beside):
        return False
    is_named = "count" in values.means or "hist" in str(values.name).lower()
    if not is_named and (not _counts_up(keys) or 0 in values.numbers):
        way_out = 'Give column="keys" if it maps each length to a count, or column="values" if it maps ids to lengths.'
        raise ColumnError("it is ambiguous: its keys are numbers.", way_out)
    return is_named


def _counts_of(column: DataColumn, beside: list[DataColumn], asked: bool) -> DataColumn | None:
    """The column that counts the rows of each length, if this is a histogram."""
    others, values = [each for each in beside if "index" not in each.means], column.numbers
    counts = [each for each in others if "count" in meanings(re.sub(r"\(.*\)", "", each.name or ""))]
    counts = others if "index" in column.means and len(others) == 1 and others[0].numeric else counts
    counts = [each for each in counts if each.whole] or counts  # A "frequency" beside a "count" is a fraction.
    distinct, ids = len(set(values)) == len(values), [each for each in others if "id" in each.means]
    if len(counts) == 1 and (len(others) == 1 or (distinct and not ids and counts[0].name != "0")):  # Not a crosstab.
        return counts[0]
    if asked or column.name is None or not values:
        return None
    if not others and any(_may_be_lengths(each, values) for each in beside):
        way_out = f'For that, give column="index"; for a length in each row, column={quoted(column.name)}.'
        raise ColumnError(f"it is ambiguous: {quoted(column.name)} may be pandas' value counts of the index.", way_out)
    is_ascending = len(values) >= 8 and values == sorted(values)
    like = [each for each in others if distinct and (is_ascending or ("weight" in each.means and len(others) == 1))]
    # Only an id that never repeats shows these to be rows. A label repeats, as does a column of groupby().count().
    unique = (len(set(map(tidy, each.first))) == len(each.first) for each in ids if not (counts and distinct))
    if (suspects := counts or [each for each in like if each.numeric]) and not any(unique):
        way_out = f"For a histogram, keep only the columns length and count; else give column={quoted(column.name)}."
        raise ColumnError(f"it is ambiguous: {_titles(others, suspects)} may count the rows of each length.", way_out)
    return None


def _may_be_lengths(index: DataColumn, counts: list[float]) -> bool:
    """A tally is sorted by one of its columns, or has a length that was seen once. Row numbers count up."""
    is_numbered = _counts_up(index) or (_counts_up(index, 1) and len(counts) > SAMPLE_ROWS // 2)
    is_sorted = any(sorted(each) in (each, each[::-1]) for each in (index.numbers, counts))
    return not is_numbered and len(set(index.numbers)) == len(counts) and (is_sorted or 1 in counts)


def _titles(columns: list[DataColumn], some: list[DataColumn]) -> str:
    titles = [quoted(each.group + each.name) if each.name else str(columns.index(each)) for each in some[:12]]
    return ", ".join(titles) + ", …" * (len(some) > 12)
