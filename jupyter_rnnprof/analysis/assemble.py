"""Turns a closed ledger into a record."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from ..capture.environment import describe
from ..capture.ledger.groups import Account
from ..capture.ledger.ledger import Ledger
from ..capture.ledger.recurrent_calls import RecurrentCall, RecurrentLayer
from ..capture.ledger.recurrent_log import Logged
from ..capture.ledger.timeline import BACKWARD
from ..capture.naming.layers import Identity
from ..rerun.axes import Axis
from ..rerun.sandbox import sandbox
from ..results.batch import Batch, Evidence
from ..results.formula import Formula, Term
from ..results.layer import Scaling
from ..results.result import Record
from ..results.timing import Step, Timing
from .layers import build_layers
from .waste import Analysis, Finding, analyse, explain_unpadded
from .whole_model import WholeModel


@dataclass
class Outcome:
    """A record, and what can still be run again for timing."""

    record: Record
    recurrent: list[RecurrentLayer]
    model: WholeModel | None
    obstacle: str | None  # Why some call could not be run again.


def assemble(ledger: Ledger) -> Outcome:
    accounts = list(ledger.accounts.values())
    explain_unpadded(accounts, ledger.fills)
    with sandbox():
        analyses = [_analyse(account, ledger) for account in accounts]
    training, main = _main_mode(analyses, ledger)
    stepping = _stepping(accounts)
    lead = max(
        main, key=lambda one: (one.account not in stepping, one.footing is not None, _work(one.account)), default=None
    )
    batches = _batches([account for account in accounts if account not in stepping])
    layers = build_layers(ledger, analyses, main)
    _add_notes(ledger, analyses)
    devices = sorted(ledger.timeline.clocks, key=lambda device: device.type == "cpu")
    shares = _shares(main)
    record = Record(
        environment=describe(devices[0] if devices else torch.device("cpu")),
        timing=_timing(ledger),
        layers=layers,
        uncounted=dict(ledger.uncounted),
        evidence=_evidence(accounts),
        batches=batches,
        picture=_picture(lead, batches),
        steps=_steps(ledger),
        spans=tuple(ledger.spans),
        scaling=_scaling(main, shares, stepping),
        sequence_ratios=_ratios(lead),
        checked_width=None if lead is None or lead.shapes is None else int(lead.shapes.widths[:, 0].max()),
        training=training,
        peak_bytes=ledger.peak_bytes,
        notes=tuple(ledger.notes),
        failure=ledger.failure,
        stopped_by=ledger.stopped_by,
    )
    by_account = {analysis.account: analysis for analysis in analyses}
    recurrent = [_recurrent(logged, by_account) for logged in ledger.recurrent.layers.values()]
    if any(analysis.account in stepping for analysis in main):
        return Outcome(record, recurrent, None, "the loop over its steps is outside the model")
    model = WholeModel.of(main, shares, ledger.names, training, record.sequence_ratios)
    heaviest = sorted(main, key=lambda one: -_work(one.account))
    return Outcome(record, recurrent, model, next((one.obstacle for one in heaviest if one.obstacle), None))


def _analyse(account: Account, ledger: Ledger) -> Analysis:
    try:
        return analyse(account, ledger.names)
    except Exception as error:
        ledger.failure = ledger.failure or f"While working out the waste: {type(error).__name__}: {error}"
        return Analysis(account, {layer: Finding(None if t.forward else 0) for layer, t in account.tallies.items()})


def _work(account: Account) -> int:
    return sum(tally.forward + tally.backward for tally in account.tallies.values())


def _main_mode(analyses: list[Analysis], ledger: Ledger) -> tuple[bool, list[Analysis]]:
    """Whether most of the work was in steps with a backward, and the accounts of those steps."""
    modes: dict[bool, list[Analysis]] = {False: [], True: []}
    for analysis in analyses:
        entries = analysis.account.entries
        trained = sum(
            entry.passes > 0 or any(s.backward for s in ledger.steps[entry.step :][:1]) for entry in entries[:256]
        )
        whole = analysis.account.root is None or analysis.account.signature[1]
        if whole:
            modes[2 * trained >= len(entries[:256]) and trained > 0].append(analysis)
    training = max(modes, key=lambda mode: sum(_work(analysis.account) for analysis in modes[mode]))
    return training, modes[training]


def _stepping(accounts: list[Account]) -> set[Account]:
    """Models that the user's own loop calls for one step at a time. How often it would at other lengths is unknown."""
    calls = [account for account in accounts if account.root is not None and account.entries[0].axes]
    return {one for one in calls if len(one.entries) > 1 and all(entry.axes[0].width == 1 for entry in one.entries)}


def _key(step: int, axis: Axis) -> tuple[int, int]:
    return step, hash(tuple(sorted(axis.lengths or ())))


def _batches(accounts: list[Account]) -> tuple[Batch, ...]:
    """A batch that passes through several outermost calls in one step is one batch."""
    found: dict[tuple[int, int], Batch] = {}
    for account in sorted(accounts, key=lambda account: account.root is None):
        for entry in account.entries:
            if entry.axes and (axis := entry.axes[0]).lengths and (account.root is not None or not found):
                found.setdefault(_key(entry.step, axis), Batch(axis.lengths, axis.width, entry.step, axis.side))
    return tuple(sorted(found.values(), key=lambda batch: batch.step))


def _shares(main: list[Analysis]) -> dict[Account, Fraction]:
    """How many of each account's calls one batch gives rise to."""
    batches: dict[Identity | None, set[object]] = {}
    for analysis in main:
        account = analysis.account
        keys = (_key(e.step, e.axes[0]) if e.axes and e.axes[0].lengths else id(e) for e in account.entries)
        batches.setdefault(account.root, set()).update(keys)
    accounts = (analysis.account for analysis in main)
    return {a: Fraction(len(a.entries), len(batches[a.root])) if a.root else Fraction(1) for a in accounts}


