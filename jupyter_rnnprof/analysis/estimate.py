"""Works out a group's useful MACs from the sizes of its operators alone, with no probe.

Where a layer has several readings in a call, those that fit the most calls stand. If they disagree, it is unknown.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice, product
from math import prod
from os.path import commonprefix

import numpy as np

from ..capture.hooks.call_log import Operation
from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.naming.layers import LayerId
from ..rerun.axes import SequenceAxis
from ..results.formula import Formula, Term
from ..rules.work import Grid, Packed
from .figures import GroupAnalysis, LayerAnalysis, shapes_of
from .sizes import CallSizes, Scale, sequences_of

_MOST_READINGS = 256
_MOST_EXPERTS_A_POSITION = 16
Weight = int | Fraction
Terms = frozenset[tuple[tuple[int, Term], Weight]]  # Each term with the sequence whose rows it is for.


@dataclass(slots=True)
class _Runs:
    """The runs of one operation in one call."""

    operation: Operation
    times: int
    gradients: list[tuple[int, int, int]] = field(default_factory=list)  # MACs, those once a row, and how often.

    def key(self) -> tuple[object, ...]:
        """All but the layer."""
        return *self.operation[1:], self.times, *self.gradients


@dataclass(frozen=True, slots=True)
class _Reading:
    forward: Terms
    backward: Terms | None
    looped: frozenset[int]  # The sequences that a loop ran over.


class _LikeCalls:
    """Calls that did the same work on batches of the same sizes, and so have the same readings."""

    def __init__(self, entries: list[CallEntry], one_turn: bool) -> None:
        self.entries, first = entries, entries[0]
        self.axes, self.sizes = sequences_of(first.axes), CallSizes(first.operations, first.axes, one_turn)
        self._one_turn = one_turn
        self._alone: dict[tuple[int, Term], int | None] = {}
        works = {operation: _Runs(operation, times) for operation, times in first.operations}
        for (operation, macs, row_macs), times in first.gradients:
            works.setdefault(operation, _Runs(operation, 0)).gradients.append((macs, row_macs, times))
        self.work: dict[LayerId, list[_Runs]] = {}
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

    def readings(self, works: list[_Runs]) -> list[_Reading]:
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

    def _scales(self, work: _Runs) -> list[Scale]:
        if isinstance(work.operation[1], Packed):
            known = self.axes and self.axes[0].lengths and any(self.axes[0].lengths)
            return [self.sizes.real_positions(0) if known else Scale(-1, Term(0), 1)]
        scales, grid = self.sizes.scales(work.operation, work.times), work.operation[1]
        if not scales and isinstance(grid, Grid) and self._only_ended_rows_waste and not grid.count % self.axes[0].rows:
            return [Scale(0, Term(1), self.axes[0].rows)]  # Such as attention over a cache of a fixed size.
        return scales

    def _routed(self, joined: _Runs, works: list[_Runs]) -> list[Scale]:
        """A loop over ever longer prefixes also has uneven sizes, but all of its rows take part in each."""
        positions, rows = joined.operation[1], self.axes[0].rows if self.axes else 1
        assert isinstance(positions, int)
        counts = sorted(extent for work in works if isinstance(extent := work.operation[1], int))
        even = all(count % rows == 0 for count in counts) if rows > 1 else len(set(np.diff(counts))) == 1
        experts = commonprefix([work.operation[0].name for work in works])  # noqa: RUF071 - of names, not paths
        scales = [] if even and len(counts) > 2 and not self._one_turn else self.sizes.routed(positions, experts)
        return [scale for scale in scales if max(counts[-1], positions / _MOST_EXPERTS_A_POSITION) <= scale.size]

    def _reading(self, works: list[_Runs], scales: Iterable[Scale], opaque: int) -> _Reading:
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
                return _Reading(frozenset(forward.items()), None, frozenset(looped))
            for key, weight in forward.items():
                backward[key] = backward.get(key, 0) + weight * (opaque // macs)
        return _Reading(frozenset(forward.items()), frozenset(backward.items()), frozenset(looped))

    def _once(self, scale: Scale) -> Scale:
        """What is left of it for one turn of a loop, or one position of a recurrent layer."""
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


def _joined(works: list[_Runs], fits: Callable[[_Runs], object]) -> list[_Runs]:
    """Those that spend the same on each of differing numbers of positions become one, whose ``times`` is 0."""
    alike: dict[object, list[_Runs]] = {}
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
        found.append(_Runs((parts[0].operation[0], positions, macs), 0, gradients))
    return found


def estimate(group: CallGroup) -> GroupAnalysis:
    """The turns of a generating loop get no formulas, since how many there would be on other prompts is unknown."""
    shapes = None if group.turns else shapes_of([entry.axes for entry in group.entries])
    analysis = GroupAnalysis(group, shapes=shapes, obstacle=group.obstacle)
    calls = [_LikeCalls(entries, group.turns) for entries in _alike(group.entries)]
    loops: dict[LayerId, frozenset[int]] = {}
    known: dict[object, tuple[LayerAnalysis, frozenset[int]]] = {}  # The blocks of a deep model do the same.
    for layer in group.tallies:
        work = (layer.kind, layer.cell, *(tuple(map(_Runs.key, like.work.get(layer, ()))) for like in calls))
        if work not in known:
            known[work] = _figures((layer,), calls, analysis)
        analysis.layers[layer], loops[layer] = replace(known[work][0]), known[work][1]
    for layers in _siblings(analysis):
        if (together := _figures(layers, calls, analysis)[0]).useful is not None:
            analysis.pools[layers] = together
            # By chance, one expert may have been given as many positions as there are rows.
            analysis.layers.update((layer, LayerAnalysis()) for layer in layers)
            analysis.beyond_probes.update(layers)
    analysis.beyond_probes.update(_on_inner_sequences(calls))
    analysis.loops = {layer: sequences for layer, sequences in loops.items() if sequences}
    return analysis


def unconfirmed(group: CallGroup, layers: Iterable[LayerId], obstacle: str) -> GroupAnalysis:
    """The estimate of a group that no probe will check. A model's own sequence may be as wide as the batches were."""
    analysis = replace(estimate(group), obstacle=obstacle)
    root = "" if group.model is None else f"{group.model.name}."
    learnt = {width for layer in layers if f"{layer.name}.".startswith(root) for width in layer.learnt_widths}
    if root and all(any(axis.width in learnt for axis in entry.axes) for entry in group.entries):
        analysis.pools.clear()
        for layer, tally in group.tallies.items():
            if analysis.layers[layer].useful != tally.forward:
                analysis.layers[layer] = LayerAnalysis()
    return analysis


