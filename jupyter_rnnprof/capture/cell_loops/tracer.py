"""Follows every call in the first turns of a loop over RNN cells, to see whether a turn needs the one before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from ...support import torch_internals
from ...support.nesting import tensors_in
from ..hooks.state import Args, Kwargs
from ..ledger.cell_loops import (
    CallRole,
    MadeTensor,
    OutsideTensor,
    TensorForm,
    Turn,
    TurnCall,
    TurnIndex,
    references_in,
)
from ..naming.layers import LayerId

CELL_FUNCTIONS = {
    getattr(torch.ops.aten, name): getattr(torch, name)
    for name in ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
}
_MOST_CALLS = 128  # In one turn.
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)
_INDEXING = {"__getitem__": CallRole.READS, "select": CallRole.READS, "__setitem__": CallRole.WRITES}
_GATHERING = {"add", "add_", "__add__", "__iadd__", "__radd__", "cat", "where", "max", "maximum"}
_NO_CELLS: frozenset[LayerId] = frozenset()


class _Unfusable(Exception):
    """The call rules a fused layer out, if it is part of the loop."""


@dataclass(slots=True)
class _SeenTurn:
    """The calls after one call of the loop's first cell, up to and with the next."""

    calls: list[TurnCall]
    unfusable: bool = False


class TurnTracer:
    """It stands in ``HookState.provenance``. What it sees after a loop's last turn is never judged."""

    def __init__(self, first: LayerId, in_cell: Callable[[], bool], on_full: Callable[[], None]) -> None:
        self._first, self._in_cell, self._on_full = first, in_cell, on_full
        self._turns = [_SeenTurn([])]
        self._made: dict[int, MadeTensor] = {}  # By the tensor's id.
        self._sources: dict[int | None, frozenset[LayerId]] = {}  # By storage: the cells that its values came from.
        self._states: set[int | None] = set()
        self.complete = True

    @property
    def turns(self) -> int:
        return len(self._turns) - 1

    def accept(self, value: Any) -> None:
        """It was made out of sight, as by an ``autograd.Function``, and nothing shows from what."""
        self._turns[-1].unfusable = True

    def see(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        name = getattr(func, "__name__", "")
        if torch_internals.operator_of(func) in CELL_FUNCTIONS:
            return
        if name in ("squeeze", "unsqueeze") and self._in_cell():  # Around a row that has no batch axis.
            self._made.pop(id(output), None)
            if id(args[0]) in self._made:
                self._made[id(output)] = self._made[id(args[0])]
            return
        try:
            self._judge(name, list(tensors_in((args, kwargs))), list(tensors_in(output)))
            self._add(CallRole.MAPS, func, args, kwargs, output)
        except _Unfusable:
            self._turns[-1].unfusable = True
        if self._turns[-1].unfusable or len(self._turns[-1].calls) > _MOST_CALLS:
            self._turns[-1].unfusable = True
            self._on_full()

    def see_cell(self, layer: LayerId, operator: Any, inputs: Args, output: Any) -> None:
        sources, seen = self._sources.get(torch_internals.storage_of(inputs[0]), _NO_CELLS), self._turns[-1]
        seen.unfusable |= layer in sources or not all(type(one) is nn.Parameter for one in tensors_in(inputs[2:]))
        for tensor in tensors_in(output):
            self._states.add(storage := torch_internals.storage_of(tensor))
            self._sources[storage] = sources | {layer}
        self._add(CallRole.CELL, CELL_FUNCTIONS[operator], inputs, {}, output, layer.name)
        if layer is self._first:
            self._turns.append(_SeenTurn([]))

    def turn(self) -> Turn | None:
        """The last whole one, or None if no fused layer can replace the loop. It takes four ``turns``."""
        whole = self._turns[2:-1]  # The first sets the states up.
        if not self.complete or any(seen.unfusable for seen in self._turns[:-1]):
            return None
        if len({tuple(call.func for call in seen.calls) for seen in whole}) > 1:
            return None
        try:
            pairs = enumerate(zip(whole[-2].calls, whole[-1].calls, strict=True))
            turn = tuple(_with_role(place, before, call) for place, (before, call) in pairs)
            _check_order(turn)
        except _Unfusable:
            return None
        return turn

    def _judge(self, name: str, given: list[Tensor], outputs: list[Tensor]) -> None:
        if any(type(one) not in (Tensor, nn.Parameter) or one.is_nested for one in (*given, *outputs)):
            raise _Unfusable
        storages = list(map(torch_internals.storage_of, given))
        sources = _NO_CELLS.union(*(self._sources.get(storage, ()) for storage in storages))
        in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        if in_place and storages and storages[0] in self._states:
            raise _Unfusable
        if sources and name != "__setitem__":
            # A choice of token or a number in Python may be fed back in some turns only, as in scheduled sampling.
            chooses = not outputs or not all(one.is_floating_point() for one in outputs)
            attends = any(one.dim() > 2 and one.size(0) > 1 < one.size(1) for one in given if not self._is_own(one))
            if chooses or attends or name in ("bmm", "scaled_dot_product_attention"):
                raise _Unfusable
        for storage in (*map(torch_internals.storage_of, outputs), *storages[:1] * in_place):
            if storage not in storages:  # The memory of a dead state may be used again.
                self._states.discard(storage)
            if storage not in storages or in_place:
                self._sources[storage] = sources

    def _is_own(self, tensor: Tensor) -> bool:
        return bool(self._sources.get(torch_internals.storage_of(tensor)))

    def _add(self, role: CallRole, func: Any, args: Args, kwargs: Kwargs, output: Any, cell: str = "") -> None:
        calls, outputs = self._turns[-1].calls, list(tensors_in(output))
        forms = tuple(map(TensorForm.of, outputs))
        calls.append(TurnCall(role, func, self._named(args), self._named(tuple(kwargs.items())), forms, cell))
        self._made.update((id(tensor), MadeTensor(len(calls) - 1, place)) for place, tensor in enumerate(outputs))

    def _named(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._made.get(id(value)) or OutsideTensor(id(value), TensorForm.of(value))
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self._named, value))
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
        if not all(isinstance(part, _PLAIN) for part in parts):
            raise _Unfusable
        return value


