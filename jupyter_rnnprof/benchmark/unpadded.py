"""The whole model under ``unpad``: whether that would be exact, and its time beside the padded model's."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from ..analysis.whole_model import WholeModel
from ..capture.naming.layers import LayerNames
from ..lengths.grouping import RowGroup, cheapest_groups, price_of
from ..results.batch import Batch
from ..results.calibration import Fit
from ..results.comparison import Comparison
from ..results.unpadding import GroupPrices, Unpadding
from ..results.variant import Variant
from ..support.formatting import percent, ratio
from ..support.guards import UserCodeError
from ..unpadding.plan import UnpadPlan
from ..unpadding.trying import plan_for, unpadding_by
from . import sentences
from .budget import BudgetTimer, Progress, median_interval
from .calibrate import calibrate_changed
from .model_workload import ModelWorkload
from .scheduler import Estimate

_FEWEST_ROWS = 4
_RUNS_A_BATCH = 8  # Of both variants together, before the budget goes on a further batch.
_MOST_RUNS, _MOST_BATCHES, _MOST_PRICED = 15, 6, 256
_DOUBT_OF_FEWER_ROWS, _DOUBT_OF_OTHER_BATCHES = 1.1, 1.04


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

    ``batch_seconds`` is what one of its padded batches takes. Each variant runs at least once, whatever the budget, and
    never on a narrower batch: on a few positions, a large model's time is all that of reading its weights.
    """
    batches = [batch for batch in batches if batch.real_positions]
    chosen = _typical(batches, round(budget / (_RUNS_A_BATCH * max(batch_seconds, 1e-9))))
    timed = [_thinned(batch, budget / max(batch_seconds, budget), model.shortest) for batch in chosen]
    changes = {padded: None, Variant.UNPADDED: unpadding_by(plan)}
    runs = {variant: [list[float]() for _ in timed] for variant in changes}
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        timer.restart()
        for turn, index in itertools.product(range(_MOST_RUNS), range(len(timed))):
            if turn and sum(min(each[index]) for each in runs.values()) > timer.left:
                break
            for variant in list(changes)[:: 1 if turn % 2 else -1]:
                workload = ModelWorkload(prepare, model.device, model.shortest, timer, None, changes[variant])
                try:
                    runs[variant][index].append(workload.time(timed[index]).seconds)
                except UserCodeError as error:
                    return Comparison(f"The model could not be run {variant} ({error}).", written=seen.written)
                timer.report()
    rows, kept = (max(len(batch.lengths) for batch in each) for each in (chosen, timed))
    totals = {
        variant: _total(each, timed, batches, partial(_price, plan.prices, variant), thinned=kept < rows)
        for variant, each in runs.items()
    }
    if seen.written == padded and len(runs[padded][0]) == 1:
        # A lone run also grows the heap, which the run's own steps did only once.
        totals[padded] = _at_most(totals[padded], batch_seconds * len(batches))
    before, after = totals.values()
    winner = Variant.UNPADDED if after.high < before.low else padded if before.high < after.low else None
    facts = {
        f"Timed on {kept} of a batch's {rows} rows, and scaled up. A larger budget times it in full.": kept < rows,
        f"It skips only part of its padding, because {plan.why_whole}.": plan.why_whole,
    }
    return replace(
        seen,
        verdict=_sentence(before.seconds / after.seconds, winner, seen, kept < rows),
        seconds={variant.value: total.seconds for variant, total in totals.items()},
        spread={variant.value: (total.low, total.high) for variant, total in totals.items()},
        real_steps=sum(batch.real_positions for batch in batches),
        winner=winner and winner.value,
        output_difference=0.0,
        notes=tuple(note for note, holds in facts.items() if holds),
        backward=model.training,
        contention=timer.contention,
        extrapolated=tuple(variant.value for variant in totals if kept < rows),
        method=sentences.method("The whole model", totals, len(batches), model.training),
    )


def _typical(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Evenly spread over them by size."""
    ordered = sorted(set(batches), key=lambda batch: (batch.padded_positions, batch.real_positions))
    return [ordered[place] for place in _spread(len(ordered), min(max(1, count), _MOST_BATCHES))]


def _spread(among: int, count: int) -> list[int]:
    count = min(among, count)
    return [int((place + 0.5) * among / count) for place in range(count)]


def _price(prices: GroupPrices, variant: Variant, batch: Batch) -> float:
    lengths, whole = np.maximum(batch.lengths, 1), RowGroup(np.arange(len(batch.lengths)), batch.width, False)
    groups = cheapest_groups(lengths, batch.width, prices) if variant is Variant.UNPADDED else [whole]
    return price_of(lengths, groups, prices)


def _total(
    runs: list[list[float]], timed: list[Batch], every: Sequence[Batch], price: Callable[[Batch], float], thinned: bool
) -> sentences.VariantTime:
    """The time of the batches that were timed, scaled by what ``unpad`` expects each batch to cost."""
    sample = every[:: len(every) // _MOST_PRICED + 1]
    scale = statistics.fmean(map(price, sample)) * len(every) / sum(map(price, timed))
    warm = [each[1:] if len(each) > 2 else [min(each)] for each in runs]
    seconds, low, high = (scale * sum(column) for column in zip(*map(median_interval, warm), strict=True))
    doubt = _DOUBT_OF_FEWER_ROWS if thinned else _DOUBT_OF_OTHER_BATCHES if len(set(every)) > len(timed) else 1.0
    estimate = Estimate(seconds, low / doubt, high * doubt, 0.0, 0.0, len(timed), min(map(len, runs)), False, None)
    return sentences.VariantTime((estimate,))


def _at_most(total: sentences.VariantTime, seconds: float) -> sentences.VariantTime:
    (part,), share = total.parts, min(1.0, seconds / total.seconds)
    return sentences.VariantTime((replace(part, seconds=share * part.seconds, low=share * part.low),))


def _thinned(batch: Batch, share: float, shortest: int) -> Batch:
    """Evenly spread over its rows by length, at the same width."""
    lengths = sorted(max(shortest, length) for length in batch.lengths)
    places = _spread(len(lengths), max(_FEWEST_ROWS, round(share * len(lengths))))
    # The longest row stays, since it sets the width to which a batch can be trimmed.
    return Batch((*(lengths[place] for place in places[:-1]), lengths[-1]), max(batch.width, *lengths))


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
