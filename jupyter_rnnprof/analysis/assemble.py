"""Turns a closed ledger into a result."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ..capture.ledger.environment import describe
from ..capture.ledger.generations import GENERATED
from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.ledger.ledger import Ledger
from ..capture.ledger.recurrent_calls import RecurrentCall, RecurrentLayer
from ..capture.ledger.recurrent_log import Logged
from ..capture.naming.layers import LayerId
from ..rerun.axes import SequenceAxis
from ..rerun.child import Child, one_child
from ..rerun.errors import CannotRerun, ChildProblem
from ..results.batch import Batch, Evidence, common_unit
from ..results.formula import Formula, Term
from ..results.layer import Scaling
from ..results.loop import UserLoop
from ..results.notes import NoteKind
from ..results.result import Result
from ..support.formatting import listed
from ..support.guards import OwnCode
from .decoding import decoding_of, forget_assumed_ends
from .estimate import estimate, pool_name, unconfirmed
from .figures import GroupAnalysis, LayerAnalysis
from .given import check_given
from .layers import build_layers
from .no_padding import explain_unpadded, note_unknown_lengths
from .phases import is_training, phases_of
from .times import steps_of, timing_of
from .waste import analyse
from .whole_model import WholeModel


@dataclass
class RunAnalysis:
    """A result, and what can still be run again for timing."""

    result: Result
    recurrent: list[RecurrentLayer]
    model: WholeModel | None
    obstacle: str | None  # Why some call could not be run again.
    groups: list[GroupAnalysis] = field(default_factory=list)


def assemble(
    ledger: Ledger, child: Child | None = None, progress: Callable[[float], None] | None = None
) -> RunAnalysis:
    """Without a ``child`` none of the user's code runs, and what only a probe can tell is unknown.

    ``progress`` is called with the fraction done.
    """
    groups = list(ledger.groups.values())
    check_given(ledger)
    explain_unpadded(groups, ledger.fills)
    forget_assumed_ends(ledger)
    analyses = _probed(groups, ledger, child, progress) if child else list(map(estimate, groups))
    note_unknown_lengths(ledger, analyses)
    decoding = decoding_of(ledger, analyses)  # It may add a note.
    training, main = _main_mode(analyses)
    looped = _looped(groups)
    lead = max(main, key=lambda one: (one.group not in looped, one.setup is not None, _work(one.group)), default=None)
    batches = _batches([group for group in groups if group not in looped or group.turns])
    device = next((device for device in ledger.timeline.clocks if device.type != "cpu"), torch.device("cpu"))
    shares, steps = _shares(main), steps_of(ledger)
    result = Result(
        environment=describe(device),
        timing=timing_of(ledger),
        layers=build_layers(ledger, analyses, main),
        uncounted=dict(ledger.uncounted),
        evidence=_evidence(groups),
        batches=batches,
        picture=_picture(lead, batches),
        steps=steps,
        spans=ledger.timeline.spans(),
        scaling=_scaling(main, shares, looped),
        sequence_ratios=_ratios(lead),
        checked_width=None if lead is None or lead.shapes is None else int(lead.shapes.widths[:, 0].max()),
        training=training,
        peak_bytes=ledger.peak_bytes,
        notes=tuple(ledger.notes),
        failure=ledger.failure,
        stopped_by=ledger.stopped_by,
        phases=phases_of(ledger, analyses, steps),
        decoding=decoding,
        loop=ledger.user_loops.get(training, UserLoop()),
        estimated_backward=ledger.timeline.backward.estimated,
        unit=common_unit(ledger.units),
        unpadded=any(analysis.group.unpadded for analysis in main),
        one_width=any(analysis.one_width for analysis in main),
        constant_turns=next(filter(None, (_turns(one.group.entries[0]) for one in main if one.one_width)), None),
    )
    by_key = dict(zip(ledger.groups, analyses, strict=True))
    logs = ledger.recurrent.layers.values() if child and not result.unpadded else ()
    recurrent = [_recurrent(logged, by_key) for logged in logs]
    if any(analysis.group in looped for analysis in main):
        return RunAnalysis(result, recurrent, None, "the loop over its positions is outside the model", analyses)
    model = WholeModel.of(main, shares, ledger.names, training, result.sequence_ratios, device)
    if model is not None and result.timing.outside is None:
        return RunAnalysis(result, recurrent, None, "no one clock follows all of its work", analyses)
    heaviest = sorted(main, key=lambda one: -_work(one.group))
    obstacle = next((one.obstacle for one in heaviest if one.obstacle), None)
    return RunAnalysis(result, recurrent, model, obstacle, analyses)


def _probed(
    groups: list[CallGroup], ledger: Ledger, child: Child, progress: Callable[[float], None] | None
) -> list[GroupAnalysis]:
    def failed(problem: str) -> None:
        ledger.failure = ledger.failure or f"While working out the waste: {problem}"

    def report(done: float) -> None:
        if progress is not None:
            progress((sampled.index(group) + done) / len(sampled))

    analyses, sampled = [], [group for group in groups if group.sample is not None]
    lost: dict[LayerId | None, str] = {}  # A model that hung once is not waited for again.
    with one_child():
        for group in groups:
            unknown = {layer: LayerAnalysis(None if tally.forward else 0) for layer, tally in group.tallies.items()}
            analyses.append(GroupAnalysis(group, unknown))
            with OwnCode(failed):
                try:
                    if group.model in lost:
                        raise CannotRerun(lost[group.model])
                    if group.obstacle is not None and group.sample is None:
                        raise CannotRerun(group.obstacle)
                    analyses[-1] = analyse(estimate(group), ledger.names, child, report)
                except CannotRerun as error:
                    analyses[-1] = unconfirmed(group, ledger.names.layer_ids(), str(error))
                    if isinstance(error, ChildProblem):
                        lost[group.model] = str(error)
                _note_unknowns(ledger, analyses[-1], group.model in lost)
    return analyses


def _work(group: CallGroup) -> int:
    return sum(tally.forward + tally.backward for tally in group.tallies.values())


def _turns(call: CallEntry) -> int | None:
    """Of a loop over one of its sequences."""
    widths = {axis.width for axis in call.axes if axis.width > 2}
    return next((times for (_, _, macs), times in call.operations if macs and times in widths), None)


def _main_mode(analyses: list[GroupAnalysis]) -> tuple[bool, list[GroupAnalysis]]:
    """Whether most of the work was in steps with a backward, and the groups of those steps."""
    modes: dict[bool, list[GroupAnalysis]] = {False: [], True: []}
    for analysis in analyses:
        if analysis.group.model is None or analysis.group.signature[1]:
            modes[is_training(analysis.group)].append(analysis)
    training = max(modes, key=lambda mode: sum(_work(analysis.group) for analysis in modes[mode]))
    return training, modes[training]


def _looped(groups: list[CallGroup]) -> set[CallGroup]:
    """Models that the user's loop calls for one position at a time. How often it would at other lengths is unknown."""
    calls = [group for group in groups if group.model is not None and group.entries[0].axes]
    narrow = (
        one for one in calls if len(one.entries) > 1 and all(e.axes and e.axes[0].width == 1 for e in one.entries)
    )
    return {*narrow, *(group for group in groups if group.turns)}


