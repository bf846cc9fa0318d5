"""Notes how a loop decides to stop, in a form that can be put to each row alone.

A stop test reduces a tensor to one number, may compare or combine such numbers, and reads the result into Python.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...support import torch_internals
from ...support.frames import call_site
from ..padding.lineage import NO_CALL, Lineage

_MOST_ELEMENTS = 1 << 16
# What each would give if all the rows were like one, from a table with a line for each row.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "all": lambda table: table.all(1),
    "any": lambda table: table.any(1),
    "max": lambda table: table.amax(1),
    "min": lambda table: table.amin(1),
    "sum": lambda table: table.sum(1) * len(table),
    "count_nonzero": lambda table: table.count_nonzero(1) * len(table),
}
_ENDED_WHEN = {"or": True, "add": True, "and": False, "mul": False}  # The value that a flag keeps once it has it.
_COMBINING = {*_ENDED_WHEN, "eq", "ne", "lt", "le", "gt", "ge", "not", "invert", "xor", "sub", "cpu"}
_READING = {"bool", "item", "int", "index", "tolist", "numpy"}


@dataclass(frozen=True, slots=True)
class Replay:
    """How one number was computed: ``func`` of copies of tensors, of constants, and of other such numbers."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...]
    rows: int  # The fewest that a reduced tensor had. A beam search has a row for each prompt in some.
    call: int  # The latest outermost call that it descends from.

    def for_each_row(self, rows: int, one_prompt: bool = False) -> Tensor | None:
        """None if a tensor that it reduced was not of these rows. Beside one value, one line is of a prompt's beams."""
        if self.func in _REDUCTIONS.values():
            own = len(self.args[0]) if one_prompt else self.rows
            each = self.func(self.args[0].cpu().reshape(own, -1))
            return None if rows % own else each.repeat_interleave(rows // own)
        args = [
            arg.for_each_row(rows, one_prompt or self.rows == 1) if isinstance(arg, Replay) else arg
            for arg in self.args
        ]
        return None if any(arg is None for arg in args) else self.func(*args).clone()


@dataclass(frozen=True, slots=True)
class StopTest:
    """A number that the loop read, and that may have decided whether it goes on."""

    site: Hashable
    replay: Replay
    outcome: bool | int


@dataclass(frozen=True, slots=True)
class Flags:
    """A value for each row, which may say whether it has ended."""

    site: Hashable
    values: Tensor
    ended_when: bool


@dataclass(frozen=True, slots=True)
class ReadOut:
    """Values that came from a model's output went into Python, where nothing can follow them."""

    value: Any
    call: int


Sign = StopTest | Flags | ReadOut


class SignReader:
    """Is shown light calls. It waits for no device, and reads no value that the user's code has not."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self.pending: dict[int, tuple[weakref.ref[Tensor], Replay]] = {}  # Numbers that have not been read yet.
        self.wants_flags = True  # They tell only when rows ended, which is of no use in a step that is skipped.

    def see(self, func: Any, args: tuple[Any, ...], output: Any, in_model: bool) -> Sign | None:
        name, first = _plain_name(func), args[0]
        if not name or not isinstance(first, Tensor):
            return None
        call = self._lineage.call_of(first)
        if name in _READING:
            if (entry := self.pending.pop(id(first), None)) is not None and isinstance(output, int):
                return StopTest(call_site(), entry[1], output)
            return None if call == NO_CALL else ReadOut(output, call)
        if name in _REDUCTIONS:
            if len(args) == 1 and isinstance(output, Tensor):
                self._reduced(_REDUCTIONS[name], first, output, call, in_model)
        elif self.pending and name in _COMBINING and any(id(arg) in self.pending for arg in args):
            self._combined(func, args, output)
        elif name in _ENDED_WHEN and not in_model:
            return self._flags(output, _ENDED_WHEN[name])
        elif name == "setitem" and not in_model and isinstance(args[-1], int):
            return self._flags(first, bool(args[-1]))
        return None

    def _reduced(self, func: Callable[..., Tensor], source: Tensor, output: Tensor, call: int, in_model: bool) -> None:
        with torch_internals.functions_off():
            if output.dim() or not _is_small_and_whole(source):
                return
            rows = len(source) if len(source) > 1 or source.dim() != 2 or in_model else source.size(1)
            if in_model and source.numel() != rows:  # Such as a check of the mask.
                return
        self._keep(output, Replay(func, (_copy(source),), rows, call))

    def _combined(self, func: Any, args: tuple[Any, ...], output: Any) -> None:
        parts = [self.pending[id(arg)][1] if id(arg) in self.pending else arg for arg in args]
        replays = [part for part in parts if isinstance(part, Replay)]
        if isinstance(output, Tensor) and all(isinstance(part, Replay | int | float) for part in parts):
            rows, call = min(each.rows for each in replays), max(each.call for each in replays)
            self._keep(output, Replay(func, tuple(parts), rows, call))

    def _keep(self, number: Tensor, replay: Replay) -> None:
        pending, key = self.pending, id(number)
        pending[key] = weakref.ref(number, lambda _: pending.pop(key, None)), replay

    def _flags(self, values: Any, ended_when: bool) -> Flags | None:
        if not (self.wants_flags and isinstance(values, Tensor)) or self._lineage.call_of(values) == NO_CALL:
            return None
        with torch_internals.functions_off():
            if not _is_small_and_whole(values) or values.numel() != max(values.shape):
                return None
        return Flags(call_site(), _copy(values), ended_when)


@cache
def _plain_name(func: Any) -> str:
    """One name for an operator's spellings, such as ``|``, ``|=`` and ``logical_or_``. Empty if it is no matter."""
    name = str(getattr(func, "__name__", "")).strip("_").removeprefix("logical_").removeprefix("bitwise_")
    if name[1:] in _ENDED_WHEN and name[0] in "ir":
        return name[1:]
    return name if name in (*_REDUCTIONS, *_COMBINING, *_READING, "setitem") else ""


def _is_small_and_whole(tensor: Tensor) -> bool:
    whole = not tensor.is_floating_point() and not tensor.is_complex() and torch_internals.is_readable(tensor)
    captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return whole and not captured and tensor.dim() > 0 and 0 < tensor.numel() <= _MOST_ELEMENTS


def _copy(tensor: Tensor) -> Tensor:
    with torch_internals.unobserved():
        return tensor.clone()