def _alike(entries: list[CallEntry]) -> Iterable[list[CallEntry]]:
    found: dict[object, list[CallEntry]] = {}
    extents: dict[int, set[object]] = {}
    for entry in entries:
        if (key := id(entry.operations)) not in extents:
            extents[key] = {0 if isinstance(e, Packed) else e for (_, e, _), _ in entry.operations}
        # The number of real positions matters only if an operator may have worked on just those.
        sizes = [
            (axis.rows, axis.width, axis.lengths and max(axis.lengths), _real(axis.lengths, extents[key], axis.packed))
            for axis in sequences_of(entry.axes)
        ]
        found.setdefault((key, id(entry.gradients), entry.passes, *sizes), []).append(entry)
    return found.values()


def _real(lengths: tuple[int, ...] | None, extents: set[object], packed: bool) -> int | None:
    real = sum(lengths or ())
    return real if packed or real in extents or 0 in extents else None


def _figures(
    layers: tuple[LayerId, ...], calls: list[_LikeCalls], analysis: GroupAnalysis
) -> tuple[LayerAnalysis, frozenset[int]]:
    """Of the layers together, with the sequences that a loop took them over."""
    reached = [(like, works) for like in calls if (works := [w for one in layers for w in like.work.get(one, ())])]
    readings = [like.readings(works) for like, works in reached]
    support = Counter(terms for found in readings for terms in {reading.forward for reading in found})
    useful: list[int | None] = []
    useful_backward: list[int | None] = []
    chosen: list[_Reading] = []
    for (like, works), found in zip(reached, readings, strict=True):
        most = max((support[reading.forward] for reading in found), default=0)
        best = [reading for reading in found if support[reading.forward] == most]
        forward = len(like.entries) * sum(work.operation[2] * work.times for work in works)
        backward = len(like.entries) * sum(macs * times for work in works for macs, _, times in work.gradients)
        packed = all(isinstance(work.operation[1], Packed) for work in works)
        if like.has_nothing_to_waste and not packed:
            useful.append(forward)
        else:
            useful.append(_agreed(like.useful(reading.forward) for reading in best))
        if not backward or useful[-1] == forward > 0:
            useful_backward.append(backward)
        else:  # What ``accelerate`` runs beyond the real positions is not in proportion, forward and backward.
            useful_backward.append(None if packed else _agreed(like.useful(reading.backward) for reading in best))
        chosen += best[:1] if len({like.useful(reading.forward) for reading in best}) == 1 else ()
    figures = LayerAnalysis(_total(useful), _total(useful_backward))
    if len(chosen) == len(reached) and analysis.shapes is not None:
        sequences = analysis.shapes.widths.shape[1]
        figures.forward = _formula({reading.forward for reading in chosen}, sequences)
        once = all(like.entries[0].passes == 1 for like, _ in reached)
        figures.backward = _formula({reading.backward for reading in chosen}, sequences) if once else None
    if not any(analysis.group.tallies[layer].backward for layer in layers):
        figures.backward = Formula()
    return figures, frozenset(sequence for reading in chosen for sequence in reading.looped)


