"""A faster backward pass for `pad_packed_sequence` on an accelerated layer's output.

The stock one copies the whole gradient several times for each distinct batch size, which can take half as long as the
accelerated layer does. That function offers one hook: it hands `batch_sizes` to an operator, and a tensor subclass can
claim an operator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .stock import is_plain, transform_in_force


class BatchSizes(Tensor):
    """An ordinary tensor to every operator but one. What is computed or copied from it is a plain `Tensor`."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return func(*_plain_within(args), **{key: _plain_within(value) for key, value in (kwargs or {}).items()})
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch._pad_packed_sequence and len(args) == 5 and _gains(args[0]):
                data, batch_sizes, batch_first, padding_value, total_length = args
                padded, lengths = _unpack(data, plain(batch_sizes), padding_value, total_length)
                return padded.transpose(0, 1) if batch_first else padded, lengths
            if func in (Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__, Tensor.__format__):
                args = (plain(args[0]), *args[1:])
            return func(*args, **(kwargs or {}))


def quick_to_unpack(data: Tensor, batch_sizes: Tensor) -> Tensor:
    """The batch sizes to go with an accelerated layer's output."""
    hooked = data.requires_grad and data.is_cpu and not transform_in_force()
    return batch_sizes.as_subclass(BatchSizes) if hooked else batch_sizes


def plain(batch_sizes: Tensor) -> Tensor:
    """The same tensor without the hook."""
    return batch_sizes.as_subclass(Tensor) if type(batch_sizes) is BatchSizes else batch_sizes


def _plain_within(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain_within, value))
    return plain(value) if isinstance(value, Tensor) else value


def _gains(data: Tensor) -> bool:
    return not transform_in_force() and is_plain(data) and data.is_cpu and data.requires_grad and data.numel() > 0


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, batch_sizes: Tensor, padding_value: float, total_length: int) -> Any:
        padded, lengths = torch._pad_packed_sequence(data, batch_sizes, False, padding_value, total_length)
        ctx.lengths = lengths.clone()
        return padded, lengths

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return torch._pack_padded_sequence(grads[0], ctx.lengths, False)[0], None, None, None


_unpack: Callable[..., tuple[Tensor, Tensor]] = Unpack.apply
