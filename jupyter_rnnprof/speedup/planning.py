"""Choosing how a call runs, and counting the products that it will execute.

The choice depends on shapes and dtypes, never on a clock, nor on whether gradients are on: a checkpointed forward pass
and its recomputation must agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .direction import Strategy, Weights, name_weights
from .fused import Fused, is_tame
from .layout import Layout
from .products import onednn_takes
from .rectangles import cover
from .stepped import Stepped
from .stock import is_plain, transform_in_force

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_FEWEST_STEPS = 8
# oneDNN's workspace takes about 16 floats for each cell and hidden unit. Past this size the allocator gets it fresh
# from the system every time, which is slower than running each rectangle twice.
_WORKSPACE_BYTES_PER_UNIT = 64
_MOST_WORKSPACE_BYTES = 64 << 20


@dataclass(frozen=True)
class Plan:
    """How one call runs: `strategy` is "stepped", "fused", or "stock" with a `reason`.

    The multiply-accumulates are those really executed, padding and recomputation included; None for stock.
    """

    strategy: str
    reason: str = ""
    forward_macs: int | None = None
    backward_macs: int | None = None


class Call(NamedTuple):
    """The arguments that bear on the choice. `states` holds h, and c for an LSTM."""

    mode: str
    data: Tensor
    batch_sizes: Tensor
    states: Sequence[Tensor]
    params: Sequence[Tensor]
    has_biases: bool
    layers: int
    directions: int


def choose(call: Call) -> tuple[Strategy, Layout] | str:
    """The strategy for a call, or the reason to leave it to the stock kernel."""
    data, batch_sizes = call.data, call.batch_sizes
    if not data.is_cpu:
        return "only the CPU has a faster kernel"
    if reason := transform_in_force():
        return reason
    if batch_sizes.dim() != 1 or batch_sizes.shape[0] < _FEWEST_STEPS:
        return "the stock kernel is as fast on so few steps"
    if reason := _unsupported(call):
        return reason
    layout = Layout(batch_sizes)
    if not _well_formed(call, layout):
        return "the arguments' shapes do not fit together"
    hidden = call.states[-1].shape[2]
    if call.mode == "LSTM" and call.states[0].shape[2] == hidden and onednn_takes(data):
        if layout.sizes[-1] == layout.batch:
            return "the stock kernel is already fused when all lengths are equal"
        rectangles = cover(layout)
        if hidden <= 160 and is_tame((data, *call.states, *call.params)):
            units = sum(rectangle.cells for rectangle in rectangles) * hidden * call.layers * call.directions
            return Fused(layout, rectangles, units * _WORKSPACE_BYTES_PER_UNIT > _MOST_WORKSPACE_BYTES), layout
    return Stepped(), layout


def _unsupported(call: Call) -> str:
    dtype = call.data.dtype
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if dtype not in (torch.float32, torch.float64):
        return f"only float32 and float64 have a faster kernel, not {dtype}"
    for tensor in (call.data, *call.states, *call.params):
        if not is_plain(tensor):
            return "an argument is not an ordinary dense tensor"
        if tensor.dtype != dtype or not tensor.is_cpu:
            return "the arguments differ in dtype or device"
    if not (is_plain(call.batch_sizes) and call.batch_sizes.is_cpu and call.batch_sizes.dtype == torch.int64):
        return "the batch sizes are not an int64 tensor on the CPU"
    return ""


def _well_formed(call: Call, layout: Layout) -> bool:
    """Whether this is a call that a layer could have made. Any other gets the stock kernel's result or error."""
    states, sizes = call.states, layout.sizes
    if call.data.dim() != 2 or call.data.shape[0] != layout.positions or call.data.shape[1] == 0:
        return False
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True) or len(states) != (2 if call.mode == "LSTM" else 1):
        return False
    if any(state.dim() != 3 or state.shape[:2] != (call.layers * call.directions, layout.batch) for state in states):
        return False
    width, hidden = states[0].shape[2], states[-1].shape[2]
    gates = _GATES[call.mode] * hidden
    rest = [(gates, width), *[(gates,)] * (2 * call.has_biases), *[(width, hidden)] * (width != hidden)]
    first, later = [(gates, call.data.shape[1]), *rest], [(gates, call.directions * width), *rest]
    expected = (first * call.directions) + later * (call.directions * (call.layers - 1))
    return width > 0 and [param.shape for param in call.params] == expected


def make_plan(call: Call) -> Plan:
    choice = choose(call)
    if isinstance(choice, str):
        return Plan("stock", choice)
    strategy, layout = choice
    forward = backward = 0
    for weights, wants_any, wants_data in _directions(call):
        forward += strategy.forward_macs(layout, weights)
        if wants_any and torch.is_grad_enabled():
            backward += strategy.backward_macs(layout, weights, wants_data, call.states[0].requires_grad)
    return Plan(strategy.name, "", forward, backward)


def _directions(call: Call) -> Iterator[tuple[Weights[Tensor], bool, bool]]:
    """Each direction's weights, whether its layer has a backward pass, and whether its input needs a gradient."""
    each = len(call.params) // (call.layers * call.directions)
    wants_data = call.data.requires_grad
    for layer in range(call.layers):
        params = call.params[layer * call.directions * each : (layer + 1) * call.directions * each]
        wants_any = wants_data or any(tensor.requires_grad for tensor in (*call.states, *params))
        for start in range(0, len(params), each):
            yield name_weights(params[start : start + each], call.has_biases), wants_any, wants_data
        wants_data = wants_any
