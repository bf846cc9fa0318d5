"""Holds the lengths that the user gave against what the calls themselves showed."""

from dataclasses import replace

from ..capture.ledger.ledger import Ledger
from ..capture.padding.claims import GIVEN
from ..rerun.axes import Rows, SequenceAxis
from ..results.notes import NoteKind


def check_given(ledger: Ledger) -> None:
    """Lengths that are plainly one call's are not those of another with evidence of its own, such as a second tower."""
    groups = ledger.groups.values()
    axes = (axis for group in groups for entry in group.entries for axis in entry.axes)
    pairs = [(axis, axis.own) for axis in axes if axis.source == GIVEN and axis.own is not None]
    borne_out = {axis.lengths for axis, own in pairs if _rows(axis) == _rows(own)}
    restored: dict[tuple[int, Rows | None], SequenceAxis] = {}
    for axis, own in pairs:
        if _rows(axis) != _rows(own) and axis.lengths in borne_out:
            restored[axis.width, axis.lengths] = own
        elif _rows(axis) != _rows(own) and min(_rows(own)) < own.width:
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


def _rows(axis: SequenceAxis) -> list[int]:
    """Packing may have put them in another order."""
    return sorted(axis.lengths or ())
