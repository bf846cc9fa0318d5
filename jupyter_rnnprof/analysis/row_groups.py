"""The useful work of calls that ``unpad`` ran as groups of rows.

Probes run the model as it is written, and give its formulas. One stands for such calls if, on the groups that they ran
as, it gives exactly what was counted.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.naming.layers import LayerNames
from ..rerun.axes import SequenceAxis
from ..rerun.errors import CannotRerun
from ..results.formula import Formula
from .confirmation import Part, macs_of, parts_of
from .figures import GroupAnalysis, LayerAnalysis, alone_of, shapes_of
from .prober import Prober

Call = tuple[SequenceAxis, ...]


def padded_twin(group: CallGroup, names: LayerNames, progress: Callable[[float], None], hollow: bool) -> CallGroup:
    """A group of one call: the sample, as it would have run without ``unpad``. For the child."""
    sample = group.sample
    assert sample is not None
    widths = tuple(axis.width for axis in sample.axes)
    least = tuple(max(1, min(axis.lengths or (axis.width,))) for axis in sample.axes)
    trained = any(entry.passes for entry in group.entries)
    prober = Prober(sample, names, least, widths, progress, backward=trained, hollow=hollow)
    if (seen := prober.at(prober.like(sample.axes))) is None:
        raise CannotRerun("it refuses its own batch when that is not unpadded")
    work = tuple(seen.operations.items()), tuple(seen.gradients.items())
    entry = CallEntry(sample.axes, group.entries[0].step, *work, passes=int(seen.backward is not None))
    return CallGroup(group.model, entries=[entry], sample=sample, sample_work=seen.forward)


def restated(twin: GroupAnalysis, real: GroupAnalysis) -> GroupAnalysis:
    """The twin's analysis, with the figures of the real calls. Its memory and shapes are not theirs."""
    group = real.group
    forward = _GroupedCalls(group.entries)
    backward = _GroupedCalls([entry for entry in group.entries for _ in range(entry.passes)])
    counted = [
        {layer: getattr(tally, way) for layer, tally in group.tallies.items()} for way in ("forward", "backward")
    ]

    def figures(part: Part, found: LayerAnalysis) -> LayerAnalysis:
        ahead, back = (macs_of(part, each) for each in counted)
        if found.forward is None or found.useful is None or not forward.bear_out(found.forward, ahead):
            return LayerAnalysis()
        # A probe sends a gradient back from every output, and the user's loss may not have.
        formulas = [found.backward, *(found.forward.scaled(Fraction(times)) for times in range(3))]
        formula = next((one for one in formulas if one is not None and backward.bear_out(one, back)), None)
        useful = None if formula is None else backward.useful(formula)
        return LayerAnalysis(forward.useful(found.forward), useful, found.forward, formula)

    found = {part: figures(part, twin.pools.get(part) or twin.layers[part[0]]) for part in parts_of(twin)}
    layers = real.layers | {part[0]: each for part, each in found.items() if part not in twin.pools}
    return replace(
        twin, group=group, shapes=real.shapes, layers=layers, pools={part: found[part] for part in twin.pools}
    )


class _GroupedCalls:
    def __init__(self, entries: list[CallEntry]) -> None:
        whole = [entry.axes for entry in entries]
        groups = [[call for entry in entries for call in _calls(entry, skipping)] for skipping in (False, True)]
        self._alone = alone_of(whole)
        # A layer ran on the groups, on their real positions, or outside the part that is unpadded.
        self._ways = [shapes_of(calls) for calls in (*groups, whole)]

    def bear_out(self, formula: Formula, counted: int) -> bool:
        return any(counted == (formula.total(shapes) if shapes else 0) for shapes in self._ways)

    def useful(self, formula: Formula) -> int:
        return formula.total(self._alone) if self._alone else 0


def _calls(entry: CallEntry, skipping: bool) -> list[Call]:
    """Each group as a call of its own, or with ``skipping`` each row of those that left their padding out."""
    calls: list[Call] = []
    for group in entry.row_groups:
        pieces = [(group.rows, group.lengths, group.width)]
        if skipping and group.skipped:
            pieces = [((row,), (length,), length) for row, length in zip(group.rows, group.lengths, strict=True)]
        for rows, lengths, width in pieces:
            if not entry.axes or max(rows) >= min(axis.rows for axis in entry.axes):
                return []
            others = (
                SequenceAxis(len(rows), axis.width, axis.lengths and tuple(axis.lengths[row] for row in rows))
                for axis in entry.axes[1:]
            )
            calls.append((SequenceAxis(len(rows), width, lengths), *others))
    return calls
