"""Choosing what runs a call: the compiled loop, the loop in torch, or the stock kernel.

The choice never depends on a clock: a run must be repeatable, and a checkpointed call must match its recomputation.
"""

from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import library
from .shapes import LayerShape, fit
from .stock import flops_are_counted, is_plain, transform_in_force

# In positions times hidden units. The stock backward fills a gradient in proportion to that at every step, and for
# a smaller one this costs less than a step in Python does.
_SMALLEST_IN_TORCH = 50_000


class KernelPlan(NamedTuple):
    """How one call runs. Every strategy executes the products that stock packed does.

    Unless it is native, `reason` says why not. Unless it is stock, `shape` is that of the first layer.
    """

    strategy: Literal["native", "torch", "stock"]
    reason: str = ""
    shape: LayerShape | None = None


def why_not_native(dtype: torch.dtype, projects: bool) -> str:
    """Why a float32 or float64 layer on the CPU cannot use the compiled loop, or "" if it can."""
    if dtype is not torch.float32:
        return f"it is in {dtype}"
    if projects:
        return "it has projections"
    return "there is no native time loop" if isinstance(library.LOADED, str) else ""


def choose(
    mode: str,
    data: Tensor,
    batch_sizes: Tensor,
    states: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    directions: int,
) -> KernelPlan:
    """`states` holds h, and c for an LSTM."""
    if reason := _needs_stock(data):
        return KernelPlan("stock", reason)
    shape = _first_layer(mode, data, batch_sizes, states, has_biases, directions)
    tensors = (*states, *params)
    if shape is None or layers < 1 or not fit(tensors, _sizes(shape, layers), data.dtype):
        return KernelPlan("stock", "the arguments are not ordinary tensors that fit together")
    reason = why_not_native(data.dtype, shape.width != shape.hidden)
    if not reason:
        return KernelPlan("native", "", shape)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (data, *tensors))
    # Stock hands a plain float32 LSTM to oneDNN if all lengths are equal, and is then linear too.
    is_even = shape.batch_sizes[0] == shape.batch_sizes[-1]
    is_fused = is_even and mode == "LSTM" and data.dtype is torch.float32 and shape.width == shape.hidden
    if trains and not is_fused and shape.positions * shape.hidden >= _SMALLEST_IN_TORCH:
        return KernelPlan("torch", reason, shape)
    return KernelPlan("stock", reason)


def _needs_stock(data: Tensor) -> str:
    """In half precision or under autocast, another kernel would round otherwise."""
    if not data.is_cpu:
        return "only the CPU has a faster kernel"
    if data.dtype not in (torch.float32, torch.float64):
        return f"only float32 and float64 have a faster kernel, not {data.dtype}"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return "torch's FLOP counter is on" if flops_are_counted() else transform_in_force()


def _first_layer(
    mode: str, data: Tensor, batch_sizes: Tensor, states: Sequence[Tensor], has_biases: bool, directions: int
) -> LayerShape | None:
    """None unless this is a batch that packing could have made. Any other gets the stock kernel's result or error."""
    if not (is_plain(data) and data.dim() == 2 and states and states[0].dim() == states[-1].dim() == 3):
        return None
    if not (
        is_plain(batch_sizes) and batch_sizes.is_cpu and batch_sizes.dtype is torch.int64 and batch_sizes.dim() == 1
    ):
        return None
    sizes, (positions, inputs) = batch_sizes.tolist(), data.shape
    hidden, width = states[-1].shape[2], states[0].shape[2]
    if not sizes or min(sizes[-1], inputs, hidden, width) < 1:
        return None
    if sum(sizes) != positions or sizes != sorted(sizes, reverse=True):
        return None
    return LayerShape(mode, array("q", sizes), positions, inputs, hidden, width, directions, bool(has_biases))


def _sizes(first: LayerShape, layers: int) -> list[tuple[int, ...]]:
    later = first.above().parameters() * (layers - 1) if layers > 1 else []
    return first.states(layers) + first.parameters() + later
