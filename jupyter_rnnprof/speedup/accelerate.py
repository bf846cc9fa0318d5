"""`accelerate(model)`: faster recurrent layers on packed input, with the stock results.

On the CPU both stock ways to run a ragged batch are poor: a dense layer works on the padding and reads it, and a packed
one's backward is quadratic in the length. The compiled loop executes just the products that stock packed does, but sums
in another order. So results agree to rounding, which a chaotic recurrence magnifies as it would any other, and the same
machine and thread count give the same bits on every run.

Each call rearranges a copy of the weights. That takes more memory than stock for a wide layer on a short batch, and can
take more time on a single position. A lone row reads all the recurrent weights at every position, so the cache's
bandwidth limits it.
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..support.errors import InputError
from . import library
from .patch import KINDS, install, is_accelerated, remove
from .planning import why_not_native

ModelT = TypeVar("ModelT", bound=nn.Module)

_NAMES = tuple(kind.__name__ for kind in KINDS)


def accelerate(model: ModelT, *, undo: bool = False, verbose: bool = False) -> ModelT:
    """Make each `nn.LSTM`, `nn.GRU` and `nn.RNN` in `model` faster on `PackedSequence` input, and return `model`.

    The change is in place, and leaves results, parameters and `state_dict` as they were. `undo=True` reverses it.
    `verbose=True` prints a line for each recurrent layer: what was done to it, or why it was left alone.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"accelerate() takes a torch.nn.Module, not {type(model).__name__}. Pass the model or a layer."
        )
    lines = []
    for name, layer in _recurrent_layers(model):
        if undo:
            outcome = "stock again" if is_accelerated(layer) else "was not accelerated"
            remove(layer)
        elif reason := obstacle(layer):
            outcome = f"left alone, because {reason}"
        else:
            assert isinstance(layer, KINDS)
            if not is_accelerated(layer):
                install(layer)
            if isinstance(library.LOADED, str):
                _say_once(library.LOADED)
            outcome = f"accelerated{_caveat(layer)}"
        kind = getattr(layer, "original_name", type(layer).__name__)
        lines.append(f"{name} ({kind}): {outcome}" if name else f"{kind}: {outcome}")
    if verbose:
        print("\n".join(lines) or f"{type(model).__name__} has no recurrent layers.")
    return model


def obstacle(layer: nn.Module) -> str:
    """Why a recurrent layer cannot be accelerated, or "" if it can."""
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is compiled with TorchScript"
    if type(layer).__module__.startswith("torch.ao."):
        return "it is quantised"
    if isinstance(layer, nn.RNNCellBase):
        return "a cell takes no PackedSequence"
    if type_before_parametrizations(layer) not in KINDS:
        return "it is a subclass, which may compute something else"
    if "forward" in vars(layer) and not is_accelerated(layer):
        return "other code has replaced its forward method"
    return ""


def _recurrent_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in model.named_modules():
        scripted = isinstance(layer, torch.jit.ScriptModule) and getattr(layer, "original_name", "") in _NAMES
        quantised = type(layer).__module__.startswith("torch.ao.") and type(layer).__name__ in _NAMES
        if scripted or quantised or isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            yield name, layer


def _caveat(layer: nn.RNNBase) -> str:
    for weight in layer.parameters():
        if not weight.is_cpu:
            return f", but runs the stock kernel while it is on {weight.device}"
        if weight.dtype not in (torch.float32, torch.float64):
            return f", but runs the stock kernel while it is in {weight.dtype}"
        if reason := why_not_native(weight.dtype, layer.proj_size > 0):
            return f", but falls back on torch, because {reason}"
    return ""


@cache
def _say_once(reason: str) -> None:
    """Not a warning, which a filter could turn into an error in a program that would have run."""
    print(
        f"rp.accelerate falls back on torch, and gains less, without its native time loop: {reason}. "
        "With GCC or Clang installed, run: python -m jupyter_rnnprof.speedup.build",
        file=sys.stderr,
    )
