"""Undoes what a model's own code does to Python state: a counter, a list of attention maps, a generator.

The replica already has its own modules. This covers them between re-runs, and what lies beyond them: the globals,
closures, class attributes and plain objects that the user's code can name. A model that can name an iterator, a queue
or an open file is not re-run at all, since nothing would put those back.
"""

import io
import queue
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..support import torch_internals
from .replica import CannotRerun

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_MOST_OBJECTS = 200_000
_MOST_ITEMS = 100_000
_MOST_FOLLOWED = 2048
_DEEPEST = 6
_MISSING = object()


class Journal:
    """A snapshot of everything reachable from a model, to go back to."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        todo: deque[tuple[Any, int]] = deque([(model, 0)])
        while todo and len(self._seen) < _MOST_OBJECTS:
            value, depth = todo.popleft()
            if id(value) not in self._seen and type(value) not in (int, float, str, bool, type(None)):
                self._seen[id(value)] = value
                depth = 0 if issubclass(type(value), nn.Module) else depth + 1
                todo += [(item, depth) for item in self._keep(value) if depth <= _DEEPEST]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> list[Any]:
        """Note how to put one object back, and give what it leads to."""
        cls = type(value)
        if issubclass(cls, Tensor):
            self.tensors.append(value)
        elif issubclass(cls, dict | list | deque | set | tuple):
            return self._keep_container(value)
        elif cls is FunctionType:
            return self._keep_function(value)
        elif cls is MethodType:
            return [value.__func__, value.__self__]
        elif cls is partial:
            return [value.func, value.args, value.keywords]
        elif cls in (staticmethod, classmethod, property):
            return [getattr(value, "__func__", None) or value.fget]
        elif cls is CellType:
            with suppress(ValueError):
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif issubclass(cls, type):
            return self._keep_class(value)
        elif issubclass(cls, torch.jit.ScriptModule):
            self._undo.append(torch_internals.script_state(value))
            return [*value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)]
        elif issubclass(cls, nn.Module | SimpleNamespace):
            return [object.__getattribute__(value, "__dict__"), cls]
        elif _moves_for_good(value):
            raise CannotRerun(f"it can reach a `{cls.__name__}` object, whose state could not be put back")
        elif _is_users(cls):
            attributes = [object.__getattribute__(value, "__dict__")] if cls.__dictoffset__ else []
            return [*attributes, *self._keep_slots(value), cls]
        else:
            self._keep_leaf(value)
        return []

    def _keep_slots(self, value: Any) -> list[Any]:
        found = []
        for slot in (item for base in type(value).__mro__ if _is_users(base) for item in vars(base).values()):
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found.append(slot.__get__(value))
                    self._undo.append(partial(slot.__set__, value, found[-1]))
        return found

    def _keep_leaf(self, value: Any) -> None:
        cls = type(value)
        if cls is torch.Generator:
            self._undo.append(partial(value.set_state, value.get_state()))
        elif cls is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        elif cls is np.random.RandomState:
            self._undo.append(partial(value.set_state, value.get_state()))
        elif cls is np.random.Generator:
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif cls is np.ndarray and value.flags.writeable and value.size <= _MOST_ITEMS:
            self._undo.append(partial(np.copyto, value, value.copy()))

    def _keep_container(self, value: Any) -> list[Any]:
        if len(value) > _MOST_ITEMS:
            if isinstance(value, list):
                self._undo.append(partial(value.__delitem__, slice(len(value), None)))
            return []
        items = list(value.values() if isinstance(value, dict) else value)
        if not isinstance(value, tuple):
            self._undo.append(partial(_refill, value, list(value), items))
        return items[:_MOST_FOLLOWED]

    def _keep_function(self, function: FunctionType) -> list[Any]:
        found = [*(function.__closure__ or ()), function.__defaults__, vars(function)]
        if function.__code__.co_filename.startswith(_LIBRARIES):
            return [vars(function).get("__wrapped__")]
        scope = function.__globals__
        for name in set(_names(function.__code__)):
            if name in scope:
                self._undo.append(partial(scope.__setitem__, name, scope[name]))
                found.append(scope[name])
            else:
                self._undo.append(partial(scope.pop, name, None))
        return found

    def _keep_class(self, cls: type) -> list[Any]:
        if not _is_users(cls):
            return []
        attributes = {name: item for name, item in vars(cls).items() if name != "__init__"}
        self._undo.append(partial(_reset_class, cls, attributes))
        return [*attributes.values(), *cls.__bases__]


def _moves_for_good(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, io.IOBase):
        standard = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        return not value.closed and not any(value is stream for stream in standard)
    if issubclass(cls, Iterator):
        return not _is_users(cls)  # The user's own keeps its position in attributes.
    return issubclass(cls, queue.Queue | queue.SimpleQueue) or cls.__module__ == "multiprocessing.queues"


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    now = container.values() if isinstance(container, dict) else container
    if len(container) == len(items) and all(new is old for new, old in zip(now, items, strict=True)):
        return
    if isinstance(container, dict):
        for key in container.keys() - set(keys):
            del container[key]
        for key, item in zip(keys, items, strict=True):
            container[key] = item
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _reset_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, item in attributes.items():
        if vars(cls).get(name, _MISSING) is not item:
            setattr(cls, name, item)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(cls: type) -> bool:
    return _is_users_module(str(cls.__module__))


@cache
def _is_users_module(name: str) -> bool:
    if name.partition(".")[0] in (*sys.stdlib_module_names, "torch", "jupyter_rnnprof"):
        return False
    return not str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARIES)
