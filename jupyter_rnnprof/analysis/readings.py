"""Reads the work of like calls as terms in their lengths, forward and backward, and values those on rows alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import islice, product
from math import prod
from os.path import commonprefix

import numpy as np

from ..capture.hooks.call_log import Operation
from ..capture.ledger.groups import CallEntry
from ..capture.naming.layers import LayerId
from ..rerun.axes import SequenceAxis
from ..results.formula import Term
from ..rules.work import Grid, Packed
from .sizes import CallSizes, Scale, sequences_of

_MOST_READINGS = 256
_MOST_EXPERTS_A_POSITION = 16
Weight = int | Fraction
Terms = frozenset[tuple[tuple[int, Term], Weight]]  # Each term with the sequence whose rows it is for.


@dataclass(slots=True)
class Runs:
    """The runs of one operation in one call."""

    operation: Operation
    times: int
    gradients: list[tuple[int, int, int]] = field(default_factory=list)  # MACs, those once a row, and how often.

    def key(self) -> tuple[object, ...]:
        """All but the layer."""
        return *self.operation[1:], self.times, *self.gradients


@dataclass(frozen=True, slots=True)
class Reading:
    forward: Terms
    backward: Terms | None
    looped: frozenset[int]  # The sequences that a loop ran over.


class LikeCalls:
    """Calls that did the same work on batches of the same sizes, and so have the same readings."""

    def __init__(self, entries: list[CallEntry], one_turn: bool, crossed: bool) -> None:
        self.entries, first = entries, entries[0]
        self.axes, self.sizes = sequences_of(first.axes), CallSizes(first.operations, first.axes, one_turn)
        self._one_turn, self._crossed = one_turn, crossed
        self._alone: dict[tuple[int, Term], int | None] = {}
        works = {operation: Runs(operation, times) for operation, times in first.operations}
        for (operation, macs, row_macs), times in first.gradients:
            works.setdefault(operation, Runs(operation, 0)).gradients.append((macs, row_macs, times))
        self.work: dict[LayerId, list[Runs]] = {}
        for work in works.values():
            if work.operation[2] or any(macs for macs, _, _ in work.gradients):
                self.work.setdefault(work.operation[0], []).append(work)

    @cached_property
    def has_nothing_to_waste(self) -> bool:
        """Rows may share work that each would do alone, which is too little to matter only in a turn."""
        return bool(self.axes) and all(
            axis.jagged or (_is_full(axis) and (axis.rows == 1 or self._one_turn))
            for entry in self.entries
            for axis in sequences_of(entry.axes)
        )

    @cached_property
    def _only_ended_rows_waste(self) -> bool:
        def is_so(axes: tuple[SequenceAxis, ...]) -> bool:
            alive = axes[0].lengths if axes else None
            return alive is not None and all(one.lengths == tuple(one.width * real for real in alive) for one in axes)

        return self._one_turn and all(is_so(entry.axes) for entry in self.entries)

    def readings(self, works: list[Runs]) -> list[Reading]:
        """The likeliest first."""
        ran = [work for work in works if work.times]
        scales = [self._scales(work) for work in ran]
        if not all(scales):
            ran = _joined(ran, self._scales)
            scales = [self._scales(work) if work.times else self._routed(work, works) for work in ran]
        found = list(islice(product(*scales), _MOST_READINGS + 1))
        if len(found) > _MOST_READINGS:
            return []
        opaque = sum(macs * times for work in works if not work.times for macs, _, times in work.gradients)
        return list(dict.fromkeys(self._reading(ran, choice, opaque) for choice in found))

    def useful(self, terms: Terms | None) -> int | None:
        if terms is None:
            return None
        total: Weight = 0
        for key, weight in terms:
            if key not in self._alone:
                self._alone[key] = self._on_rows_alone(*key)
            if (value := self._alone[key]) is None:
                return None
            total += weight * value
        return max(0, round(total))

    def _scales(self, work: Runs) -> list[Scale]:
        if isinstance(work.operation[1], Packed):
            known = self.axes and self.axes[0].lengths and any(self.axes[0].lengths)
            return [self.sizes.real_positions(0) if known else Scale(-1, Term(0), 1)]
        scales, grid = self.sizes.scales(work.operation, work.times), work.operation[1]
        if not scales and isinstance(grid, Grid) and self._only_ended_rows_waste and not grid.count % self.axes[0].rows:
            return [Scale(0, Term(1), self.axes[0].rows)]  # Such as attention over a cache of a fixed size.
        return scales

    def _routed(self, joined: Runs, works: list[Runs]) -> list[Scale]:
        """A loop over ever longer prefixes also has uneven sizes, but all of its rows take part in each."""
        positions, rows = joined.operation[1], self.axes[0].rows if self.axes else 1
        assert isinstance(positions, int)
        counts = sorted(extent for work in works if isinstance(extent := work.operation[1], int))
        even = all(count % rows == 0 for count in counts) if rows > 1 else len(set(np.diff(counts))) == 1
        experts = commonprefix([work.operation[0].name for work in works])  # noqa: RUF071 - of names, not paths
        scales = [] if even and len(counts) > 2 and not self._one_turn else self.sizes.routed(positions, experts)
        return [scale for scale in scales if max(counts[-1], positions / _MOST_EXPERTS_A_POSITION) <= scale.size]

    def _reading(self, works: list[Runs], scales: Iterable[Scale], opaque: int) -> Reading:
        forward: dict[tuple[int, Term], Weight] = {}
        backward: dict[tuple[int, Term], Weight] = {}
        looped = set()

        def add(terms: dict[tuple[int, Term], Weight], scale: Scale, macs: int) -> None:
            if macs:
                weight = macs // scale.size if macs % scale.size == 0 else Fraction(macs, scale.size)
                terms[scale.sequence, scale.term] = terms.get((scale.sequence, scale.term), 0) + weight

        for work, scale in zip(works, scales, strict=True):
            _, extent, macs = work.operation
            times, spent = work.times or 1, sum(each * often for each, _, often in work.gradients)
            add(forward, scale, (extent.real_macs if isinstance(extent, Packed) else macs) * times)
            if isinstance(extent, Packed):
                add(backward, scale, spent * extent.real_macs // macs)
                continue
            once = sum(each * often for _, each, often in work.gradients)
            if scale.turns is not None:
                looped.add(scale.turns.sequence)
                if work.gradients:  # The first turn's state needs no gradient, however many turns there are.
                    once = spent - max(work.gradients)[0] * times * max(1, self.entries[0].passes)
            add(backward, scale, spent - once)
            add(backward, self._once(scale), once)
        if opaque:  # It was counted as it ran. The gradient of a product is a product of the same size.
            macs = sum(work.operation[2] * (work.times or 1) for work in works)
            if not macs or opaque % macs:
                return Reading(frozenset(forward.items()), None, frozenset(looped))
            for key, weight in forward.items():
                backward[key] = backward.get(key, 0) + weight * (opaque // macs)
        return Reading(frozenset(forward.items()), frozenset(backward.items()), frozenset(looped))

    def _once(self, scale: Scale) -> Scale:
        """What is left of it for one turn of a loop, or one position of a recurrent layer."""
        if self._crossed and scale.turns is None and scale.term.factors:  # Each position began a sequence of its own.
            return Scale(scale.sequence, scale.term, scale.size // self.axes[scale.sequence].rows)
        if scale.turns is None or scale.term.factors == (scale.turns,):
            return Scale(scale.sequence, Term(1), self.axes[scale.sequence].rows)
        rest = list(scale.term.factors)
        rest.remove(scale.turns)
        axis = self.axes[scale.turns.sequence]
        turns = int(scale.turns.of(axis.width if scale.turns.size == "T" else max(axis.lengths or ())))
        return Scale(scale.sequence, Term(scale.term.rows, tuple(rest)), scale.size // turns)

    def _on_rows_alone(self, sequence: int, term: Term) -> int | None:
        if sequence < 0:
            return len(self.entries)
        family = [index for index, axis in enumerate(self.axes) if axis.rows == self.axes[sequence].rows]
        # With no factor, or a width of 1, only the lengths tell which rows had ended.
        needed = {factor.sequence for factor in term.factors} | {0} & {i for i in family if self.axes[i].width == 1}
        if any(self.axes[index].lengths is None for index in needed or family):
            return None
        known = [index for index in family if self.axes[index].lengths is not None]
        columns = {index: self._column(index) for index in known}
        if len({len(column) for column in columns.values()}) > 1:  # Documents, which the other sequences lack.
            columns = {index: columns[index] for index in needed}
            if len(columns) != 1:
                return None
        real = np.any(list(columns.values()), axis=0)
        sizes = [factor.of(columns[factor.sequence][real]).tolist() for factor in term.factors]
        return sum(map(prod, zip(*sizes, strict=True))) if sizes else int(real.sum())

    def _column(self, sequence: int) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
        axes = (sequences_of(entry.axes)[sequence] for entry in self.entries)
        return np.array([length for axis in axes for length in axis.documents or axis.lengths or ()], np.int64)


def _is_full(axis: SequenceAxis) -> bool:
    return axis.lengths is not None and min(axis.lengths) == axis.width and not axis.documents


def _joined(works: list[Runs], fits: Callable[[Runs], object]) -> list[Runs]:
    """Those that spend the same on each of differing numbers of positions become one, whose ``times`` is 0."""
    alike: dict[object, list[Runs]] = {}
    for work in works:
        _, extent, macs = work.operation
        alike.setdefault(Fraction(macs, extent) if isinstance(extent, int) else id(work), []).append(work)
    found = []
    for parts in alike.values():
        if len(parts) == 1 and (parts[0].times == 1 or not isinstance(parts[0].operation[1], int) or fits(parts[0])):
            found += parts
            continue
        positions = sum(extent * part.times for part in parts if isinstance(extent := part.operation[1], int))
        macs = sum(part.operation[2] * part.times for part in parts)
        gradients = [gradient for part in parts for gradient in part.gradients]
        found.append(Runs((parts[0].operation[0], positions, macs), 0, gradients))
    return found
