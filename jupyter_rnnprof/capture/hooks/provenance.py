"""Tells an ``autograd.Function`` that is made of torch's operators from one that runs a kernel of its own.

No mode sees such a kernel, only its traces: values that leave torch, memory that is read though no operator wrote it,
or a result that no operator made.

So a kernel goes unnoticed if it only changes a computed tensor in place, or is called outside any such function.
"""

from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Protocol

from torch import Tensor

from ...support import torch_internals
from ...support.nesting import tensors_in


class _Contents(Enum):
    COMPUTED = auto()
    BLANK = auto()
    ZEROS = auto()


class _Effect(Enum):
    COMPUTES = auto()
    UPDATES = auto()  # Its first argument, from what that held.
    OVERWRITES = auto()  # Its first argument.
    WRITES_ANY = auto()  # A collective or a custom operator.
    ALLOCATES = auto()
    ALLOCATES_ZEROS = auto()
    MAKES = auto()  # Reads only its arguments' shapes.
    CONVERTS = auto()  # Its first argument, blank or not, and reads only the type of any other.
    ZEROES = auto()
    EXPORTS = auto()


_EFFECTS = {
    name: effect
    for effect, names in (
        (_Effect.ALLOCATES, "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
        (_Effect.ALLOCATES_ZEROS, "zeros zeros_like new_zeros"),
        (_Effect.CONVERTS, "to _to_copy type type_as float half bfloat16 double cpu cuda contiguous"),
        (_Effect.ZEROES, "zero_"),
        (_Effect.MAKES, "ones_like full_like rand_like randn_like randint_like new_ones new_full new_tensor"),
        (_Effect.UPDATES, "add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __itruediv__"),
        (_Effect.OVERWRITES, "__setitem__"),
        (_Effect.COMPUTES, "requires_grad_ detach_ resize_ squeeze_ unsqueeze_ transpose_ t_"),
        (_Effect.EXPORTS, "numpy __array__ __dlpack__ data_ptr tolist"),
    )
    for name in names.split()
}


@lru_cache(maxsize=1024)
def _effect_of(func: Any) -> _Effect:
    name = str(getattr(func, "__name__", ""))
    if (operator := torch_internals.operator_of(func)) is not None:
        namespace, _, name = torch_internals.operator_name(operator).partition(".")
        if namespace != "aten":
            return _Effect.WRITES_ANY
    elif str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        return _Effect.WRITES_ANY
    in_place = name.endswith("_") and not name.endswith("__")
    return _EFFECTS.get(name, _Effect.OVERWRITES if in_place else _Effect.COMPUTES)


def _storages(value: Any) -> list[int]:
    found = (torch_internals.storage_of(tensor) for tensor in tensors_in(value) if torch_internals.has_elements(tensor))
    return [storage for storage in found if storage is not None]


class CallTracer(Protocol):
    """Is shown every call for a while. ``Provenance`` says what each member means."""

    complete: bool

    def see(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None: ...
    def accept(self, value: Any) -> None: ...


class Provenance:
    """Where the tensors came from, during one forward or backward of a function. It keeps none of them."""

    def __init__(self, inputs: Any) -> None:
        self._memory = dict.fromkeys(_storages(inputs), _Contents.COMPUTED)
        self._kernel_ran = False
        self.complete = True  # Else torch itself made tensors out of sight, as a nested backward pass does.

    def see(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        """A function or operator has returned."""
        effect, memory = _effect_of(func), self._memory
        if effect is _Effect.EXPORTS:
            # Lists of lengths or indices and single figures are read for other ends.
            values = args[0].is_floating_point() or args[0].is_complex() or args[0].dim() > 1
            self._kernel_ran |= values and args[0].numel() > 1
            return
        given, first = _storages((args, kwargs)), args[:1] or list(kwargs.values())[:1]
        made = [storage for storage in _storages(output) if storage not in given]
        if effect is _Effect.WRITES_ANY:
            self.accept((args, kwargs, output))
        elif effect in (_Effect.ALLOCATES, _Effect.ALLOCATES_ZEROS, _Effect.MAKES):
            states = {_Effect.ALLOCATES: _Contents.BLANK, _Effect.ALLOCATES_ZEROS: _Contents.ZEROS}
            memory.update(dict.fromkeys(made, states.get(effect, _Contents.COMPUTED)))
        elif effect is _Effect.CONVERTS:
            source = next((memory.get(storage) for storage in _storages(first)), None)
            memory.update(dict.fromkeys(made, source or _Contents.COMPUTED))
        elif effect is _Effect.ZEROES:
            memory.update(dict.fromkeys(_storages(first), _Contents.ZEROS))
        else:
            written = _storages(torch_internals.out_arguments(func, kwargs) if effect is _Effect.COMPUTES else first)
            if made or written:  # A view reads nothing.
                read = given if effect is _Effect.UPDATES else (storage for storage in given if storage not in written)
                self._kernel_ran |= any(memory.get(storage) is _Contents.BLANK for storage in read)
                memory.update(dict.fromkeys(made + written, _Contents.COMPUTED))

    def accept(self, value: Any) -> None:
        """Whatever work made these tensors is accounted for elsewhere."""
        self._memory.update(dict.fromkeys(_storages(value), _Contents.COMPUTED))

    def shows_kernel(self, results: Iterable[Tensor]) -> bool:
        return self._kernel_ran or any(map(self._is_unexplained, results))

    def _is_unexplained(self, tensor: Tensor) -> bool:
        if not torch_internals.is_readable(tensor) or not tensor.numel():
            return False
        state = self._memory.get(torch_internals.storage_of(tensor) or 0)
        if state is _Contents.ZEROS:  # A kernel may add into them. To look would make the run wait for a device.
            return not tensor.is_cpu or bool(tensor.detach().count_nonzero())
        return state is _Contents.BLANK or (state is None and self.complete)
