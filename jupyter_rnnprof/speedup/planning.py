"""Choosing how a call runs, and counting the products that it will execute.

The choice never depends on a clock: a run must be repeatable, and a checkpointed call must match its recomputation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .crossover import FEWEST_STEPS, LayerShape, fusing_beats_stepping, fusing_may_pay, stepping_pays
from .direction import Strategy, Weights, name_weights
from .fused import Fused, is_tame
from .layout import PackedLayout
from .products import onednn_takes
from .rectangles import cover
from .stepped import Stepped
from .stock import inside_custom_function, is_plain, transform_in_force

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_MISFIT = "the arguments' shapes do not fit together"
_TOO_SMALL = "the stock kernel is as fast at this size"


@dataclass(frozen=True)
class Plan:
    """How one call runs: `strategy` is "stepped", "fused", or "stock" with a `reason`.

    The multiply-accumulates are those really executed, padding included; None for stock.
    """

    strategy: str
    reason: str = ""
    forward_macs: int | None = None
    backward_macs: int | None = None


class PackedCall(NamedTuple):
    """The arguments that bear on the choice. `states` holds h, and c for an LSTM."""

    mode: str
    data: Tensor
    batch_sizes: Tensor
    states: Sequence[Tensor]
    params: Sequence[Tensor]
    has_biases: bool
    layers: int
    directions: int


def choose(call: PackedCall) -> tuple[Strategy, PackedLayout] | str:
    """The strategy for a call, or the reason to leave it to the stock kernel.

    The cheapest tests come first, as the calls that they send to the stock kernel are the shortest.
    """
    mode, data, batch_sizes, states, params, _, _, _ = call
    if not data.is_cpu:
        return "only the CPU has a faster kernel"
    steps = batch_sizes.numel()
    if steps < FEWEST_STEPS:
        return _TOO_SMALL
    try:
        (positions, channels), (_, batch, width), hidden = data.shape, states[0].shape, states[-1].shape[2]
    except (ValueError, IndexError):
        return _MISFIT
    fusable = mode == "LSTM" and width == hidden and onednn_takes(data)
    if fusable and positions == steps * batch:
        return "the stock kernel is already fused when all lengths are equal"
    shape = LayerShape(steps, positions, hidden, _GATES[mode] * hidden * (channels + width))
    can_step = stepping_pays(mode, shape, _trains(call), data)
    if not (can_step or (fusable and fusing_may_pay(shape))):
        return _TOO_SMALL
    if reason := transform_in_force() or _unsupported(call):
        return reason
    layout = PackedLayout(batch_sizes)
    if not _well_formed(call, layout):
        return _MISFIT
    if fusable:
        rectangles = cover(layout, hidden)
        if fusing_beats_stepping(shape, rectangles) and is_tame((data, *states, *params)):
            return Fused(layout, rectangles), layout
    return (Stepped(), layout) if can_step else _TOO_SMALL


def _trains(call: PackedCall) -> bool:
    """Whether a backward pass may follow, directly or after this call is run again by a reentrant checkpoint."""
    if not (torch.is_grad_enabled() or inside_custom_function()):
        return False
    return call.data.requires_grad or any(tensor.requires_grad for tensor in (*call.params, *call.states))


def _unsupported(call: PackedCall) -> str:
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
    sizes = call.batch_sizes
    if not (is_plain(sizes) and sizes.is_cpu and sizes.dtype == torch.int64 and sizes.dim() == 1):
        return "the batch sizes are not a vector of int64 on the CPU"
    return ""


def _well_formed(call: PackedCall, layout: PackedLayout) -> bool:
    """Whether this is a call that a layer could have made. Any other gets the stock kernel's result or error."""
    states, sizes = call.states, layout.sizes
    if call.data.shape[0] != layout.positions or call.data.shape[1] == 0:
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


def make_plan(call: PackedCall) -> Plan:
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


def _directions(call: PackedCall) -> Iterator[tuple[Weights[Tensor], bool, bool]]:
    """Each direction's weights, whether its layer has a backward pass, and whether its input needs a gradient."""
    each = len(call.params) // (call.layers * call.directions)
    wants_data = call.data.requires_grad
    for layer in range(call.layers):
        params = call.params[layer * call.directions * each : (layer + 1) * call.directions * each]
        wants_any = wants_data or any(tensor.requires_grad for tensor in (*call.states, *params))
        for start in range(0, len(params), each):
            yield name_weights(params[start : start + each], call.has_biases), wants_any, wants_data
        wants_data = wants_any
