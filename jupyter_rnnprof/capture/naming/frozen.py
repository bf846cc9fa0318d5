"""Finds the recurrent layers that ``torch.jit.freeze`` has left as constants in a graph, without their modules."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...rules.recurrent import gate_flops
from ...support import torch_internals

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LAYERS = {f"aten::{kind}" for kind in _KINDS}
_CELLS = {f"aten::{kind}_cell" for kind in _KINDS}


def recurrent_weights(module: torch.jit.ScriptModule) -> Iterator[tuple[Tensor, int]]:
    """Each hidden-to-hidden weight, and what the DeepSpeed convention adds for one position that it multiplies."""
    for node in torch_internals.frozen_nodes(module, _LAYERS | _CELLS):
        inputs = list(node.inputs())
        if node.kind() in _CELLS:
            units = [[value.toIValue() for value in inputs[2:]]]
        else:
            weights, _, layers, _, _, bidirectional = map(_constant, inputs[3 if _is_packed(inputs) else 2 :][:6])
            size = len(weights) // (layers * (1 + bidirectional)) if weights else 1
            units = [weights[first : first + size] for first in range(0, len(weights or ()), size)]
        for unit in units:
            tensors = [tensor for tensor in unit if tensor is not None]
            matrices = [tensor for tensor in tensors if tensor.dim() == 2]
            if len(matrices) > 1:
                # The last matrix is the projection if there is one, and either way it reads the hidden state.
                yield matrices[1], gate_flops(matrices[1].size(0), matrices[-1].size(1), len(tensors) > len(matrices))


def _is_packed(inputs: list[Any]) -> bool:
    return str(inputs[3].type()) != "bool"


def _constant(value: Any) -> Any:
    """None if the graph computes it."""
    if value.node().kind() != "prim::ListConstruct":
        return value.toIValue()
    items = [item.toIValue() for item in value.node().inputs()]
    return None if any(item is None for item in items) else items
