"""Tells batches that had no padding from those whose padding nothing revealed, and says what those need."""

from collections import Counter
from dataclasses import replace

from ..capture.ledger.groups import CallGroup
from ..capture.ledger.ledger import Ledger
from ..capture.naming.layers import LayerId
from ..capture.padding.claims import Axes
from ..rerun.axes import SequenceAxis
from ..results.notes import NoteKind
from ..support.formatting import listed, plural
from .figures import GroupAnalysis

_OUTSIDE = (
    "The waste of {} is unknown: that work ran outside any model, on rows whose lengths nothing revealed. "
    "If it prepares the data, as a feature extractor does, run it before the profile."
)


def explain_unpadded(groups: list[CallGroup], fills: dict[LayerId, dict[str, tuple[int, Axes]]]) -> None:
    """Where a constant tail showed an argument's padding in some batches, those with no such tail had none."""
    padded = {(one.model, axis.name): axis for one in groups for axis in one.entries[0].axes if axis.from_tail}
    for group in groups:
        if group.model is None or group.sample is None:
            continue
        for index, axis in enumerate(group.entries[0].axes):
            like = padded.get((group.model, axis.name))
            if axis.lengths is not None or like is None:
                continue
            pad_id = fills.get(group.model, {}).get(axis.name, (None,))[0]
            edges = [entry.axes[index].edges for entry in group.entries]
            if all(each is not None and pad_id not in each for each in edges):
                group.entries = [replace(entry, axes=_filled(entry.axes, index, like)) for entry in group.entries]
                group.sample.axes = _filled(group.sample.axes, index, like)


def _filled(axes: tuple[SequenceAxis, ...], index: int, like: SequenceAxis) -> tuple[SequenceAxis, ...]:
    axis = axes[index]
    full = replace(axis, lengths=(axis.width,) * axis.rows, source=like.source, side=like.side)
    return *axes[:index], full, *axes[index + 1 :]


def note_unknown_lengths(ledger: Ledger, analyses: list[GroupAnalysis]) -> None:
    """For each argument whose lengths the waste needs and nothing revealed: why, and what to pass."""
    if any(note.kind is NoteKind.GIVEN_LENGTHS for note in ledger.notes):
        return  # That one says why those that were passed did not serve.
    calls: Counter[tuple[str, str]] = Counter()
    causes: dict[tuple[str, str], SequenceAxis] = {}
    for analysis in analyses:
        if (model := analysis.group.model) is not None and analysis.total().useful_macs is None:
            for axis in (axis for entry in analysis.group.entries for axis in entry.axes):
                if axis.lengths is None and axis.doubt:
                    calls[key := (model.name, axis.name)] += 1
                    causes.setdefault(key, axis)
    for (model_name, name), axis in causes.items():
        hint = "lengths=, or pad_id= for its ids" if axis.edges else "lengths="
        count = plural(calls[model_name, name], "call")
        sentence = f'The lengths of "{name}" are unknown in {count} of {model_name}: {axis.doubt}. Pass {hint}.'
        ledger.notes.add(NoteKind.UNKNOWN_WASTE, sentence)
    unknown = [analysis for analysis in analyses if analysis.total().useful_macs is None]
    if len(unknown) < len(analyses) and all(
        one.group.model is None and not one.group.entries[0].axes for one in unknown
    ):
        layers = (layer for one in unknown for layer, tally in one.group.tallies.items() if tally.forward)
        if names := list(dict.fromkeys(layer.name for layer in layers)):
            ledger.notes.add(NoteKind.UNKNOWN_WASTE, _OUTSIDE.format(listed(names)))
