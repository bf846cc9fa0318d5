"""Trials: the whole model on the cell's own rows, before and after each of some changes, taking turns."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import nn

from ..analysis.leaks.matching import largest_gap
from ..analysis.whole_model import Prepare, WholeModel
from ..lengths.grouping import cheapest_groups, price_of
from ..rerun import precision
from ..rerun.draws import FixedDraws
from ..rerun.errors import CannotRerun
from ..results.batch import Batch
from ..results.change import Change
from ..results.trial import TimedChange
from ..results.variant import Variant
from ..support.guards import UserCodeError, user_code
from ..support.nesting import tensors_in
from ..unpadding.plan import UnpadPlan
from .budget import BudgetTimer, Progress
from .model_changes import ModelChanger, without_gradients
from .workload import resized

_FEWEST_BATCHES, _MOST_BATCHES = 3, 48
_ROUNDS_WANTED, _MOST_ROUNDS = 4, 12
_GOOD_ENOUGH = 0.02  # An error at which further rounds are not worth the wait.
# By the number of rounds, since a few can agree by chance; and for timing some batches in place of all.
_LEAST_ERROR = {1: 0.15, 2: 0.08, 3: 0.05}
_DRIFT, _SAMPLING = 0.03, 0.06
_CHECKED_ROWS, _CHECKED_WIDTH = 4, 32


@dataclass(frozen=True)
class TrialPlan:
    """What a child needs. ``batches`` has those of each change, and under the empty change the cell's own."""

    model: WholeModel
    batches: Mapping[Change, Sequence[Batch]]
    written: Variant | None
    unpadding: UnpadPlan | None
    batch_seconds: float  # What one of the cell's own took.


@dataclass
class _Arm:
    """One side of a trial. Each batch that is timed stands for ``weights`` times as much."""

    changer: ModelChanger
    threads: int
    batches: list[Batch]
    weights: list[float]
    rounds: list[list[float]] = field(default_factory=list)
    failure: str = ""

    def totals(self) -> list[float]:
        return [float(np.dot(times, self.weights)) for times in self.warm()]

    def warm(self) -> list[list[float]]:
        """The first round also sets up kernels for each shape."""
        return self.rounds[1:] if len(self.rounds) > 2 else self.rounds

    def seconds(self) -> float:
        warm = self.warm()
        return float(np.dot(np.median(warm, axis=0) if len(warm) > 2 else np.min(warm, axis=0), self.weights))


def run_trials(plan: TrialPlan, budget: float, progress: Progress = None) -> dict[Change, TimedChange | str]:
    """A change that failed has the reason. A few batches run on each side, however short the budget."""
    model, own = plan.model, plan.batches[Change()]
    rows = sum(len(batch.lengths) for batch in own)
    share = budget / (_ROUNDS_WANTED * len(plan.batches) * max(plan.batch_seconds, 1e-6) * len(own))
    arms = {change: _arm(plan, change, rows, share) for change in plan.batches}
    before, *others = arms.values()
    with BudgetTimer(budget, progress) as timer, model.rerunning() as prepare:
        for arm in arms.values():
            _time(arm, _small(arm.batches[0], model.shortest), prepare, timer, model.device)
        timer.restart()
        for done in range(1, _MOST_ROUNDS + 1):
            _round([arm for arm in arms.values() if not arm.failure], prepare, timer, model.device, done)
            if before.failure:
                raise CannotRerun(f"it refused the cell's own batches ({before.failure})")
            errors = [_scatter(before, arm) for arm in others if not arm.failure]
            if timer.spent / done > timer.left or max(errors, default=0) <= _GOOD_ENOUGH:
                break
        found: dict[Change, TimedChange | str] = {}
        for change, arm in list(arms.items())[1:]:
            sampled = len(before.batches) < len(set(own)) and change.rebatches
            doubt = _SAMPLING * math.sqrt(_FEWEST_BATCHES / len(before.batches)) * sampled
            found[change] = arm.failure or TimedChange(
                change,
                before.seconds(),
                arm.seconds(),
                math.hypot(max(_scatter(before, arm), _DRIFT), doubt),
                len(plan.batches[change]) / len(own) * rows / sum(len(one.lengths) for one in plan.batches[change]),
                *_check(plan, change, prepare, before.threads),
                contention=timer.contention,
            )
    return found