def _agreed(values: Iterable[int | None]) -> int | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _total(values: list[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


def _formula(readings: set[Terms] | set[Terms | None], sequences: int) -> Formula | None:
    """If all calls had the same, in whole numbers and in the symbols that a formula has."""
    terms = next(iter(readings), frozenset())
    if terms is None or len(readings) > 1:
        return None
    for (sequence, term), weight in terms:
        if sequence or weight % 1 or any(factor.sequence >= sequences for factor in term.factors):
            return None
    ordered = sorted(
        terms, key=lambda pair: (not pair[0][1].factors, len(pair[0][1].factors), pair[0][1].factors, -pair[0][1].rows)
    )
    return Formula(tuple((Fraction(weight), term) for (_, term), weight in ordered if weight))


def pool_name(layers: tuple[LayerId, ...]) -> str:
    """Their name, with a star for its last number."""
    return re.sub(r"(?<=[._])\d+(?=\.|$)(?!.*[._]\d+(\.|$))", "*", layers[0].name)


def _siblings(analysis: GroupAnalysis) -> Iterator[tuple[LayerId, ...]]:
    """Layers whose names differ only in their last number, where some of them are unknown."""
    families: dict[str, list[LayerId]] = {}
    for layer, tally in analysis.group.tallies.items():
        if tally.forward:
            families.setdefault(pool_name((layer,)), []).append(layer)
    for layers in families.values():
        if len(layers) > 1 and any(analysis.layers[layer].useful is None for layer in layers):
            yield tuple(layers)


def _on_inner_sequences(calls: list[_LikeCalls]) -> Iterator[LayerId]:
    for like in calls:
        for rows in (axis.inner.rows for axis in like.axes if axis.inner):
            for layer, works in like.work.items():
                extents = [work.operation[1] for work in works]
                if any(isinstance(one, Grid) and one.count % rows == 0 for one in extents) or any(
                    isinstance(one, int) and one % rows == 0 and (one > rows or work.times > 1)
                    for one, work in zip(extents, works, strict=True)
                ):
                    yield layer
