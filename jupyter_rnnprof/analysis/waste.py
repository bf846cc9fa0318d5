"""Works out one group's useful MACs, formulas and memory.

A formula is trusted only if it gives exactly what was counted over all of the group's real calls. Failing that,
each distinct row is run alone; failing that, the count for layers that spend the same on each position stands.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

from ..capture.ledger.groups import CallGroup, LayerTally
from ..capture.naming.layers import LayerId, LayerNames
from ..capture.padding.claims import Axes
from ..rerun.axes import SequenceAxis
from ..rerun.child import Child
from ..results.formula import Formula, Shapes
from .fidelity import OTHER_WORK, ReferenceProbe, reference_probe
from .formulas import Fitter
from .probe import ProbeCounts
from .prober import Prober, ProbeSetup

_MOST_ROWS_ALONE = 2000
_MOST_CALLS_AGAIN = 16


@dataclass
class LayerAnalysis:
    """One layer in one group. None is unknown."""

    useful: int | None = None
    useful_backward: int | None = None
    forward: Formula | None = None
    backward: Formula | None = None
    dimensions: list[Formula | None] | None = None
    kept: Formula | None = None
    kept_bytes: int | None = None
    kept_padding_bytes: int | None = None


@dataclass(eq=False)
class GroupAnalysis:
    group: CallGroup
    layers: dict[LayerId, LayerAnalysis] = field(default_factory=dict)
    shapes: Shapes | None = None
    obstacle: str | None = None  # Why the model could not be probed.
    setup: ProbeSetup | None = None  # Set if it could.
    position_bytes: float = 0.0  # Roughly the memory that a re-run takes for each position of its batch.
    least_length: int = 1  # The shortest first sequence that it was seen to accept.
    reference: ReferenceProbe | None = None  # Set if the probes do the work that the real calls did.


def shapes_of(calls: list[tuple[SequenceAxis, ...]]) -> Shapes | None:
    """Rows of unknown length fill their width."""
    if not calls or any(not axes or len({axis.rows for axis in axes}) > 1 for axes in calls):
        return None
    return Shapes.of([([a.width for a in axes], [a.lengths or (a.width,) * a.rows for a in axes]) for axes in calls])


def estimate(group: CallGroup) -> GroupAnalysis:
    """What is known without a probe."""
    analysis = GroupAnalysis(group, shapes=shapes_of([entry.axes for entry in group.entries]), obstacle=group.obstacle)
    analysis.layers = {layer: _per_position(tally, analysis) for layer, tally in group.tallies.items()}
    return analysis


def analyse(group: CallGroup, names: LayerNames, child: Child) -> GroupAnalysis:
    """With probes, if the group has a sample. ``CannotRerun`` if they cannot be made."""
    analysis = estimate(group)
    if group.sample is None or analysis.shapes is None:
        return analysis
    found = child.run(partial(_probe, group, names))
    by_name = {layer.name: layer for layer in names.layer_ids()}
    layers = {by_name[name]: figures for name, figures in found.pop("layers").items() if name in by_name}
    return replace(analysis, layers=layers, **found)


def _probe(group: CallGroup, names: LayerNames, progress: object) -> dict[str, Any]:
    """The child's part. A layer goes back by its name, as a copy of its id would be another layer."""
    analysis = estimate(group)
    assert analysis.shapes is not None
    _GroupAnalyser(analysis, analysis.shapes, names).run()
    found = {
        name: getattr(analysis, name) for name in ("setup", "obstacle", "least_length", "position_bytes", "reference")
    }
    return {**found, "layers": {layer.name: figures for layer, figures in analysis.layers.items()}}


def _per_position(tally: LayerTally, analysis: GroupAnalysis) -> LayerAnalysis:
    figures = LayerAnalysis(tally.useful if tally.forward else 0)
    if tally.useful is not None and tally.calls_reached and analysis.shapes is not None:
        formula = Formula(tuple((Fraction(weight) / tally.calls_reached, term) for term, weight in tally.terms.items()))
        whole = all(weight.denominator == 1 for weight, _ in formula.terms)
        every_call = tally.calls_reached == len(analysis.group.entries)
        if whole and (tally.packed or not every_call or formula.total(analysis.shapes) == tally.forward):
            figures.forward = formula
    _backward_from_forward(tally, figures, analysis.group)
    return figures


