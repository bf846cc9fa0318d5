"""RNN, GRU and LSTM layers and cells, in each form that their kernels take."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..support import torch_internals
from .registry import operators
from .work import Packed, Work

# The DeepSpeed convention's gate arithmetic for each hidden unit, by the number of gates.
_GATE_FLOPS = {1: 1, 3: 7, 4: 10}


def gate_flops(gate_rows: int, hidden: int, biased: bool) -> int:
    """What the DeepSpeed convention adds to ``2 * macs`` for one position of one layer and direction.

    It counts a product of n terms as 2n - 1, and the two biases make up for the two missing additions.
    """
    return _GATE_FLOPS[gate_rows // hidden] * hidden - (0 if biased else 2 * gate_rows)


def _stack(x: Tensor, state: Any, units: Sequence[Sequence[Tensor]], directions: int, rows: int) -> Work:
    """``units`` has the weights and biases of each layer and direction, lowest layer first."""
    positions = x.numel() // x.size(-1) if x.size(-1) else 0
    states = tuple(state) if isinstance(state, list | tuple) else (state,)
    work = Work(0, weights=units[0][:1], extent=positions, rows=rows)
    gradients: list[tuple[int, Sequence[Any]]] = []
    once: list[tuple[int, Sequence[Any]]] = []
    below: tuple[Any, ...] = (x,)
    for first in range(0, len(units), directions):
        layer = units[first : first + directions]
        for unit in layer:
            w_ih, w_hh, *projection = (tensor for tensor in unit if tensor.dim() == 2)
            inward, across = positions * w_ih.numel(), positions * w_hh.numel()
            start = rows * w_hh.numel()  # Each row's first position reads the initial state.
            earlier = (*below, *states, *unit)
            gradients += [(inward, (w_ih,)), (inward, below), (across, (w_hh,)), (across, earlier)]
            once += [(-start, earlier), (start, states[:1])]
            work.macs += inward + across
            for w_hr in projection:
                gradients += [(positions * w_hr.numel(), (w_hr,)), (positions * w_hr.numel(), earlier)]
                work.macs += positions * w_hr.numel()
            hidden = projection[0].size(1) if projection else w_hh.size(1)
            work.extra_flops += positions * gate_flops(w_ih.size(0), hidden, any(tensor.dim() == 1 for tensor in unit))
        below = (*below, *states, *(tensor for unit in layer for tensor in unit))
    work.gradients, work.row_gradients = gradients, once
    return work


def _split(weights: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    size = len(weights) // count
    return [weights[first : first + size] for first in range(0, len(weights), size)]


def _dense(x: Tensor, state: Any, units: Sequence[Sequence[Tensor]], bidirectional: bool, batch_first: bool) -> Work:
    work = _stack(x, state, units, 1 + bidirectional, x.size(0 if batch_first else 1))
    work.widths = (x.size(1 if batch_first else 0),)
    return work


def _packed(x: Tensor, sizes: Any, state: Any, units: Sequence[Sequence[Tensor]], bidirectional: bool) -> Work:
    work = _stack(x, state, units, 1 + bidirectional, int(sizes[0]))
    work.widths, work.extent = (len(sizes),), Packed(work.macs)
    return work


def is_packed_call(inputs: tuple[Any, ...]) -> bool:
    """Which overload of ``torch.lstm`` and its kin these arguments are for."""
    return isinstance(inputs[3], list | tuple)


@operators("lstm gru rnn_tanh rnn_relu _lstm_mps")
def layer(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    if is_packed_call(inputs):
        x, sizes, state, weights, _, layers, _, _, bidirectional = inputs[:9]
        return _packed(x, sizes, state, _split(weights, layers * (1 + bidirectional)), bidirectional)
    x, state, weights, _, layers, _, _, bidirectional, batch_first = inputs[:9]
    return _dense(x, state, _split(weights, layers * (1 + bidirectional)), bidirectional, batch_first)


@operators("quantized_lstm quantized_gru")
def quantised_layer(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    packed = is_packed_call(inputs)
    weights = inputs[3 if packed else 2]
    units = [torch_internals.packed_tensors(unit) for unit in weights]
    if packed:
        work = _packed(inputs[0], inputs[1], inputs[2], units, inputs[8])
    else:
        work = _dense(inputs[0], inputs[1], units, inputs[7], inputs[8])
    work.gradients, work.row_gradients, work.weights = (), (), weights[:1]
    return work


@operators("_cudnn_rnn miopen_rnn")
def fused_layer(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    x, weights, stride = inputs[:3]
    # cuDNN's schema has two more arguments than MIOpen's: the flat weight buffer and the projection size.
    state = inputs[4:6] if len(inputs) == 16 else inputs[3:5]
    batch_first, _, _, bidirectional, sizes, _ = inputs[-6:]
    units = _split(weights, len(weights) // stride)
    if len(sizes):
        return _packed(x, sizes, state, units, bidirectional)
    return _dense(x, state, units, bidirectional, batch_first)


@operators("mkldnn_rnn_layer")
def onednn_layer(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    """One layer and direction, always time-major. Without biases, their slots hold tensors shaped like weights."""
    return _dense(inputs[0], inputs[5:7], [inputs[1 : 5 if inputs[12] else 3]], False, False)


@operators("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(_: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    x, state, w_ih, w_hh = inputs[:4]
    rows = x.shape[0]
    gate_rows, hidden = w_hh.shape
    inward, across = rows * w_ih.numel(), rows * gate_rows * hidden
    h = state if isinstance(state, Tensor) else state[0]
    gradients = ((inward, (w_ih,)), (inward, (x,)), (across, (w_hh,)), (across, (h,)))
    extra = rows * gate_flops(gate_rows, hidden, len(inputs) > 4 and inputs[4] is not None)
    return Work(inward + across, gradients, (w_ih,), rows, extra, rows)


_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@operators(" ".join(f"quantized_{kind}_cell" for kind in _CELLS))
@operators(" ".join(f"quantized_{kind}_cell_dynamic" for kind in _CELLS), "quantized")
def quantised_cell(operator: Any, inputs: tuple[Any, ...], output: Any) -> Work:
    rows, features = inputs[0].shape
    hidden = (output if isinstance(output, Tensor) else output[0]).size(-1)
    gate_rows = hidden * (4 if "lstm" in operator.__name__ else 3 if "gru" in operator.__name__ else 1)
    extra = rows * gate_flops(gate_rows, hidden, True)
    return Work(rows * gate_rows * (features + hidden), (), inputs[2:3], rows, extra, rows)
