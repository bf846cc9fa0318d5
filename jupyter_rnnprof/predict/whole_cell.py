"""What a change would do to the whole cell: its time, its FLOPs and its waste.

A gain is for the cell without the profiler, so the times of two profiles can differ by less. The time outside the model
is held as it is, but for the part that goes by the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..results.batch import Batch
from ..results.change import Change
from ..results.cost import Cost, total_cost
from ..results.result import Result
from ..results.timing import Timing
from ..results.variant import Variant
from .epoch_cost import formulas_of, merged
from .forecast import Forecast, GainBasis, Ratio
from .observed import ObservedBatches, observed_of
from .rebatching import trimmed
from .what_if import cost_on

_MOST_MISFIT = 0.03  # Of the formulas on the cell's own batches, against what was counted.
_UNTIMED_WORK, _MOST_OURS = 1.4, 0.75
_STEP_SECONDS = 3e-4  # About what a DataLoader, a loss and zero_grad take for a batch of any size.


def unwatched(timing: Timing) -> Timing:
    """An estimate of the times without the profiler, whose work on each call outside the model is too brief to time.

    That work was found to be in proportion to the bookkeeping that is timed. The optimiser runs unwatched.
    """
    watched = max(0.0, (timing.outside or 0) - timing.optimizer)
    ours = min(_UNTIMED_WORK * timing.profiler, _MOST_OURS * watched)
    return replace(timing, wall=timing.wall - ours, loading=timing.loading * (1 - ours / watched)) if ours else timing


@dataclass(frozen=True)
class Gain:
    """The cell's time now over its time afterwards."""

    value: float
    interval: tuple[float, float]
    basis: GainBasis


