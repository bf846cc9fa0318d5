"""A short timing of the whole model on batches of many shapes, from which any pass's time is predicted.

The model is timed as it is written. Its time in another way is the rest of the model, which is what remains after the
recurrent layers' own time is taken away, plus those layers timed in that way.
"""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..analysis.whole_model import WholeModel
from ..capture.ledger.recurrent_calls import RecurrentLayer
from ..results.batch import Batch
from ..results.calibration import REST, WRITTEN, Calibration, Fit, Reach, Sizes
from .budget import Progress, Stopwatch
from .layer_workload import WAYS
from .model_workload import LayersSubject, ModelSubject, place
from .packed_backward import GradientCost
from .shape_sweep import ENOUGH_SHAPES, Ground, Survey
from .time_fit import fit_terms, sizes_of

_MODEL_SHARE = 0.55  # Of the budget, when there are recurrent layers to time as well.
_FITTING_SHARE = 0.04
_LEAST_SHAPES = 4
_FURTHEST = 100  # The most steps in the run's own batches, over those of the largest batch timed.
_MOST_ROUNDS = 8
_DENSE_TERMS = ("padded", "call", "width", "few_rows", "large")
_PACKED_TERMS = ("real", "call", "longest", "span", "ragged_steps", "ragged_real", "even_real", "unpacking")
_OTHER_TERMS = ("pairs", "rows", "real", "span")


def calibrate(
    model: WholeModel,
    layers: Sequence[RecurrentLayer],
    batches: Sequence[Batch],
    budget: float = 3.0,
    progress: Progress = None,
) -> Calibration | None:
    """None on the meta device. If too little could be timed, it predicts nothing, and its notes say why."""
    watch = Stopwatch(budget, progress)
    # With no lengths known, the model can still be timed, around a usual batch size.
    batches = [batch for batch in batches if batch.real_steps] or [Batch((model.longest,) * 32, model.longest)]
    calibration = None if model.device.type == "meta" else _calibrate(model, layers, batches, watch)
    watch.finish()
    return calibration


def _calibrate(
    model: WholeModel, layers: Sequence[RecurrentLayer], batches: Sequence[Batch], watch: Stopwatch
) -> Calibration:
    ground, gradient_cost = _ground(model, batches), GradientCost(watch)
    with model.replaying() as prepare:
        watch.restart()
        written, placed = place(layers, batches, model.training)
        subjects = {way: LayersSubject(placed, way, watch, gradient_cost) for way in WAYS if placed}
        curve, subjects = _usable(subjects, written, batches)
        subject = ModelSubject(prepare, model.device, model.shortest, watch, subjects.get(written or ""))
        whole = Survey(subject, ground, watch)
        seconds = watch.left - _FITTING_SHARE * watch.budget
        whole.explore(seconds * (_MODEL_SHARE if subjects else 1), at_most=seconds)
        surveys = {way: Survey(subject, ground, watch, 2 if way == "dense" else 4) for way, subject in subjects.items()}
        owed = 1.5 * sum(min(runs) for runs in whole.runs.values())
        each = (watch.left - owed - _FITTING_SHARE * watch.budget) / max(1, len(surveys))
        for survey in surveys.values():
            survey.explore(each, at_most=each)
        _repeat([whole, *surveys.values()], watch)

    if not _sufficient(whole, ground):
        cause = f"It refused other batches ({whole.refusal})" if whole.refusal else "It is too slow for the budget"
        note = f"{cause}: only {len(whole.runs)} small batches could be timed in {watch.budget:g} s."
        return Calibration(written, notes=(note,))
    curves = {way: curve if way == "packed" else () for way in WAYS}
    packed = any(layer.written != "dense" for layer in layers)
    terms = (*_DENSE_TERMS, *(_PACKED_TERMS if packed else ()), *_OTHER_TERMS)
    fits = {WRITTEN: _fit(whole, tuple(dict.fromkeys(terms)), ground.rows, curves.get(written or "", ()))}
    alone = {
        way: _fit(survey, _DENSE_TERMS if way == "dense" else (*_PACKED_TERMS, "padded"), ground.rows, curves[way])
        for way, survey in surveys.items()
        if _sufficient(survey, ground)
    }
    if written in alone:
        rest = _fit(whole, (*_DENSE_TERMS, *_OTHER_TERMS), ground.rows, (), less=alone[written])
        fits[REST] = rest
        fits |= {way: _sum(rest, fit) for way, fit in alone.items() if way != written}
    notes = [f"The model refused some batches ({whole.refusal})."] if whole.refusal else []
    if surveys.keys() - {written, *fits}:
        notes.append(f"A budget of {watch.budget:g} s was too short to time the recurrent layers in each way.")
    return Calibration(written, fits, tuple(notes))


def _usable(
    subjects: dict[str, LayersSubject], written: str | None, batches: Sequence[Batch]
) -> tuple[tuple[tuple[float, float, float], ...], dict[str, LayersSubject]]:
    """The packed way's gradient curve, and the ways that are worth timing."""
    if not subjects:
        return (), {}
    try:
        faster = written == "accelerated" or subjects["accelerated"].accelerates(_nonempty(batches[:16]))
        return subjects["packed"].gradient_curve(), {way: subjects[way] for way in WAYS[: 2 + faster]}
    except Exception:  # The layers do not run on their own, but the model may.
        return (), {}


def _nonempty(batches: Sequence[Batch]) -> list[Batch]:
    return [Batch(tuple(max(1, length) for length in batch.lengths), max(1, batch.width)) for batch in batches]


def _ground(model: WholeModel, batches: Sequence[Batch]) -> Ground:
    rows = Counter(len(batch.lengths) for batch in batches).most_common(1)[0][0]
    widths = sorted(max(batch.width, model.shortest, 1) for batch in batches)
    own = (widths[0], widths[len(widths) // 2], widths[-1])
    if model.device.type == "cpu":
        return Ground(rows, own, widest=max(4 * widths[-1], 512), most_steps=np.inf)
    # On a GPU, a position past the end of an embedding is an assertion that ends the whole process's use of CUDA, and
    # a batch that is quick can still be too large for the memory.
    return Ground(rows, own, max(model.longest, widths[-1]), most_steps=4 * rows * widths[-1])


def _repeat(surveys: Sequence[Survey], watch: Stopwatch) -> None:
    """In shuffled rounds, so that a slow spell of the machine is not taken for a property of some shapes."""
    shuffler = random.Random(0)
    for _ in range(_MOST_ROUNDS):
        turns = [(survey, batch) for survey in surveys for batch in survey.runs]
        shuffler.shuffle(turns)
        for survey, batch in sorted(turns, key=lambda turn: len(turn[0].runs[turn[1]]) > 1):
            if watch.left < _FITTING_SHARE * watch.budget:
                return
            survey.repeat(batch)


def _sufficient(survey: Survey, ground: Ground) -> bool:
    """The time of tiny batches is nearly all fixed cost, from which that of real ones cannot be told."""
    if len(survey.runs) < _LEAST_SHAPES:
        return False
    return _FURTHEST * max(batch.padded_steps for batch in survey.runs) >= ground.rows * ground.widths[1]


def _fit(
    survey: Survey,
    terms: Sequence[str],
    own_rows: int,
    gradients: tuple[tuple[float, float, float], ...],
    less: Fit | None = None,
) -> Fit:
    """Noise only adds time, so each shape's best run gives the form, and the usual excess over the best the level."""
    batches, runs = list(survey.runs), list(survey.runs.values())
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
    if term == "pairs":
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
