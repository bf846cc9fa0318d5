"""Tries a GPU operator's indices on the host first. There a bad one raises; on a GPU it ends all use of the device."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..support import torch_internals
from ..support.nesting import tensors_in

_INDICES = {"index", "indices", "target", "targets"}


def check_indices(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises what the CPU's kernel does for these indices. Only the integers are copied."""
    given = dict(zip(torch_internals.parameters_of(overload), args, strict=False)) | kwargs
    indices = tensors_in([given[name] for name in _INDICES & given.keys()])
    if overload.namespace == "aten" and any(not index.is_floating_point() for index in indices):
        with suppress(NotImplementedError), torch_internals.unobserved(), torch.no_grad():
            overload(*map(_on_host, args), **{name: _on_host(value) for name, value in kwargs.items()})


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise NotImplementedError
    if value.is_floating_point():
        return torch.empty(value.shape, dtype=torch.float32, device="cpu")
    return value.to("cpu", copy=True)
