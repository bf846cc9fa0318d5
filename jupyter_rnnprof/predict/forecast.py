"""Predicted times from the calibration, held to the comparison on the cell's own batches so that the two agree."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Literal

from ..lengths.batching import Epoch
from ..results.calibration import REST, Prediction
from ..results.result import Record
from .observed import WAYS, Seen

Basis = Literal["measured", "predicted", "extrapolated", "upper bound", "unknown"]
_SHARE_ERROR = 0.4  # Relative, in the smaller of the recurrent layers' share of the time and the rest's.


@dataclass(frozen=True)
class Ratio:
    """The whole model's time afterwards over its time now; ``error`` is in natural logarithms."""

    value: float
    error: float
    basis: Basis


class Forecast:
    """A ``way`` of None is the model as written. A result of None is unknown."""

    def __init__(self, record: Record, seen: Seen | None) -> None:
        self._record, self._own = record, seen.epoch if seen else None
        self.ways = record.calibration.ways if record.calibration else ()
        self._compared = {way: ratio for way in WAYS if (ratio := self._compare(way))}
        self._corrections = {
            way: ratio.value * now.seconds / then.seconds
            for way, ratio in self._compared.items()
            if (now := self._fitted(self._own, None)) and (then := self._fitted(self._own, way))
        }

    def predict(self, epoch: Epoch, way: str | None = None) -> Prediction | None:
        """The time of one pass."""
        time, factor = self._fitted(epoch, way), self._corrections.get(way or "", 1.0)
        return time and replace(time, seconds=factor * time.seconds, low=factor * time.low, high=factor * time.high)

    def ratio(self, now: Epoch, epoch: Epoch, way: str | None) -> Ratio | None:
        """Of going from ``now``, as written, to ``epoch`` in ``way``."""
        compared = self._compared.get(way or "")
        if compared and now is epoch is self._own:
            return compared
        before, after = self.predict(now), self.predict(epoch, way)
        if before is None or after is None:
            return None
        if way is None:
            error = self._drift(now, epoch, None)
        elif compared and self._own and way in self._corrections:
            error = math.hypot(compared.error, self._drift(self._own, now, None), self._drift(self._own, epoch, way))
        else:
            error = math.hypot(_error(before.low, before.high), _error(after.low, after.high))
        basis: Basis = "extrapolated" if before.extrapolated or after.extrapolated else "predicted"
        return Ratio(after.seconds / before.seconds, error, basis)

    def _fitted(self, epoch: Epoch | None, way: str | None) -> Prediction | None:
        return self._record.calibration.predict(epoch, way) if self._record.calibration and epoch else None

    def _drift(self, first: Epoch, second: Epoch, way: str | None) -> float:
        """The error of a ratio of two times from one fit, which cancels as far as the batches are alike."""
        one, other = self._fitted(first, way), self._fitted(second, way)
        if first is second or one is None or other is None:
            return 0.0
        apart = abs(math.log(one.seconds / other.seconds * second.real_steps / first.real_steps))
        apart += abs(math.log(first.lengths.mean / second.lengths.mean))
        return max(_error(one.low, one.high), _error(other.low, other.high)) * min(1.0, 0.2 + apart)

    def _compare(self, way: str) -> Ratio | None:
        comparison = self._record.comparison
        if comparison is None or way == comparison.written:
            return None
        ways = (str(comparison.written), way)
        if not set(ways) <= comparison.seconds.keys() or (rest := self._rest(comparison.seconds[ways[0]])) is None:
            return None
        change = comparison.seconds[way] / comparison.seconds[ways[0]]
        value = rest + (1 - rest) * change
        spread = math.hypot(*(_error(*comparison.spread.get(each, (1, 1))) for each in ways))
        error = math.hypot(spread * (1 - rest) * change, _SHARE_ERROR * min(rest, 1 - rest) * (1 - change)) / value
        basis: Basis = "extrapolated" if set(ways) & set(comparison.extrapolated) else "measured"
        return Ratio(value, error, basis)

    def _rest(self, layer_seconds: float) -> float | None:
        """The share of the model's time that is not in its recurrent layers.

        Each of three estimates can be far off, so the middle one is taken. The cell's time holds one-off set-up, the
        fit is a difference of two noisy times, and the other layers' times miss the work between them.
        """
        record, timing = self._record, self._record.timing
        if timing.outside is None or (model := timing.wall - timing.outside) <= 0:
            return None
        left_over = max(0.0, 1 - layer_seconds / model)
        whole, rest = self._fitted(self._own, None), self._fitted(self._own, REST)
        if whole is None or rest is None:
            return left_over
        forward = sum(layer.seconds or 0 for layer in record.layers if layer.parameters and not layer.recurrent)
        others = forward * (3 if record.training else 1) / model
        return min(1.0, statistics.median([left_over, rest.seconds / whole.seconds, others]))


def _error(low: float, high: float) -> float:
    return math.log(high / low) / 2 if low > 0 else 10.0
