"""A private copy of a model, to be run again without touching the user's."""

import copy
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..support import torch_internals
from ..support.guards import UserCodeError
from ..support.nesting import MOST_ITEMS, copy_container
from ..support.torch_internals import unwrapped

OnCopy = Callable[[nn.Module, nn.Module], None]  # Told of each module's copy, and its original.


class CannotRerun(UserCodeError):
    """A call cannot be run again safely. The message completes the sentence "It could not be run again, because"."""


def replicate(model: nn.Module, on_copy: OnCopy) -> nn.Module:
    """Modules and their containers are new, and so are buffers. Weights are new leaves over the same memory.

    The user's hooks are left behind, apart from those with which torch itself computes weights.
    """
    with torch.inference_mode(False), torch.no_grad():
        replica: nn.Module = _Copier(on_copy).copy(model)
    return replica


def weight_bytes(model: nn.Module) -> int:
    tensors = (*model.parameters(), *model.buffers())
    real = (
        tensor for tensor in tensors if not isinstance(tensor, torch_internals.Uninitialized) and not tensor.is_meta
    )
    return sum(tensor.numel() * tensor.element_size() for tensor in real)


class _Copier:
    def __init__(self, on_copy: OnCopy) -> None:
        self._on_copy = on_copy
        self._made: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = value  # A container that holds itself ends here.
            self._made[id(value)] = self._copy(value)
        return self._made[id(value)]

    def _copy(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, Tensor):
            return _alias(value)
        if issubclass(cls, nn.Module):
            return self._module(value) if unwrapped(value) is value else self.copy(unwrapped(value))
        if issubclass(cls, tuple | list | deque | dict):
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
        return value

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
        if isinstance(module, torch.jit.ScriptModule):
            twin: nn.Module = copy.deepcopy(module)
            for new, old in zip(twin.parameters(), module.parameters(), strict=True):
                new.requires_grad_(old.requires_grad)
            pairs = list(zip(twin.modules(), module.modules(), strict=True))
        else:
            twin = self._made[id(module)] = object.__new__(type(module))
            vars(twin).update({name: self.copy(item) for name, item in vars(module).items()})
            twin._buffers.update({name: _own_if_small(item) for name, item in twin._buffers.items()})
            torch_internals.uncompile(twin)
            for table in torch_internals.hook_tables(twin):
                for key in [key for key, hook in table.items() if not _home(hook).startswith("torch.nn.utils")]:
                    del table[key]
            pairs = [(twin, module)]
        for new_module, old_module in pairs:
            self._on_copy(new_module, old_module)
        return twin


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
    """Running statistics are copied. A large table stays shared, and a write to it is undone like one to a weight."""
    if buffer is None or isinstance(buffer, torch_internals.Uninitialized) or buffer.numel() > 1 << 16:
        return buffer
    return buffer.clone()


def _home(hook: Any) -> str:
    return str(getattr(hook, "__module__", None) or type(hook).__module__)
