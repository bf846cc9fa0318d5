"""Matches the user's list of lengths to the steps.

A call must be filed when it ends, and its step may then be in doubt. It takes the entry of the step as it stands, or
of the earliest that it could be joined to if only that one fits. ``settle`` gives each call its right entry.
"""

from dataclasses import replace

from ...rerun.axes import Rows, SequenceAxis
from ...results.notes import NoteKind
from ..padding.claims import GIVEN
from .ledger import Ledger
from .steps import StepCounter, StepLog

_UNMATCHED = (
    "The model was called several times in a turn, and the lengths given could not be matched to those calls. "
    "Pass a function that gives the current batch's lengths."
)


def guesses(step: StepLog, skip: int) -> list[int]:
    """The places in the list that a call of this step tries, in order."""
    return [number + skip for number in dict.fromkeys((step.number, step.earliest))]


def settle(ledger: Ledger, listed: tuple[Rows, ...], steps: StepCounter, ran_to_end: bool) -> None:
    """Correct the ledger's lengths, or forget them if the list could as well be read in another way."""
    if not listed or steps.current is None:
        return
    skip, entries = steps.skip, dict(enumerate(listed))
    count = steps.current.index + skip + 1
    several_calls = steps.joins or steps.unlogged
    by_step = not several_calls or len(listed) <= count or (not ran_to_end and steps.joins == {"views"})
    if len(steps.training_sites) > 1:  # Each turn may be several steps, as a GAN's is.
        by_step = ran_to_end and len(listed) == count
    by_call = ran_to_end and len(listed) == steps.begun and not steps.unlogged
    if not by_step and not by_call:
        ledger.notes.add(NoteKind.GIVEN_LENGTHS, _UNMATCHED)
        forget(ledger)
        return
    if any(step.index + skip >= len(listed) for step in ledger.steps):
        ledger.notes.add(NoteKind.GIVEN_LENGTHS, f"Lengths were given for {len(listed)} batches, and the run had more.")

    def corrected(axis: SequenceAxis, step: StepLog) -> SequenceAxis:
        place, tried = step.index + skip if by_step else step.ordinal, guesses(step, skip)
        right, guessed = entries.get(place), axis.lengths in map(entries.get, tried)
        if axis.source != GIVEN or axis.lengths == right or (place == tried[0] and not guessed):
            return axis
        if guessed and right and len(right) == axis.rows and max(right) <= axis.width:
            return replace(axis, lengths=right)
        return SequenceAxis(axis.rows, axis.width)

    for group in ledger.groups.values():
        group.relabel(corrected)


def forget(ledger: Ledger) -> None:
    """Make every length that was given unknown."""
    for group in ledger.groups.values():
        group.relabel(lambda axis, _: SequenceAxis(axis.rows, axis.width) if axis.source == GIVEN else axis)
