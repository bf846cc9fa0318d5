"""Each layer's output shape as a formula, and the memory that it keeps for backward."""

import math
from functools import partial

from ..capture.naming.layers import LayerId
from ..results.formula import Formula
from .figures import LayerAnalysis
from .formulas import Fitter
from .probe import ProbeCounts


def add_dimensions(layer: LayerId, figures: LayerAnalysis, fitter: Fitter, whole: ProbeCounts) -> None:
    """``whole`` is the probe of the sampled call's own batch."""
    if (output := whole.outputs[layer]) is None:
        return

    def size(seen: ProbeCounts, axis: int) -> int | None:
        shape = seen.outputs.get(layer)
        return shape[axis] if shape is not None and len(shape) == len(output) else None

    figures.dimensions = [fitter.size(partial(size, axis=axis)) for axis in range(len(output))]


def kept_formula(layer: LayerId, figures: LayerAnalysis, fitter: Fitter) -> Formula | None:
    widths = {factor for size in figures.dimensions or () if size is not None for factor in size.factors}

    def kept(seen: ProbeCounts) -> int | None:
        return seen.kept_bytes.get(layer, 0) if layer in seen.outputs else None

    return fitter.approximate(kept, figures.forward, widths)


def padding_bytes(kept: Formula, kept_bytes: int, whole: ProbeCounts) -> int:
    varying = Formula(tuple((weight, term) for weight, term in kept.terms if term.rows))
    return min(max(varying.total(whole.table) - varying.total(whole.table.alone()), 0), kept_bytes)


def position_bytes(seen: ProbeCounts) -> float:
    """What backward keeps, and a few tensors as large as the largest output: the layer's own, and their gradients."""
    largest = max((math.prod(shape) for shape in seen.outputs.values() if shape), default=0)
    return (sum(seen.kept_bytes.values()) + 4 * 4 * largest) / (seen.shape.rows * seen.shape.widths[0])
