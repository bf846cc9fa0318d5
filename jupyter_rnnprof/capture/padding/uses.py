"""Sees whether a model uses an argument as lengths or as a padding mask, where its name does not say."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...support import torch_internals
from .claims import Leaf

_MOST_FOLLOWED = 1024
_LEAST_TURNS = 3  # Fewer comparisons with a number are thresholds on a feature.
_CASTS = "to cpu cuda long int float double half bfloat16 bool type type_as tensor as_tensor from_numpy clone detach"
_VIEWS = "view reshape unsqueeze squeeze expand expand_as repeat tile flatten contiguous t transpose unbind"
_KEEPING = {*_CASTS.split(), *_VIEWS.split(), "getitem", "clamp", "clamp_min", "invert", "logical_not"}
_SCALING = {"floordiv", "floor_divide", "div", "truediv", "mul"}
_COMPARING = {"lt", "le", "gt", "ge"}
_PICKING = {"gather", "take_along_dim"}


class _Derived(NamedTuple):
    value: Any  # It is held so that its id stays its own.
    leaf: Leaf
    offset: int | None  # What has been added to the argument. None once it has been scaled, as after a stride.


class ArgumentUses:
    """It sets ``Leaf.used``, and reads no value from a device."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.open = set(leaves)  # Those that have not been used so yet.
        self._derived = {id(leaf.value): _Derived(leaf.value, leaf, 0) for leaf in leaves}
        self._thresholds: defaultdict[Leaf, set[int]] = defaultdict(set)
        self._stops: set[int] = set()  # Of slices.
        self._picks: set[tuple[int, ...]] = set()  # Indices made of two numbers.

    def see(self, func: Any, args: tuple[Any, ...], output: Any) -> None:
        name, derived = _name_of(func), self._derived
        if name == "getitem" and id(args[0]) not in derived:
            self._indexed(args[1] if isinstance(args[1], tuple) else args[1:])
            return
        for place, arg in enumerate(args[:3]):
            if (origin := derived.get(id(arg))) is not None and origin.leaf in self.open:
                with torch_internals.functions_off():
                    if self._is_use(name, place, origin, args, output):
                        self._mark(origin.leaf)
                    elif place == 0:
                        self._derive(name, origin, args, output)

    def cut_rows_at(self, lengths: tuple[int, ...]) -> bool:
        """Whether Python's own numbers, which cannot be followed, sliced each row there or picked its last position."""
        lasts = [(row, length - 1) for row, length in enumerate(lengths)]
        picked = self._picks == set(lasts) or self._picks == {last[::-1] for last in lasts}
        return len(set(lengths)) > 1 and (picked or self._stops == set(lengths))

    def _mark(self, leaf: Leaf) -> None:
        leaf.used = True
        self.open.discard(leaf)

    def _is_use(self, name: str, place: int, origin: _Derived, args: tuple[Any, ...], output: Any) -> bool:
        if not isinstance(output, Tensor) or output.is_nested:
            return False
        if _is_flags(origin.leaf):
            hides = name == "masked_fill" and place == 1 and isinstance(args[-1], float) and args[-1] <= -1e4
            return hides or (name == "sum" and output.dim() > 0)
        if name in _COMPARING and len(args) == 2:
            return self._is_range(args[1 - place], origin.leaf)
        pooled = isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].dim() > 1
        if name in _PICKING:
            return place > 0 and origin.offset == -1 and pooled and args[0].dim() > 2
        return name in ("div", "truediv") and place == 1 and origin.offset == 0 and pooled and args[0].dim() == 2

    def _is_range(self, other: Any, leaf: Leaf) -> bool:
        """Whether what the argument is compared with counts positions, at once or turn by turn."""
        if isinstance(other, Tensor):
            return other.numel() > 1 and not other.is_floating_point() and id(other) not in self._derived
        if isinstance(other, int):
            (seen := self._thresholds[leaf]).add(other)
            return seen >= set(range(other - _LEAST_TURNS + 1, other + 1))
        return False

    def _derive(self, name: str, origin: _Derived, args: tuple[Any, ...], output: Any) -> None:
        offset, by_number = origin.offset, len(args) > 1 and isinstance(args[1], int)
        if name in ("add", "sub") and by_number:
            offset = None if offset is None else offset + (args[1] if name == "add" else -args[1])
        elif name in _SCALING and by_number:
            offset = None
        elif name not in _KEEPING:
            return
        for tensor in output if isinstance(output, tuple) else (output,):
            if isinstance(tensor, Tensor) and len(self._derived) < _MOST_FOLLOWED:
                self._derived[id(tensor)] = _Derived(tensor, origin.leaf, offset)

    def _indexed(self, index: tuple[Any, ...]) -> None:
        """One index alone looks something up in a table, as a day of the week does."""
        parts = [part for part in index if not isinstance(part, slice) and part is not None and part is not ...]
        for part in index:
            sliced = isinstance(part, slice) and (part.start is None or (type(part.start) is int and not part.start))
            value = part.stop if sliced else part
            if (origin := self._derived.get(id(value))) is not None and not _is_flags(origin.leaf):
                if origin.offset == 0 if sliced else origin.offset == -1 and len(parts) > 1:
                    self._mark(origin.leaf)
            elif sliced and type(value) is int and len(self._stops) < _MOST_FOLLOWED:
                self._stops.add(value)
        if len(parts) == 2 and all(type(part) is int for part in parts) and len(self._picks) < _MOST_FOLLOWED:
            self._picks.add(tuple(parts))


def is_in_doubt(leaf: Leaf) -> bool:
    """Whether it may be lengths or a mask by its form, and its name says neither that nor something else."""
    value = leaf.value
    if isinstance(value, int | PackedSequence) or value is None or leaf.in_cache:
        return False
    if isinstance(value, Tensor):
        if value.is_nested or value.is_floating_point() or not (_is_flags(leaf) or value.shape[1:] in ((), (1,))):
            return False
        if value.dim() == 0 or (_is_flags(leaf) and (value.dim() != 2 or leaf.sounds_like_mask)):
            return False
    named = leaf.named_as_lengths or leaf.sounds_like_labels or leaf.words & {"position", "ids", "mask", "token"}
    return not named


def _is_flags(leaf: Leaf) -> bool:
    return isinstance(leaf.value, Tensor) and leaf.value.dtype is torch.bool


@cache
def _name_of(func: Any) -> str:
    return str(getattr(func, "__name__", "")).partition(".")[0].strip("_")
