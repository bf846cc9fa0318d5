"""How much data the second run has beside the first, so that less of it cannot pass for a cheaper model.

A mean step is cheaper with smaller batches, shorter rows, a last batch that is not full, or more steps of validation.
A whole run is cheaper if more of its rows are validation, or its answers are shorter. So the forward is scaled by all
the positions, and the backward by those that were trained on.

Work follows the real positions in some layers, and the padded ones in others. The data count as less only as far as
both fell, so that neither bucketing nor the luck of a shuffle looks like a dearer model. But smaller batches go by the
real positions alone, or they could hide more padding. With unknown lengths, the inputs' sizes stand in.
"""

import math
import statistics
from dataclasses import dataclass

from ..results.result import Result
from .rows import steps_with_backward
from .sides import ComparedRun


@dataclass(frozen=True)
class DataRatio:
    """The second run's data over the first's, on the diff's basis."""

    forward: float
    backward: float


def data_ratio(old: ComparedRun, new: ComparedRun, per_step: bool, *, or_rows: bool = False) -> DataRatio:
    """``or_rows`` is for a single layer, whose work may follow the number of rows, as a classifier's does."""
    if not (old.rows and new.rows):
        size = _input_ratio(old.result, new.result)
        return DataRatio(size, size * _over(_training_share(new.result), _training_share(old.result)))
    measures = ["real"] if per_step and new.rows.batch_size < old.rows.batch_size else ["real", "padded"]
    measures += ["rows"] * or_rows
    sequences = min(max(len(batch.sequences[0]) for batch in side.result.batches) for side in (old, new))

    def ratio(trained: bool) -> float:
        first, second = (_amounts(side, sequences, trained) for side in (old, new))
        return max(_over(second[measure], first[measure]) for measure in measures)

    return DataRatio(ratio(False), ratio(True))


def _amounts(side: ComparedRun, sequences: int, trained: bool) -> dict[str, float]:
    result, steps = side.result, steps_with_backward(side.result)
    batches = [batch for batch in result.batches if not trained or batch.step in steps]
    generated = 0 if trained else (result.decoding and result.decoding.tokens) or 0
    seen = [sequence for batch in batches for sequence in list(zip(*batch.sequences, strict=True))[:sequences]]
    totals = {
        "real": generated + sum(sum(lengths) for _, lengths in seen),
        "padded": generated + sum(width * len(lengths) for width, lengths in seen),
        "rows": generated + sum(len(batch.lengths) for batch in batches),
    }
    return {measure: total / side.flops_divisor for measure, total in totals.items()}


def _training_share(result: Result) -> float:
    return _over(len(steps_with_backward(result)), len(result.steps))


def _input_ratio(before: Result, after: Result) -> float:
    if before.decoding and after.decoding:  # A prompt's size says little of the work.
        old, new = (((run.decoding and run.decoding.tokens) or 0) / max(1, len(run.steps)) for run in (before, after))
    else:
        old, new = map(_mean_input_size, (before, after))
    return _over(new, old) if new else 1.0


def _mean_input_size(result: Result) -> float:
    """Only the first step's is stored, which may be small by chance, so it is scaled by the steps' work."""
    if not (shape := first_input_shape(result)) or not result.steps:
        return 0.0
    return math.prod(shape) * _over(statistics.fmean(step.macs for step in result.steps), result.steps[0].macs)


def first_input_shape(result: Result) -> tuple[int, ...] | None:
    return next(filter(None, (layer.input_shape for layer in result.layers)), None)


def _over(second: float, first: float) -> float:
    return second / first if first else 1.0
