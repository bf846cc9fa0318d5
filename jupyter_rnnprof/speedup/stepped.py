"""The stepped strategy: one small product a step, everything else in bulk, and a backward pass of its own.

It executes exactly the products that the stock kernel does. Time is cut into chunks, so that the bulk work on a chunk
and the steps through it find each other's results in the cache.
"""

from collections.abc import Sequence

from torch import Tensor

from .direction import Direction, Request, Weights
from .gates import CELLS, Steps
from .layout import Chunk, PackedLayout
from .memory import buffer
from .products import WeightGradient, project

_CHUNK_POSITIONS = 1024


def _steps(chunk: Chunk, batch: int, states: Sequence[Tensor], activations: Sequence[Tensor], offset: int) -> Steps:
    return Steps(
        chunk.sizes,
        [state[batch + chunk.start : batch + chunk.stop] for state in states],
        [values[offset : offset + chunk.stop - chunk.start] for values in activations],
    )


def _largest(chunks: Sequence[Chunk]) -> int:
    return max(chunk.stop - chunk.start for chunk in chunks)


def _matrices(weights: Weights[Tensor]) -> list[Tensor]:
    return [matrix for matrix in (weights.w_ih, weights.w_hh, weights.w_hr) if matrix is not None]


def _plus(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


class Stepped:
    name = "stepped"

    def forward_macs(self, layout: PackedLayout, weights: Weights[Tensor]) -> int:
        return layout.positions * sum(matrix.numel() for matrix in _matrices(weights))

    def backward_macs(self, layout: PackedLayout, weights: Weights[Tensor], wants_data: bool, wants_h0: bool) -> int:
        to_weights = sum(matrix.numel() for matrix in _matrices(weights) if matrix.requires_grad)
        to_states = sum(matrix.numel() for matrix in _matrices(weights)[0 if wants_data else 1 :])
        return layout.positions * (to_weights + to_states) - (0 if wants_h0 else layout.batch * weights.w_hh.numel())

    def forward(self, direction: Direction, out: Tensor, keep: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        layout, data = direction.layout, direction.data
        batch, chunks = layout.batch, list(layout.chunks(_CHUNK_POSITIONS))
        cell = CELLS[direction.mode](direction.weights, layout, backward=False)
        state = direction.initial
        states = [buffer(data, batch + layout.positions, initial.shape[1]) for initial in state]
        rows = layout.positions if keep else _largest(chunks)
        activations = [buffer(data, rows, width * state[-1].shape[1]) for width in cell.activation_widths]
        for history, initial in zip(states, state, strict=True):
            history[:batch] = initial
        above = 0  # where the states ahead of the chunk begin
        for chunk in chunks:
            steps = _steps(chunk, batch, states, activations, chunk.start if keep else 0)
            state = [history[above : above + chunk.sizes[0]] for history in states]
            cell.forward(direction.read(data, chunk.start, chunk.stop), state, steps)
            direction.write(out, chunk.start, chunk.stop, steps.states[0])
            above = batch + chunk.stop - chunk.sizes[-1]
        return [history[batch:].index_select(0, layout.last) for history in states], [*states, *activations]

    def backward(self, direction: Direction, kept: Sequence[Tensor], request: Request) -> Weights[Tensor | None]:
        layout, data, weights, wants = direction.layout, direction.data, direction.weights, request.wants
        batch, chunks = layout.batch, list(layout.chunks(_CHUNK_POSITIONS))
        states, activations = kept[: len(direction.initial)], kept[len(direction.initial) :]
        cell = CELLS[direction.mode](weights, layout, backward=True)
        grad_w_ih, grad_w_hh, grad_w_hr = WeightGradient(), WeightGradient(), WeightGradient()
        cell.grad_w_hr = grad_w_hr if wants.w_hr else None
        grad_b_ih = grad_b_hh = None
        scratch = buffer(data, _largest(chunks), weights.w_hh.shape[0])
        for chunk in reversed(chunks):
            start, stop = chunk.start, chunk.stop
            steps, grad = _steps(chunk, batch, states, activations, start), scratch[: stop - start]
            before = [history.index_select(0, layout.previous[start:stop]) for history in states]
            grad_h = _output_gradient(direction, request, chunk)
            cell.backward(steps, before, grad_h, request.grad_final, grad, start == 0 and not request.wants_h0)
            if wants.w_hh:
                grad_w_hh.add(grad, before[0])
            summed = grad.sum(0) if wants.b_hh else None
            if summed is not None:
                grad_b_hh = _plus(grad_b_hh, summed)
            differs = cell.to_input_side(grad, grad_h)
            if wants.b_ih:
                grad_b_ih = _plus(grad_b_ih, grad.sum(0) if differs or summed is None else summed.clone())
            if wants.w_ih:
                grad_w_ih.add(grad, direction.read(data, start, stop))
            if request.grad_data is not None:
                grad_rows = project(grad, weights.w_ih.t(), None, data.new_empty((stop - start, data.shape[1])))
                direction.deliver(request, start, stop, grad_rows)
        return Weights(grad_w_ih.total(), grad_w_hh.total(), grad_b_ih, grad_b_hh, grad_w_hr.total())


def _output_gradient(direction: Direction, request: Request, chunk: Chunk) -> Tensor:
    """The chunk's part of the output's gradient, as a contiguous tensor that may be overwritten."""
    shape = (chunk.stop - chunk.start, direction.initial[0].shape[1])
    if request.grad_output is None:
        return direction.data.new_zeros(shape)
    rows = direction.read(request.grad_output, chunk.start, chunk.stop)
    return rows if direction.reverse else rows.new_empty(shape).copy_(rows)
