"""The shapes at which each strategy starts to pay.

The figures were fitted to timings of random shapes on one x86 CPU. The limits for leaving the stock kernel sit well
past the measured break-even points, since they must hold on other machines too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .products import onednn_beats_blas, onednn_takes
from .rectangles import Rectangle

FEWEST_STEPS = 4
# Setting a strategy up costs as much as a few steps of stock training, or a few dozen of stock inference.
_TRAINING_STEPS = {"LSTM": 16, "GRU": 16, "RNN_TANH": 32, "RNN_RELU": 32}
_FUSED_INFERENCE_STEPS = 96
# With this much arithmetic in a direction, faster products alone repay the set-up, unless each has too few rows.
_HEAVY_MACS = {"LSTM": 250e6, "GRU": 500e6, "RNN_TANH": 500e6, "RNN_RELU": 500e6}
_HEAVY_ROWS_A_STEP = 4


class LayerShape(NamedTuple):
    """One direction of a call's first layer. `weights` counts the numbers in its two matrices."""

    steps: int
    positions: int
    hidden: int
    weights: int


def stepping_pays(mode: str, shape: LayerShape, training: bool, data: Tensor) -> bool:
    """Whether the stepped strategy beats the stock kernel."""
    if training and shape.steps >= _TRAINING_STEPS[mode]:
        return True
    return (
        shape.positions * shape.weights >= _HEAVY_MACS[mode]
        and FEWEST_STEPS <= shape.steps <= shape.positions // _HEAVY_ROWS_A_STEP
        and onednn_takes(data)
        and onednn_beats_blas()
    )


def fusing_may_pay(shape: LayerShape) -> bool:
    """Whether an LSTM that gains nothing from stepping has enough steps to gain from the fused strategy."""
    return shape.steps >= _FUSED_INFERENCE_STEPS


def fusing_beats_stepping(shape: LayerShape, rectangles: Sequence[Rectangle]) -> bool:
    """Compares two estimates in microseconds. Stepping pays by the step; fusing by the call, and for its padding."""
    cells = sum(rectangle.cells for rectangle in rectangles)
    stepped = 500 + 45 * shape.steps + shape.positions * (0.035 * shape.hidden + 33e-6 * shape.weights)
    calls = len(rectangles) * (480 + 3.5e-3 * shape.weights)
    return calls + 5 * shape.steps + cells * (0.012 * shape.hidden + 35e-6 * shape.weights) < stepped