def _scaling(main: list[Analysis], shares: dict[Account, Fraction], stepping: set[Account]) -> tuple[Scaling, ...]:
    parts: dict[Identity, list[tuple[Finding, Fraction]]] = {}
    for analysis in main:
        for layer, finding in analysis.findings.items():
            if analysis.account in stepping and finding.forward != Formula():
                finding = Finding()
            parts.setdefault(layer, []).append((finding, shares[analysis.account]))

    def total(layer: Identity, pick: Callable[[Finding], Formula | None]) -> Formula | None:
        formulas = [(pick(finding), share) for finding, share in parts[layer]]
        if any(formula is None for formula, _ in formulas):
            return None
        return sum((formula.scaled(share) for formula, share in formulas if formula), Formula())

    found = (
        Scaling(
            layer.name,
            total(layer, lambda f: f.forward),
            total(layer, lambda f: f.backward),
            total(layer, lambda f: f.kept),
        )
        for layer in parts
    )
    return tuple(one for one in found if one.forward != Formula() or (one.activation_bytes or Formula()).terms)


def _ratios(lead: Analysis | None) -> tuple[float, ...]:
    if lead is None or lead.shapes is None:
        return (1.0,)
    totals = lead.shapes.lengths.sum(axis=0)
    return tuple(float(total / max(totals[0], 1)) if index else 1.0 for index, total in enumerate(totals))


def _picture(lead: Analysis | None, batches: tuple[Batch, ...]) -> Batch | None:
    if lead is not None and lead.account.sample is not None:
        axis = lead.account.sample.axes[0]
        step = next((entry.step for entry in lead.account.entries if entry.axes[0] is axis), 0)
        if axis.lengths:
            return Batch(axis.lengths, axis.width, step, axis.side)
    return batches[0] if batches else None


def _evidence(accounts: list[Account]) -> tuple[Evidence, ...]:
    calls: Counter[tuple[str, str | None]] = Counter()
    for account in accounts:
        if account.root is not None:
            name = account.root.name
        else:
            name = ", ".join([layer.name for layer, tally in account.tallies.items() if tally.forward][:3])
        for entry in account.entries if name else ():
            calls.update((name, source) for source in dict.fromkeys([axis.source for axis in entry.axes] or [None]))
    return tuple(Evidence(name, source, count) for (name, source), count in calls.items())


def _add_notes(ledger: Ledger, analyses: list[Analysis]) -> None:
    for analysis in analyses:
        account = analysis.account
        unknown = [layer.name for layer, finding in analysis.findings.items() if finding.useful is None]
        if unknown and all(axis.lengths for axis in account.entries[0].axes or [Axis(0, 0)]):
            listed = ", ".join(unknown[:3]) + (f" and {len(unknown) - 3} more" if len(unknown) > 3 else "")
            if account.root is not None and analysis.obstacle is not None:
                why = f"{account.root.name} could not be run again, because {analysis.obstacle}"
            else:
                why = "the cost does not follow from the lengths in a way that could be checked"
            ledger.note(f"The lengths are known, but the waste of {listed} is not: {why}.")


def _timing(ledger: Ledger) -> Timing:
    timeline = ledger.timeline
    clocks = [clock.name for clock in timeline.clocks.values() if clock is not None]
    timed = timeline.whole
    backward = timeline.totals[BACKWARD].seconds if BACKWARD in timeline.totals else 0.0
    forward = sum((total.seconds for owner, total in timeline.totals.items() if owner is not BACKWARD), 0.0)
    return Timing(
        clock=min(clocks, default="host") if timed else "none",
        wall=max(0.0, ledger.wall - ledger.profiler.seconds),
        forward=forward if timed else None,
        backward=backward if timed else None,
        loading=ledger.loading.seconds,
        optimizer=ledger.optimizer.seconds,
        fusable=ledger.fusable.seconds,
        profiler=ledger.profiler.seconds,
        contention=ledger.contention,
    )


def _steps(ledger: Ledger) -> tuple[Step, ...]:
    seconds: Iterable[list[float] | tuple[None, None]]
    timed = ledger.timeline.whole
    seconds = (
        ledger.timeline.steps.get(index, [0.0, 0.0]) if timed else (None, None) for index in range(len(ledger.steps))
    )
    return tuple(
        Step(step.start, pair[0], pair[1], step.macs) for step, pair in zip(ledger.steps, seconds, strict=True)
    )


def _recurrent(logged: Logged, analyses: dict[Account, Analysis]) -> RecurrentLayer:
    calls = []
    for call, visit in zip(logged.layer.calls, logged.visits, strict=True):
        visit = visit.merged_into or visit
        if call.lengths is None and visit.account in analyses:
            finding = analyses[visit.account].findings.get(logged.identity, Finding())
            call = _with_lengths(call, visit.entry.axes, finding)
        calls.append(call)
    return replace(logged.layer, calls=calls)


def _with_lengths(call: RecurrentCall, axes: tuple[Axis, ...], finding: Finding) -> RecurrentCall:
    """A dense call's lengths are its batch's, through whatever gives the layer its width."""
    factors = sorted(finding.forward.factors) if finding.forward else []
    sizes = [*filter(None, finding.dimensions or ()), *(Formula(((Fraction(1), Term(0, (f,))),)) for f in factors)]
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
    steps = np.array(lengths)
    terms = (
        float(w) * np.prod([np.ones(len(steps)), *(f.of(steps) for f in t.factors)], axis=0) for w, t in size.terms
    )
    return [round(value) for value in np.sum(list(terms), axis=0)]
