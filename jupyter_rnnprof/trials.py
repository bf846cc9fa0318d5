"""A session's trials: the one that its user asks for, and those of changes whose gain nothing else can tell."""

import os
from dataclasses import replace
from functools import partial, reduce
from operator import or_

import psutil

from .advice import snippets
from .advice.option import is_clear
from .advice.other_waste import LITTLE_WASTE, mostly_generates
from .advice.verdict import verdict
from .analysis.whole_model import WholeModel
from .benchmark.budget import Progress
from .benchmark.trial import TrialPlan, run_trials
from .predict.observed import ObservedBatches, observed_in, observed_of, written_variant
from .predict.rebatching import rebatched
from .rerun.child import Child
from .results.change import Change
from .results.result import Result
from .results.trial import TimedChange
from .results.variant import Variant
from .unpadding.plan import UnpadPlan

_LARGER = (4, 16)  # Times the batch size.
_MOST_ROWS = 512
_BOUND_BY_LAUNCHES = 1.5  # A larger batch changes training, so there it has to gain this much.
_FEWEST_RUNS = 6  # Of a batch, on each side.


class TrialRunner:
    """Its methods may raise ``CannotRerun``."""

    def __init__(self, model: WholeModel, child: Child, unpadding: UnpadPlan | None) -> None:
        self._model, self._child, self._unpadding = model, child, unpadding

    def run(
        self, result: Result, changes: list[Change], budget: float, progress: Progress
    ) -> dict[Change, TimedChange | str]:
        """A change that failed has the reason."""
        now = self._batches(result)
        batches = {change: rebatched(now, change).batches for change in (Change(), *changes)}
        plan = TrialPlan(self._model, batches, written_variant(result), self._unpadding, _batch_seconds(result, now))
        return self._child.run(partial(run_trials, plan, budget), progress, budget)

    def explore(self, result: Result, budget: float, progress: Progress) -> Result:
        """With the trials of what else might help, and of all that does together with the plan."""
        advised = verdict(result).advised
        # Recurrent layers alone tell its gain only roughly, since the little that is left then counts for much.
        if advised and advised.change.variant is Variant.ACCELERATED and self._affordable(result, budget) >= 2:
            found = self.run(result, [Change(variant=Variant.ACCELERATED)], budget, progress).values()
            result = with_trials(result, [each for each in found if isinstance(each, TimedChange)])
            advised = verdict(result).advised
        plan = advised.change if advised else Change()
        if plan.fused_cells:  # What else would help depends on the rewritten model, which cannot be run.
            return result
        if not (changes := self._candidates(result, plan, budget)):
            return result
        result = with_trials(result, _worth_keeping(result, self.run(result, changes, budget, progress)))
        helpful = [one for one in verdict(result).options if one.change in changes and is_clear(one)]
        best_last = [plan, *(option.change for option in sorted(helpful, key=lambda option: option.gain or 0))]
        if (together := reduce(or_, best_last)) not in best_last:
            result = with_trials(result, _worth_keeping(result, self.run(result, [together], budget / 2, None)))
        return result

    def _batches(self, result: Result) -> ObservedBatches:
        found = observed_in(result) or observed_of(self._model.batches, result.loop.dataset_rows)
        assert found is not None
        return found

    def _affordable(self, result: Result, budget: float) -> float:
        """How many times over the budget holds a trial."""
        return budget / (_FEWEST_RUNS * _batch_seconds(result, self._batches(result)))

    def _candidates(self, result: Result, plan: Change, budget: float) -> list[Change]:
        """Unused gradients are always tried. The rest wait until padding is out of the way, and for a quick model."""
        now = self._batches(result)
        if mostly_generates(result):
            return []
        changes = [Change(no_grad=True)] * self._model.keeps_unused_graph
        changes += [Change(frozen=result.loop.unstepped)] if result.loop.unstepped else []
        affordable = self._affordable(result, budget)
        if (plan == Change() or now.epoch.padding_share <= LITTLE_WASTE) and affordable >= 2:
            size = now.setting.batch_size
            sizes = {min(times * size, now.dataset.count, _MOST_ROWS) for times in _LARGER if times <= affordable}
            can_grow = now.setting.max_tokens is None and not result.is_jagged
            changes += [Change(batch_size=each) for each in sorted(sizes) if each >= 2 * size and can_grow]
            changes += [Change(threads=each) for each in _thread_counts(result)]
        return [change for change in changes if snippets.code_for(result, now.setting, change) is not None]


def with_trials(result: Result, trials: list[TimedChange]) -> Result:
    """A later trial of a change takes the place of an earlier one."""
    return replace(result, trials=tuple({each.change: each for each in (*result.trials, *trials)}.values()))


def _worth_keeping(result: Result, found: dict[Change, TimedChange | str]) -> list[TimedChange]:
    """Those that are not plainly slower, and of batch sizes only the least that gives nearly all of the gain."""
    trials = [each for each in found.values() if isinstance(each, TimedChange) and each.after < 1.1 * each.before]
    larger = [each for each in trials if each.change == Change(batch_size=each.change.batch_size)]
    least = min((each.after for each in larger), default=0)
    enough = [
        each
        for each in larger
        if each.after <= 1.15 * least and (each.before >= _BOUND_BY_LAUNCHES * each.after or not result.training)
    ]
    return [each for each in trials if each not in larger or each in enough[:1]]


def _batch_seconds(result: Result, now: ObservedBatches) -> float:
    timing, other = result.timing, result.other_phase
    return max(1e-6, (timing.wall - (timing.outside or 0) - ((other and other.seconds) or 0)) / len(now.batches))


def _thread_counts(result: Result) -> list[int]:
    """None for a rank, which shares the cores with others."""
    if result.environment.device != "cpu" or result.ranks is not None:
        return []
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores, now = min(allowed, psutil.cpu_count(logical=False) or allowed), result.environment.threads
    return sorted({1, max(1, now // 2), cores} - {now})
