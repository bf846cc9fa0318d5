"""Works out one group's useful MACs, formulas and memory, from its estimate and a few probes.

Probes are bounded by their number and their sizes, and never by a clock, so the figures follow from the run alone.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..capture.naming.layers import LayerNames
from ..rerun.child import Child
from ..rerun.errors import CannotRerun
from ..results.formula import Factor, Formula
from .activations import add_dimensions, kept_formula, padding_bytes, position_bytes
from .confirmation import Confirmation, macs_of, parts_of
from .estimate import estimate
from .fidelity import OTHER_WORK, reference_probe
from .figures import GroupAnalysis, LayerAnalysis
from .formulas import SPARE_PROBES, Fitter
from .probe import ProbeCounts
from .prober import Prober
from .row_groups import padded_twin, restated

_HOLLOW_FROM_MACS = 100_000_000  # In the sampled call. Below that, the arithmetic takes less time than the watching.
_USUAL_PROBES = 3 + SPARE_PROBES
# Allowances of effort: for counts that the usual probes leave open, and then for shapes and memory.
_FOR_COUNTS = 200_000
_FOR_ACTIVATIONS = 2_000
_LEAST_POSITIONS = 4  # Of a probe's rows, after every stride.
_FOUND = ("setup", "obstacle", "least_length", "position_bytes", "reference", "one_width")


def analyse(
    analysis: GroupAnalysis, names: LayerNames, child: Child, progress: Callable[[float], None] | None = None
) -> GroupAnalysis:
    """An estimate, with what probes add if its group has a sample. ``CannotRerun`` if they cannot be made.

    ``progress`` is called with the fraction done.
    """
    group = analysis.group
    if group.sample is None or analysis.shapes is None:
        return analysis
    if any(axis.jagged for axis in group.sample.axes):
        return replace(analysis, obstacle="its rows lie end to end, and cannot be made at other lengths")
    found = child.run(partial(_probe, analysis, names), progress)
    by_name, pools = {layer.name: layer for layer in names.layer_ids()}, found.pop("pools")
    found["layers"] = {by_name[name]: figures for name, figures in found["layers"].items() if name in by_name}
    found["pools"] = {tuple(by_name[name] for name in pool): figures for pool, figures in pools.items()}
    return replace(analysis, **found)


def _probe(analysis: GroupAnalysis, names: LayerNames, progress: Callable[[float], None]) -> dict[str, Any]:
    """The child's part. A layer goes back by its name, as a copy of its id would be another layer."""
    if (group := analysis.group).unpadded:
        twin = estimate(padded_twin(group, names, progress, sum(group.sample_work.values()) >= _HOLLOW_FROM_MACS))
        _confirm(twin, names, progress)
        analysis = restated(twin, analysis)
    else:
        _confirm(analysis, names, progress)
    progress(1.0)
    return {
        **{name: getattr(analysis, name) for name in _FOUND},
        "layers": {layer.name: figures for layer, figures in analysis.layers.items()},
        "pools": {tuple(layer.name for layer in layers): figures for layers, figures in analysis.pools.items()},
    }


def _confirm(analysis: GroupAnalysis, names: LayerNames, progress: Callable[[float], None]) -> None:
    widths = _widths(analysis)
    prober, whole = _faithful_prober(analysis, names, widths, progress)
    fitter, prober.allowance = Fitter(prober, widths), _FOR_COUNTS
    confirmation = Confirmation(analysis, prober, fitter, whole)
    prober.gather(max(_USUAL_PROBES, len(prober.probes) + 1))
    confirmation.run()
    analysis.setup, analysis.least_length = prober.setup, min(seen.shape.widths[0] for seen in prober.probes)
    analysis.position_bytes = position_bytes(max(prober.probes, key=lambda seen: seen.shape.widths))
    analysis.reference = reference_probe(prober, analysis.group, whole)
    if analysis.reference is None:
        analysis.obstacle = OTHER_WORK
    elif whole is not None:
        prober.allowance = _FOR_ACTIVATIONS
        _add_activations(analysis, prober, fitter, whole, confirmation.knows)
    if pinned := prober.setup.pinned:
        assert analysis.shapes is not None
        analysis.reference, analysis.obstacle = None, f"it takes no narrower batch ({prober.setup.refusal})"
        analysis.one_width = any(len(set(analysis.shapes.widths[:, sequence])) == 1 for sequence in pinned)


def _widths(analysis: GroupAnalysis) -> list[Factor]:
    """Those that the estimate found the layers to work at."""
    formulas = (figures.forward for figures in analysis.layers.values() if figures.forward is not None)
    return sorted({factor for formula in formulas for factor in formula.factors})


def _faithful_prober(
    analysis: GroupAnalysis, names: LayerNames, widths: list[Factor], progress: Callable[[float], None]
) -> tuple[Prober, ProbeCounts | None]:
    """With its probe of the sampled call's own batch. It skips the arithmetic if that changes no count."""
    group, sample = analysis.group, analysis.group.sample
    assert sample is not None and analysis.shapes is not None  # noqa: PT018
    widest = tuple(int(width) for width in analysis.shapes.widths.max(axis=0))
    needs = [(factor.sequence, _LEAST_POSITIONS * factor.stride - factor.offset) for factor in widths]
    least = tuple(
        max([_LEAST_POSITIONS, *(length for sequence, length in needs if sequence == index)])
        for index in range(len(widest))
    )
    trained = any(entry.passes for entry in group.entries)
    make = partial(Prober, sample, names, least, widest, progress, backward=trained)
    if sum(group.sample_work.values()) >= _HOLLOW_FROM_MACS:
        with suppress(CannotRerun):
            prober = make(hollow=True)
            whole = prober.at(prober.like(sample.axes))
            if whole is not None and _values_do_not_matter(analysis, prober, whole):
                return prober, whole
    prober = make(hollow=False)
    return prober, prober.at(prober.like(sample.axes))


def _values_do_not_matter(analysis: GroupAnalysis, prober: Prober, whole: ProbeCounts) -> bool:
    """Whether hollow probes did the work of the sampled call, and that of a small probe with all its arithmetic."""
    small, tallies = prober.small, analysis.group.tallies
    if (real := prober.repeated(small)) is None:
        return False
    pairs = [(macs_of(part, small.forward), macs_of(part, real.forward)) for part in parts_of(analysis)]
    dense = (part for part in parts_of(analysis) if not tallies[part[0]].packed)
    pairs += [(macs_of(part, whole.forward), macs_of(part, analysis.group.sample_work)) for part in dense]
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    return not differing or (all(0 in pair for pair in differing) and prober.by_chance)


def _add_activations(
    analysis: GroupAnalysis, prober: Prober, fitter: Fitter, whole: ProbeCounts, knows: Callable[[Formula], bool]
) -> None:
    """A width that was never varied cannot be told from a constant."""
    for layer in whole.outputs:
        figures = analysis.layers.setdefault(layer, LayerAnalysis(0, 0, Formula(), Formula()))
        if not prober.setup.pinned:
            add_dimensions(layer, figures, fitter, whole)
        if prober.sample.modes.grad:
            figures.kept_bytes = whole.kept_bytes.get(layer, 0)
            figures.kept = None if prober.setup.pinned else kept_formula(layer, figures, fitter)
            if figures.kept is not None and knows(figures.kept):
                figures.kept_padding_bytes = padding_bytes(figures.kept, figures.kept_bytes, whole)
