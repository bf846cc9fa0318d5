"""The sizes of one layer on one packed batch, and the check that tensors have them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .stock import is_plain

Size = tuple[int, ...]
_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


class LayerShape(NamedTuple):
    """`batch_sizes` is a private copy. `width` is that of h, which is `hidden` unless an LSTM projects it."""

    mode: str
    batch_sizes: "array[int]"
    positions: int
    inputs: int
    hidden: int
    width: int
    directions: int
    has_biases: bool

    def states(self, layers: int = 1) -> list[Size]:
        stack, rows = layers * self.directions, self.batch_sizes[0]
        h = (stack, rows, self.width)
        return [h, (stack, rows, self.hidden)] if self.mode == "LSTM" else [h]

    def parameters(self) -> list[Size]:
        rows = _GATES[self.mode] * self.hidden
        biases: list[Size] = [(rows,), (rows,)] if self.has_biases else []
        projection = [(self.width, self.hidden)] if self.width != self.hidden else []
        return [(rows, self.inputs), (rows, self.width), *biases, *projection] * self.directions

    def outputs(self) -> list[Size]:
        return [(self.positions, self.directions * self.width), *self.states()]

    def above(self) -> "LayerShape":
        """The shape of every later layer in a stack."""
        return self._replace(inputs=self.directions * self.width)


def fit(tensors: Sequence[Tensor], sizes: Sequence[Size], dtype: torch.dtype) -> bool:
    """Whether these are ordinary CPU tensors of just these sizes and this dtype."""
    for tensor in tensors:
        if not (is_plain(tensor) and tensor.dtype is dtype and tensor.is_cpu):
            return False
    return [tensor.shape for tensor in tensors] == sizes
