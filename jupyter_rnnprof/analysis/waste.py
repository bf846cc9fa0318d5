"""Works out one group's useful MACs, formulas and memory.

A formula is trusted only if it gives exactly what was counted over all of the group's real calls. Failing that,
each distinct row is run alone; failing that, the estimate from the operators' sizes stands.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from ..capture.ledger.groups import CallGroup, LayerTally
from ..capture.naming.layers import LayerId, LayerNames
from ..rerun.child import Child
from ..results.formula import Formula, Shapes
from .estimate import estimate
from .fidelity import OTHER_WORK, reference_probe
from .figures import GroupAnalysis, LayerAnalysis, alone_of, shapes_of
from .formulas import Fitter
from .probe import ProbeCounts
from .prober import Prober

_MOST_ROWS_ALONE = 2000
_MOST_CALLS_AGAIN = 16


def analyse(
    analysis: GroupAnalysis, names: LayerNames, child: Child, progress: Callable[[float], None] | None = None
) -> GroupAnalysis:
    """An estimate, with what probes add if its group has a sample. ``CannotRerun`` if they cannot be made.

    ``progress`` is called with the fraction done.
    """
    group = analysis.group
    if group.sample is None or analysis.shapes is None:
        return analysis
    found = child.run(partial(_probe, group, names), progress)
    by_name = {layer.name: layer for layer in names.layer_ids()}
    layers = {by_name[name]: figures for name, figures in found.pop("layers").items() if name in by_name}
    return replace(analysis, layers=layers, **found)


def _probe(group: CallGroup, names: LayerNames, progress: Callable[[float], None]) -> dict[str, Any]:
    """The child's part. A layer goes back by its name, as a copy of its id would be another layer."""
    analysis = estimate(group)
    assert analysis.shapes is not None
    _GroupAnalyser(analysis, analysis.shapes, names, progress).run()
    progress(1.0)
    found = {
        name: getattr(analysis, name)
        for name in ("setup", "obstacle", "least_length", "position_bytes", "reference", "one_width")
    }
    return {**found, "layers": {layer.name: figures for layer, figures in analysis.layers.items()}}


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
    def __init__(
        self, analysis: GroupAnalysis, shapes: Shapes, names: LayerNames, progress: Callable[[float], None]
    ) -> None:
        self.analysis, self.shapes, self.group = analysis, shapes, analysis.group
        entries = self.group.entries
        self.alone = alone_of([entry.axes for entry in entries]) or shapes.alone()
        self.trained_alone = alone_of([entry.axes for entry in entries for _ in range(entry.passes)])
        self.trained = shapes_of([entry.axes for entry in entries for _ in range(entry.passes)])
        self.unknown = {index for index, axis in enumerate(entries[0].axes) if axis.lengths is None}
        self.known = len(self.unknown) < len(entries[0].axes)
        assert self.group.sample is not None
        widest = tuple(int(width) for width in shapes.widths.max(axis=0))
        self.prober = Prober(self.group.sample, names, self.trained is not None, widest, progress)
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
            figures.useful_backward = (
                max(0, formula.total(self.trained_alone or trained.alone())) if self._knows(formula) else useful
            )
        elif tally.packed and figures.useful != tally.forward and self._knows(formula):  # Accelerated.
            figures.backward, figures.useful_backward = formula, formula.total(self.trained_alone or trained.alone())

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
