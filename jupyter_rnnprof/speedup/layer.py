"""One layer of a stack, in both directions, as a single autograd node."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .direction import Direction, Request, Strategy, Weights, name_weights
from .layout import PackedLayout
from .memory import buffer
from .stock import STOCK, below_autograd, is_plain, transform_in_force, uncompiled

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """What the layers of one call share. A layer's inputs are its data, its initial states, then its parameters."""

    mode: str
    strategy: Strategy
    layout: PackedLayout
    has_biases: bool
    directions: int

    @property
    def states(self) -> int:
        return 2 if self.mode == "LSTM" else 1

    def weights(self, inputs: Sequence[T], index: int) -> Weights[T]:
        """One direction's parameters, out of a value for each input."""
        params = inputs[1 + self.states :]
        each = len(params) // self.directions
        return name_weights(params[index * each : (index + 1) * each], self.has_biases)

    def direction(self, inputs: Sequence[Tensor], index: int) -> Direction:
        initial = [state[index] for state in inputs[1 : 1 + self.states]]
        return Direction(self.mode, self.layout, index == 1, inputs[0], initial, self.weights(inputs, index))


def run_layer(setup: Setup, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The layer's output and final states."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return _forward(setup, inputs, keep=False)[0]
    if not all(setup.weights(inputs, index).w_ih.requires_grad for index in range(setup.directions)):
        # Stock does not keep the data for a frozen input weight, so the caller is free to overwrite it.
        inputs = [inputs[0].clone(), *inputs[1:]]
    results: tuple[Tensor, ...] = PackedRnn.apply(setup, *inputs)  # type: ignore[no-untyped-call]
    return results


def _bare(setup: Setup, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs detached, with the parameters contiguous: oneDNN takes only some strides."""
    first = 1 + setup.states
    return [*map(Tensor.detach, inputs[:first]), *(param.detach().contiguous() for param in inputs[first:])]


def _forward(setup: Setup, inputs: Sequence[Tensor], keep: bool) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    inputs = _bare(setup, inputs)
    width = inputs[1].shape[2]
    out = buffer(inputs[0], setup.layout.positions, setup.directions * width)
    finals, kept = [], list[Tensor]()
    with np.errstate(all="ignore"), below_autograd():
        for index in range(setup.directions):
            columns = out[:, index * width : (index + 1) * width]
            final, tensors = setup.strategy.forward(setup.direction(inputs, index), columns, keep)
            finals.append(final)
            kept += tensors if keep else ()
    return (out, *(torch.stack(states) for states in zip(*finals, strict=True))), kept


def _backward(
    setup: Setup, inputs: Sequence[Tensor], kept: Sequence[Tensor], grads: Sequence[Tensor | None], wants: list[bool]
) -> list[Tensor | None]:
    inputs, kept = _bare(setup, inputs), [tensor.detach() for tensor in kept]
    data, initial = inputs[0], inputs[1 : 1 + setup.states]
    width, each = initial[0].shape[2], len(kept) // setup.directions
    grad_data = buffer(data, *data.shape) if wants[0] else None
    grad_final = [state.new_zeros(state.shape) for state in initial]
    for carry, grad in zip(grad_final, grads[1:], strict=True):
        if grad is not None:
            carry.copy_(grad)
    grad_params: list[Tensor | None] = []
    with np.errstate(all="ignore"), below_autograd():
        for index in reversed(range(setup.directions)):
            direction = setup.direction(inputs, index)
            request = Request(
                grad_output=None if grads[0] is None else grads[0][:, index * width : (index + 1) * width],
                grad_final=[carry[index] for carry in grad_final],
                grad_data=grad_data,
                accumulate=index < setup.directions - 1,
                wants_h0=wants[1],
                wants=setup.weights(wants, index),
            )
            totals = setup.strategy.backward(direction, kept[index * each : (index + 1) * each], request)
            grad_params[:0] = [
                grad for grad, weight in zip(totals, direction.weights, strict=True) if weight is not None
            ]
    return [
        grad if wanted else None for grad, wanted in zip([grad_data, *grad_final, *grad_params], wants, strict=True)
    ]


def _stock_backward(
    setup: Setup, inputs: Sequence[Tensor], grads: Sequence[Tensor | None], wants: list[bool]
) -> list[Tensor | None]:
    """Run the layer again on the stock kernel, and let autograd differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh aliases, or a weight that is tied, or that also fed the data, would have those paths counted twice.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        hx = inputs[1:3] if setup.states == 2 else inputs[1]
        batch_sizes, params = torch.from_numpy(setup.layout.counts), inputs[1 + setup.states :]
        results = STOCK[setup.mode](
            inputs[0], batch_sizes, hx, params, setup.has_biases, 1, 0.0, True, setup.directions == 2
        )
    used = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
    used = [pair for pair in used if pair[0].requires_grad]
    if not used:
        return [None] * len(wants)
    sources = [tensor for tensor, wanted in zip(inputs, wants, strict=True) if wanted]
    outputs, grad_outputs = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, sources, grad_outputs, create_graph=create_graph, allow_unused=True))
    return [next(found) if wanted else None for wanted in wants]


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    saved, wants = ctx.saved_tensors, list(ctx.needs_input_grad[1:])
    inputs, kept = saved[: len(wants)], saved[len(wants) :]
    if torch.is_grad_enabled() or transform_in_force() or not all(grad is None or is_plain(grad) for grad in grads):
        return _stock_backward(ctx.setup, inputs, grads, wants)
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        return _backward(ctx.setup, inputs, kept, grads, wants)


class PackedRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: Setup, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, kept = _forward(setup, inputs, keep=True)
        ctx.setup, ctx.gradients = setup, uncompiled(_gradients)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *kept)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients(ctx, grads)
