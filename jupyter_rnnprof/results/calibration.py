"""The model's measured speed, as a function of the batch's shape."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from ..support.arrays import Floats, Ints
from .variant import Variant

WRITTEN = "written"
REST = "rest"  # The model less its recurrent layers.
# How far past the timed batches a prediction may reach and not count as an extrapolation.
_ROWS_REACH = 2.0
_WIDTH_REACH = 1.5
_POSITIONS_REACH = 2.0
_NARROW_REACH = 3.0


class Histogram(Protocol):
    @property
    def values(self) -> Ints: ...
    @property
    def counts(self) -> Ints: ...


class PlannedEpoch(Protocol):
    """One pass over a data set, with an entry for each shape of batch."""

    @property
    def policy(self) -> str: ...
    @property
    def lengths(self) -> Histogram: ...
    @property
    def rows(self) -> Ints: ...
    @property
    def widths(self) -> Ints: ...
    @property
    def batches(self) -> Floats: ...
    @property
    def mean_real_positions(self) -> Floats: ...


class Sizes(NamedTuple):
    """What the time of a batch depends on, for several batches or kinds of batch."""

    rows: Floats
    width: Floats
    longest: Floats  # Less than the width under fixed padding. A packed layer stops there.
    real: Floats
    ragged: Floats  # The chance that its rows differ in length. A packed LSTM is far quicker on CPU if they do not.


# The names are stored in profiles, so each keeps its meaning for good.
TERMS: dict[str, Callable[[Sizes], Floats]] = {
    "call": lambda s: np.ones_like(s.rows),
    "rows": lambda s: s.rows,
    "width": lambda s: s.width,
    "padded": lambda s: s.rows * s.width,
    "few_rows": lambda s: s.width * s.rows / (s.rows + 4),  # Products are least efficient on the first few rows.
    "large": lambda s: (s.rows * s.width) ** 2 / (s.rows * s.width + 2048),  # The price of leaving the cache.
    "pairs": lambda s: s.rows * s.width**2,
    "real_pairs": lambda s: s.real**2 / s.rows,
    "longest": lambda s: s.longest,
    "span": lambda s: s.rows * s.longest,
    "real": lambda s: s.real,
    "ragged_steps": lambda s: s.ragged * s.longest,
    "ragged_real": lambda s: s.ragged * s.real,
    "even_real": lambda s: (1 - s.ragged) * s.real,
    # The backward of unpacking copies the whole batch once for each distinct length.
    "unpacking": lambda s: s.ragged * s.rows * s.longest * s.rows * _spread(s) / (s.rows + _spread(s)),
}


def _spread(sizes: Sizes) -> Floats:
    return np.asarray(np.minimum(sizes.longest, 2 * np.maximum(0.0, sizes.longest - sizes.real / sizes.rows) + 1))


@dataclass(frozen=True, slots=True)
class Prediction:
    """The time of one pass, and an interval around it."""

    seconds: float
    low: float
    high: float
    extrapolated: bool  # Whether it rests on batches unlike those that were timed.
    timed_batches: int = 0  # How many of the pass's own batches were run; none for a prediction from a calibration.


@dataclass(frozen=True, slots=True)
class Reach:
    """The extremes of the batches that were timed."""

    fewest_rows: int
    most_rows: int
    narrowest: int
    widest: int
    most_steps: int

    def beyond(self, sizes: Sizes) -> tuple[Floats, Floats]:
        """By what factor each batch lies outside them: in any respect, and in width alone. 1 if it is within."""
        wide = np.maximum(1.0, sizes.width / (_WIDTH_REACH * max(1, self.widest)))
        rows = np.maximum(sizes.rows / max(1, self.most_rows), self.fewest_rows / sizes.rows) / _ROWS_REACH
        positions = sizes.rows * sizes.width / (_POSITIONS_REACH * max(1, self.most_steps))
        narrow = self.narrowest / (_NARROW_REACH * sizes.width)
        return np.maximum(np.maximum(wide, rows), np.maximum(positions, narrow)), wide


@dataclass(frozen=True)
class Fit:
    """One variant's seconds a batch: a sum of ``TERMS``, and the gradients of a packed backward on CPU."""

    coefficients: dict[str, float]
    error: float = 0.1  # The relative half-width of the interval, within reach.
    reach: Reach | None = None  # None if so few batches were timed that every prediction is an extrapolation.
    # At some numbers of real positions: the seconds for each, times the longest row's length; even and ragged.
    gradients: tuple[tuple[float, float, float], ...] = ()
    setup: float = 0.0  # The extra seconds of the first batch of each shape.

    def seconds(self, sizes: Sizes) -> Floats:
        total = self.gradient_seconds(sizes)
        for name, coefficient in self.coefficients.items():
            total += coefficient * TERMS[name](sizes)
        return total

    def gradient_seconds(self, sizes: Sizes) -> Floats:
        if not self.gradients:
            return np.zeros_like(sizes.rows)
        positions, even, ragged = np.array(self.gradients).T
        rate = np.interp(sizes.real, positions, even) * (1 - sizes.ragged)
        rate += np.interp(sizes.real, positions, ragged) * sizes.ragged
        return np.asarray(rate * sizes.real * sizes.longest)