def _backward_from_forward(tally: LayerTally, figures: LayerAnalysis, group: CallGroup) -> None:
    if not tally.backward:
        figures.useful_backward, figures.backward = 0, Formula()
    elif tally.forward and tally.backward % tally.forward == 0 and all(e.passes == 1 for e in group.entries):
        times = tally.backward // tally.forward
        figures.useful_backward = None if figures.useful is None else times * figures.useful
        figures.backward = figures.forward and figures.forward.scaled(Fraction(times))
    elif figures.useful == tally.forward > 0:
        figures.useful_backward = tally.backward


class _GroupAnalyser:
    def __init__(self, analysis: GroupAnalysis, shapes: Shapes, names: LayerNames) -> None:
        self.analysis, self.shapes, self.group = analysis, shapes, analysis.group
        entries = self.group.entries
        self.alone = shapes.alone()
        self.trained = shapes_of([entry.axes for entry in entries for _ in range(entry.passes)])
        self.unknown = {index for index, axis in enumerate(entries[0].axes) if axis.lengths is None}
        self.known = len(self.unknown) < len(entries[0].axes)
        assert self.group.sample is not None
        widest = tuple(int(width) for width in shapes.widths.max(axis=0))
        self.prober = Prober(self.group.sample, names, self.trained is not None, widest)
        analysis.setup = self.prober.setup
        self._rows: list[tuple[ProbeCounts, int]] | None = None

    def run(self) -> None:
        self.whole = self.prober.like(self.prober.sample.axes)
        # Small probes say nothing of a model that cuts or chunks long rows, so some real lengths are probed too.
        rows = sorted(map(tuple, self.alone.lengths.tolist()))
        for row in rows[:: max(1, len(rows) - 1)] + rows[len(rows) // 2 :][:1]:
            self.prober.alone(row)
        self.fitter = Fitter(self.prober)
        self.analysis.least_length = min((seen.shape.widths[0] for seen in self.prober.probes), default=1)
        for layer, tally in self.group.tallies.items():
            figures = self.analysis.layers[layer]
            self._forward(layer, tally, figures)
            _backward_from_forward(tally, figures, self.group)
            if tally.backward and self.trained is not None:
                self._backward(layer, tally, figures, self.trained)
        self.analysis.reference = reference_probe(self.prober, self.group, self.whole)
        if self.analysis.reference is None:
            self.analysis.obstacle = OTHER_WORK
        elif self.whole is not None:
            for layer in self.whole.outputs:
                self._shape_and_memory(layer, self.analysis.layers.setdefault(layer, _idle()), self.whole)
        if widest := max(self.prober.probes, key=lambda seen: seen.shape.widths, default=None):
            self.analysis.position_bytes = _position_bytes(widest)

    def _knows(self, formula: Formula) -> bool:
        return self.known and not any(factor.sequence in self.unknown for factor in formula.factors)

    def _forward(self, layer: LayerId, tally: LayerTally, figures: LayerAnalysis) -> None:
        if not tally.forward:
            figures.forward = Formula()
            return
        formula = self.fitter.cost(lambda seen: seen.forward.get(layer, 0))
        if formula is not None and formula.total(self.shapes) == tally.forward:
            figures.forward = formula
            if not tally.packed:
                figures.useful = max(0, formula.total(self.alone)) if self._knows(formula) else None
        elif not tally.packed and not self.unknown and self._is_faithful(layer):
            rows = self._rows_alone()
            if rows:
                total = sum(seen.forward.get(layer, 0) * count for seen, count in rows)
                figures.useful = total // self.prober.rows_alone

    def _backward(self, layer: LayerId, tally: LayerTally, figures: LayerAnalysis, trained: Shapes) -> None:
        formula = self.fitter.cost(lambda seen: None if seen.backward is None else seen.backward.get(layer, 0))
        if formula is None:
            if not tally.packed and figures.useful is not None and self._probes_match_backward(layer, tally):
                rows = self._rows_alone()
                if rows and all(seen.backward is not None for seen, _ in rows):
                    total = sum((seen.backward or {}).get(layer, 0) * count for seen, count in rows)
                    figures.useful_backward = total // self.prober.rows_alone
            return
        if formula.total(trained) == tally.backward:
            figures.backward = formula
            useful = tally.backward if tally.packed and figures.useful == tally.forward else None
            figures.useful_backward = max(0, formula.total(trained.alone())) if self._knows(formula) else useful
        elif tally.packed and figures.useful != tally.forward and self._knows(formula):  # Accelerated.
            figures.backward, figures.useful_backward = formula, formula.total(trained.alone())

    def _probes_match_backward(self, layer: LayerId, tally: LayerTally) -> bool:
        """Whether probes at the real calls' shapes need the gradients that those did."""
        entries = self.group.entries
        if self.unknown or len(entries) > _MOST_CALLS_AGAIN or any(entry.passes != 1 for entry in entries):
            return False
        calls = [self.prober.like(entry.axes) for entry in entries]
        return sum((seen.backward or {}).get(layer, 0) for seen in calls if seen) == tally.backward

    def _is_faithful(self, layer: LayerId) -> bool:
        """Whether the layer's cost follows from the lengths alone, not from the values or from chance."""
        if self.whole is None or self.whole.forward.get(layer) != self.group.sample_work.get(layer):
            return False
        repeats = ((seen, self.prober.again(seen.shape)) for seen in self.prober.probes[1:5])
        return all(again is not None and again.forward.get(layer) == seen.forward.get(layer) for seen, again in repeats)

    def _rows_alone(self) -> list[tuple[ProbeCounts, int]]:
        """Every distinct row's probe with how often the row occurs; empty if any could not be made."""
        if self._rows is None:
            counts = Counter(map(tuple, self.alone.lengths.tolist()))
            self._rows = []
            for row, count in counts.items() if len(counts) <= _MOST_ROWS_ALONE else ():
                seen = self.prober.alone(row)
                if seen is None:
                    self._rows = []
                    break
                self._rows.append((seen, count))
        return self._rows

    def _shape_and_memory(self, layer: LayerId, figures: LayerAnalysis, whole: ProbeCounts) -> None:
        output = whole.outputs[layer]
        if output is not None:

            def size(seen: ProbeCounts, axis: int) -> int | None:
                shape = seen.outputs.get(layer)
                return shape[axis] if shape is not None and len(shape) == len(output) else None

            figures.dimensions = [self.fitter.size(partial(size, axis=axis)) for axis in range(len(output))]
        assert self.group.sample is not None
        if not self.group.sample.modes.grad:
            return
        figures.kept_bytes = whole.kept_bytes.get(layer, 0)
        figures.kept = self.fitter.approximate(lambda seen: seen.kept_bytes.get(layer, 0), figures.forward)
        if figures.kept is not None and self._knows(figures.kept):
            varying = Formula(tuple((weight, term) for weight, term in figures.kept.terms if term.rows))
            padding = varying.total(whole.table) - varying.total(whole.table.alone())
            figures.kept_padding_bytes = min(max(padding, 0), figures.kept_bytes)


def _position_bytes(seen: ProbeCounts) -> float:
    """What backward keeps, and a few tensors as large as the largest output: the layer's own, and their gradients."""
    largest = max((math.prod(shape) for shape in seen.outputs.values() if shape), default=0)
    return (sum(seen.kept_bytes.values()) + 4 * 4 * largest) / (seen.shape.rows * seen.shape.widths[0])


def _idle() -> LayerAnalysis:
    return LayerAnalysis(0, 0, Formula(), Formula())


def explain_unpadded(groups: list[CallGroup], fills: dict[LayerId, dict[str, tuple[int, Axes]]]) -> None:
    """Where a constant tail showed the padding of some batches, like batches with no such tail had no padding."""
    for group in groups:
        if group.model is None or group.sample is None or any(entry.edges is None for entry in group.entries):
            continue
        siblings = (other for other in groups if other.model is group.model and other is not group)
        like = next(
            (
                s.entries[0].axes[0]
                for s in siblings
                if s.signature[0] == group.signature[0] and s.entries[0].axes[0].from_tail
            ),
            None,
        )
        pad_ids = {fill for fill, _ in fills.get(group.model, {}).values()}
        if like is not None and not any(pad_ids & (entry.edges or set()) for entry in group.entries):
            group.entries = [replace(entry, axes=(_full(entry.axes[0], like),)) for entry in group.entries]
            group.sample.axes = (_full(group.sample.axes[0], like),)


def _full(axis: SequenceAxis, like: SequenceAxis) -> SequenceAxis:
    return replace(axis, lengths=(axis.width,) * axis.rows, source=like.source, side=like.side)