def _arm(plan: TrialPlan, change: Change, rows: int, share: float) -> _Arm:
    """Its batches are ranked by cost, and cut into runs of equal cost. The one nearest its run's mean is timed."""
    shortest, variant = plan.model.shortest, change.variant or plan.written
    every = [resized(batch, batch.width, shortest) for batch in plan.batches[change]]
    costs = np.array([_cost(batch, variant, plan.unpadding) for batch in every])
    order = np.argsort(costs, kind="stable")
    count = min(max(_FEWEST_BATCHES, round(share * len(every))), _MOST_BATCHES, len(set(every)))
    middles = (np.cumsum(costs[order]) - costs[order] / 2) / costs.sum()
    places = np.arange(len(every)) if count == len(every) else (count * middles).astype(int)
    runs = [order[places == place] for place in np.unique(places)]
    chosen = [run[np.argmin(np.abs(costs[run] - costs[run].mean()))] for run in runs]
    scale = rows / sum(len(batch.lengths) for batch in every)
    return _Arm(
        ModelChanger(change, plan.written, plan.unpadding, plan.model.names),
        change.threads or torch.get_num_threads(),
        [every[index] for index in chosen],
        [scale * costs[run].sum() / costs[index] for run, index in zip(runs, chosen, strict=True)],
    )


def _cost(batch: Batch, variant: Variant | None, unpadding: UnpadPlan | None) -> float:
    """A number that its time roughly follows."""
    if variant is Variant.UNPADDED and unpadding is not None:
        lengths = np.array(batch.lengths)
        return price_of(lengths, cheapest_groups(lengths, batch.width, unpadding.prices), unpadding.prices)
    padded = len(batch.lengths) * (batch.width + sum(batch.other_widths))
    return (padded + 3 * batch.real_positions) / 4 if variant and variant.skips_padding else padded


def _round(arms: list[_Arm], prepare: Prepare, timer: BudgetTimer, device: torch.device, number: int) -> None:
    """Every arm gets through its batches at the same pace, so that a slow spell of the machine hits all alike."""
    shuffler, turns = np.random.default_rng(number), []
    for arm in arms:
        arm.rounds.append([0.0] * len(arm.batches))
        order = shuffler.permutation(len(arm.batches)).tolist()
        turns += [((place + shuffler.random()) / len(order), index, arm) for place, index in enumerate(order)]
    for _, index, arm in sorted(turns, key=lambda turn: turn[0]):
        if not arm.failure:
            arm.rounds[-1][index] = _time(arm, arm.batches[index], prepare, timer, device)
        timer.report()


def _time(arm: _Arm, batch: Batch, prepare: Prepare, timer: BudgetTimer, device: torch.device) -> float:
    if torch.get_num_threads() != arm.threads:
        torch.set_num_threads(arm.threads)
    try:
        with user_code(only=RuntimeError):
            return timer.time(prepare(batch, partial(arm.changer, batch)), device)
    except UserCodeError as error:
        arm.failure = str(error)
        return math.nan


def _scatter(before: _Arm, after: _Arm) -> float:
    """Twice the standard error of the logarithm of their ratio, from round to round."""
    ratios = np.log(np.divide(before.totals(), after.totals())).tolist()
    error = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else 0.0
    return max(error, _LEAST_ERROR.get(len(ratios), 0.0))


def _small(batch: Batch, shortest: int) -> Batch:
    """Its shortest and its longest rows."""
    lengths = sorted(batch.lengths)
    few = (*lengths[: _CHECKED_ROWS - 1], lengths[-1]) if len(lengths) > _CHECKED_ROWS else tuple(lengths)
    return resized(Batch(few, batch.width), min(batch.width, _CHECKED_WIDTH), shortest)


def _check(plan: TrialPlan, change: Change, prepare: Prepare, threads: int) -> tuple[bool | None, bool]:
    """Whether the outputs agree, and whether rows mix. What other padding does is for the leak check to say."""
    batch, mixes, outputs = _small(plan.batches[Change()][0], plan.model.shortest), list[bool](), []

    def calmed(changer: ModelChanger, model: nn.Module) -> None:
        mixes.extend(part.training for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm))
        changer(batch, model.eval())
        without_gradients(model)

    packs = change.variant is Variant.ACCELERATED
    with suppress(UserCodeError), user_code(only=RuntimeError):
        for each in (Change(variant=Variant.PACKED if packs else change.variant), change):
            changer = ModelChanger(each, plan.written, plan.unpadding, plan.model.names)
            torch.set_num_threads(each.threads or threads)
            step = prepare(batch, partial(calmed, changer))
            with FixedDraws():  # type: ignore[no-untyped-call]
                outputs.append([one for one in tensors_in(step()) if one.numel()])
        coarse = any(one.dtype in precision.HALVES or not one.is_cpu for one in outputs[0])
        tolerance = precision.COARSE_TOLERANCE if coarse else precision.TOLERANCE
        gaps = [largest_gap(one, other) for one, other in zip(*outputs, strict=True)]
        return max(gaps) <= tolerance if gaps else None, any(mixes)
    return None, any(mixes)
