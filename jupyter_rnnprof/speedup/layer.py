"""One layer of a stack in the compiled loop, in both directions, as a single autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import library
from .passes import NativeLayer, Slots
from .shapes import LayerShape, fit
from .stock import STOCK, transform_in_force, uncompiled


def run_natively(shape: LayerShape, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The output and final states, from the data, the initial states and the parameters."""
    assert isinstance(library.LOADED, library.Library)
    layer = NativeLayer(shape, library.LOADED, library.LOADED.instructions)
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return layer.forward(inputs, keep=False)[0]
    input_weights = inputs[1 + len(shape.states()) :: 4 if shape.has_biases else 2]
    if not all(weight.requires_grad for weight in input_weights):
        # Stock does not keep the data for a frozen input weight, so the caller is free to overwrite it.
        inputs = [inputs[0].clone(), *inputs[1:]]
    results: Sequence[Tensor] = PackedRnn.apply(layer, *inputs)  # type: ignore[no-untyped-call]
    return results


def _stock_backward(shape: LayerShape, inputs: Sequence[Tensor], grads: Slots, wants: Sequence[bool]) -> Slots:
    """Run the layer again on the stock kernel, and let autograd differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh aliases, or a weight that is tied, or that also fed the data, would have those paths counted twice.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        hx, params = (inputs[1:3], inputs[3:]) if shape.mode == "LSTM" else (inputs[1], inputs[2:])
        batch_sizes = torch.frombuffer(shape.batch_sizes, dtype=torch.int64)
        results = STOCK[shape.mode](
            inputs[0], batch_sizes, hx, params, shape.has_biases, 1, 0.0, True, shape.directions == 2
        )
    used = [(result, grad) for result, grad in zip(results, grads, strict=True) if grad is not None]
    used = [pair for pair in used if pair[0].requires_grad]
    if not used:
        return [None] * len(wants)
    sources = [tensor for tensor, wanted in zip(inputs, wants, strict=True) if wanted]
    outputs, grad_outputs = zip(*used, strict=True)
    found = iter(torch.autograd.grad(outputs, sources, grad_outputs, create_graph=create_graph, allow_unused=True))
    return [next(found) if wanted else None for wanted in wants]


def _gradients(ctx: Any, grads: Slots) -> Slots:
    layer, saved, wants = ctx.layer, ctx.saved_tensors, ctx.needs_input_grad[1:]
    given = [(grad, size) for grad, size in zip(grads, layer.shape.outputs(), strict=True) if grad is not None]
    # The saved tensors are checked again: a hook, or an assignment to `.data`, may have put anything in their place.
    tensors, sizes = [*saved, *(grad for grad, _ in given)], [*ctx.sizes, *(size for _, size in given)]
    if torch.is_grad_enabled() or transform_in_force() or not fit(tensors, sizes, torch.float32):
        return _stock_backward(layer.shape, saved[:-1], grads, wants)
    found: Slots = layer.backward(saved[:-1], saved[-1], grads, wants)
    return found


class PackedRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: NativeLayer, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, records = layer.forward(inputs, keep=True)
        assert records is not None
        ctx.layer, ctx.sizes = layer, [tensor.shape for tensor in (*inputs, records)]
        ctx.gradients = uncompiled(_gradients)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, records)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients(ctx, grads)
