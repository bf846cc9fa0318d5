"""``DataColumn``, which every format yields, and what its name and its first cells say of it."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

SAMPLE_ROWS = 1000  # Layouts and columns are chosen from this many rows, and then every row is checked.
_NAMES = {
    "the length": r"((seq|sequence|input) ?)?(length|len)s?",
    "length": r"(.* )?(seq|sequence)?(length|len)s?( .*)?"
    r"|((n|nb|no|num|number)( of)? ?)?(token|frame|word|char|character|(time ?)?step)s?( ?count)?",
    "frames": r"(n|num|number of)? ?(frame|sample)s?( count)?",
    "positions": r"(.* |n|num)?(frame|sample|token|word|char|character|step|byte)s?( .*)?",
    "time": r"(.* )?(durations?|dur|seconds|secs?|ms|msecs?|millis|milliseconds)( .*)?|(length|len|time) s",
    "seconds": r"(.* )?(seconds|secs?|s)",
    "milliseconds": r"(.* )?(ms|msecs?|millis|milliseconds)",
    "other time": r"(.* )?(us|ns|microseconds|nanoseconds|mins?|minutes|h|hours)",
    "moment": r"(.* )?(offset|start|begin|end|stop|timestamp)( .*)?",
    "summary": r"(.* )?(max|maximum|min|minimum|mean|avg|average|pad|padded|bucket|total|per)( .*)?|(\S+ ){4}.*",
    "mask": r"(attention|input) mask",
    "tokens": r"(input|token) ids|input values|tokens",
    "count": r"((row|seq|sequence|sentence|utterance|example) )?(counts?|cnt|freq|frequency|frequencies)|n|num|number|0"
    r"|((n|no|num|number|count)( of)? ?)?(row|seq|sequence|sentence|utterance|utt|example|item|doc|document)s"
    r"|((n|num) )?occurrences",
    "weight": r"size|proportion|fraction|share|percent|percentage|pct|prob|probability|density|weight",
    "index": r"|unnamed \d+|index|idx|(index )?level \d+",
    "id": r"(.* )?(id|ids|uid|key|labels?|class|category|speaker|spk|channels?|fold|year|date|age|rate|score|\w*votes)"
    r"|(.* )?(file ?size|gender)|row|line|no|nr|utt|utterance|sentence|text|name|path|file"
    r"|target|y|sentiment|rating|stars|sr|version",
}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,' ’_])\d{3}(\1\d{3})*(\.\d+)?")
MISSING = re.compile(r"(?i)|-+|\?+|—|–|\.|n/?a|<na>|-?nan|null|none|nil|-?inf(inity)?|true|false|#[a-z/0]+[!?]|#n/a")


def words_of(name: str) -> str:
    """A name in lower-case words: ``SeqLen`` and ``seq_len`` are both "seq len"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", tidy(name[:200])).lower()))


def meanings(name: str) -> set[str]:
    """The keys of ``_NAMES`` that fit a name. ``max_length`` is no length, nor ``duration_frames`` a time."""
    words = words_of(name)
    found = {meaning for meaning, pattern in _NAMES.items() if re.fullmatch(pattern, words)}
    if "summary" in found or re.search(r"[,;\t|]", name):
        return found - {"length", "time"}
    return found - {"length" if "time" in found and not found & {"positions", "moment"} else "time"}


def tidy(cell: object) -> str:
    """A cell as text, without the spaces, quotes and invisible marks around it."""
    text = "" if cell is None else "[…]" if is_list(cell) else unicodedata.normalize("NFKC", str(cell))
    return text.replace("−", "-").strip().strip("\ufeff\u200b\u200e\u200f\x1a\"' ")


def is_list(cell: object) -> bool:
    return isinstance(cell, list) or getattr(cell, "ndim", 0) > 0


def number_in(cell: object) -> float | None:
    """The number that a cell spells, as 12, 12.0, 1.2e1, 12,0 or 1,200, or None."""
    text = tidy(cell)
    text = text.replace(grouped[1], "") if (grouped := _GROUPED.fullmatch(text)) else re.sub(r"\b,\b", ".", text)
    return float(text) if len(text) < 400 and _PLAIN.fullmatch(text) else None


def quoted(text: str) -> str:
    """A user's text for a one-line message: short, and with nothing that a terminal would obey."""
    return '"' + repr(text if len(text) <= 40 else text[:39] + "…")[1:-1] + '"'


@dataclass(eq=False)
class DataColumn:
    name: str | None
    cells: Callable[[], Iterable[Any]]  # Each call starts from the top, and reads no more than is taken.
    group: str = ""  # The sheet or record that it is in, with a dot after it.
    place: Callable[[int], str] = "item {}".format
    sample: Sequence[Any] | None = None  # The first cells, if they are already at hand.
    european: bool = False  # Whether a comma is as likely to mark decimals as thousands.
    keys: "DataColumn | None" = None  # If the cells are the values of a JSON object.

    @cached_property
    def first(self) -> Sequence[Any]:
        return list(islice(self.cells(), SAMPLE_ROWS)) if self.sample is None else self.sample

    @cached_property
    def means(self) -> set[str]:
        return set() if self.name is None else meanings(self.name)

    @cached_property
    def numbers(self) -> list[float]:
        return [number for number in map(number_in, self.first) if number is not None]

    @property
    def numeric(self) -> bool:
        return 2 * len(self.numbers) >= max(1, sum(not MISSING.fullmatch(tidy(cell)) for cell in self.first))

    @property
    def whole(self) -> bool:
        return not any(number % 1 for number in self.numbers)

    @property
    def sizes(self) -> set[int]:
        """The sizes of its lists, if that is what it holds."""
        sizes = [len(cell) for cell in self.first if is_list(cell)]
        return set(sizes) if len(sizes) > len(self.numbers) else set()
