"""Tells a cache of earlier positions from an input."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from ...support.nesting import parts_of
from .claims import words_of
from .runs import can_read

_CACHE_WORDS = {"cache", "caches", "past", "kv", "kvs"}
_RECURRENT_WORDS = {"h", "hx", "hidden", "state", "states"}
_DEEPEST = 4
_MOST_PARTS = 24  # Of each container. Layers are alike, so the first few show what it is.


def names_cache(name: str) -> bool:
    """Forecasters call their input "past values"."""
    words = words_of(name)
    return bool(words & _CACHE_WORDS) and ("past" not in words or not words - _CACHE_WORDS or "key" in words)


def cache_tensor(name: str, value: Any, first: bool) -> Tensor | None:
    """The first tensor of an argument that holds keys and values layer by layer, or is named as a cache."""
    words, named = words_of(name), names_cache(name)
    if isinstance(value, Tensor):
        return value if named and _holds_positions(value) and value.dim() > 3 else None
    for depth, tensors in islice(_holders(value, 0), 2):
        shapes = [tensor.shape[:3] for tensor in tensors if tensor.dim() == 4]
        paired = depth > 0 and len(set(shapes)) < len(shapes)
        if named or (paired and not first and not words & _RECURRENT_WORDS):
            return tensors[0]
    return None


def is_cache(name: str, value: Any) -> bool:
    """Also an empty one, which holds no tensor yet."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, Tensor)
    return (is_object and names_cache(name)) or cache_tensor(name, value, first=True) is not None


def is_filled(tensor: Tensor) -> bool:
    """A cache may be allocated in advance. On a device that cannot be told without waiting for it."""
    return not (tensor.is_cpu and can_read(tensor)) or bool(tensor.detach()[..., 0].any())


def _holders(value: Any, depth: int) -> Iterator[tuple[int, list[Tensor]]]:
    """The tensors that lie side by side in each container, with how deep that is."""
    parts = list(islice(parts_of(value), _MOST_PARTS))
    if tensors := [part for part in parts if isinstance(part, Tensor) and _holds_positions(part)]:
        yield depth, tensors
    elif depth < _DEEPEST:
        for part in parts:
            if not isinstance(part, Tensor | int):
                yield from _holders(part, depth + 1)


def _holds_positions(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.dim() >= 3 and tensor.is_floating_point() and tensor.numel() > 0
