"""Which column of a table holds the lengths, and whether another counts them. Doubt is an error, never a guess."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...support.errors import ColumnError, InputError
from .fields import is_missing, number_in, quoted, tidy

ColumnKey = str | int | None

_LENGTH = re.compile(r"(seq|sequence)?(length|len)s?")
_THE_LENGTH = re.compile(r"((seq|sequence|input) ?)?(length|len)s?")
_UNIT = re.compile(r"((n|nb|no|num|number)( of)? ?)?(token|frame|word|char|character|(time ?)?step)s?( ?count)?")
_NOT_THE_LENGTH = {"max", "maximum", "min", "minimum", "mean", "avg", "average", "pad", "padded", "bucket", "total"}
_ROWS = "(rows|seqs|sequences|sentences|utterances|utts|examples|items|documents|docs|occurrences)"
_COUNT = re.compile(
    rf"((row|seq|sequence|sentence|utterance|example) )?(counts?|cnt|freq|frequency|frequencies)|n|num|number|0"
    rf"|((n|no|num|number|count)( of)? ?)?{_ROWS}"
)
_WEIGHT = re.compile(r"size|proportion|fraction|share|percent|percentage|pct|prob|probability|density|weight")
_INDEX = re.compile(r"|unnamed \d+|index|idx|level \d+")
_IDENTIFIER = re.compile(
    r"(.* )?(id|ids|uid|key|labels?|class|category|speaker|fold|year|date|rate)"
    r"|row|line|no|nr|utt|utterance|sentence|text|name|path|file|target|y|sentiment|rating"
)


class ChosenColumns(NamedTuple):
    length: int
    count_column: int | None = None


def words_of(name: str) -> str:
    """A column's name in lower-case words: ``SeqLen`` and ``seq_len`` are both "seq len"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", tidy(name[:200]))
    plain = " ".join(re.findall(r"[^\W_]+", name[:200].lower()))
    return (
        plain
        if _THE_LENGTH.fullmatch(plain) or _COUNT.fullmatch(plain)
        else " ".join(re.findall(r"[^\W_]+", spaced.lower()))
    )


def is_the_length(name: str) -> bool:
    """Whether a name says "length" and no more, which settles a choice between several."""
    return _THE_LENGTH.fullmatch(words_of(name)) is not None


def names_a_length(name: str) -> bool:
    """Whether a name is like ``length``, ``src_len``, ``Length (tokens)`` or ``num_frames``."""
    words = words_of(name).split()
    if len(words) > 4 or _NOT_THE_LENGTH.intersection(words) or re.search(r"[,;\t|]", name):
        return False
    return any(map(_LENGTH.fullmatch, words)) or _UNIT.fullmatch(" ".join(words)) is not None


def names_an_id(name: str) -> bool:
    return _IDENTIFIER.fullmatch(words_of(name)) is not None


def names_a_count(name: str) -> bool:
    return _COUNT.fullmatch(words_of(re.sub(r"\(.*\)", "", name[:200]))) is not None


class _ColumnSample:
    """What the first rows of one column show."""

    def __init__(self, name: str | None, cells: Sequence[str]) -> None:
        self.name, self.words = name or "", words_of(name or "")
        self.numbers = [number for cell in cells if (number := number_in(cell)) is not None]
        self.numeric = bool(self.numbers) and 2 * len(self.numbers) >= sum(not is_missing(cell) for cell in cells)
        self.whole = 2 * sum(number % 1 == 0 for number in self.numbers) > len(self.numbers)
        self.distinct = len(set(self.numbers)) == len(self.numbers)
        self.counts_from_zero = self.numbers == list(range(len(cells)))
        self.is_index = name is not None and _INDEX.fullmatch(self.words) is not None
        self.is_identifier = names_an_id(self.name)
        self.zero_padded = any(re.fullmatch(r"0[0-9]+", tidy(cell)) for cell in cells)


def choose_columns(
    label: str,
    names: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
    column: ColumnKey,
    option: Callable[[str], str] = "column={}".format,
) -> ChosenColumns:
    """Choose from the header, if there is one, and the first rows, which all have the same number of cells.

    ``option`` spells, for an error, how the user asks for a column by name.
    """
    width = len(rows[0]) if names is None else len(names)
    samples = [_ColumnSample(None if names is None else names[i], [row[i] for row in rows]) for i in range(width)]
    if column is not None:
        length = _asked_for(label, names, width, column)
    elif names is None:
        return ChosenColumns(_unnamed(label, samples))
    else:
        length = _named(label, samples, option)
    return ChosenColumns(
        length, None if names is None else _counts_of(label, samples, length, column is not None, option)
    )


