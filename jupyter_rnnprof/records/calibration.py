"""The model's measured speed, as a function of the batch's shape."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    """Predicts the whole model's time on this machine."""
