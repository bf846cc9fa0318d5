"""One what-if setting, run for real: a sample of the pass's own batches, scaled to the whole pass."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..analysis.whole_model import ModelChange, WholeModel
from ..capture.ledger.recurrent_calls import RecurrentLayer
from ..lengths.batching import Epoch, example_batches
from ..rerun.errors import CannotRerun
from ..results.batch import Batch
from ..results.calibration import Prediction
from ..results.variant import Variant
from ..speedup.accelerate import accelerate
from ..unpadding.plan import UnpadPlan
from ..unpadding.trying import unpadding_by
from . import scheduler
from .budget import BudgetTimer, Progress
from .model_workload import LayersWorkload, ModelWorkload, place
from .packed_backward import GradientCost

MEASURE_SECONDS = 10.0
_EXAMPLES = 128


def measure(
    model: WholeModel,
    layers: Sequence[RecurrentLayer],
    epoch: Epoch,
    variant: Variant | None = None,
    budget: float = MEASURE_SECONDS,
    progress: Progress = None,
    *,
    batches: Sequence[Batch] = (),
    plan: UnpadPlan | None = None,
) -> Prediction:
    """The time of one pass, or ``CannotRerun`` with the reason why there is none.

    The model runs as it is written, unpadded by a ``plan``, or with its packed calls accelerated. For any other
    ``variant``, its recurrent layers are timed in both on the same batches, and the difference is added. ``batches``,
    those that the run saw, tell how far strides shorten each layer's rows.
    """
    if model.device.type == "meta":
        raise CannotRerun("the model is on the meta device, where nothing is computed")
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        weights, gradient_cost = _sample(epoch, max(1, model.shortest)), GradientCost(timer)
        timer.restart()
        seen = batches or _widest_layers_batches(layers)
        written, placed = place(layers, seen, model.training) if seen and not plan else (None, [])
        change: ModelChange | None = unpadding_by(plan) if plan else None
        if written is Variant.PACKED and variant not in (None, written):
            # The stock packed backward can be so slow that its noise would drown the rest of the model.
            change, written = accelerate, Variant.ACCELERATED
        as_written = LayersWorkload(placed, written, timer, gradient_cost) if written else None
        tasks = [
            scheduler.Task(
                ModelWorkload(prepare, model.device, model.shortest, timer, as_written, change),
                weights,
            )
        ]
        if variant is not None and variant != written:
            if as_written is None:
                raise CannotRerun(f"none of its recurrent layers takes the batch's own rows, so none can run {variant}")
            other = LayersWorkload(placed, variant, timer, gradient_cost)
            tasks += [scheduler.Task(as_written, weights), scheduler.Task(other, weights)]
        scheduler.climb(tasks, timer, len(tasks))
        if all(task.ready for task in tasks):
            scheduler.run(tasks, timer)
        estimates = [estimate for task in tasks if (estimate := task.estimate())]
    if failure := next((task.failure for task in tasks if task.failure), None):
        widest = max(batch.width for batch in weights)
        raise CannotRerun(f"on batches up to {widest:,} wide the model raised {failure.rstrip('.')}")
    if len(estimates) < len(tasks):
        raise CannotRerun(f"not even a shortened batch fits in {budget:g} s. Try smaller batches")
    whole = estimates[0]
    extrapolated = any(estimate.extrapolated for estimate in estimates)
    if len(estimates) == 1:
        return Prediction(whole.seconds, whole.low, whole.high, extrapolated, whole.batches)
    _, before, after = estimates
    rest = max(0.0, whole.seconds - before.seconds)
    doubt = math.hypot(whole.high - whole.seconds, before.high - before.seconds)
    if doubt > rest + after.seconds:  # The difference of two large times says nothing about a small one.
        raise CannotRerun(f"the layers as written take so long that the time {variant} is lost in their noise")
    low, high = after.low + max(0.0, rest - doubt), after.high + rest + doubt
    return Prediction(rest + after.seconds, low, high, extrapolated, whole.batches)


def _sample(epoch: Epoch, shortest: int) -> dict[Batch, float]:
    """Real batches of the pass, each with the number that it stands for."""
    counts: dict[Batch, float] = defaultdict(float)
    for lengths in example_batches(epoch, _EXAMPLES):
        rows = tuple(max(shortest, length) for length in lengths)
        counts[Batch(rows, max(*rows, int(epoch.widths[0]) if epoch.policy == "fixed" else 1))] += 1
    # A sample misses the rare widest batches, so it is scaled by positions, with too short rows lengthened.
    positions = float(epoch.batches * epoch.rows @ epoch.widths.clip(min=shortest))
    scale = positions / sum(count * batch.padded_positions for batch, count in counts.items())
    return {batch: count * scale for batch, count in counts.items()}


def _widest_layers_batches(layers: Sequence[RecurrentLayer]) -> list[Batch]:
    """A stand-in for the model's own batches, which is right unless a stride comes before every recurrent layer."""
    found = [
        [Batch(call.lengths, call.width) for call in layer.calls if call.lengths]
        * round(layer.count / len(layer.calls))
        for layer in layers
        if layer.calls
    ]
    return max(found, key=lambda batches: max((batch.width for batch in batches), default=0), default=[])
