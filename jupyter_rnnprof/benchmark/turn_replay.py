"""Runs a traced turn of a loop over RNN cells on made-up values: turn by turn, or all turns at once on fused layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..capture.ledger.cell_loops import (
    CallRole,
    MadeTensor,
    OutsideTensor,
    TensorForm,
    Turn,
    TurnCall,
    TurnIndex,
    references_in,
)
from ..results.cell_fusion import CellMode, LoopedCell
from ..support.nesting import tensors_in

_MODES: dict[str, CellMode] = {
    "lstm_cell": "LSTM",
    "gru_cell": "GRU",
    "rnn_tanh_cell": "RNN_TANH",
    "rnn_relu_cell": "RNN_RELU",
}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_POSITION_WISE = (functional.linear, functional.embedding, functional.dropout)
_COMPARED_TURNS = 16
_SCALE = 0.1  # Of made-up values, at which no gate saturates.
Reference = MadeTensor | OutsideTensor


def cells_in(turn: Turn) -> list[LoopedCell]:
    """In the order in which a turn runs them. The traced one ends with the first."""
    *later, first = (call for call in turn if call.role is CallRole.CELL)
    batch_first = next((call.axis == 1 for call in reversed(turn) if call.role is CallRole.READS), True)
    return [_described(call, batch_first) for call in (first, *later)]


def _described(call: TurnCall, batch_first: bool = False) -> LoopedCell:
    sizes = (weight.form.shape[1] for weight in call.args[2:4])
    return LoopedCell(call.cell, _MODES[call.func.__name__], next(sizes), next(sizes), any(call.args[4:]), batch_first)


class TurnReplay:
    """Both forms share their weights. Each leaves its results for ``backward``."""

    def __init__(self, turn: Turn, turns: int) -> None:
        self._turn, self._turns = turn, turns
        self.device = turn[-1].outputs[0].device
        self._outside: dict[int, Tensor] = {}
        for call in turn:
            for place, one in enumerate(references_in((call.args, call.keywords))):
                if isinstance(one, OutsideTensor) and one.key not in self._outside:
                    is_sequence = not place and call.role in (CallRole.READS, CallRole.WRITES)
                    shape = [*[turns] * one.per_turn, *one.form.shape]
                    shape[call.axis : call.axis + 1] = [turns] if is_sequence else shape[call.axis : call.axis + 1]
                    self._outside[one.key] = _made_up(replace(one.form, shape=tuple(shape)))
        self._first = [[_made_up(replace(form, requires_grad=False)) for form in call.outputs] for call in turn]
        self._cells = {place: self._modules(call) for place, call in enumerate(turn) if call.role is CallRole.CELL}
        self._calls = [
            _bound(replace(call, func=self._cells[place][0], args=call.args[:2]) if place in self._cells else call)
            for place, call in enumerate(turn)
        ]

    def looped(self) -> list[Tensor]:
        turn, latest = self._turn, [[tensor.clone() for tensor in outputs] for outputs in self._first]
        written = {call.args[0].key for call in turn if call.role is CallRole.WRITES}
        outside: dict[int, Any] = dict(self._outside)
        outside.update((key, torch.zeros_like(outside[key])) for key in written)
        listed = {one.key for call in turn for one in call.inputs if isinstance(one, OutsideTensor) and one.per_turn}
        outside.update((key, outside[key].unbind()) for key in listed)
        collected: dict[int, list[Tensor]] = {place: [] for place in self._ends(turn)}
        for number in range(self._turns):
            for place, call in enumerate(self._calls):
                output = call(latest, outside, number)
                latest[place] = output if isinstance(output, tuple) else (output,)  # type: ignore[call-overload]
            for place, outputs in collected.items():
                outputs.append(latest[place][0])
        totals = [latest[place][0] for place, call in enumerate(turn) if call.role is CallRole.GATHERS]
        return [*map(torch.stack, collected.values()), *totals, *(outside[key] for key in written)]

    def fused(self) -> list[Tensor]:
        made: dict[int, list[Tensor]] = {}
        kept = tuple(call for call in self._turn if call.role not in (CallRole.GATHERS, CallRole.WRITES))
        return [self._all_turns(MadeTensor(place, 0), made) for place in self._ends(kept)]

    def backward(self, results: list[Tensor]) -> None:
        if roots := [result for result in results if result.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])

    def drop_gradients(self) -> None:
        for tensor in self._outside.values():
            tensor.grad = None

    def cells_agree(self) -> bool:
        """Whether each fused layer gives its cell's outputs, final state and, in grad mode, gradients."""
        return all(_agree(*pair, self._turn[place].outputs[0], self._turns) for place, pair in self._cells.items())

    def _ends(self, calls: Turn) -> list[int]:
        """The places of those whose results none of them reads, and which the user's loop so must collect."""
        read = {one.call for call in calls for one in call.inputs if isinstance(one, MadeTensor)}
        makers = (CallRole.CELL, CallRole.MAPS)
        return [at for at, call in enumerate(self._turn) if call.role in makers and call.outputs and at not in read]

    def _modules(self, call: TurnCall) -> tuple[nn.RNNCellBase, nn.RNNBase]:
        """The cell, and the layer that shares its weights."""
        described = _described(call)
        kind, _, activation = described.mode.partition("_")
        sizes, settings = (described.input_size, described.hidden_size), {"nonlinearity": activation.lower()}
        cell, layer = (
            getattr(nn, name)(*sizes, bias=described.bias, device="meta", **(settings if activation else {}))
            for name in (f"{kind}Cell", kind)
        )
        for name, one in zip(_WEIGHTS, call.args[2:], strict=False):
            if one is not None:
                values = self._outside[one.key].detach().uniform_(-1, 1) / described.hidden_size**0.5
                weight = self._outside[one.key] = nn.Parameter(values, one.form.requires_grad)
                setattr(cell, name, weight)
                setattr(layer, f"{name}_l0", weight)
        layer.flatten_parameters()
        return cell, layer

    def _all_turns(self, one: Reference, made: dict[int, list[Tensor]]) -> Tensor:
        """Its values in every turn, along a new first axis."""
        if isinstance(one, OutsideTensor):
            whole = self._outside[one.key]
            return whole if one.per_turn else whole.expand(self._turns, *whole.shape)
        if one.call not in made:
            made[one.call] = self._at_once(one.call, made)
        return made[one.call][one.output]

    def _at_once(self, place: int, made: dict[int, list[Tensor]]) -> list[Tensor]:
        call, turns = self._turn[place], self._turns
        if call.role is CallRole.CELL:
            layer, rows = self._cells[place][1], call.outputs[0].shape[0]
            return [layer(self._all_turns(call.args[0], made).reshape(turns, rows, -1))[0]]
        if call.role is CallRole.READS:
            index = (*call.args[1][: call.axis], slice(None), *call.args[1][call.axis + 1 :])
            axis = sum(not isinstance(part, int) for part in index[: call.axis])
            return [self._outside[call.args[0].key][index].movedim(axis, 0).reshape(turns, *call.outputs[0].shape)]
        varying = [one for one in dict.fromkeys(call.inputs) if isinstance(one, MadeTensor) or one.per_turn]
        if call.role is CallRole.GATHERS or not varying:
            return [tensor.expand(turns, *tensor.shape) for tensor in self._first[place]]

        fixed = {one: self._outside[one.key] for one in call.inputs if isinstance(one, OutsideTensor)}

        def one_turn(*tensors: Tensor) -> Any:
            args, keywords = _filled((call.args, call.keywords), fixed | dict(zip(varying, tensors, strict=True)))
            return call.func(*args, **dict(keywords))

        # A rewritten loop calls these on the whole sequence, and so does not pay for vmap.
        on_any_shape = call.func in _POSITION_WISE and varying == [call.args[0]]
        every_turn = one_turn if on_any_shape else torch.vmap(one_turn, randomness="different")
        return list(tensors_in(every_turn(*(self._all_turns(one, made) for one in varying))))


