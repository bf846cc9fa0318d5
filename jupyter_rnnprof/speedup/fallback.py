"""One layer in plain torch, for what the compiled loop cannot run.

The stock kernel slices each step out of the whole input, and the backward of each slice fills a gradient of the whole
size. This loop splits the input once, which makes its backward linear in the length.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from .shapes import LayerShape


def run_in_torch(shape: LayerShape, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and final states, from the data, the initial states and the parameters."""
    first = 1 + len(shape.states())
    each = (len(inputs) - first) // shape.directions
    results = []
    for index in range(shape.directions):
        initial = [state[index] for state in inputs[1:first]]
        results.append(_direction(shape, inputs[0], initial, inputs[first + index * each :][:each], index == 1))
    outputs, *finals = zip(*results, strict=True)
    return [torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0], *map(torch.stack, finals)]


def _direction(
    shape: LayerShape, data: Tensor, initial: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    b_ih, b_hh = weights[2:4] if shape.has_biases else (None, None)
    steps = linear(data, weights[0], b_ih).split(shape.batch_sizes.tolist())
    order = -1 if reverse else 1
    state, outputs, ended = [part[: len(steps[::order][0])] for part in initial], [], []
    for from_input in steps[::order]:
        rows, had = len(from_input), len(state[0])
        if rows < had:
            state, done = map(list, zip(*(part.split((rows, had - rows)) for part in state), strict=True))
            ended.append(done)
        elif rows > had:
            state = [torch.cat((part, start[had:rows])) for part, start in zip(state, initial, strict=True)]
        state = _cell(shape.mode, from_input, linear(state[0], weights[1], b_hh), state)
        if shape.width != shape.hidden:
            state[0] = linear(state[0], weights[-1])
        outputs.append(state[0])
    return [torch.cat(outputs[::order]), *map(torch.cat, zip(state, *reversed(ended), strict=True))]


def _cell(mode: str, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
    if mode == "GRU":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_input.chunk(3, 1), from_state.chunk(3, 1)
        new = (x_n + (x_r + h_r).sigmoid_() * h_n).tanh_()
        return [(state[0] - new) * (x_z + h_z).sigmoid_() + new]
    total = from_state.add_(from_input)
    if mode != "LSTM":
        return [total.tanh_() if mode == "RNN_TANH" else total.relu_()]
    i, f, g, o = total.unsafe_chunk(4, 1)
    c = f.sigmoid_() * state[1] + i.sigmoid_() * g.tanh_()
    return [o.sigmoid_() * c.tanh(), c]
