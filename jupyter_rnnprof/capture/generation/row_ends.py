"""Works out how many turns each row of a loop needed, from what the loop did between its turns.

A stop test such as ``done.all()`` comes first, and then flags such as ``done |= token == eos``. With neither, every row
needs every turn, unless each turn's tokens were read into Python: the rows may have ended there, unseen.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ...rerun.axes import Rows
from ..ledger.generations import NO_END, STOP_TEST
from .stop_tests import Flags, ReadOut, Sign, StopTest

_Kind = TypeVar("_Kind", StopTest, Flags)


@dataclass(frozen=True, slots=True)
class RowEnds:
    turns: Rows | None  # None if they are unknown.
    source: str | None = None
    beams: int = 1


def row_ends(signs: list[list[Sign]], rows: int, first_call: int) -> RowEnds:
    """``signs`` has a list for each turn. ``first_call`` is the number of the loop's first outermost call."""
    if (tested := by_stop_test(signs, rows, first_call)) is not None:
        return tested
    flagged = set(_by_flags(signs, rows))
    ended = {turns for turns in flagged if min(turns) < len(signs)}
    if len(ended) == 1 or (flagged and not ended):
        return RowEnds((ended or flagged).pop(), "the loop's flags for ended rows")
    read = all(any(isinstance(sign, ReadOut) for sign in turn) for turn in signs[:-1])
    return RowEnds(None) if rows > 1 and (ended or read) else RowEnds((len(signs),) * rows, NO_END)


def by_stop_test(signs: list[list[Sign]], rows: int, first_call: int | None) -> RowEnds | None:
    """A row ends where the test would first have come out otherwise for it alone.

    Inside a model nothing shows what descends from an output, and ``first_call`` is None. There a test counts only if
    some row ended, and stayed so.
    """
    found: list[tuple[bool, Rows, int]] = []
    for tests in _in_every_turn(signs, StopTest):
        goes_on, answers = tests[0].outcome, [test.replay.for_each_row(rows) for test in tests]
        if any(test.outcome != goes_on for test in tests[: len(signs) - 1]) or any(one is None for one in answers):
            continue
        kind = type(goes_on)
        stops = np.array([[kind(value) != goes_on for value in one.tolist()] for one in answers if one is not None])
        changes = bool((stops != stops[0]).any())
        counts = (changes and _stay(stops)) if first_call is None else (changes or tests[-1].replay.call >= first_call)
        if counts and not stops[: len(signs) - 1].all(axis=1).any():
            found.append((tests[-1].outcome != goes_on, _turns(stops, len(signs)), rows // tests[0].replay.rows))
    found = [one for one in found if one[0]] or [one for one in found if min(one[1]) < len(signs)]
    if not found:
        return None
    turns = tuple(np.min([turns for _, turns, _ in found], axis=0).tolist())
    return RowEnds(turns, STOP_TEST, max(beams for *_, beams in found))


def _by_flags(signs: list[list[Sign]], rows: int) -> Iterator[Rows]:
    for flags in _in_every_turn(signs, Flags):
        if all(each.values.numel() == rows for each in flags):
            values = np.array([each.values.flatten().tolist() for each in flags])
            if np.isin(values, (0, 1)).all() and _stay(ended := values == flags[0].ended_when) and not ended.all():
                yield _turns(ended, len(signs))


def _in_every_turn(signs: list[list[Sign]], kind: type[_Kind]) -> Iterator[list[_Kind]]:
    """Those of one expression. A loop that has reached its limit may leave out the last."""
    sites: dict[tuple[Hashable, int], list[_Kind]] = {}
    for number, turn in enumerate(signs):
        seen = Counter[Hashable]()
        for sign in turn:
            if isinstance(sign, kind):
                seen[sign.site] += 1
                if len(earlier := sites.setdefault((sign.site, seen[sign.site]), [])) == number:
                    earlier.append(sign)
    return (found for found in sites.values() if found and len(found) >= len(signs) - 1)


def _stay(ended: NDArray[np.bool_]) -> bool:
    return bool((ended[1:] >= ended[:-1]).all())


def _turns(ended: NDArray[np.bool_], count: int) -> Rows:
    return tuple(np.where(ended.any(axis=0), ended.argmax(axis=0) + 1, count).tolist())
