"""Splits a run's generation into prefill and decoding."""

from dataclasses import replace

from ..capture.ledger.generations import NO_END
from ..capture.ledger.groups import CallGroup
from ..capture.ledger.ledger import Ledger
from ..results.cost import Cost, total_cost
from ..results.decoding import Decoding
from ..results.notes import NoteKind
from .estimate import part_of
from .figures import GroupAnalysis, sum_if_known
from .sorted_inputs import if_sorted

_TRAINED = (
    "{} was trained on tokens that it chose itself, and only the loss knows where each row's target ends. "
    "Pass the target to the module that holds the loop, and the waste is counted."
)
_DRAFTS = (
    "A model checked several drafted tokens at a time, as in speculative decoding. Nothing shows which it kept, so "
    "there are no figures for prefill, decoding or tokens a second."
)


def forget_assumed_ends(ledger: Ledger) -> None:
    """A loop with no end of its own needs every turn, unless a loss decides which of them count."""
    for group in ledger.groups.values():
        for place, entry in enumerate(group.entries if group.turns else ()):
            assumed = any(axis.source == NO_END and axis.rows > 1 for axis in entry.axes[:1])
            if assumed and entry.passes and not entry.prefill and group.model is not None:
                group.change(place, axes=tuple(replace(axis, lengths=None, source=None) for axis in entry.axes))
                ledger.notes.add(NoteKind.EVIDENCE, _TRAINED.format(group.model.name))


def decoding_of(ledger: Ledger, analyses: list[GroupAnalysis]) -> Decoding | None:
    if not (loops := ledger.generations):
        return None
    if ledger.checks_drafts:
        ledger.notes.add(NoteKind.EVIDENCE, _DRAFTS)
        return None
    later = [analysis for analysis in analyses if analysis.group.turns and not analysis.group.entries[0].prefill]
    known = all(entry.axes and entry.axes[0].lengths for analysis in later for entry in analysis.group.entries)
    seconds = [each for loop in loops if (each := loop.seconds) is not None]
    return Decoding(
        total_cost(map(_prefill, analyses)),
        total_cost(analysis.total() for analysis in later),
        sum_if_known(loop.tokens for loop in loops) if known else None,
        sum_if_known(loop.finished for loop in loops) if known else None,
        sum(_on_ended_rows(analysis.group) for analysis in later) if known else None,
        sum(prefill for prefill, _ in seconds) if len(seconds) == len(loops) else None,
        sum(decode for _, decode in seconds) if len(seconds) == len(loops) else None,
        if_sorted(loops, analyses) if known else None,
    )


def _prefill(analysis: GroupAnalysis) -> Cost:
    entries = [entry for entry in analysis.group.entries if entry.prefill]
    return part_of(analysis, entries).total() if entries else Cost(0, 0)


def _on_ended_rows(group: CallGroup) -> int:
    """Every row of a turn costs the same, whatever it holds."""
    total = 0
    for entry in group.entries:
        if ended := (entry.axes[0].lengths or ()).count(0):
            total += sum(macs * times for (_, _, macs), times in entry.operations) * ended // entry.axes[0].rows
    return total
