"""The flags of ``%%rnnprof``."""

import argparse
import keyword
import math
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import NoReturn

from IPython.core.error import UsageError

from ..recording.limits import DEFAULT_BYTES

# Unlike a shell's words, these keep inner quotes and backslashes: `batch["len"]`, `C:\runs`.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


@dataclass(frozen=True)
class MagicFlags:
    output: str | None
    lengths: str | None
    pad_id: str | None
    compare: bool
    budget: float
    record: str | None
    record_layers: list[str] | None
    record_steps: int | None
    record_limit: float | None


class _MagicParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(message)


class _JoinWords(argparse.Action):
    """Joins the words of an expression, so that most need no quotes."""

    def __call__(self, parser: argparse.ArgumentParser, flags: argparse.Namespace, words: object, *_: object) -> None:
        assert isinstance(words, list)
        text = _unquoted(" ".join(words))
        try:
            compile(text, "<flag>", "eval")
        except (SyntaxError, ValueError):
            raise argparse.ArgumentError(self, f"{text!r} is not a Python expression") from None
        setattr(flags, self.dest, text)


def _unquoted(word: str) -> str:
    return word[1:-1].strip() if _QUOTED.fullmatch(word) else word


def _name(word: str) -> str:
    name = _unquoted(word)
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"{name!r} is not a variable name")
    return name


def _names(word: str) -> list[str]:
    return [name.strip() for name in _unquoted(word).split(",") if name.strip()]


def _positive(word: str) -> float:
    try:
        number = float(_unquoted(word))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{word} is not a number above 0")
    return number


def _count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"{word} is not a whole number above 0")
    return int(word)


class _Formatter(argparse.HelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        return str(action.metavar)


def _parser() -> _MagicParser:
    parser = _MagicParser(
        "%%rnnprof", add_help=False, allow_abbrev=False, formatter_class=lambda prog: _Formatter(prog, width=100)
    )
    add = parser.add_argument
    add("-o", "--output", metavar="NAME", type=_name, help="bind the Profile to this variable, even if the cell fails")
    add(
        "--lengths",
        metavar="EXPR",
        nargs="+",
        action=_JoinWords,
        help="the rows' real lengths, for padding that nothing reveals; evaluated at each model call, so it may name "
        "the loop's variable",
    )
    add(
        "--pad-id",
        metavar="ID",
        nargs="+",
        action=_JoinWords,
        help="the token id that fills the padding: a number, or an expression evaluated before the cell runs",
    )
    add("--no-compare", dest="compare", action="store_false", help="skip all timed replays after the cell")
    add(
        "--budget",
        metavar="SECONDS",
        type=_positive,
        default=3.0,
        help="time allowed for packed against dense, and again for calibrating predicted times (default 3)",
    )
    add("--record", metavar="PATH", type=_unquoted, help="store layers' tensors there, for `rnnprof replay`")
    add(
        "--record-layers",
        metavar="NAMES",
        type=_names,
        action="extend",
        help="names, patterns or classes, with commas between (default all)",
    )
    add("--record-steps", metavar="N", type=_count, help="the iterations to record (default 1)")
    add("--record-limit", metavar="MIB", type=_positive, help=f"the size cap (default {DEFAULT_BYTES >> 20})")
    return parser


def parse(line: str) -> MagicFlags:
    """The flags on the magic's first line, or a ``UsageError``."""
    words = list(takewhile(lambda word: not word.startswith("#"), _WORD.findall(line)))
    if {"-h", "--help"} & set(words):
        raise UsageError(f"the cell was not run.\n{manual()}")
    flags = MagicFlags(**vars(_parser().parse_args(words)))
    if flags.record is None and (flags.record_layers or flags.record_steps or flags.record_limit):
        refuse("the recording has no file to go to. Add --record PATH.")
    return flags


def refuse(reason: str) -> NoReturn:
    """Raise a ``UsageError`` with the reason and the usage line."""
    raise UsageError(f"{reason}\n{' '.join(_parser().format_usage().split())}") from None


def manual() -> str:
    """The usage line, and a line or two on each flag."""
    return _parser().format_help()
