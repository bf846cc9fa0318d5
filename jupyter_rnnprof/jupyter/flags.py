"""The flags of ``%%rnnprof``."""

import argparse
import keyword
import re
from itertools import takewhile
from typing import Any, NoReturn

from IPython.core.error import UsageError

from ..recording.flags import add_recording_flags, check_recording_flags
from ..support.errors import InputError
from ..support.flag_types import expression, positive, whole_number

# Unlike a shell's words, these keep inner quotes and backslashes: `batch["len"]`, `C:\runs`.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")


class _MagicParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(message)


class _JoinWords(argparse.Action):
    """Joins the words of an expression, so that most need no quotes."""

    def __call__(self, parser: argparse.ArgumentParser, flags: argparse.Namespace, words: object, *_: object) -> None:
        assert isinstance(words, list)
        try:
            setattr(flags, self.dest, expression(_unquoted(" ".join(words))))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _unquoted(word: str) -> str:
    return word[1:-1].strip() if _QUOTED.fullmatch(word) else word


def _name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"{name!r} is not a variable name")
    return name


class _Formatter(argparse.HelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        return str(action.metavar)


def _parser() -> _MagicParser:
    parser = _MagicParser(
        "%%rnnprof", add_help=False, allow_abbrev=False, formatter_class=lambda prog: _Formatter(prog, width=100)
    )

    def add(*names: str, type: Any = str, **options: Any) -> None:
        parser.add_argument(*names, type=lambda word: type(_unquoted(word)), **options)

    add("-o", "--output", metavar="NAME", type=_name, help="bind the Profile to this variable, even if the cell fails")
    parser.add_argument(
        "--lengths",
        metavar="EXPR",
        nargs="+",
        action=_JoinWords,
        help="the rows' real lengths, for padding that nothing reveals; evaluated at each model call, so it may name "
        "the loop's variable",
    )
    parser.add_argument(
        "--pad-id",
        metavar="ID",
        nargs="+",
        action=_JoinWords,
        help="the token id that fills the padding: a number, or an expression evaluated before the cell runs",
    )
    add("--skip", metavar="N", type=whole_number(0), default=0, help="warm-up steps to leave out")
    add("--steps", metavar="N", type=whole_number(1), help="stop watching after this many steps; the cell runs on")
    parser.add_argument(
        "--no-compare", dest="compare", action="store_false", help="skip all timed re-runs after the cell"
    )
    parser.add_argument(
        "--no-rerun",
        dest="rerun",
        action="store_false",
        help="never call the model again, not even for the waste; for a forward that talks to the outside world",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=positive,
        default=3.0,
        help="time allowed for packed against dense, and again for calibrating predicted times (default 3)",
    )
    add_recording_flags(add)
    return parser


def parse(line: str) -> argparse.Namespace:
    """The flags on the magic's first line, or a ``UsageError``."""
    words = list(takewhile(lambda word: not word.startswith("#"), _WORD.findall(line)))
    if {"-h", "--help"} & set(words):
        raise UsageError(f"the cell was not run.\n{manual()}")
    flags = _parser().parse_args(words)
    try:
        check_recording_flags(flags)
    except InputError as error:
        refuse(str(error))
    return flags


def refuse(reason: str) -> NoReturn:
    """Raise a ``UsageError`` with the reason and the usage line."""
    raise UsageError(f"{reason}\n{' '.join(_parser().format_usage().split())}") from None


def manual() -> str:
    """The usage line, and a line or two on each flag."""
    return _parser().format_help()
