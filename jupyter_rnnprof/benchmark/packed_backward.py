"""The part of a packed backward on CPU that grows with the square of the length.

torch computes every position's input gates in one product, and slices it at each position. The gradient of each
slice is a zeroed tensor as large as the whole, which is then added to the others. Its cost a byte jumps more than
tenfold as that tensor outgrows the caches and then the allocator's heap, so short batches do not predict long ones.
"""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .budget import BudgetTimer
from .workload import TimedRun

_MIB = 2**20
# The sizes that are measured. Unless its heap has a gap that large, glibc maps each block over 32 MiB afresh, so that
# every page of it faults. Using the start of a block is enough to tell.
KNOTS = (_MIB // 4, 2 * _MIB, 8 * _MIB, 16 * _MIB, 31 * _MIB, 33 * _MIB, 128 * _MIB, 512 * _MIB)
_TOUCHED = 20 * _MIB
_LEAST_SLICES = 6  # To tell the pace of a backward.


class GradientCost:
    """What one such gradient costs on this machine, measured as each size is first needed."""

    def __init__(self, timer: BudgetTimer) -> None:
        self._timer = timer
        self._rates: dict[int, float] = {}

    def seconds(self, size: float) -> float:
        """For a gradient of ``size`` bytes."""
        index = bisect.bisect_left(KNOTS, size)
        if index in (0, len(KNOTS)):
            return size * self._rate(KNOTS[max(0, index - 1)])
        below, above = KNOTS[index - 1 : index + 1]
        share = (size - below) / (above - below)
        return size * ((1 - share) * self._rate(below) + share * self._rate(above))

    def _rate(self, size: int) -> float:
        if size not in self._rates:
            # Once glibc has freed a large block, it serves smaller ones from its heap, as it will in a long backward.
            torch.empty(31 * _MIB, dtype=torch.uint8, device="cpu")
            count = min(size, _TOUCHED) // 4
            total = torch.zeros(count, dtype=torch.float32, device="cpu")

            def step() -> None:
                total.add_(total.new_empty(size // 4)[:count].zero_())

            runs = [self._timer.time(step, total.device) for _ in range(2 if size > 32 * _MIB else 3)]
            self._rates[size] = min(runs) / (4 * count)
        return self._rates[size]


def nodes_behind(result: Tensor) -> Iterator[Any]:
    """Each node of the autograd graph, once."""
    waiting = [result.grad_fn] if result.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                waiting.append(parent)


def position_slices(result: Tensor, positions: int) -> list[Any]:
    """The nodes that slice one tensor at each of that many positions. None, if this kernel works otherwise."""
    by_source = defaultdict(list)
    for node in nodes_behind(result):
        if node.name() == "SliceBackward0":
            by_source[node.next_functions[0][0]].append(node)
    return [node for slices in by_source.values() if len(slices) == positions for node in slices]


class _OutOfTimeError(Exception):
    pass


def backward_until(loss: Tensor, positions: int, timer: BudgetTimer, deadline: float) -> TimedRun:
    """Run backward, but stop at the deadline and project the positions that are left. They all cost about the same."""
    times: list[float] = []

    def passed(_: object) -> None:
        times.append(timer.now())
        if times[-1] > deadline and _LEAST_SLICES <= len(times) < 0.95 * total:
            raise _OutOfTimeError

    total = len([node.register_prehook(passed) for node in position_slices(loss, positions)])
    start = timer.now()
    with contextlib.suppress(_OutOfTimeError):
        return TimedRun(timer.time(loss.backward, loss.device))
    settled = math.ceil(len(times) / 5)  # The first positions also grow the heap.
    pace = (times[-1] - times[settled]) / (len(times) - 1 - settled)
    return TimedRun(times[-1] - start + pace * (total - len(times) + 1), finished=False)
