"""Types of command-line values."""

import argparse
import math
from collections.abc import Callable


def whole_number(least: int) -> Callable[[str], int]:
    """A parser of integers from ``least`` up."""

    def parse(word: str) -> int:
        if not word.isdecimal() or int(word) < least:
            raise argparse.ArgumentTypeError(
                f"{word!r} is not a whole number {f'above {least - 1}' if least else 'of 0 or more'}"
            )
        return int(word)

    return parse


def positive(word: str) -> float:
    """A finite number above 0."""
    if not 0 < (value := _number(word)) < math.inf:
        raise argparse.ArgumentTypeError(f"{word!r} is not a number above 0")
    return value


def percentage(word: str) -> float:
    """``5`` or ``5%``, as the fraction 0.05."""
    if not 0 <= (value := _number(word.removesuffix("%"))) < math.inf:
        raise argparse.ArgumentTypeError(f"{word!r} is not a percentage of 0 or more")
    return value / 100


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def expression(text: str) -> str:
    """Python, to be evaluated later."""
    try:
        compile(text, "<flag>", "eval")
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python expression") from None
    return text
