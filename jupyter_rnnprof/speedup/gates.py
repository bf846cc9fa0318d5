"""The arithmetic of each cell, over one chunk of time steps.

A step costs a few microseconds a call, so each loop holds only what depends on the step before. In backward, a gate's
gradient is the state's gradient times a factor known from forward, and all factors are formed ahead of the loop.

Tanh goes through NumPy, on the tensors' own memory: it is as accurate as `torch.tanh`, which calls MKL, and up to ten
times as fast.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .direction import Weights
from .layout import PackedLayout
from .products import StepProduct, WeightGradient, project

_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input
_threshold_backward = torch.ops.aten.threshold_backward.grad_input


class Steps(NamedTuple):
    """One chunk's part of a direction's buffers: the states after each step, and what else the cell keeps."""

    sizes: list[int]
    states: Sequence[Tensor]
    activations: Sequence[Tensor]

    def each(self, *tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
        """For each step in order, its rows of every tensor."""
        return zip(*(tensor.unsafe_split_with_sizes(self.sizes) for tensor in tensors), strict=True)

    def backwards(self, *tensors: Tensor) -> "reversed[tuple[int, tuple[Tensor, ...]]]":
        """For each step from the last, its batch size and its rows of every tensor."""
        return reversed(list(zip(self.sizes, self.each(*tensors), strict=True)))


class Gates:
    """A direction's weights, made ready either for forward or for backward."""

    activation_widths: tuple[int, ...] = ()  # in units of the hidden size

    def __init__(self, weights: Weights[Tensor], layout: PackedLayout, *, backward: bool) -> None:
        self.weights = weights
        self.recurrent = StepProduct(weights.w_hh.t() if backward else weights.w_hh, layout)
        self.grad_w_hr: WeightGradient | None = None
        if weights.w_hr is not None:
            self.projection = StepProduct(weights.w_hr.t() if backward else weights.w_hr, layout)

    def _both_biases(self) -> Tensor | None:
        b_ih, b_hh = self.weights.b_ih, self.weights.b_hh
        return None if b_ih is None or b_hh is None else b_ih + b_hh

    def forward(self, data: Tensor, state: Sequence[Tensor], steps: Steps) -> None:
        """Fill the buffers of `steps`, starting from `state`, which has a row for each sequence in the first step."""
        raise NotImplementedError

    def backward(
        self, steps: Steps, before: Sequence[Tensor], grad_h: Tensor, carry: Sequence[Tensor], grad: Tensor, stop: bool
    ) -> None:
        """Write to `grad` the gradient of the recurrent product's result at each position.

        `before` holds the states ahead of each position, and `grad_h` the outputs' gradients, which become the states'
        whole gradients. `carry` holds a gradient for each state of each sequence, and is moved back in place from the
        chunk's end to its start. With `stop`, nothing needs h's gradient from before the first step.
        """
        raise NotImplementedError

    def to_input_side(self, grad: Tensor, grad_h: Tensor) -> bool:
        """Turn `grad` into the gradient of the input product's result. Returns whether the two differ."""
        return False


class Lstm(Gates):
    activation_widths = (4,)

    def forward(self, data: Tensor, state: Sequence[Tensor], steps: Steps) -> None:
        (gates,), (hs, cs), (h, c) = steps.activations, steps.states, state
        size = cs.shape[1]
        project(data, self.weights.w_ih, self._both_biases(), gates)
        squashed = all_squashed = torch.empty_like(c)
        g_array, c_array, squashed_array = gates.numpy()[:, 2 * size : 3 * size], cs.numpy(), all_squashed.numpy()
        add_recurrent, projects = self.recurrent.add, self.weights.w_hr is not None
        rows, start = steps.sizes[0], 0
        views = steps.each(gates, gates[:, : 2 * size], *gates.chunk(4, 1), hs, cs)
        for count, (ifgo, i_f, i, f, g, o, next_h, next_c) in zip(steps.sizes, views, strict=True):
            if count != rows:
                rows, h, c = count, h[:count], c[:count]
                squashed, squashed_array = all_squashed[:count], squashed_array[:count]
            end = start + count
            add_recurrent(h, count, ifgo)
            i_f.sigmoid_()
            o.sigmoid_()
            candidate = g_array[start:end]
            np.tanh(candidate, candidate)
            c = torch.mul(f, c, out=next_c).addcmul_(i, g)
            np.tanh(c_array[start:end], squashed_array)
            if projects:
                self.projection.write(squashed.mul_(o), count, next_h)
            else:
                torch.mul(squashed, o, out=next_h)
            h, start = next_h, end

    def backward(
        self, steps: Steps, before: Sequence[Tensor], grad_h: Tensor, carry: Sequence[Tensor], grad: Tensor, stop: bool
    ) -> None:
        i, f, g, o = steps.activations[0].chunk(4, 1)
        by_gate = grad.view(grad.shape[0], 4, -1)
        grad_i, grad_f, grad_g, grad_o = by_gate.unbind(1)
        h_to_c = torch.empty_like(steps.states[1])
        np.tanh(steps.states[1].numpy(), h_to_c.numpy())
        unprojected = h_to_c * o if self.grad_w_hr else None
        _sigmoid_backward(g, i, grad_input=grad_i)
        _sigmoid_backward(before[1], f, grad_input=grad_f)
        _tanh_backward(i, g, grad_input=grad_g)
        _sigmoid_backward(h_to_c, o, grad_input=grad_o)
        _tanh_backward(o, h_to_c, grad_input=h_to_c)

        write_recurrent, projects = self.recurrent.write, self.weights.w_hr is not None
        all_unprojected = torch.empty_like(carry[1]) if projects else carry[0]
        rows, left = 0, len(steps.sizes) - stop
        for count, (ifgo, ifg, d_o, d_h, to_c, forget) in steps.backwards(
            grad, by_gate[:, :3], grad_o, grad_h, h_to_c, f
        ):
            if count != rows:
                rows, carry_h, carry_c = count, carry[0][:count], carry[1][:count]
                carry_c_by_gate = carry_c.unsqueeze(1)
                d_unprojected = all_unprojected[:count] if projects else carry_h
            d_h.add_(carry_h)
            if projects:
                self.projection.write(d_h, count, d_unprojected)
                d_h = d_unprojected
            carry_c.addcmul_(d_h, to_c)
            d_o.mul_(d_h)
            ifg.mul_(carry_c_by_gate)
            carry_c.mul_(forget)
            if left:
                write_recurrent(ifgo, count, carry_h)
            left -= 1
        if self.grad_w_hr and unprojected is not None:
            self.grad_w_hr.add(grad_h, unprojected)


