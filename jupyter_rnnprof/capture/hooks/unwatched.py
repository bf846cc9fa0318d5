"""Tells which autograd nodes were made in calls that ran unwatched, as those of skipped steps do."""

from bisect import bisect_right
from operator import itemgetter
from typing import Any

from ...support import torch_internals
from .call_log import CallLog

_MOST_CALLS = 4096


class UnwatchedCalls:
    """They leave no marks, but torch numbers its nodes in the order that it makes them."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, int, CallLog]] = []  # The first number of each, and the first after it.

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, first: int, call_log: CallLog) -> None:
        """One has just ended."""
        if (after := torch_internals.next_node_number()) > first:
            self._calls.append((first, after, call_log))
            if len(self._calls) > 2 * _MOST_CALLS:
                del self._calls[:_MOST_CALLS]

    def maker_of(self, node: Any) -> CallLog | None:
        number = torch_internals.node_number(node)
        place = bisect_right(self._calls, number, key=itemgetter(0)) - 1
        return self._calls[place][2] if place >= 0 and number < self._calls[place][1] else None