def _key(step: int, axis: SequenceAxis) -> tuple[int, int]:
    return step, hash(tuple(sorted(axis.lengths or ())))


def _batches(groups: list[CallGroup]) -> tuple[Batch, ...]:
    """A batch that passes through several outermost calls in one step is one batch."""
    found: dict[tuple[int, int], Batch] = {}
    for group in sorted(groups, key=lambda group: group.model is None):
        for entry in group.entries:
            axis = _prompt(entry) if group.turns else next(iter(entry.axes), None)
            if axis and axis.lengths and axis.name != GENERATED and (group.model is not None or not found):
                others = [] if group.turns or any(one.rows != axis.rows for one in entry.axes) else entry.axes[1:]
                lengths = tuple(one.lengths or (one.width,) * one.rows for one in others)
                step, widths = entry.step.index, tuple(one.width for one in others)
                found.setdefault(_key(step, axis), Batch(axis.lengths, axis.width, step, axis.side, lengths, widths))
    return tuple(sorted(found.values(), key=lambda batch: batch.step))


def _prompt(turn: CallEntry) -> SequenceAxis | None:
    """Unless the loop went on from an encoder's batch."""
    own = turn.prefill and not any(axis.computed and axis.name != turn.axes[1].name for axis in turn.axes[2:])
    return turn.axes[1] if own and turn.axes else None


def _shares(main: list[GroupAnalysis]) -> dict[CallGroup, Fraction]:
    """How many of each group's calls one batch gives rise to."""
    batches: dict[LayerId | None, set[object]] = {}
    for analysis in main:
        group = analysis.group
        keys = (_key(e.step.index, e.axes[0]) if e.axes and e.axes[0].lengths else id(e) for e in group.entries)
        batches.setdefault(group.model, set()).update(keys)
    groups = (analysis.group for analysis in main)
    return {a: Fraction(len(a.entries), len(batches[a.model])) if a.model else Fraction(1) for a in groups}


def _scaling(
    main: list[GroupAnalysis], shares: dict[CallGroup, Fraction], looped: set[CallGroup]
) -> tuple[Scaling, ...]:
    parts: dict[str, list[tuple[LayerAnalysis, Fraction]]] = {}
    for analysis in main:
        pooled = analysis.pooled()
        named = {layer.name: figures for layer, figures in analysis.layers.items() if layer not in pooled}
        for name, figures in {**named, **{pool_name(one): each for one, each in analysis.pools.items()}}.items():
            if analysis.group in looped and figures.forward != Formula():
                figures = LayerAnalysis()
            parts.setdefault(name, []).append((figures, shares[analysis.group]))

    def total(layer: str, pick: Callable[[LayerAnalysis], Formula | None]) -> Formula | None:
        formulas = [(pick(figures), share) for figures, share in parts[layer]]
        if any(formula is None for formula, _ in formulas):
            return None
        return sum((formula.scaled(share) for formula, share in formulas if formula), Formula())

    found = (
        Scaling(
            layer,
            total(layer, lambda f: f.forward),
            total(layer, lambda f: f.backward),
            total(layer, lambda f: f.kept),
        )
        for layer in parts
    )
    return tuple(one for one in found if one.forward != Formula() or (one.activation_bytes or Formula()).terms)


