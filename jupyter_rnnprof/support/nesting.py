"""Finds the tensors in a call's arguments, however they are nested, and copies the nesting around them."""

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

MOST_ITEMS = 1024  # A larger container is data of some other kind, and is shared as it is.
_DEEPEST = 6
LEAVES = (Tensor, PackedSequence, int, np.ndarray)
_MOST_VISITS = 4096
_OPAQUE = (str, bytes, float, type(None), type, nn.Module, FunctionType, MethodType, ModuleType, Enum)


def copy_container(value: Any, each: Callable[[Any, Any], Any]) -> Any:
    """A list, tuple, deque or dict of the same class with ``each(key, item)`` for its items; else NotImplemented."""
    if isinstance(value, tuple):
        items = [each(key, item) for key, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | deque | dict):
        twin = copy.copy(value)
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            twin[key] = each(key, item)
        return twin
    return NotImplemented


def split_arguments(arguments: dict[str, Any], positional: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Named arguments as they were passed: so many by position, and the rest by keyword."""
    items = list(arguments.items())
    return tuple(value for _, value in items[:positional]), dict(items[positional:])


def is_integers(value: Any) -> bool:
    """A plain list of whole numbers, such as lengths."""
    return type(value) in (list, tuple) and len(value) > 0 and all(isinstance(n, int | np.integer) for n in value)


def rebuild(
    arguments: dict[str, Any], change: Callable[[str, Any], Any], kinds: tuple[type, ...] = LEAVES
) -> dict[str, Any]:
    """The arguments in fresh containers, with ``change(path, leaf)`` for each leaf, in a fixed order.

    Leaves are lists of whole numbers, and values of these ``kinds``.
    """
    visits = itertools.count(1)
    return {name: _rebuilt(name, value, change, kinds, 0, visits) for name, value in arguments.items()}


def _rebuilt(
    path: str, value: Any, change: Callable[[str, Any], Any], kinds: tuple[type, ...], depth: int, visits: Iterator[int]
) -> Any:
    """As a closure it would refer to itself, and that cycle would keep the user's tensors until a collection."""
    spent = next(visits) > _MOST_VISITS
    if isinstance(value, kinds) or is_integers(value):
        return value if isinstance(value, Enum) else change(path, value)
    if isinstance(value, _OPAQUE) or depth > _DEEPEST or spent:
        return value

    def each(key: Any, item: Any) -> Any:
        inner = f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]"
        return _rebuilt(inner, item, change, kinds, depth + 1, visits)

    if isinstance(value, tuple | list | deque | dict):
        return copy_container(value, each) if len(value) <= MOST_ITEMS else value
    return _copy_object(value, each)


def _copy_object(value: Any, each: Callable[[Any, Any], Any]) -> Any:
    """None of the object's own code runs, and one that would close something when its copy dies is shared."""
    cls: Any = type(value)
    if cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
        return value
    fields = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    if dataclasses.is_dataclass(cls):
        fields |= {f.name: getattr(value, f.name) for f in dataclasses.fields(cls) if hasattr(value, f.name)}
    elif not fields or any(getattr(base, "__slots__", ()) for base in cls.__mro__):
        return value
    twin: Any = object.__new__(cls)
    for name, item in fields.items():
        object.__setattr__(twin, name, each(name, item))
    return twin


def tensors_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """The tensors in an output or a list of arguments; for a packed sequence, its data."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    elif depth < 4:
        for item in parts_of(value):
            if isinstance(item, Tensor):
                yield item
            elif not isinstance(item, int):
                yield from tensors_in(item, depth + 1)


def parts_of(value: Any) -> Iterable[Any]:
    """What a container or a plain object holds, one level down."""
    if isinstance(value, tuple | list):
        items: Any = value
    elif isinstance(value, _OPAQUE):
        return ()
    else:
        items = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return items if len(items) <= 64 * MOST_ITEMS else ()


def first_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of the first tensor, if there is one and it has a shape."""
    tensor = value if isinstance(value, Tensor) else next(tensors_in(value), None)
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        return None
    return tuple(map(int, tensor.shape))
