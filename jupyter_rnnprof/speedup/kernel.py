"""The one entry point of every accelerated packed call, and the plan that it follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_STOCK: dict[str, Callable[..., Any]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


@dataclass(frozen=True)
class Plan:
    """How one call runs, and the multiply-accumulates that it executes (None for the stock kernel)."""

    strategy: str
    reason: str = ""
    forward_macs: int | None = None
    backward_macs: int | None = None


def plan(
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
) -> Plan:
    """What `packed_rnn` does with the same arguments."""
    return Plan("stock", "no faster strategy covers this call")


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
    """The result of the packed overload of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`."""
    args = (data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)
    result: tuple[Tensor, ...]
    if torch.overrides.has_torch_function((data,)):
        result = torch.overrides.handle_torch_function(packed_rnn, (data,), mode, *args)
    else:
        result = _STOCK[mode](*args)
    return result