class Gru(Gates):
    # The reset gate, the update gate and the candidate's recurrent term; then the candidate.
    activation_widths = (3, 1)

    def forward(self, data: Tensor, state: Sequence[Tensor], steps: Steps) -> None:
        (gates, ns), (hs,), (h,) = steps.activations, steps.states, state
        size, bias = hs.shape[1], self.weights.b_hh
        both, from_h = gates[:, : 2 * size], gates[:, 2 * size :]
        project(data, self.weights.w_ih, self.weights.b_ih, gates)
        ns.copy_(from_h)
        from_h.zero_()
        if bias is not None:
            gates.add_(bias)
        n_array, add_recurrent = ns.numpy(), self.recurrent.add
        rows, start = steps.sizes[0], 0
        views = steps.each(gates, both, *gates.chunk(3, 1), ns, hs)
        for count, (rzn, r_z, r, z, hidden, n, next_h) in zip(steps.sizes, views, strict=True):
            if count != rows:
                rows, h = count, h[:count]
            add_recurrent(h, count, rzn)
            r_z.sigmoid_()
            n.addcmul_(r, hidden)
            candidate = n_array[start : start + count]
            np.tanh(candidate, candidate)
            h = torch.lerp(n, h, z, out=next_h)
            start += count

    def backward(
        self, steps: Steps, before: Sequence[Tensor], grad_h: Tensor, carry: Sequence[Tensor], grad: Tensor, stop: bool
    ) -> None:
        (r, z, hidden), n = steps.activations[0].chunk(3, 1), steps.activations[1]
        by_gate = grad.view(grad.shape[0], 3, -1)
        grad_r, grad_z, grad_hidden = by_gate.unbind(1)
        h_to_n = self._h_to_n = 1 - z
        _tanh_backward(h_to_n, n, grad_input=h_to_n)
        torch.mul(h_to_n, r, out=grad_hidden)
        _sigmoid_backward(torch.mul(h_to_n, hidden, out=grad_r), r, grad_input=grad_r)
        _sigmoid_backward(torch.sub(before[0], n, out=grad_z), z, grad_input=grad_z)

        add_recurrent = self.recurrent.add
        rows, left = 0, len(steps.sizes) - stop
        for count, (rzn, gates, d_h, d_h_by_gate, update) in steps.backwards(
            grad, by_gate, grad_h, grad_h.unsqueeze(1), z
        ):
            if count != rows:
                rows, carry_h = count, carry[0][:count]
            d_h.add_(carry_h)
            gates.mul_(d_h_by_gate)
            if left:
                add_recurrent(rzn, count, torch.mul(d_h, update, out=carry_h))
            left -= 1

    def to_input_side(self, grad: Tensor, grad_h: Tensor) -> bool:
        torch.mul(self._h_to_n, grad_h, out=grad[:, 2 * grad_h.shape[1] :])
        return True


class TanhRnn(Gates):
    def _activate(self, h: Tensor) -> None:
        array = h.numpy()
        np.tanh(array, array)

    def _activation_gradient(self, grad_h: Tensor, h: Tensor, out: Tensor) -> None:
        _tanh_backward(grad_h, h, grad_input=out)

    def forward(self, data: Tensor, state: Sequence[Tensor], steps: Steps) -> None:
        (hs,), (h,) = steps.states, state
        project(data, self.weights.w_ih, self._both_biases(), hs)
        rows = steps.sizes[0]
        for count, (next_h,) in zip(steps.sizes, steps.each(hs), strict=True):
            if count != rows:
                rows, h = count, h[:count]
            self.recurrent.add(h, count, next_h)
            self._activate(next_h)
            h = next_h

    def backward(
        self, steps: Steps, before: Sequence[Tensor], grad_h: Tensor, carry: Sequence[Tensor], grad: Tensor, stop: bool
    ) -> None:
        rows, left = 0, len(steps.sizes) - stop
        for count, (d_sum, d_h, h) in steps.backwards(grad, grad_h, steps.states[0]):
            if count != rows:
                rows, carry_h = count, carry[0][:count]
            self._activation_gradient(d_h.add_(carry_h), h, d_sum)
            if left:
                self.recurrent.write(d_sum, count, carry_h)
            left -= 1


class ReluRnn(TanhRnn):
    def _activate(self, h: Tensor) -> None:
        h.relu_()

    def _activation_gradient(self, grad_h: Tensor, h: Tensor, out: Tensor) -> None:
        _threshold_backward(grad_h, h, 0, grad_input=out)


CELLS: dict[str, type[Gates]] = {"LSTM": Lstm, "GRU": Gru, "RNN_TANH": TanhRnn, "RNN_RELU": ReluRnn}