def _agree(cell: nn.RNNCellBase, layer: nn.RNNBase, output: TensorForm, turns: int) -> bool:
    shape = (min(turns, _COMPARED_TURNS), output.shape[0], cell.input_size)
    x, states = _made_up(replace(output, shape=shape, requires_grad=True)), [None]
    for position in x:
        states.append(cell(position, states[-1]))
    outputs, last = layer(x)
    looped = [torch.stack([next(tensors_in(state)) for state in states[1:]]), *tensors_in(states[-1])]
    fused = [outputs, *(state[0] for state in tensors_in(last))]
    learning = [one for one in (x, *cell.parameters()) if one.requires_grad]
    for results in (looped, fused) if torch.is_grad_enabled() else ():
        results.extend(torch.autograd.grad(results[0].square().sum(), learning))
    # cuDNN rounds float32 products to ten bits by default.
    exact = output.dtype == torch.float64 or (output.dtype == torch.float32 and output.device.type == "cpu")
    tolerance = 1e-3 if exact else 5e-2
    return all(bool((a - b).abs().max() <= tolerance * a.abs().max()) for a, b in zip(looped, fused, strict=True))


def _made_up(form: TensorForm) -> Tensor:
    """Zero is a valid id and label for every table and loss."""
    if not form.dtype.is_floating_point:
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)
    return (_SCALE * torch.randn(form.shape, dtype=form.dtype, device=form.device)).requires_grad_(form.requires_grad)


def _filled(value: Any, tensors: dict[Any, Tensor]) -> Any:
    if isinstance(value, MadeTensor | OutsideTensor):
        return tensors[value]
    return type(value)(_filled(item, tensors) for item in value) if isinstance(value, tuple | list) else value


# Is given each call's latest outputs, the tensors from outside, and the turn's number.
_Getter = Callable[[Any, dict[int, Any], int], Any]


def _bound(call: TurnCall) -> _Getter:
    """All that can be worked out before the clock starts is, as the user's loop pays for none of it."""
    func, args, keywords = call.func, _getter(call.args), _getter(call.keywords)
    if not any(references_in(call.keywords)):
        func = partial(func, **dict(call.keywords))
        return lambda latest, outside, number: func(*args(latest, outside, number))
    return lambda *now: func(*args(*now), **dict(keywords(*now)))


def _getter(value: Any) -> _Getter:
    if isinstance(value, MadeTensor):
        return lambda latest, outside, number: latest[value.call][value.output]
    if isinstance(value, OutsideTensor) and value.per_turn:
        return lambda latest, outside, number: outside[value.key][number]
    if isinstance(value, OutsideTensor):
        return lambda latest, outside, number: outside[value.key]
    if isinstance(value, TurnIndex):
        return lambda latest, outside, number: number
    if isinstance(value, slice) and isinstance(value.start, TurnIndex):
        return lambda latest, outside, number: slice(number, number + 1)
    if isinstance(value, tuple | list):
        kind, items = type(value), list(map(_getter, value))
        return lambda latest, outside, number: kind([item(latest, outside, number) for item in items])
    return lambda latest, outside, number: value
