"""Predicted times from the calibration, held to what was measured on the cell's own batches so that they agree."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Literal

from ..lengths.batching import Epoch
from ..results.calibration import REST, Prediction
from ..results.change import Change
from ..results.result import Result
from ..results.variant import Variant
from .observed import ObservedBatches

GainBasis = Literal["measured", "predicted", "extrapolated", "upper bound", "unknown"]
_SHARE_ERROR = 0.4  # Relative, in the smaller of the recurrent layers' share of the time and the rest's.


@dataclass(frozen=True)
class Ratio:
    """The whole model's time afterwards over its time now; ``error`` is in natural logarithms."""

    value: float
    error: float
    basis: GainBasis


class Forecast:
    """A ``variant`` of None is the model as written. A result of None is unknown."""

    def __init__(self, result: Result, observed: ObservedBatches | None) -> None:
        self._result, self._own = result, observed.epoch if observed else None
        self.variants = result.calibration.variants if result.calibration else ()
        self._compared = {variant: ratio for variant in Variant if (ratio := self._compare(variant))}
        self._corrections: dict[Variant | None, float] = {
            variant: ratio.value * now.seconds / then.seconds
            for variant, ratio in self._compared.items()
            if (now := self._fitted(self._own, None)) and (then := self._fitted(self._own, variant))
        }

    def predict(self, epoch: Epoch, variant: Variant | None = None) -> Prediction | None:
        """The time of one pass."""
        time, factor = self._fitted(epoch, variant), self._corrections.get(variant, 1.0)
        if time and time.extrapolated and variant is Variant.UNPADDED and self._result.calibration:
            # A slow model's unpadded fit may rest on tiny batches. Skipping the padding never beats having none.
            factor = max(factor, self._result.calibration.seconds_without_padding(epoch) / time.seconds)
        return time and replace(time, seconds=factor * time.seconds, low=factor * time.low, high=factor * time.high)

    def ratio(self, now: Epoch, epoch: Epoch, variant: Variant | None) -> Ratio | None:
        """Of going from ``now``, as written, to ``epoch`` in ``variant``."""
        compared = self._compared.get(variant) if variant else None
        if compared and now is epoch is self._own:
            return compared
        before, after = self.predict(now), self.predict(epoch, variant)
        if before is None or after is None:
            return None
        if variant is None:
            error = self._drift(now, epoch, None)
        elif compared and self._own and variant in self._corrections:
            error = math.hypot(
                compared.error, self._drift(self._own, now, None), self._drift(self._own, epoch, variant)
            )
        else:
            error = math.hypot(_error(before.low, before.high), _error(after.low, after.high))
        basis: GainBasis = "extrapolated" if before.extrapolated or after.extrapolated else "predicted"
        return Ratio(after.seconds / before.seconds, error, basis)

    def _fitted(self, epoch: Epoch | None, variant: str | None) -> Prediction | None:
        return self._result.calibration.predict(epoch, variant) if self._result.calibration and epoch else None

    def _drift(self, first: Epoch, second: Epoch, variant: Variant | None) -> float:
        """The error of a ratio of two times from one fit, which cancels as far as the batches are alike."""
        one, other = self._fitted(first, variant), self._fitted(second, variant)
        if first is second or one is None or other is None:
            return 0.0
        apart = abs(math.log(one.seconds / other.seconds * second.real_positions / first.real_positions))
        apart += abs(math.log(first.lengths.mean / second.lengths.mean))
        return max(_error(one.low, one.high), _error(other.low, other.high)) * min(1.0, 0.2 + apart)

    def _compare(self, variant: Variant) -> Ratio | None:
        if tried := next((each for each in self._result.trials if each.change == Change(variant=variant)), None):
            return Ratio(tried.after / tried.before, tried.error, "measured")
        comparison = self._result.comparison
        if comparison is None or variant == comparison.written:
            return None
        variants = (str(comparison.written), variant)
        if (
            not set(variants) <= comparison.seconds.keys()
            or (rest := self._rest(comparison.seconds[variants[0]])) is None
        ):
            return None
        change = comparison.seconds[variant] / comparison.seconds[variants[0]]
        value = rest + (1 - rest) * change
        spread = math.hypot(*(_error(*comparison.spread.get(each, (1, 1))) for each in variants))
        error = math.hypot(spread * (1 - rest) * change, _SHARE_ERROR * min(rest, 1 - rest) * (1 - change)) / value
        basis: GainBasis = "extrapolated" if set(variants) & set(comparison.extrapolated) else "measured"
        return Ratio(value, error, basis)

    def _rest(self, layer_seconds: float) -> float | None:
        """The share of the model's time that is not in its recurrent layers.

        Each of three estimates can be far off, so the middle one is taken. The cell's time holds one-off set-up, the
        fit is a difference of two noisy times, and the other layers' times miss the work between them.
        """
        result, timing = self._result, self._result.timing
        if result.comparison and Variant.UNPADDED in result.comparison.seconds:  # That timed the whole model.
            return 0.0
        if timing.outside is None or (model := timing.wall - timing.outside) <= 0:
            return None
        left_over = max(0.0, 1 - layer_seconds / model)
        whole, rest = self._fitted(self._own, None), self._fitted(self._own, REST)
        if whole is None or rest is None:
            return left_over
        forward = sum(layer.seconds or 0 for layer in result.layers if layer.parameters and not layer.recurrent)
        others = forward * (3 if result.training else 1) / model
        return min(1.0, statistics.median([left_over, rest.seconds / whole.seconds, others]))


def _error(low: float, high: float) -> float:
    return math.log(high / low) / 2 if low > 0 else 10.0
