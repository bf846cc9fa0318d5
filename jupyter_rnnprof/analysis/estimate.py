"""Works out a group's useful MACs from the sizes of its operators alone, with no probe.

Where a layer has several readings in a call, those that fit the most calls stand. If they disagree, it is unknown.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.naming.layers import LayerId
from ..results.formula import Formula
from ..rules.work import Grid, Packed
from .figures import GroupAnalysis, LayerAnalysis, shapes_of, sum_if_known
from .readings import LikeCalls, Reading, Runs, Terms
from .sizes import sequences_of


def estimate(group: CallGroup) -> GroupAnalysis:
    """The turns of a generating loop get formulas for one turn only, since other prompts may take any number."""
    shapes = None if group.turns else shapes_of([entry.axes for entry in group.entries])
    analysis = GroupAnalysis(group, shapes=shapes, obstacle=group.obstacle)
    if group.unpadded:  # Its operators have the sizes of groups of rows, which only the model's formulas explain.
        analysis.layers = {
            layer: LayerAnalysis() if one.forward else LayerAnalysis(0, 0, Formula(), Formula())
            for layer, one in group.tallies.items()
        }
        return analysis
    calls = [LikeCalls(entries, group.turns, group.crossed) for entries in _alike(group.entries)]
    loops: dict[LayerId, frozenset[int]] = {}
    known: dict[object, tuple[LayerAnalysis, frozenset[int]]] = {}  # The blocks of a deep model do the same.
    for layer in group.tallies:
        work = (layer.kind, layer.cell, *(tuple(map(Runs.key, like.work.get(layer, ()))) for like in calls))
        if work not in known:
            known[work] = _figures((layer,), calls, analysis)
        analysis.layers[layer], loops[layer] = replace(known[work][0]), known[work][1]
    for layers in _siblings(analysis):
        if not _is_stack(layers, calls) and (together := _figures(layers, calls, analysis)[0]).useful is not None:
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


def part_of(analysis: GroupAnalysis, entries: list[CallEntry]) -> GroupAnalysis:
    """Of some of its calls. Probes were not made for those, so the estimate serves only where they agreed with it."""
    if len(entries) == len(analysis.group.entries):
        return analysis
    part, whole = estimate(replace(analysis.group, entries=entries)), estimate(analysis.group)
    if any(whole.total(backward) != analysis.total(backward) for backward in (False, True)):
        return GroupAnalysis(part.group, {layer: LayerAnalysis() for layer in part.layers})
    return part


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
    layers: tuple[LayerId, ...], calls: list[LikeCalls], analysis: GroupAnalysis
) -> tuple[LayerAnalysis, frozenset[int]]:
    """Of the layers together, with the sequences that a loop took them over."""
    reached = [(like, works) for like in calls if (works := [w for one in layers for w in like.work.get(one, ())])]
    readings = [like.readings(works) for like, works in reached]
    support = Counter(terms for found in readings for terms in {reading.forward for reading in found})
    useful: list[int | None] = []
    useful_backward: list[int | None] = []
    chosen: list[Reading] = []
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
        else:
            useful_backward.append(_agreed(like.useful(reading.backward) for reading in best))
        chosen += best[:1] if len({like.useful(reading.forward) for reading in best}) == 1 else ()
    figures = LayerAnalysis(sum_if_known(useful), sum_if_known(useful_backward))
    if len(chosen) == len(reached) and analysis.shapes is not None:
        sequences = analysis.shapes.widths.shape[1]
        figures.forward = _formula({reading.forward for reading in chosen}, sequences)
        once = all(like.entries[0].passes == 1 for like, _ in reached)
        figures.backward = _formula({reading.backward for reading in chosen}, sequences) if once else None
    if chosen and analysis.group.turns:
        usual = Counter(reading.forward for reading in chosen).most_common(1)[0][0]
        figures.turn = Formula(tuple((Fraction(weight), term) for (_, term), weight in usual))
    if not any(analysis.group.tallies[layer].backward for layer in layers):
        figures.backward = Formula()
    return figures, frozenset(sequence for reading in chosen for sequence in reading.looped)


def _agreed(values: Iterable[int | None]) -> int | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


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


def _is_stack(layers: tuple[LayerId, ...], calls: list[LikeCalls]) -> bool:
    """Whether they are blocks one after another, whose sizes may add up to the batch's by chance.

    Experts never see whole sequences, as attention does. Their shares differ, unless those are only a few rows.
    """
    blocks = pool_name(layers).partition("*")[0]
    inside = (works for like in calls for layer, works in like.work.items() if layer.name.startswith(blocks))
    if any(isinstance(one := work.operation[1], Grid) and one.sizes for works in inside for work in works):
        return True
    if any(len({tuple(map(Runs.key, like.work.get(layer, ()))) for layer in layers}) > 1 for like in calls):
        return False
    shares = ((work.operation[1], like.axes) for like in calls for work in like.work.get(layers[0], ()))
    return any(isinstance(share, int) and axes and share >= axes[0].rows for share, axes in shares)


def _on_inner_sequences(calls: list[LikeCalls]) -> Iterator[LayerId]:
    for like in calls:
        for rows in (axis.inner.rows for axis in like.axes if axis.inner):
            for layer, works in like.work.items():
                extents = [work.operation[1] for work in works]
                if any(isinstance(one, Grid) and one.count % rows == 0 for one in extents) or any(
                    isinstance(one, int) and one % rows == 0 and (one > rows or work.times > 1)
                    for one, work in zip(extents, works, strict=True)
                ):
                    yield layer
