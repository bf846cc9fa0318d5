"""A short timing of the whole model on batches of many shapes, from which any pass's time is predicted.

The model is timed as it is written. Its time in another variant is what remains after the recurrent layers' own time
is taken away, plus those layers timed in that variant.

It covers forward and backward, and not the loss, the optimiser or the loader. A prediction's interval is twice the
fit's leave-one-out error, and its top includes the set-up of each shape.
"""

import math
import random
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..analysis.whole_model import ModelChange, WholeModel
from ..capture.ledger.recurrent_calls import RecurrentLayer
from ..results.batch import Batch
from ..results.calibration import REST, WRITTEN, Calibration, Fit, Reach, Sizes
from ..results.result import Result
from ..results.variant import LAYER_VARIANTS, STOCK_VARIANTS, Variant
from ..support.guards import UserCodeError
from .budget import BudgetTimer, Progress
from .model_workload import LayersWorkload, ModelWorkload, place
from .packed_backward import GradientCost
from .shape_sweep import ENOUGH_SHAPES, ShapeSweep, SweepRange
from .time_fit import fit_terms, sizes_of

_MODEL_SHARE = 0.55  # Of the budget, when there are recurrent layers to time as well.
_FITTING_SHARE = 0.04
_LEAST_SHAPES = 4
_FURTHEST = 100  # The most positions in the run's own batches, over those of the largest batch timed.
_MOST_ROUNDS, _LEAST_STEPS = 8, 3
_SLOW_STEP, _SLOW_CALL, _MOST_STEPS = 0.1, 1e-3, 8  # Seconds, seconds, and how many of the run's steps are used.
_SMALL_BATCH_BYTES = 128 << 20
_DENSE_TERMS = ("padded", "call", "width", "few_rows", "large")
_PACKED_TERMS = ("real", "call", "longest", "span", "ragged_steps", "ragged_real", "even_real", "unpacking")
_UNPADDED_TERMS = ("real", "call", "longest", "span", "padded", "real_pairs", "rows")
_OTHER_TERMS = ("pairs", "rows", "real", "span")


def reach_and_calibrate(
    model: WholeModel,
    layers: Sequence[RecurrentLayer],
    batches: Sequence[Batch],
    slow_steps: Mapping[Batch, float],
    budget: float,
    progress: Progress,
) -> tuple[tuple[int, bool], Calibration | None]:
    """Both as one task, so that a fresh child is sent the model once."""
    return model.reach(), calibrate(model, layers, batches, budget, progress, slow_steps)


