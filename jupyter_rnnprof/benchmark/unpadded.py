"""The whole model under ``unpad``: whether that would be exact, and its time beside the padded model's."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ..analysis.whole_model import WholeModel
from ..capture.naming.layers import LayerNames
from ..results.batch import Batch
from ..results.calibration import Fit
from ..results.comparison import Comparison
from ..results.unpadding import Unpadding
from ..results.variant import Variant
from ..support.formatting import percent, ratio
from ..unpadding.plan import UnpadPlan
from ..unpadding.trying import plan_for, unpadding_by
from . import scheduler, sentences
from .budget import BudgetTimer, Progress
from .calibrate import calibrate_changed
from .model_workload import ModelWorkload

_FEWEST_ROWS = 4
_BATCH_SHARE = 0.15  # Of the budget, for one run of a padded batch.
_THINNING_DOUBT = 1.2


def check_unpadding(model: WholeModel, *, progress: Progress = None) -> tuple[UnpadPlan, Unpadding] | str:
    """The plan that ``unpad`` would follow, and what predictions need of it; or why it would run as before."""
    if (only := model.only_call()) is None:
        return "the cell calls several models, or its layers one by one"
    runner, arguments, names = only
    plan = plan_for(runner.model, arguments, runner.sample.positional, runner.sample.modes)
    if isinstance(plan, str):
        return plan
    return plan, Unpadding(plan.prices, tuple(_layers_in(runner.model, plan, names)))


def _layers_in(model: nn.Module, plan: UnpadPlan, names: LayerNames) -> list[str]:
    layers = (names.known(part) for path in plan.position_wise for part in model.get_submodule(path).modules())
    return [layer.name for layer in layers if layer is not None]


def calibrate_unpadded(
    model: WholeModel, plan: UnpadPlan, batches: Sequence[Batch], budget: float, progress: Progress = None
) -> Fit | None:
    return calibrate_changed(model, unpadding_by(plan), batches, budget, progress)


def compare_unpadded(
    model: WholeModel,
    plan: UnpadPlan,
    batches: Sequence[Batch],
    padded: Variant,
    seen: Comparison,
    batch_seconds: float,
    budget: float,
    progress: Progress = None,
) -> Comparison:
    """``seen`` has what the run itself tells: the variant written, and the MACs of the ``padded`` one and of this.

    ``batch_seconds`` is what one of its padded batches takes. If that is too much for the budget, fewer rows are timed.
    """
    share = min(1.0, _BATCH_SHARE * budget / max(batch_seconds, 1e-9))
    weights = Counter[Batch]()
    for batch in batches:
        fewer = _thinned(batch, share, model.shortest)
        weights[fewer] += len(batch.lengths) / len(fewer.lengths)  # type: ignore[assignment]
    rows, kept = (max(len(batch.lengths) for batch in each) for each in (batches, weights))
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        timer.restart()
        changes: list[Callable[[nn.Module], None] | None] = [None, unpadding_by(plan)]
        tasks = [
            scheduler.Task(ModelWorkload(prepare, model.device, model.shortest, timer, None, change), weights)
            for change in changes
        ]
        scheduler.climb(tasks, timer, 2 * len(tasks))
        scheduler.run(tasks, timer)
    estimates = [estimate for task in tasks if (estimate := task.estimate())]
    if len(estimates) < len(tasks):
        failure = next((f"could not be run ({task.failure})" for task in tasks if task.failure), None)
        reason = failure or f"could not be timed in {budget:g} s: raise that with compare(budget=...)"
        return Comparison(f"The model {reason}.", written=seen.written)
    doubt = _THINNING_DOUBT if kept < rows else 1.0
    before, after = (
        sentences.VariantTime((replace(each, low=each.low / doubt, high=each.high * doubt),)) for each in estimates
    )
    totals = {padded: before, Variant.UNPADDED: after}
    winner = Variant.UNPADDED if after.high < before.low else padded if before.high < after.low else None
    notes = [
        *sentences.caveats(totals),
        *[f"Timed on {kept} of each batch's {rows} rows, and scaled up. Whole batches usually gain more."]
        * (kept < rows),
        *[f"It skips only part of its padding, because {plan.why_whole}."] * bool(plan.why_whole),
    ]
    extrapolated = tuple(variant.value for variant, total in totals.items() if total.extrapolated or kept < rows)
    return replace(
        seen,
        verdict=_sentence(before.seconds / after.seconds, winner, seen, bool(extrapolated)),
        seconds={variant.value: total.seconds for variant, total in totals.items()},
        spread={variant.value: (total.low, total.high) for variant, total in totals.items()},
        real_steps=sum(batch.real_positions for batch in batches),
        winner=winner and winner.value,
        output_difference=0.0,
        notes=tuple(notes),
        backward=model.training,
        extrapolated=extrapolated,
        method=sentences.method("The whole model", totals, len(batches), model.training),
    )


def _thinned(batch: Batch, share: float, shortest: int) -> Batch:
    """Evenly spread over its rows by length, at the same width."""
    lengths = sorted(max(shortest, length) for length in batch.lengths)
    count = min(len(lengths), max(_FEWEST_ROWS, round(share * len(lengths))))
    places = ((np.arange(count) + 0.5) * len(lengths) / count).astype(int)
    return Batch(tuple(lengths[place] for place in places), max(batch.width, *lengths))


def _sentence(gain: float, winner: Variant | None, seen: Comparison, extrapolated: bool) -> str:
    saved = None if seen.flop_ratio is None else 1 - 1 / seen.flop_ratio
    about = "about " * extrapolated
    if winner is Variant.UNPADDED:
        because = f", because it skips {percent(saved)} of the FLOPs" if saved else ""
        return f"rp.unpad is {about}{ratio(gain)} faster here{because}, with the same results."
    if winner is not None:
        return f"rp.unpad is {about}{ratio(1 / gain)} slower here: its extra calls cost more than the padding does."
    if saved is not None and saved < 0.05:
        return "rp.unpad makes no clear difference here: the padding costs less than the calls that would skip it."
    return "rp.unpad makes no clear difference here, as far as this budget can tell."
