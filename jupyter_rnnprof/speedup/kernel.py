"""The one entry point of every accelerated packed call, and the plan that it follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .fallback import run_in_torch
from .layer import run_natively
from .planning import KernelPlan, choose
from .stock import STOCK
from .unpacking import plain

__all__ = ["KernelPlan", "packed_rnn", "plan"]


def plan(mode: str, *args: Any) -> KernelPlan:
    """What `packed_rnn` does with the same arguments, under the current gradient mode."""
    data, batch_sizes, hx, params, has_biases, num_layers, _, _, bidirectional = args
    return choose(mode, data, plain(batch_sizes), _states(hx), params, has_biases, num_layers, 1 + bidirectional)


def packed_rnn(
    mode: str,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """The result of the packed overload of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`, as `mode` says."""
    args = (data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)
    if torch.overrides.has_torch_function((data,)):
        claimed: tuple[Tensor, ...] = torch.overrides.handle_torch_function(packed_rnn, (data,), mode, *args)
        return claimed
    states, directions = _states(hx), 1 + bidirectional
    strategy, _, shape = choose(mode, data, plain(batch_sizes), states, params, has_biases, num_layers, directions)
    if shape is None:
        return STOCK[mode](*args)
    run_layer = run_natively if strategy == "native" else run_in_torch
    if num_layers == 1:
        return tuple(run_layer(shape, [data, *states, *params]))
    each, finals = len(params) // num_layers, []
    for layer in range(num_layers):
        if layer and dropout and train:
            # The same call on the same shape as in the stock kernel, so it draws the same random numbers.
            data = torch.dropout(data, dropout, True)
        initial = [state[layer * directions : (layer + 1) * directions] for state in states]
        data, *final = run_layer(shape, [data, *initial, *params[layer * each : (layer + 1) * each]])
        finals.append(final)
        shape = shape.above()
    return data, *(torch.cat(state) for state in zip(*finals, strict=True))


def _states(hx: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (hx,) if isinstance(hx, Tensor) else hx
