"""Skips the arithmetic of the CPU's large operators, for a probe, which needs only their sizes.

The kernels are replaced below autograd, so a model takes the same paths, and saves the same tensors for backward.
Ids, masks and lengths stay real. Whatever reads the activations, such as a router or a stop test, is misled.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..support import torch_internals
from . import serving


def hollow_products() -> AbstractContextManager[None]:
    """In the block, products are zero. Operands that do not fit each other still raise."""
    assert serving.in_child(), "It changes torch for every thread of the process."
    return torch_internals.cpu_kernels_replaced({name: _unobserved(kernel) for name, kernel in _KERNELS.items()})


def _unobserved(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.unobserved():
            return kernel(*args, **kwargs)

    return run


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[:-2] != right.shape[:-2] or left.size(-1) != right.size(-2) or left.dtype != right.dtype:
        raise RuntimeError(f"{left.dtype} {tuple(left.shape)} cannot multiply {right.dtype} {tuple(right.shape)}")
    return left.new_zeros(*left.shape[:-1], right.size(-1))


def _added_product(added: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _product(left, right).add_(added, alpha=beta) if beta else _product(left, right)


def _convolution(x: Tensor, *settings: Any) -> Tensor:
    """With no rows, torch checks the sizes and works out the output's."""
    empty = torch_internals.real_convolution(x[:0], *settings)
    return empty.new_zeros(len(x), *empty.shape[1:])


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor | None, ...]:
    shapes, wanted = (x.shape, weight.shape, (gradient.size(1),)), settings[-1]
    return tuple(gradient.new_zeros(shape) if one else None for shape, one in zip(shapes, wanted, strict=True))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *_: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Both results lie in memory with positions before heads, as the real ones do."""
    rows, heads, positions, _features = query.shape
    if attn_mask is not None:
        attn_mask.expand(rows, heads, positions, key.size(2))
    sums = query.new_zeros(rows, positions, heads, dtype=torch.promote_types(query.dtype, torch.float32))
    return torch.zeros_like(query), sums.transpose(1, 2)


_KERNELS: dict[str, Callable[..., Any]] = {
    "mm": _product,
    "bmm": _product,
    "addmm": _added_product,
    "baddbmm": _added_product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