def _ratios(lead: GroupAnalysis | None) -> tuple[float, ...]:
    if lead is None or lead.shapes is None:
        return (1.0,)
    totals = lead.shapes.lengths.sum(axis=0)
    return tuple(float(total / max(totals[0], 1)) if index else 1.0 for index, total in enumerate(totals))


def _picture(lead: GroupAnalysis | None, batches: tuple[Batch, ...]) -> Batch | None:
    if lead is not None and lead.group.sample is not None:
        axis = lead.group.sample.axes[0]
        step = next((entry.step.index for entry in lead.group.entries if entry.axes[0] is axis), 0)
        if axis.lengths:
            return Batch(axis.lengths, axis.width, step, axis.side)
    return batches[0] if batches else None


def _evidence(groups: list[CallGroup]) -> tuple[Evidence, ...]:
    calls: Counter[tuple[str, str | None]] = Counter()
    for group in groups:
        if group.model is not None:
            name = group.model.name
        else:
            name = ", ".join([layer.name for layer, tally in group.tallies.items() if tally.forward][:3])
        for entry in group.entries if name else ():
            calls.update((name, source) for source in dict.fromkeys([axis.source for axis in entry.axes] or [None]))
    return tuple(Evidence(name, source, count) for (name, source), count in calls.items())


def _note_unknowns(ledger: Ledger, analysis: GroupAnalysis, child_problem: bool) -> None:
    group = analysis.group
    pooled = analysis.pooled()
    if pooled:
        names = listed([pool_name(layers) for layers in analysis.pools])
        sentence = f"The waste of the experts {names} is in the total. Each one's own depends on the router's choices."
        ledger.notes.add(NoteKind.UNKNOWN_WASTE, sentence, about="experts")
    unknown = [layer.name for layer, one in analysis.layers.items() if one.useful is None and layer not in pooled]
    if unknown and all(axis.lengths for axis in group.entries[-1].axes or [SequenceAxis(0, 0)]):
        if group.model is not None and analysis.obstacle is not None:
            why = f"{group.model.name} could not be run again, because {analysis.obstacle}"
        else:
            why = "the cost fits no formula in the lengths that could be checked, and no hint can settle it"
        sentence = f"The lengths are known, but the waste of {listed(unknown)} is not: {why}."
        ledger.notes.add(NoteKind.UNKNOWN_WASTE, sentence)
    elif child_problem and group.model is not None:
        ledger.notes.add(NoteKind.RERUN, f"{group.model.name} could not be run again, because {analysis.obstacle}.")


def _recurrent(logged: Logged, analyses: dict[Any, GroupAnalysis]) -> RecurrentLayer:
    calls = []
    for call, call_log in zip(logged.layer.calls, logged.call_logs, strict=True):
        call_log = call_log.current
        if call.lengths is None and call_log.group is not None:
            analysis = analyses[call_log.group.model, call_log.group.signature]
            figures = analysis.layers.get(logged.layer_id, LayerAnalysis())
            call = _with_lengths(call, analysis.group.entries[call_log.entry].axes, figures)
        calls.append(call)
    return replace(logged.layer, calls=calls)


def _with_lengths(call: RecurrentCall, axes: tuple[SequenceAxis, ...], figures: LayerAnalysis) -> RecurrentCall:
    """A dense call's lengths are its batch's, through whatever gives the layer its width."""
    factors = sorted(figures.forward.factors) if figures.forward else []
    sizes = [*filter(None, figures.dimensions or ()), *(Formula(((Fraction(1), Term(0, (f,))),)) for f in factors)]
    for size in sizes:
        sequences = {factor.sequence for factor in size.factors}
        if len(sequences) == 1 and not any(term.rows for _, term in size.terms):
            axis = axes[sequences.pop()]
            if axis.lengths and axis.rows == call.rows:
                *lengths, widest, longest = _at(size, (*axis.lengths, axis.width, max(axis.lengths)))
                if call.width in (widest, longest):
                    return replace(call, lengths=tuple(max(1, length) for length in lengths), side=axis.side)
    return call


def _at(size: Formula, lengths: tuple[int, ...]) -> list[int]:
    """A size that depends on one sequence alone, at each of these lengths."""
    sizes = np.array(lengths)
    terms = (
        float(w) * np.prod([np.ones(len(sizes)), *(f.of(sizes) for f in t.factors)], axis=0) for w, t in size.terms
    )
    return [round(value) for value in np.sum(list(terms), axis=0)]
