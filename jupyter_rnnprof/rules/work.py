"""What a rule says about one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Gradients = Sequence[tuple[int, Sequence[Any]]]


@dataclass(slots=True)
class Work:
    """The cost of one call, and what it reveals about the layer and the batch."""

    macs: int
    # Pairs of MACs and tensors: backward spends those MACs if any of the tensors needs a gradient.
    # None leaves backward to be counted from the operators that it runs.
    gradients: Gradients | None = None
    weights: Sequence[Any] = ()  # Operands that may belong to a layer, and so name it where no hook fires.
    positions: int | None = None  # How many positions or rows shared the cost equally, if they did.
    extra_flops: int = 0  # Biases and gates, for the DeepSpeed convention.
    rows: int | None = None  # The batch and time axes, where the operator tells them apart.
    widths: tuple[int, ...] = ()
    packed_macs: int | None = None  # Set for packed input: the cost of the real positions.


def product(macs: int, left: Any, right: Any, positions: int | None = None) -> Work:
    """A product of two operands: the gradient of either is another product of the same size."""
    return Work(macs, ((macs, (left,)), (macs, (right,))), (right, left), positions)
