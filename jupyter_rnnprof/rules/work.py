"""What a rule says about one call.

Only matrix products and convolutions count, as executed. So a product with zeros counts in full, and ``outer``, which
is element-wise, counts nothing. Backward is the gradients that were needed, without what a kernel forms again or forms
and drops: fused attention's scores, a chunked loss's logits, and a packed reverse direction's gradients for constant
states.

The DeepSpeed convention adds the recurrent layers' biases and gates, and a convolution's bias. Unlike DeepSpeed's own
profiler, it counts an LSTM's projection, and no activation, norm, pooling or element-wise operator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Gradients = Sequence[tuple[int, Sequence[Any]]]


class Stride(NamedTuple):
    """A convolution makes ``(width + offset) // stride`` positions of ``width``."""

    width: int
    offset: int
    stride: int


class Grid(NamedTuple):
    """The cost is in proportion to ``count``, a multiple of the rows, and to each of ``sizes``.

    With no sizes, ``count`` is of positions that a router has shared out among experts.
    """

    count: int  # type: ignore[assignment]
    sizes: tuple[int, ...]
    features: int = 0  # How many of the sizes are no sequence's width. The operator cannot tell which.
    strides: tuple[Stride, ...] = ()  # What gave each size, for a convolution.


class Packed(NamedTuple):
    """The input had no padding."""

    real_macs: int


# What a cost is in proportion to. A plain number is that of the positions which shared it equally.
Extent = int | Grid | Packed | None


@dataclass(slots=True)
class Work:
    """The cost of one call, and what it reveals about the layer and the batch."""

    macs: int
    # Pairs of MACs and tensors: backward spends those MACs if any of the tensors needs a gradient.
    # None leaves backward to be counted from the operators that it runs.
    gradients: Gradients | None = None
    weights: Sequence[Any] = ()  # Operands that may belong to a layer, and so name it where no hook fires.
    extent: Extent = None
    extra_flops: int = 0  # Biases and gates, for the DeepSpeed convention.
    rows: int | None = None  # The batch and time axes, where the operator tells them apart.
    widths: tuple[int, ...] = ()
    row_gradients: Gradients = ()  # More of them, spent once a row whatever its length. They may be negative.
    parts: Sequence[tuple[Extent, int]] = ()  # In place of ``extent``, for a fused kernel: they add up to ``macs``.
    caveat: str | None = None  # A sentence for the user, where the kernel may do less than is counted.


def product(macs: int, left: Any, right: Any, extent: Extent = None) -> Work:
    """A product of two operands: the gradient of either is another product of the same size."""
    return Work(macs, ((macs, (left,)), (macs, (right,))), (right, left), extent)
