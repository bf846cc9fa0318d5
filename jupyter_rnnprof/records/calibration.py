"""The model's measured speed, as a function of the batch's shape."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Epoch(Protocol):
    """One pass over a data set, with an entry for each shape of batch."""

    @property
    def rows(self) -> NDArray[np.int64]: ...
    @property
    def widths(self) -> NDArray[np.int64]: ...
    @property
    def batches(self) -> NDArray[np.float64]: ...
    @property
    def mean_real_steps(self) -> NDArray[np.float64]: ...


@dataclass(frozen=True, slots=True)
class Prediction:
    """The time of one pass, and an interval around it."""

    seconds: float
    low: float
    high: float
    extrapolated: bool  # Whether it rests on batches unlike those that were timed.
    timed_batches: int = 0  # How many of the pass's own batches were run; none for a prediction from a calibration.


@dataclass(frozen=True)
class Fit:
    """One way's seconds a batch, as a sum of powers of the batch's rows, width and real steps."""

    powers: tuple[tuple[float, ...], ...]
    coefficients: tuple[float, ...]
    error: float  # Relative.


@dataclass(frozen=True)
class Calibration:
    """Predicts the whole model's time on this machine."""

    written: str | None = None  # "packed", "dense" or "accelerated"; None for a model with no recurrent layer.
    fits: dict[str, Fit] = field(default_factory=dict)  # By way; the model as written is under "written".
    notes: tuple[str, ...] = ()

    @property
    def ways(self) -> tuple[str, ...]:
        """The ways of running the recurrent layers that can be predicted. Empty for a model that has none."""
        written = (self.written,) if self.written and "written" in self.fits else ()
        return written + tuple(way for way in self.fits if way != "written")

    def predict(self, epoch: Epoch, way: str | None = None) -> Prediction | None:
        """The time of one pass, by default as the model is written. None for a way that was not calibrated."""
        fit = self.fits.get("written" if way in (None, self.written) else str(way))
        if fit is None:
            return None
        shapes = np.stack([epoch.rows, epoch.widths, epoch.mean_real_steps], axis=1)
        terms = (shapes[:, None, :] ** np.array(fit.powers)).prod(axis=2)
        seconds = float(epoch.batches @ terms @ np.array(fit.coefficients))
        return Prediction(seconds, seconds / (1 + fit.error), seconds * (1 + fit.error), False)
