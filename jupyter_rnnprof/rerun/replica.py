"""Copies of a model that share its weights: one that keeps it as it was at a call, and one for each re-run."""

import argparse
import copy
import sys
import sysconfig
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import cache, partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from ..support import torch_internals
from ..support.nesting import MOST_ITEMS, copy_container
from ..support.torch_internals import unwrapped
from .errors import CannotRerun

# Their subclasses are shared, since copying one would run its own code, which may load whatever it maps to.
_CONTAINERS = (tuple, list, deque, dict, OrderedDict, defaultdict)
_TABLES = frozenset({dict, OrderedDict, set})  # Each module has a dozen empty ones, for hooks.
_ATOMS = frozenset({bool, int, float, str, type(None)})

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DEEPEST = 4
# Hooks from these are part of the model: they compute its weights, or gather the hidden states that it returns.
_OWN_HOOKS = ("torch.nn.utils", "transformers.utils.output_capturing")


class ModuleNames(Protocol):
    """What each module is called in the results, which its copies must be called too."""

    def known(self, module: nn.Module) -> Any: ...
    def label(self, module: nn.Module, label: Any, /) -> None: ...


class LeftBehind:
    """An attribute of this class is None in a replica."""


def replicate(model: nn.Module, names: ModuleNames, *, to_run: bool = False) -> nn.Module:
    """Modules and their containers are new, and tensors are new leaves over the same memory.

    The user's hooks are left behind, but for those marked ``in_reruns``. It allocates nothing on a device and runs
    none of the user's code, unless the copy is ``to_run``, which is for a child alone.
    """
    with torch.inference_mode(False), torch.no_grad():
        replica: nn.Module = _Copier(names, to_run).copy(model)
    return replica


def weight_bytes(parts: Iterable[nn.Module]) -> int:
    tables = (table for part in parts for table in (part._parameters, part._buffers))
    tensors = {id(tensor): tensor for table in tables for _, tensor in table.items() if tensor is not None}.values()
    real = (
        tensor for tensor in tensors if not isinstance(tensor, torch_internals.Uninitialized) and not tensor.is_meta
    )
    return sum(tensor.numel() * tensor.element_size() for tensor in real)


class _Copier:
    def __init__(self, names: ModuleNames, to_run: bool) -> None:
        self._names, self._to_run = names, to_run
        self._made: dict[int, Any] = {}
        self._depth = 0  # In records.

    def copy(self, value: Any) -> Any:
        cls, made, key = type(value), self._made, id(value)
        if cls in _ATOMS:
            return value
        if key not in made:
            made[key] = value  # A container that holds itself ends here.
            made[key] = cls() if cls in _TABLES and not value else self._copy(value)
        return made[key]

    def _copy(self, value: Any) -> Any:
        cls: Any = type(value)
        if issubclass(cls, Tensor):
            return _alias(value) if self._to_run or not isinstance(value, torch_internals.Uninitialized) else value
        if issubclass(cls, LeftBehind):
            return None
        if issubclass(cls, nn.Module):
            return self._module(value) if unwrapped(value) is value else self.copy(unwrapped(value))
        if cls is dict and len(value) <= MOST_ITEMS:
            return {key: self.copy(item) for key, item in list(value.items())}
        if cls in _CONTAINERS or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
            return copy_container(value, lambda _, item: self.copy(item)) if len(value) <= 64 * MOST_ITEMS else value
        if cls is set:
            return set(value)
        if cls is weakref.ref and isinstance(value(), Tensor | nn.Module):
            return weakref.ref(self.copy(value()))
        if cls is MethodType and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.copy(value.__self__))
        if cls is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if cls is FunctionType and value.__closure__:
            return self._function(value)
        if self._to_run and _is_users_record(cls) and self._depth < _DEEPEST:
            return self._record(value)
        return value

    def _record(self, value: Any) -> Any:
        """Such as an object that holds a hidden state, or a list of auxiliary losses."""
        cls: Any = type(value)
        twin = self._made[id(value)] = cls.__new__(cls)
        self._depth += 1
        vars(twin).update({name: self.copy(item) for name, item in vars(value).items()})
        self._depth -= 1
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        """A lambda that a module keeps closes over the module itself."""
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(CellType(self.copy(cell.cell_contents)))
            except ValueError:  # Not yet assigned.
                cells.append(cell)
        twin = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, tuple(cells)
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin

    def _module(self, module: nn.Module) -> nn.Module:
        if "fsdp" in type(module).__module__ or type(module).__name__.startswith("FSDP"):
            raise CannotRerun("its weights are sharded between ranks")
        scripted = isinstance(module, torch.jit.ScriptModule)
        # A copy's __del__ would close or delete what the original still needs.
        if hasattr(type(module), "__del__") or (scripted and not self._to_run):
            return module
        if scripted:
            twin: nn.Module = copy.deepcopy(module)
            for new, old in zip(twin.parameters(), module.parameters(), strict=True):
                new.requires_grad_(old.requires_grad)
            pairs = list(zip(twin.modules(), module.modules(), strict=True))
        else:
            twin = self._made[id(module)] = object.__new__(type(module))
            vars(twin).update({name: self.copy(item) for name, item in vars(module).items()})
            if self._to_run:
                twin._buffers.update({name: _own_if_small(item) for name, item in twin._buffers.items()})
            torch_internals.uncompile(twin)
            for table in torch_internals.hook_tables(twin):
                for key in [key for key, hook in table.items() if not _is_part_of_model(hook)]:
                    del table[key]
            pairs = [(twin, module)]
        for new_module, old_module in pairs:
            if (label := self._names.known(old_module)) is not None:
                self._names.label(new_module, label)
        return twin


@cache
def _is_users_record(cls: Any) -> bool:
    """A library's objects can lead to a whole data set, and a frozen one may be told by identity: both are shared."""
    if cls in (SimpleNamespace, argparse.Namespace):
        return True
    file = str(getattr(sys.modules.get(cls.__module__), "__file__", ""))
    frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
    return is_plain_class(cls) and not frozen and not file.startswith(_LIBRARIES)


def is_plain_class(cls: Any) -> bool:
    """Its objects are their ``__dict__`` and no more, so one can be copied, and the copy freed, with no code run."""
    slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return cls.__new__ is object.__new__ and bool(cls.__dictoffset__) and not slots and not hasattr(cls, "__del__")


def _alias(tensor: Tensor) -> Tensor:
    if isinstance(tensor, torch_internals.Uninitialized):
        return cast(Tensor, copy.deepcopy(tensor))
    if type(tensor).__name__ == "DTensor":
        raise CannotRerun("its weights are sharded between ranks")
    # Unlike detach(), .data has a version counter of its own.
    if isinstance(tensor, nn.Parameter):
        twin: Tensor = nn.Parameter(tensor.data, tensor.requires_grad)
    else:
        twin = tensor.data if not tensor.requires_grad else tensor.data.requires_grad_()
    vars(twin).update(vars(tensor))
    return twin


def _own_if_small(buffer: Tensor | None) -> Tensor | None:
    """Each re-run starts from the same counters and running statistics. A large table is not worth the copying."""
    if buffer is None or isinstance(buffer, torch_internals.Uninitialized) or buffer.numel() > 1 << 16:
        return buffer
    return buffer.clone()


def _is_part_of_model(hook: Any) -> bool:
    if type(hook) is FunctionType and vars(hook).get("in_reruns") is True:
        return True
    return str(getattr(hook, "__module__", None) or type(hook).__module__).startswith(_OWN_HOOKS)
