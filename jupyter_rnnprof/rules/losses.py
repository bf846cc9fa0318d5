"""Losses that are fused with the last linear layer, and work through the positions in chunks."""

from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

from .registry import operators
from .work import Work, product

# Each function, with an operator that takes its arguments. It is counted whole, as the operator runs below autograd.
FUNCTIONS: dict[Any, Any] = {}
if hasattr(functional, "linear_cross_entropy"):
    import_module("torch.nn.modules.linear_cross_entropy")  # torch defines the operators only on first use.
    FUNCTIONS[functional.linear_cross_entropy] = torch.ops.torch_nn._linear_cross_entropy_batch_chunked


@operators("_linear_cross_entropy_batch_chunked _linear_cross_entropy_batch_chunked_no_reduction", "torch_nn")
def linear_cross_entropy(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    """As the linear layer alone. Its gradients are backward work, though a chunked loss forms them early."""
    x, weight = inputs[:2]
    positions = x.size(0) if x.dim() > 1 else 1
    return product(positions * weight.numel(), x, weight, positions)