def _asked_for(label: str, names: Sequence[str] | None, width: int, column: str | int) -> int:
    if isinstance(column, str):
        for spell in (str, lambda name: tidy(name).casefold(), words_of):
            found = [i for i, name in enumerate(names or ()) if spell(name) == spell(column)]
            if len(found) > 1:
                raise ColumnError(
                    f"{label} has several columns named {quoted(column)}.", "Give column= a position, from 0."
                )
            if found:
                return found[0]
    if re.fullmatch(r"-?[0-9]{1,9}", str(column)) and -width <= int(column) < width:
        return int(column) % width
    known = "It has no header" if names is None else f"Its columns are {_listed(names)}"
    raise ColumnError(
        f"{label} has no column {quoted(str(column))}. {known};",
        f"give column= a name, or a position from 0 to {width - 1}.",
    )


def _unnamed(label: str, samples: list[_ColumnSample]) -> int:
    found = [i for i, sample in enumerate(samples) if sample.numeric]
    if len(found) > 1 and found[0] == 0:
        first, second = samples[0], samples[found[1]]
        # A histogram that starts at length 0 also counts from zero, but nearly always has a count of 0.
        if first.zero_padded or (first.counts_from_zero and len(first.numbers) > 2 and 0 not in second.numbers):
            found = found[1:]
    if len(samples) == 1:
        return 0
    if len(found) == 1:
        return found[0]
    if not found:
        raise InputError(f"{label} has no column of numbers. Give a file of lengths.")
    raise ColumnError(
        f"{label} is ambiguous: it has {len(found)} columns of numbers and no header.",
        "For a histogram, add the header length,count; "
        f"otherwise choose with column={' or '.join(map(str, found[:5]))}.",
    )


def _named(label: str, samples: list[_ColumnSample], option: Callable[[str], str]) -> int:
    if len(samples) == 1:
        return 0
    if len(samples) == 2 and samples[0].is_index and samples[1].words == "count" and not samples[0].counts_from_zero:
        return 0 if samples[0].numeric else 1  # pandas' value_counts() of a column with no name.
    numeric = [
        i for i, sample in enumerate(samples) if sample.numeric and not (sample.is_index or sample.is_identifier)
    ]
    found = (
        [i for i, sample in enumerate(samples) if is_the_length(sample.name)]
        or [i for i, sample in enumerate(samples) if names_a_length(sample.name) and sample.numbers]
        or [i for i in numeric if samples[i].whole]
        or numeric
    )
    if len(found) == 1:
        return found[0]
    if found:
        listed = _listed([samples[i].name for i in found])
        raise ColumnError(f"{label} is ambiguous: the lengths could be in {listed}.", f"Choose one with {option('')}.")
    listed = _listed([sample.name for sample in samples])
    raise ColumnError(f"{label} has no column of lengths among {listed}.", f"Add one, or choose one with {option('')}.")


def _counts_of(
    label: str, samples: list[_ColumnSample], length: int, asked: bool, option: Callable[[str], str]
) -> int | None:
    lengths = samples[length]
    others = [i for i, sample in enumerate(samples) if i != length and not sample.is_index]
    counts = [i for i in others if names_a_count(samples[i].name)]
    if len(counts) > 1:  # A "frequency" beside a "count" is a fraction.
        counts = [i for i in counts if samples[i].whole] or counts
    has_identifier = any(samples[i].is_identifier for i in others)
    if len(counts) == 1 and (len(others) == 1 or (lengths.distinct and not has_identifier)):
        return counts[0]
    if asked or (has_identifier and not (counts and lengths.distinct)):
        return None
    if not counts and len(lengths.numbers) >= 8 and all(a < b for a, b in pairwise(lengths.numbers)):
        counts = [i for i in others if samples[i].numeric]  # Sorted and never repeated, as in a histogram.
    if not counts and lengths.distinct and len(others) == 1:
        counts = [i for i in others if samples[i].numeric and _WEIGHT.fullmatch(samples[i].words)]
    if counts:
        raise ColumnError(
            f"{label} is ambiguous: {_listed([samples[i].name for i in counts])} may count the rows of each length.",
            "For a histogram, keep only two columns, named length and count; "
            f"otherwise give {option(quoted(lengths.name))}.",
        )
    return None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:12])) + (", …" if len(names) > 12 else "")
