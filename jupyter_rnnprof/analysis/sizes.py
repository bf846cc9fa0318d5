"""Matches the sizes of one call's operators to the widths of its sequences.

An operator's cost is in proportion to some sizes. If each of those is a width, a row alone costs the same with its own
length in that place. A size may equal several widths, so every reading is given.
"""

from collections.abc import Iterator
from itertools import combinations, product, takewhile
from math import prod
from typing import NamedTuple

from ..capture.hooks.call_log import Operation
from ..capture.ledger.groups import Operations
from ..rerun.axes import SequenceAxis
from ..results.formula import Factor, Term
from ..rules.work import Grid, Packed

# TorchScript shows a packed RNN only as the products of its positions.
_TAKEN_APART = ("operator", "RNN", "GRU", "LSTM")


class Scale(NamedTuple):
    """One reading of all the runs of an operation."""

    sequence: int  # The first of those whose rows it worked on.
    term: Term
    size: int  # The term's value on the whole call.
    turns: Factor | None = None  # The factor that a loop gave it.


def sequences_of(axes: tuple[SequenceAxis, ...]) -> tuple[SequenceAxis, ...]:
    return (*axes, *(axis.inner for axis in axes if axis.inner))


class CallSizes:
    """``one_turn`` says that the call is one turn of a loop, and so holds no loop over positions."""

    def __init__(self, operations: Operations, axes: tuple[SequenceAxis, ...], one_turn: bool) -> None:
        self._operations, self._axes, self._one_turn = operations, sequences_of(axes), one_turn
        self._families: dict[int, int] = {}  # By their rows.
        self._factors: dict[tuple[int, int], list[Factor]] = {}  # By the rows and the width that they give.
        for sequence, axis in enumerate(self._axes):
            self._families.setdefault(axis.rows, sequence)
            self._learn(axis.rows, axis.width, Factor("T", sequence))
            if axis.lengths:
                self._learn(axis.rows, max(axis.lengths), Factor("M", sequence))
        self._loops: set[int] = set()  # How often the operations on one position of each row ran.
        self._latest: dict[int, int] = {}  # By the rows, the width that the latest convolution gave.
        self._split: dict[Operation, list[Scale]] = {}
        for operation, times in operations:
            _, extent, macs = operation
            if isinstance(extent, int) and self._latest:
                self._split[operation] = list(self._split_among_heads(extent))
            if isinstance(extent, Grid):
                self._follow_strides(extent)
            elif macs and times > 1 and extent in self._families and not one_turn:
                self._loops.add(times)

    def widths(self, sequence: int) -> Iterator[tuple[int, Factor]]:
        """Every width that the sequence had in the call, with what gives it."""
        for (_, width), factors in self._factors.items():
            yield from ((width, one) for one in factors if one.sequence == sequence and one.size == "T")

    def scales(self, operation: Operation, times: int) -> list[Scale]:
        """The likeliest first. None fits if the list is empty."""
        layer, extent, _ = operation
        if extent is None or isinstance(extent, Packed):
            return []
        if isinstance(extent, Grid) and not extent.sizes:
            found = self.routed(extent.count, layer.name)
        elif isinstance(extent, Grid):
            found = list(self._of_grid(extent)) or list(self._of_grouped_queries(extent))
            found += [once for scale in found for once in self._once_a_row(scale, times)]
        elif layer.kind in _TAKEN_APART and self._axes and self._axes[0].packed and extent <= self._axes[0].rows:
            return [self.real_positions(0)]
        else:
            found = list(self._of_positions(extent))
            found += self._split.get(operation, ()) if found else ()
        if layer.cell or any(times % turns == 0 for turns in self._loops):
            found = [looped for scale in found for looped in self._looped(scale, times, layer.cell, self._loops)]
        elif times > 2 and not self._one_turn:  # A shared layer or a loop over positions, and nothing tells which.
            found += [looped for scale in found for looped in self._looped(scale, times, False, {times})]
        return list(dict.fromkeys(found))

    def real_positions(self, sequence: int) -> Scale:
        axis = self._axes[sequence]
        return Scale(self._families[axis.rows], Term(1, (Factor("L", sequence),)), sum(axis.lengths or ()))

    def routed(self, positions: int, experts: str) -> list[Scale]:
        """For work that every position had the same number of shares in, by layers whose names start so.

        The operator before theirs is the router, which shows whose positions they were.
        """
        earlier = takewhile(lambda pair: not pair[0][0].name.startswith(experts), self._operations)
        router = [None, *(extent for (_, extent, macs), _ in earlier if macs)][-1]
        found = [
            Scale(self._families[rows], Term(1, (factor,)), rows * width)
            for (rows, width), factors in self._factors.items()
            for factor in factors
            if factor.size == "T" and width and positions % (rows * width) == 0
        ]
        real = (self.real_positions(sequence) for sequence in range(len(self._axes)))
        found = [scale for scale in found if scale.size == router] or found
        return found or [scale for scale in real if scale.size and positions % scale.size == 0]

    def _learn(self, rows: int, width: int, factor: Factor) -> None:
        if factor not in (known := self._factors.setdefault((rows, width), [])):
            known.append(factor)

    def _follow_strides(self, grid: Grid) -> None:
        for width, offset, stride in grid.strides:
            for old in self._factors.get((grid.count, width), [])[:8]:
                new = Factor(old.size, old.sequence, old.offset + offset * old.stride, old.stride * stride)
                self._learn(grid.count, (width + offset) // stride, new)
                self._latest[grid.count] = (width + offset) // stride

    def _split_among_heads(self, positions: int) -> Iterator[Scale]:
        """Two heads at each position look like the width before a stride of two."""
        for rows, width in self._latest.items():
            if width > 1 and positions > rows * width and positions % (rows * width) == 0:
                for factor in self._factors[rows, width]:
                    yield Scale(self._families[rows], Term(1, (factor,)), rows * width)

    def _choices(self, rows: int, size: int) -> list[tuple[Factor, ...]]:
        return [(factor,) for factor in self._factors.get((rows, size), ())] + [()] * (size == 1)

    def _of_positions(self, positions: int) -> Iterator[Scale]:
        matched: set[int] = set()
        for rows, family in self._families.items():
            for factors in self._choices(rows, positions // rows) if positions % rows == 0 else ():
                matched.update(factor.sequence for factor in factors)
                yield Scale(family, Term(1, factors), positions)
        for sequence in () if self._one_turn else range(len(self._axes)):
            if sequence not in matched and (real := self.real_positions(sequence)).size == positions:
                yield real

    def _of_grid(self, grid: Grid) -> Iterator[Scale]:
        fitting = [rows for rows in self._families if grid.count % rows == 0]
        # The words of a batch are a multiple of its rows too. With a count of 1, the rows share the work.
        for rows in [max(fitting)] if fitting else list(self._families) * (grid.count == 1):
            for sizes in combinations(grid.sizes, len(grid.sizes) - grid.features):
                for choice in product(*(self._choices(rows, size) for size in sizes)):
                    term = Term(bool(fitting) + 0, tuple(sorted(factor for factors in choice for factor in factors)))
                    yield Scale(self._families[rows], term, rows**term.rows * prod(sizes))

    def _of_grouped_queries(self, grid: Grid) -> Iterator[Scale]:
        """For one new position, the heads that share their keys may stand where the positions would."""
        if self._one_turn and len(grid.sizes) - grid.features == 2:
            for scale in self._of_grid(grid._replace(features=grid.features + 1)):
                if any(self._axes[factor.sequence].width > 1 for factor in scale.term.factors):
                    yield scale

    def _once_a_row(self, scale: Scale, times: int) -> Iterator[Scale]:
        """Work with no axis for the rows is shared by them, unless a loop gave each row its turn."""
        if not scale.term.rows and (rows := self._axes[scale.sequence].rows) > 1 and times % rows == 0:
            yield Scale(scale.sequence, Term(1, scale.term.factors), scale.size * rows)

    def _looped(self, scale: Scale, times: int, cell: bool, loops: set[int]) -> Iterator[Scale]:
        """A cell may serve several directions or layers, and any operation may run several times a turn."""
        rows = self._axes[scale.sequence].rows
        for (its_rows, turns), factors in self._factors.items():
            if its_rows == rows and turns and times % turns == 0 and (turns in loops or (cell and turns > 1)):
                for factor in factors:
                    term = Term(scale.term.rows, tuple(sorted((*scale.term.factors, factor))))
                    yield Scale(scale.sequence, term, scale.size * turns, factor)
        if cell and times == 1 and self._axes[scale.sequence].width == 1:
            yield scale
