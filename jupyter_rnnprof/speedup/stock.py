"""PyTorch's own packed kernels, and the states of PyTorch in which only they will do."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..support.torch_internals import dispatch_modes

F = TypeVar("F", bound=Callable[..., Any])

STOCK: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}

_TRACERS = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def transform_in_force() -> str:
    """What is tracing or rewriting operators just now, or "". None of these can follow a hand-written kernel."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or any(map(torch._C._get_dispatch_mode, _TRACERS)):
        return "the model is being traced"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is running"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    return ""


def flops_are_counted() -> bool:
    """Whether torch's `FlopCounterMode` is on. It would take a kernel that it cannot see to cost nothing."""
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in dispatch_modes())


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary dense tensor with memory of its own: not a subclass, nor batched by `vmap`."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and torch._C._has_storage(tensor)
        and not tensor.is_neg()
        and tensor.untyped_storage().nbytes() > 0
    )


def uncompiled(function: F) -> F:
    """`function`, out of the reach of `torch.compile`, which would unroll its loops anew for every batch."""
    # Importing the compiler takes a second, and nothing can be compiling before it is imported.
    return _disabled(function) if "torch._dynamo.eval_frame" in sys.modules else function


@cache
def _disabled(function: Any) -> Any:
    return torch.compiler.disable(function)