def _with_role(place: int, before: TurnCall, call: TurnCall) -> TurnCall:
    """From how the call differs from one turn to the next."""
    name = getattr(call.func, "__name__", "")
    call = replace(call, args=_per_turn(before.args, call.args), keywords=_per_turn(before.keywords, call.keywords))
    if call.role is CallRole.CELL:
        return call
    if any(isinstance(one, MadeTensor) and one.call == place for one in call.inputs):
        if name not in _GATHERING:
            raise _Unfusable
        return replace(call, role=CallRole.GATHERS)
    whole = call.args[0] if call.args else None
    if name not in _INDEXING or not isinstance(whole, OutsideTensor) or whole.per_turn or len(call.args) < 2:
        return call
    earlier, index = (_as_index(one.args, name == "select", len(whole.form.shape)) for one in (before, call))
    moved = [axis for axis, (old, new) in enumerate(zip(earlier, index, strict=False)) if old != new]
    if not moved:
        return call
    if len(moved) > 1 or None in index[: moved[0]] or any(references_in(index)):
        raise _Unfusable
    (axis,), role = moved, _INDEXING[name]
    index[axis] = slice(TurnIndex(), TurnIndex(1)) if isinstance(index[axis], slice) else TurnIndex()
    func, value = (Tensor.__setitem__, call.args[2:]) if role is CallRole.WRITES else (Tensor.__getitem__, ())
    return replace(call, role=role, func=func, args=(whole, tuple(index), *value), axis=axis)


def _as_index(args: Args, selects: bool, axes: int) -> list[Any]:
    """With no ellipsis."""
    if selects:
        return [*[slice(None)] * (args[1] % axes), *args[2:]]
    index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    if ... in index:
        at = index.index(...)
        index[at : at + 1] = [slice(None)] * (axes + 1 - len(index) + index.count(None))
    return index


def _per_turn(before: Any, value: Any) -> Any:
    if isinstance(value, OutsideTensor) and isinstance(before, OutsideTensor):
        return replace(value, per_turn=value.key != before.key)
    if isinstance(value, tuple | list) and isinstance(before, tuple | list) and len(value) == len(before):
        return type(value)(map(_per_turn, before, value))
    return value


def _check_order(turn: Turn) -> None:
    """Only a cell may carry a state from turn to turn, and a fused LSTM gives no cell state but the last."""
    reads = [[one for one in call.inputs if isinstance(one, MadeTensor)] for call in turn]
    for one in (one for made in reads for one in made):
        if one.call >= len(turn) or one.output >= len(turn[one.call].outputs):
            raise _Unfusable
        if one.output and turn[one.call].role is CallRole.CELL:
            raise _Unfusable
    try:
        TopologicalSorter({place: {one.call for one in made} - {place} for place, made in enumerate(reads)}).prepare()
    except CycleError:
        raise _Unfusable from None