def slow_steps_of(result: Result) -> dict[Batch, float]:
    """Some of the run's own batches with their seconds, if they took too long for the profiler to have mattered."""
    alone = Counter(batch.step for batch in result.batches)
    # The first step also grows the heap and sets up kernels.
    steps = {batch: result.steps[batch.step] for batch in result.main_batches[1:] if alone[batch.step] == 1}
    seconds = {batch: (step.forward_seconds or 0) + (step.backward_seconds or 0) for batch, step in steps.items()}
    calls = sum(layer.calls for layer in result.layers) / max(1, len(result.steps))
    least = max(_SLOW_STEP, _SLOW_CALL * calls)
    slow = sorted((batch for batch in seconds if seconds[batch] >= least), key=lambda batch: batch.padded_positions)
    if result.unpadded or len(slow) < _LEAST_STEPS:  # One step that was held up would decide the fit.
        return {}
    return {batch: seconds[batch] for batch in slow[:: -(len(slow) // _MOST_STEPS + 1)]}


def calibrate(
    model: WholeModel,
    layers: Sequence[RecurrentLayer],
    batches: Sequence[Batch],
    budget: float = 3.0,
    progress: Progress = None,
    slow_steps: Mapping[Batch, float] | None = None,
) -> Calibration | None:
    """None on the meta device. If too little could be timed, it predicts nothing, and its notes say why.

    ``slow_steps`` stand in for the batches that are too large for the budget.
    """
    if model.device.type == "meta":
        return None
    batches = [batch for batch in batches if batch.real_positions] or model.batches
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        extent, gradient_cost = _sweep_range(model, batches), GradientCost(timer)
        timer.restart()
        written, placed = place(layers, batches, model.training)
        workloads = {
            variant: LayersWorkload(placed, variant, timer, gradient_cost) for variant in LAYER_VARIANTS if placed
        }
        curve, workloads = _usable(workloads, written, batches)
        workload = ModelWorkload(
            prepare, model.device, model.shortest, timer, workloads.get(written) if written else None
        )
        whole = ShapeSweep(workload, extent, timer)
        seconds = timer.left - _FITTING_SHARE * timer.budget
        whole.explore(seconds * (_MODEL_SHARE if workloads else 1), at_most=seconds)
        sweeps = {
            variant: ShapeSweep(workload, extent, timer, 4 if variant.skips_padding else 2)
            for variant, workload in workloads.items()
        }
        owed = 1.5 * sum(min(runs) for runs in whole.runs.values())
        each = (timer.left - owed - _FITTING_SHARE * timer.budget) / max(1, len(sweeps))
        for sweep in sweeps.values():
            sweep.explore(each, at_most=each)
        _repeat([whole, *sweeps.values()], timer)

    reach = 2 * max((batch.padded_positions for batch in whole.runs), default=math.inf)
    whole.runs |= {batch: [each] for batch, each in (slow_steps or {}).items() if batch.padded_positions > reach}
    if not _sufficient(whole, extent):
        cause = f"It refused other batches ({whole.refusal})" if whole.refusal else "It is too slow for the budget"
        note = f"{cause}: only {len(whole.runs)} small batches could be timed in {timer.budget:g} s."
        return Calibration(written, notes=(note,), contention=timer.contention)
    curves = {variant: curve if variant is Variant.PACKED else () for variant in Variant}
    packed = any(layer.written.skips_padding for layer in layers)
    terms = (*_DENSE_TERMS, *(_PACKED_TERMS if packed else ()), *_OTHER_TERMS)
    fits = {WRITTEN: _fit(whole, tuple(dict.fromkeys(terms)), extent.rows, curves[written] if written else ())}
    alone = {
        variant: _fit(
            sweep, (*_PACKED_TERMS, "padded") if variant.skips_padding else _DENSE_TERMS, extent.rows, curves[variant]
        )
        for variant, sweep in sweeps.items()
        if _sufficient(sweep, extent)
    }
    if written and written in alone:
        rest = _fit(whole, (*_DENSE_TERMS, *_OTHER_TERMS), extent.rows, (), less=alone[written])
        fits[REST] = rest
        fits |= {variant: _sum(rest, fit) for variant, fit in alone.items() if variant != written}
    notes = [f"The model refused some batches ({whole.refusal})."] if whole.refusal else []
    if sweeps.keys() - {written, *fits}:
        notes.append(f"A budget of {timer.budget:g} s was too short to time the recurrent layers in each variant.")
    repeated = [statistics.median(runs[1:]) / min(runs) - 1 for runs in whole.runs.values() if len(runs) > 3]
    scatter = statistics.median(repeated) if len(repeated) >= _LEAST_SHAPES else None
    return Calibration(written, fits, tuple(notes), scatter, timer.contention)


def calibrate_changed(
    model: WholeModel, change: ModelChange, batches: Sequence[Batch], budget: float, progress: Progress = None
) -> Fit | None:
    """The whole model's time once ``unpad`` has changed it. None if too little could be timed."""
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        extent = _sweep_range(model, batches)
        timer.restart()
        sweep = ShapeSweep(ModelWorkload(prepare, model.device, model.shortest, timer, None, change), extent, timer)
        sweep.explore(seconds := timer.left - _FITTING_SHARE * timer.budget, at_most=seconds)
        _repeat([sweep], timer)
    return _fit(sweep, _UNPADDED_TERMS, extent.rows, ()) if _sufficient(sweep, extent) else None


def _usable(
    workloads: dict[Variant, LayersWorkload], written: Variant | None, batches: Sequence[Batch]
) -> tuple[tuple[tuple[float, float, float], ...], dict[Variant, LayersWorkload]]:
    """The packed variant's gradient curve, and the variants that are worth timing."""
    if not workloads:
        return (), {}
    try:
        faster = written is Variant.ACCELERATED or workloads[Variant.ACCELERATED].accelerates(_nonempty(batches[:16]))
        return workloads[Variant.PACKED].gradient_curve(), {
            variant: workloads[variant] for variant in (LAYER_VARIANTS if faster else STOCK_VARIANTS)
        }
    except UserCodeError:  # The layers do not run on their own, but the model may.
        return (), {}


def _nonempty(batches: Sequence[Batch]) -> list[Batch]:
    return [Batch(tuple(max(1, length) for length in batch.lengths), max(1, batch.width)) for batch in batches]


def _sweep_range(model: WholeModel, batches: Sequence[Batch]) -> SweepRange:
    rows = Counter(len(batch.lengths) for batch in batches).most_common(1)[0][0]
    widths = sorted(max(batch.width, model.shortest, 1) for batch in batches)
    own = (widths[0], widths[len(widths) // 2], widths[-1])
    # A batch that is quick can still take much memory, so none is larger than the run's own unless it takes little.
    most = max(rows * widths[-1], _SMALL_BATCH_BYTES / max(model.position_bytes, 1))
    return SweepRange(rows, own, widest=max(4 * widths[-1], 512), most_positions=most)


def _repeat(sweeps: Sequence[ShapeSweep], timer: BudgetTimer) -> None:
    """In shuffled rounds, so that a slow spell of the machine is not taken for a property of some shapes."""
    shuffler = random.Random(0)
    for _ in range(_MOST_ROUNDS):
        turns = [(sweep, batch) for sweep in sweeps for batch in sweep.runs]
        shuffler.shuffle(turns)
        for sweep, batch in sorted(turns, key=lambda turn: len(turn[0].runs[turn[1]]) > 1):
            if timer.left < _FITTING_SHARE * timer.budget:
                return
            sweep.repeat(batch)


def _sufficient(sweep: ShapeSweep, extent: SweepRange) -> bool:
    """The time of tiny batches is nearly all fixed cost, from which that of real ones cannot be told."""
    if len(sweep.runs) < _LEAST_SHAPES:
        return False
    return _FURTHEST * max(batch.padded_positions for batch in sweep.runs) >= extent.rows * extent.widths[1]


def _fit(
    sweep: ShapeSweep,
    terms: Sequence[str],
    own_rows: int,
    gradients: tuple[tuple[float, float, float], ...],
    less: Fit | None = None,
) -> Fit:
    """Noise only adds time, so each shape's best run gives the form, and the usual excess over the best the level."""
    batches, runs = list(sweep.runs), list(sweep.runs.values())
    sizes = sizes_of(batches)
    excess = [min(1.4, run / min(each)) for each in runs if len(each) > 2 for run in each[1:]]
    seconds = np.array([min(each) for each in runs]) * (statistics.fmean(excess) if excess else 1.0)
    known = less.seconds(sizes) if less else Fit({}, gradients=gradients).seconds(sizes)
    weights = np.where(sizes.rows == own_rows, 1.5, 1.0) * np.array([1.0 if len(each) > 1 else 0.6 for each in runs])
    weights *= (seconds / seconds.max()) ** 0.15  # Most of a pass's time goes on its larger batches.
    terms = [name for name in terms if _can_tell(name, sizes)]
    # The gradients' cost is known only roughly, so a batch in which they are large says little about the other terms.
    scale = seconds + 3 * (less or Fit({}, gradients=gradients)).gradient_seconds(sizes)
    coefficients, error = fit_terms(terms, sizes, seconds - known, scale, weights)
    setup = max(0.0, statistics.median([each[0] - min(each[1:]) for each in runs if len(each) > 1] or [0.0]))
    if len(batches) < ENOUGH_SHAPES:
        return Fit(coefficients, max(0.6, 3 * error), None, gradients, setup)
    rows, widths = sizes.rows.astype(int), sizes.width.astype(int)
    extremes = (rows.min(), rows.max(), widths.min(), widths.max(), (rows * widths).max())
    return Fit(coefficients, max(0.12, 2 * error), Reach(*map(int, extremes)), gradients, setup)


def _can_tell(term: str, sizes: Sizes) -> bool:
    """A term that grows faster than the batch would be fitted to noise on small batches, and blow up on real ones."""
    if term in ("pairs", "real_pairs"):
        return bool(sizes.width.max() >= 48)
    return term not in ("large", "unpacking") or bool((sizes.rows * sizes.width).max() >= 1024)


def _sum(rest: Fit, layers: Fit) -> Fit:
    coefficients = dict(rest.coefficients)
    for name, value in layers.coefficients.items():
        coefficients[name] = coefficients.get(name, 0.0) + value
    error = float(np.hypot(rest.error, layers.error))
    reach = None
    if rest.reach and layers.reach:
        # A recurrent layer's time is known to be linear in the width, so its fit carries further than the model's.
        reach = replace(rest.reach, most_steps=min(rest.reach.most_steps, 2 * layers.reach.most_steps))
    return Fit(coefficients, error, reach, layers.gradients, rest.setup)
