"""Pointing one recurrent layer at the faster kernel.

The new methods go on the instance and the class stays as it was, because quantisation, TorchScript and other profilers
look layers up by their exact type. Those methods are bound to the one layer, so each way of copying a module is taught
to bind them to the copy.
"""

import functools
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..support.errors import InputError
from .kernel import packed_rnn
from .stock import uncompiled
from .unpacking import plain, quick_to_unpack

KINDS = (nn.LSTM, nn.GRU, nn.RNN)
_PICKLE_VERSION = 1


def is_accelerated(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("extra_repr"), "__func__", None) is _extra_repr


def install(layer: nn.RNNBase) -> None:
    kind = next(kind for kind in KINDS if isinstance(layer, kind))
    vars(layer).update({name: MethodType(method, layer) for name, method in _methods(kind).items()})


def remove(layer: nn.Module) -> None:
    """Undo `install`. If other code has wrapped `forward` since, its wrapper stays and reaches the stock kernel."""
    for name in list(vars(layer)):
        if _is_ours(vars(layer)[name]):
            del vars(layer)[name]


def _forward_like(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The new `forward`. To TorchScript it is the stock one: it has that function's source, names and globals."""
    route = _route

    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return route(stock, self, input, hx)

    disguised = FunctionType(forward.__code__, stock.__globals__, None, forward.__defaults__, forward.__closure__)
    return functools.update_wrapper(disguised, stock)


def _route(stock: Callable[..., Any], layer: nn.RNNBase, input: Any, hx: Any) -> Any:
    if isinstance(input, PackedSequence) and not torch.compiler.is_compiling() and is_accelerated(layer):
        return uncompiled(_forward_packed)(layer, input, hx)
    return stock(layer, input, hx)


def _forward_packed(layer: Any, packed: PackedSequence, hx: Any) -> Any:
    """What the stock `forward` does with packed input.

    On a short call, Python costs more than the arithmetic. So this skips the slower of the stock checks whenever a
    glance shows that they would find nothing.
    """
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    batch_sizes = plain(batch_sizes)
    if type(batch_sizes) is not torch.Tensor or torch._C._is_tracing():
        return type(layer).forward(layer, packed, hx)
    weights = layer._flat_weights
    if len(weights) != len(layer._parameters) or not all(map(operator.is_, weights, layer._parameters.values())):
        layer._update_flat_weights()
        weights = layer._flat_weights
    is_lstm = layer.mode == "LSTM"
    if hx is None:
        stack, batch = layer.num_layers * (2 if layer.bidirectional else 1), batch_sizes.tolist()[0]
        hx = data.new_zeros(stack, batch, layer.proj_size or layer.hidden_size)
        if is_lstm:
            hx = (hx, data.new_zeros(stack, batch, layer.hidden_size))
        elif data.dtype is not weights[0].dtype or data.dim() != 2 or data.shape[1] != layer.input_size:
            layer.check_input(data, batch_sizes)
    else:
        hx = layer.permute_hidden(hx, sorted_indices)
        if not is_lstm:
            layer.check_forward_args(data, hx, batch_sizes)
    options = (layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional)
    result = packed_rnn(layer.mode, data, batch_sizes, hx, weights, *options)
    data, batch_sizes = result[0], quick_to_unpack(result[0], batch_sizes)
    final = layer.permute_hidden(result[1:] if is_lstm else result[1], unsorted_indices)
    return PackedSequence._make((data, batch_sizes, sorted_indices, unsorted_indices)), final


def _extra_repr(layer: nn.RNNBase) -> str:
    return f"{type(layer).extra_repr(layer)}, accelerated=True"


def _replicate_for_data_parallel(layer: nn.RNNBase) -> nn.RNNBase:
    replica: nn.RNNBase = type(layer)._replicate_for_data_parallel(layer)
    install(replica)
    return replica


def _reduce_ex(layer: nn.RNNBase, protocol: int) -> tuple[Any, ...]:
    """Serves `pickle`, `copy.copy` and `copy.deepcopy`."""
    state = {name: value for name, value in layer.__getstate__().items() if not _is_ours(value)}
    return restore, (_PICKLE_VERSION, type(layer)), state


def restore(version: int, kind: type[nn.RNNBase]) -> nn.RNNBase:
    """An accelerated layer that has yet to be given its state. Pickles name this function: it must never move."""
    if version > _PICKLE_VERSION:
        raise InputError("This accelerated layer was saved by a newer jupyter_rnnprof. Upgrade the package to load it.")
    layer = kind.__new__(kind)
    install(layer)
    return layer


@functools.cache
def _methods(kind: type[nn.RNNBase]) -> dict[str, Callable[..., Any]]:
    return {
        "forward": _forward_like(kind.forward),
        "extra_repr": _extra_repr,
        "_replicate_for_data_parallel": _replicate_for_data_parallel,
        "__reduce_ex__": _reduce_ex,
    }


def _is_ours(value: object) -> bool:
    return isinstance(value, MethodType) and any(value.__func__ in _methods(kind).values() for kind in KINDS)