class WholeCell:
    """``now`` has the cell's own batches, or others that stand in for them. A result of None is unknown."""

    def __init__(self, result: Result, now: ObservedBatches | None, forecast: Forecast) -> None:
        self._result, self._now, self._forecast = result, now, forecast
        self._parts, self._is_own = merged(formulas_of(result)), now is None or bool(now.batches)

    def work(self, change: Change, after: ObservedBatches | None) -> tuple[float | None, float | None]:
        """Its FLOPs now over those afterwards, and the forward waste that would remain."""
        if not (change.rebatches or change.variant) and self._is_own:
            return None if change.frozen else 1.0, self._result.forward.waste
        before, then = self._cost_now, self._cost(after, change.variant, change.batching is not None)
        if before is None or then is None:
            return None, None
        (old, old_backward), (new, new_backward) = before, then
        fewer = (old.macs + old_backward) / (new.macs + new_backward) if new.macs and not change.frozen else None
        return fewer, new.waste

    def gain(self, change: Change, after: ObservedBatches | None) -> Gain | None:
        """From a trial of the change if there was one, and else from the forecast."""
        tried = next((each for each in self._result.trials if each.change == change and self._is_own), None)
        if tried is not None:
            return self._of_cell(Ratio(tried.after / tried.before, tried.error, "measured"), change, tried.batches)
        if self._now is None or after is None or not change.is_about_padding:
            return None
        ratio = self._forecast.ratio(self._now.epoch, after.epoch, change.variant)
        if ratio is None:
            return None
        scale = self._scale(after)
        value = ratio.value * scale * self._for_other_sequences(after)
        batches = scale * after.epoch.batch_count / self._now.epoch.batch_count
        return self._of_cell(Ratio(value, ratio.error, ratio.basis), change, batches)

    def _of_cell(self, ratio: Ratio, change: Change, batches: float) -> Gain | None:
        seen, other = self._result.timing, self._result.other_phase
        if seen.outside is None or not seen.wall:
            return None
        # Validation keeps its batches, and was no part of a trial.
        stays = (other.seconds or 0) if other and (change.rebatches or change.frozen) else 0

        def gain(timing: Timing, side: int) -> float:
            outside = timing.outside or 0
            # The optimiser and the loop's own Python go by the batch, and loading by the row. The rest may do either.
            by_batch = min(outside, timing.optimizer + _STEP_SECONDS * len(self._result.steps))
            kept = min(timing.wall, outside + stays)
            unsure = max(0.0, outside - by_batch - timing.loading) * (1 - batches) / 2
            model = (timing.wall - kept) * ratio.value * math.exp(side * ratio.error)
            return timing.wall / (kept - by_batch * (1 - batches) - unsure + side * abs(unsure) + model)

        low, high = (gain(timing, side) for timing, side in ((seen, 1), (unwatched(seen), -1)))
        value = gain(unwatched(seen), 0)
        return Gain(value, (min(low, gain(unwatched(seen), 1)), max(high, value)), ratio.basis)

    def _scale(self, after: ObservedBatches) -> float:
        assert self._now is not None
        return self._now.epoch.lengths.count / after.epoch.lengths.count

    def _for_other_sequences(self, after: ObservedBatches) -> float:
        """The forecast takes a second sequence to follow the first, so that bucketing would trim both alike.

        The time that it saves is scaled to the FLOPs that are really saved.
        """
        now, scale = self._now, self._scale(after)
        if len(self._result.sequence_ratios) == 1 or now is None or after is now or not after.batches:
            return 1.0

        def saved(before: Sequence[Batch], then: Sequence[Batch]) -> float:
            old, new = (
                cost_on(self._result, self._parts, epoch, None, batches).cost(self._parts)
                for epoch, batches in ((now.epoch, before), (after.epoch, then))
            )
            return 1 - scale * new.macs / old.macs if old and new and old.macs else 0.0

        time, assumed = self._forecast.ratio(now.epoch, after.epoch, None), saved((), ())
        if time is None or assumed <= 0:
            return 1.0
        share = min(1.0, max(0.0, (1 - scale * time.value) / assumed))
        return (1 - share * saved(now.batches, after.batches)) / (1 - share * assumed)

    @cached_property
    def _cost_now(self) -> tuple[Cost, int] | None:
        """Unknown if the formulas do not give the cell's own count, as when a step has several unlike batches."""
        found, counted = self._cost(self._now, None, False), self._result.forward.macs
        checkable = found is not None and self._is_own and not self._result.unpadded
        return None if found and checkable and abs(found[0].macs - counted) > _MOST_MISFIT * counted else found

    def _cost(self, main: ObservedBatches | None, variant: Variant | None, trims: bool) -> tuple[Cost, int] | None:
        """Forward, and the backward MACs."""
        if main is None:
            return None
        result, scale = self._result, self._scale(main)
        work = cost_on(result, self._parts, main.epoch, variant, main.batches)
        forward, backward = work.cost(self._parts), work.cost(self._parts, backward=True)
        other = self._other_phase(variant, trims) if self._is_own else (Cost(0, 0), 0)
        if forward is None or other is None:
            return None
        return total_cost([_times(forward, scale), other[0]]), round(
            scale * (backward.macs if backward else 0)
        ) + other[1]

    def _other_phase(self, variant: Variant | None, trims: bool) -> tuple[Cost, int] | None:
        """It is not regrouped, but it shares the model, and the code that pads a batch."""
        phase = self._result.other_phase
        if phase is None:
            return Cost(0, 0), 0
        if variant is None and not trims:
            return phase.forward, phase.backward.macs
        steps = set(phase.steps)
        own = [batch for batch in self._result.batches if batch.step in steps]
        before, after = self._forward(own, None), self._forward(trimmed(own) if trims else own, variant)
        if before is None or after is None or not before.macs:
            return None
        share = after.macs / before.macs
        return Cost(round(share * phase.forward.macs), phase.forward.useful_macs), round(share * phase.backward.macs)

    def _forward(self, batches: Sequence[Batch], variant: Variant | None) -> Cost | None:
        if (found := observed_of(batches, None)) is None:
            return None
        return cost_on(self._result, self._parts, found.epoch, variant, found.batches).cost(self._parts)


def _times(cost: Cost, scale: float) -> Cost:
    return Cost(round(scale * cost.macs), None if cost.useful_macs is None else round(scale * cost.useful_macs))
