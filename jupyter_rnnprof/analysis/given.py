"""Holds the lengths that the user gave against what the calls themselves showed."""

from collections.abc import Iterable
from dataclasses import replace

from ..capture.ledger.groups import CallEntry
from ..capture.ledger.ledger import Ledger
from ..capture.padding.claims import GIVEN
from ..rerun.axes import Rows, SequenceAxis
from ..results.notes import NoteKind


def check_given(ledger: Ledger) -> None:
    """Lengths that are plainly one call's are not those of another with evidence of its own, such as a second tower."""
    groups = ledger.groups.values()
    pairs, borne_out = _compared(entry for group in groups for entry in group.entries)
    restored: dict[tuple[int, Rows | None], SequenceAxis] = {}
    for axis, own in pairs:
        if axis.lengths in borne_out:
            restored[axis.width, axis.lengths] = own
        elif min(_rows(own)) < own.width:
            sentence = f'For "{axis.name}", {GIVEN} and {own.source} disagree, so {GIVEN} are used.'
            ledger.notes.add(NoteKind.EVIDENCE, sentence)

    def change(axis: SequenceAxis, _: object) -> SequenceAxis:
        # What was computed from such a batch has its lengths, and no evidence of its own.
        own = axis.own or restored.get((axis.width, axis.lengths))
        if own is None or axis.source != GIVEN or axis.lengths not in borne_out or _rows(own) == _rows(axis):
            return axis
        return replace(axis, lengths=own.lengths, source=own.source, side=own.side)

    for group in groups if restored else ():
        group.relabel(change)


def has_misplaced(calls: Iterable[CallEntry]) -> bool:
    """Whether ``check_given`` would change the lengths of any of these."""
    pairs, borne_out = _compared(calls)
    return any(axis.lengths in borne_out for axis, _ in pairs)


def _compared(calls: Iterable[CallEntry]) -> tuple[list[tuple[SequenceAxis, SequenceAxis]], set[Rows | None]]:
    """The given lengths that differ from a call's own, with those; and the given lengths that some call bore out."""
    differing, borne_out = [], set()
    for axis in (axis for call in calls for axis in call.axes):
        if axis.source == GIVEN and axis.own is not None:
            if axis.lengths == axis.own.lengths or _rows(axis) == _rows(axis.own):
                borne_out.add(axis.lengths)
            else:
                differing.append((axis, axis.own))
    return differing, borne_out


def _rows(axis: SequenceAxis) -> list[int]:
    """Packing may have put them in another order."""
    return sorted(axis.lengths or ())
