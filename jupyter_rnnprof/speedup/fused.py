"""The fused strategy: oneDNN's dense LSTM kernel on a few rectangles that cover the batch.

A padded cell must leave its row's cell state alone, since that is the row's `c_n`. One more input channel sees to it:
it is 1 in padded cells, with weights that shut the input gate and open the forget gate exactly, and 0 in real cells,
to which it adds exactly nothing. The hidden state needs no such care, as `h_n` is read from the output.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .direction import Direction, Request, Weights
from .layout import PackedLayout
from .rectangles import Rectangle

_GATE_OVERRIDE = 1e30
_LARGEST_VALUE = 1e12
_ONEDNN_LSTM = 2


def is_tame(tensors: Iterable[Tensor]) -> bool:
    """Whether all values are finite, and too small to outweigh the extra channel or to overflow in a product.

    Only then is this strategy exact: a padded cell computes on another row's input, and zero times NaN is not zero.
    """
    arrays = (tensor.detach().numpy() for tensor in tensors)
    return all(array.min() > -_LARGEST_VALUE and array.max() < _LARGEST_VALUE for array in arrays)


class _Tile:
    """A rectangle and its contents: the positions `start:stop` in time order, and the cell that each lies in."""

    def __init__(self, layout: PackedLayout, rectangle: Rectangle) -> None:
        self.layout, self.steps, self.rows = layout, rectangle.steps, rectangle.rows
        counts = layout.counts[rectangle.first : rectangle.first + self.steps]
        real = np.zeros((self.steps, self.rows), dtype=np.bool_)
        real[: len(counts)] = np.arange(self.rows) < counts[:, None]
        cells = np.flatnonzero(real)
        self.start = int(layout.starts[rectangle.first])
        self.stop = self.start + len(cells)
        self.cells, self.padded = torch.from_numpy(cells), ~real
        self.flags = torch.from_numpy(self.padded.astype(np.float32)[:, :, None])
        self._sources = torch.from_numpy(real.cumsum() + (self.start - 1))
        last = layout.last.numpy()
        self.ending_rows = np.flatnonzero((last >= self.start) & (last < self.stop))
        self.ending_cells = cells[last[self.ending_rows] - self.start]

    def spread(self, packed: Tensor, reverse: bool) -> Tensor:
        """A dense block of this tile's positions. A padded cell repeats the real cell before it."""
        sources = self.layout.mirror.index_select(0, self._sources) if reverse else self._sources
        return packed.index_select(0, sources).view(self.steps, self.rows, -1)

    def collect(self, block: Tensor) -> Tensor:
        """The real cells of a block, in time order."""
        return block.flatten(0, 1).index_select(0, self.cells)


class Fused:
    name = "fused"

    def __init__(self, layout: PackedLayout, rectangles: Sequence[Rectangle]) -> None:
        self._layout, self._rectangles = layout, rectangles

    def forward_macs(self, layout: PackedLayout, weights: Weights[Tensor]) -> int:
        gates, channels = weights.w_ih.shape
        return sum(rectangle.cells for rectangle in self._rectangles) * (gates * (channels + 1) + weights.w_hh.numel())

    def backward_macs(self, layout: PackedLayout, weights: Weights[Tensor], wants_data: bool, wants_h0: bool) -> int:
        # The kernel forms every gradient, wanted or not.
        return 2 * self.forward_macs(layout, weights)

    @cached_property
    def _tiles(self) -> list[_Tile]:
        return [_Tile(self._layout, rectangle) for rectangle in self._rectangles]

    def forward(self, direction: Direction, out: Tensor, keep: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        weights = _kernel_weights(direction.weights)
        h, c = (state.clone(memory_format=torch.contiguous_format) for state in direction.initial)
        final_c, kept = torch.empty_like(c), []
        for tile in self._tiles:
            h, c = h[: tile.rows], c[: tile.rows]
            block = torch.cat((tile.spread(direction.data, direction.reverse), tile.flags), 2)
            results = _run(block, weights, h, c, workspace=keep)
            if keep:
                kept += [h, c, block, *results]
            y, h, c = results[:3]
            direction.write(out, tile.start, tile.stop, tile.collect(y))
            final_c[: tile.rows] = c
        layout = direction.layout
        return [out[: layout.batch] if direction.reverse else out.index_select(0, layout.last), final_c], kept

    def backward(self, direction: Direction, kept: Sequence[Tensor], request: Request) -> Weights[Tensor | None]:
        weights, each = _kernel_weights(direction.weights), len(kept) // len(self._tiles)
        grad_h, grad_c = request.grad_final
        size, channels = grad_h.shape[1], direction.data.shape[1]
        grad_final_h = grad_h.numpy().copy()
        grad_h.zero_()
        totals: list[Tensor] = []
        for index, tile in reversed(list(enumerate(self._tiles))):
            h, c, block, y, next_h, next_c, workspace = kept[index * each : (index + 1) * each]
            if request.grad_output is None:
                grad_y = torch.zeros_like(y)
            else:
                grad_y = tile.spread(request.grad_output, direction.reverse)
                grad_y.numpy()[tile.padded] = 0
            grad_y.numpy().reshape(-1, size)[tile.ending_cells] += grad_final_h[tile.ending_rows]
            carry = grad_h[: tile.rows], grad_c[: tile.rows]
            grads = torch.ops.aten.mkldnn_rnn_layer_backward.default(
                *(block, *weights, h, c, y, next_h, next_c, grad_y, *carry),
                *(False, _ONEDNN_LSTM, size, 1, True, True, False, [], False, workspace),
            )
            carry[0].copy_(grads[5])
            carry[1].copy_(grads[6])
            if totals:
                for total, part in zip(totals, grads[1:4], strict=True):
                    total.add_(part)
            else:
                totals = list(grads[1:4])
            if request.grad_data is not None:
                direction.deliver(request, tile.start, tile.stop, tile.collect(grads[0])[:, :channels])
        return Weights(totals[0][:, :channels].contiguous(), totals[1], totals[2], totals[2].clone())


def _kernel_weights(weights: Weights[Tensor]) -> list[Tensor]:
    gates = weights.w_ih.shape[0]
    override = weights.w_ih.new_zeros((gates, 1))
    by_gate = override.numpy().reshape(4, -1)
    by_gate[0], by_gate[1] = -_GATE_OVERRIDE, _GATE_OVERRIDE
    biases = [override.new_zeros(gates) if bias is None else bias for bias in (weights.b_ih, weights.b_hh)]
    return [torch.cat((weights.w_ih, override), 1), weights.w_hh, *biases]


def _run(block: Tensor, weights: Sequence[Tensor], h: Tensor, c: Tensor, workspace: bool) -> tuple[Tensor, ...]:
    """The output, the two final states and the workspace, which the kernel fills only while gradients are enabled."""
    with torch.set_grad_enabled(workspace):
        results: tuple[Tensor, ...] = torch.ops.aten.mkldnn_rnn_layer.default(
            block, *weights, h, c, False, [], _ONEDNN_LSTM, h.shape[1], 1, True, False, False, workspace
        )
    return results