@dataclass(frozen=True)
class Calibration:
    """Predicts the whole model's time on this machine."""

    written: str | None = None  # A variant's name; None for a model that has only one.
    fits: dict[str, Fit] = field(default_factory=dict)  # By variant, and under ``WRITTEN`` and ``REST``.
    notes: tuple[str, ...] = ()
    scatter: float | None = None  # How much longer than its quickest run a batch usually took, as a share of that.
    contention: float | None = None  # As ``Timing.contention``.

    @property
    def variants(self) -> tuple[Variant, ...]:
        """Those that can be predicted. Empty for a model that has only one."""
        written = (self.written,) if self.written and WRITTEN in self.fits else ()
        return tuple(Variant(name) for name in (*written, *self.fits) if name in list(Variant))

    def with_unpadded(self, fit: Fit | None, padded: Variant, written: Variant) -> "Calibration":
        """This one is of the model without ``unpad``, which is ``padded``, whether or not the cell ran it so."""
        fits = {padded.value if name == WRITTEN else name: each for name, each in self.fits.items()}
        fits |= {} if fit is None else {Variant.UNPADDED.value: fit}
        fits = {WRITTEN if name == written else name: one for name, one in fits.items()}
        return replace(self, written=written.value, fits=fits)

    def predict(self, epoch: PlannedEpoch, variant: str | None = None) -> Prediction | None:
        """The time of one pass, by default as the model is written. None for a variant that was not calibrated."""
        if (fit := self._fit(variant)) is None:
            return None
        sizes = sizes_of(epoch)
        each = epoch.batches * fit.seconds(sizes)
        seconds = float(each.sum())
        if not 0 < seconds < np.inf:
            return None
        beyond, wide = fit.reach.beyond(sizes) if fit.reach else (np.full_like(each, 2.0), np.ones_like(each))
        gradients = float(epoch.batches @ fit.gradient_seconds(sizes)) / seconds
        doubt = (1 + fit.error + 0.6 * gradients) * beyond**0.25
        # Past the widest batch there may be attention that was too cheap to notice, or a cache taken for attention.
        pairs = epoch.batches * fit.coefficients.get("pairs", 0.0) * TERMS["pairs"](sizes)
        low = float((each - pairs + pairs / np.sqrt(wide)) @ (1 / doubt))
        high = float(each @ (doubt * np.sqrt(wide))) + fit.setup * float(np.minimum(epoch.batches, 1).sum())
        extrapolated = float(each @ (beyond > 1)) > 0.1 * seconds
        return Prediction(seconds, low, high, extrapolated)

    def seconds_without_padding(self, epoch: PlannedEpoch) -> float:
        """As written, if each batch had its real positions in rows of one length. 0 if that is unknown."""
        if (fit := self._fit(None)) is None:
            return 0.0
        sizes = sizes_of(epoch)
        width = sizes.real / sizes.rows
        return float(epoch.batches @ fit.seconds(Sizes(sizes.rows, width, width, sizes.real, 0 * width)))

    def _fit(self, variant: str | None) -> Fit | None:
        fit = self.fits.get(WRITTEN if variant is None or variant == self.written else variant)
        return fit if fit and fit.coefficients.keys() <= TERMS.keys() else None  # A later release may have more terms.


def sizes_of(epoch: PlannedEpoch) -> Sizes:
    """An epoch gives each shape's mean real positions, from which the longest row and the raggedness are inferred."""
    rows, width = epoch.rows.astype(np.float64), np.maximum(epoch.widths, 1).astype(np.float64)
    real = np.maximum(epoch.mean_real_positions, rows)
    if epoch.policy == "fixed":
        values, shares = epoch.lengths.values, epoch.lengths.counts / epoch.lengths.counts.sum()
        within = np.minimum(shares.cumsum(), 1.0)
        longest = np.array([np.diff(within**count, prepend=0) @ values for count in rows])
        ragged = np.array([1 - (shares**count).sum() for count in rows])
        return Sizes(rows, width, np.maximum(longest, 1.0), real, np.clip(ragged, 0, 1))
    # Of the sorted batches of one width, only the first can hold shorter rows. Nearly sorted ones are alike: a ragged
    # batch that straddles two neighbouring lengths is short by half a position a row.
    missing = rows * width - real
    ragged = 1 / np.maximum(epoch.batches, 1)
    if epoch.policy != "sorted":
        ragged = np.clip(2 * missing / rows, 0 if epoch.policy == "random" else ragged, 1)
    return Sizes(rows, width, width, real, ragged * (missing > 1e-6))
