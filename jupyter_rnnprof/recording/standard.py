"""The torch.nn layers that a recording describes fully, and what is stored for each."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from ..rules.registry import RECORDERS
from ..speedup.patch import is_accelerated


@dataclass(frozen=True)
class Standard:
    """Enough about a class to build it and call it again."""

    cls: type[nn.Module]
    config: tuple[str, ...]  # The constructor's arguments.
    arguments: tuple[str, ...] = ("input",)  # Those of ``forward``, in order.
    outputs: tuple[str, ...] = ("output",)
    weights: tuple[str, ...] = ("weight", "bias")


_CELL = ("input_size", "hidden_size", "bias")
_STACK = (*_CELL, "num_layers", "batch_first", "dropout", "bidirectional")
_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CONV = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "bias",
    "padding_mode",
)
_EMBEDDING = ("num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq")
_BATCH_NORM = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_BATCH_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_STATEFUL = ("input", "hx")

STANDARDS = {
    standard.cls.__name__: standard
    for standard in (
        Standard(nn.RNN, (*_STACK, "nonlinearity"), _STATEFUL, ("output", "h_n")),
        Standard(nn.GRU, _STACK, _STATEFUL, ("output", "h_n")),
        Standard(nn.LSTM, (*_STACK, "proj_size"), _STATEFUL, ("output", "h_n", "c_n")),
        Standard(nn.RNNCell, (*_CELL, "nonlinearity"), _STATEFUL, ("h_n",), _CELL_WEIGHTS),
        Standard(nn.GRUCell, _CELL, _STATEFUL, ("h_n",), _CELL_WEIGHTS),
        Standard(nn.LSTMCell, _CELL, _STATEFUL, ("h_n", "c_n"), _CELL_WEIGHTS),
        Standard(nn.Linear, ("in_features", "out_features", "bias")),
        Standard(nn.Embedding, _EMBEDDING),
        Standard(nn.LayerNorm, ("normalized_shape", "eps", "elementwise_affine", "bias")),
        *(Standard(cls, _CONV) for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)),
        *(
            Standard(cls, (*_CONV, "output_padding"), ("input", "output_size"))
            for cls in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
        ),
        *(
            Standard(cls, _BATCH_NORM, weights=_BATCH_NORM_WEIGHTS)
            for cls in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        ),
        Standard(
            nn.MultiheadAttention,
            (
                "embed_dim",
                "num_heads",
                "dropout",
                "bias",
                "add_bias_kv",
                "add_zero_attn",
                "kdim",
                "vdim",
                "batch_first",
            ),
            (
                "query",
                "key",
                "value",
                "key_padding_mask",
                "need_weights",
                "attn_mask",
                "average_attn_weights",
                "is_causal",
            ),
            ("output", "output_weights"),
            (
                *("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_bias"),
                *("bias_k", "bias_v", "out_proj.weight", "out_proj.bias"),
            ),
        ),
    )
}


def _nearest(layer: nn.Module) -> Standard:
    return next(standard for standard in STANDARDS.values() if isinstance(layer, standard.cls))


def standard_name(layer: nn.Module) -> str | None:
    """The standard class that the layer acts as; None if code of its own, or a parametrization, takes part."""
    standard = _nearest(layer)
    own_code = type(layer).forward is not standard.cls.forward or "forward" in vars(layer)
    hidden_weights = parametrize.is_parametrized(layer) and not isinstance(layer, nn.RNNBase)
    return None if (own_code and not is_accelerated(layer)) or hidden_weights else standard.cls.__name__


def named_outputs(standard: Standard, output: Any) -> dict[str, Any]:
    """What ``forward`` returned, under the recording's names."""
    parts: list[Any] = []
    for part in output if type(output) is tuple else (output,):
        parts.extend(part if type(part) is tuple else (part,))
    values = (part.data if isinstance(part, PackedSequence) else part for part in parts)
    return {name: value for name, value in zip(standard.outputs, values, strict=True) if value is not None}


def packed_lengths(batch_sizes: Tensor, unsorted_indices: Tensor | None) -> Tensor:
    """Each row's length, in the order that the rows had before packing."""
    rows = torch.arange(int(batch_sizes[0]), device="cpu")
    lengths = len(batch_sizes) - torch.searchsorted(batch_sizes.flip(0), rows, right=True)
    return lengths if unsorted_indices is None else lengths[unsorted_indices.cpu()]


def inputs_of(layer: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A call's arguments, with those given by keyword put in their places."""
    if not kwargs:
        return args
    try:
        bound = inspect.signature(layer.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return (*args, *kwargs.values())
    bound.apply_defaults()
    return (*bound.args, *bound.kwargs.values())


def everything(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> dict[str, Any]:
    """The rule for a layer that has none: its arguments, its own parameters and buffers, and what it returned."""
    # The layers inside these run without hooks, or with weights that their own calls do not show.
    whole = isinstance(layer, torch.jit.ScriptModule) or parametrize.is_parametrized(layer)
    own = {**dict(layer.named_parameters(recurse=whole)), **dict(layer.named_buffers(recurse=whole))}
    return {"input": inputs[0] if len(inputs) == 1 else inputs, **own, "output": output}


def describe(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> dict[str, Any]:
    """The rule for the standard layers."""
    if standard_name(layer) is None:
        return everything(layer, inputs, output)  # A subclass's own ``forward`` may take and return anything.
    standard = _nearest(layer)
    found = dict(zip(standard.arguments, inputs, strict=False))
    if (state := found.pop("hx", None)) is not None:
        found.update(zip(("h0", "c0"), [state] if isinstance(state, Tensor) else state, strict=False))
    if isinstance(packed := found.get("input"), PackedSequence):
        found.update(input=packed.data, batch_sizes=packed.batch_sizes, sorted_indices=packed.sorted_indices)
        found["lengths"] = packed_lengths(packed.batch_sizes, packed.unsorted_indices)
    weights = _weights(layer, standard)
    flags = {"bias": any("bias" in name for name in weights), "add_bias_kv": "bias_k" in weights}
    config = {name: flags[name] if name in flags else getattr(layer, name) for name in standard.config}
    return {**found, **weights, **named_outputs(standard, output), "config": config}


def _weights(layer: nn.Module, standard: Standard) -> dict[str, Tensor]:
    """The tensors that the call used. Reading a parametrized one as an attribute would compute it again."""
    pairs: Any
    if isinstance(layer, nn.RNNBase):
        pairs = zip(layer._flat_weights_names, layer._flat_weights, strict=True)
    else:
        held = {**dict(layer.named_parameters(remove_duplicate=False)), **dict(layer.named_buffers()), **vars(layer)}
        pairs = ((name, held.get(name)) for name in standard.weights)
    return {name: weight for name, weight in pairs if isinstance(weight, Tensor)}


# This module is imported only when a recording starts, by when users may have registered rules of their own.
for _standard in STANDARDS.values():
    RECORDERS.rules.setdefault(_standard.cls, describe)
