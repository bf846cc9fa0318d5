"""Notices work that passes by the modes: a function's own kernel, a Triton launch and a replayed device graph."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...support import torch_internals
from ...support.patches import patched
from . import flex
from .modes import Listener, OperatorMode

# What their functions run is seen, or has a rule, or is listed under its own name.
_TRUSTED = ("torch", __name__.partition(".")[0])


@contextmanager
def unseen_work_reported() -> Iterator[None]:
    """Enter it after importing the compiler, which imports Triton if that is installed."""
    with ExitStack() as patches:
        patches.enter_context(patched(*torch_internals.FUNCTION_ENTRY, lambda _: classmethod(_apply)))
        patches.enter_context(patched(torch.cuda.CUDAGraph, "replay", _replaying))
        if (jit := sys.modules.get("triton.runtime.jit")) is not None:
            patches.enter_context(patched(jit.JITFunction, "run", _launching))
        yield


def is_trusted(function_class: type) -> bool:
    return function_class.__module__.partition(".")[0] in _TRUSTED


def _listeners() -> list[Listener]:
    """Those that would count an operator that ran now: none inside a call that has a rule, or an optimiser's step."""
    modes = (mode for mode in torch_internals.dispatch_modes() if isinstance(mode, OperatorMode))
    return [mode.listener for mode in modes if mode.state.active and not mode.muted]


def _apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    ends: list[Callable[[Any], None]] = []
    output = None
    try:
        if is_trusted(cls):
            flex.function_applied(args)
        else:
            _begin_function(cls, (args, kwargs), ends)
        output = torch_internals.apply_function(cls)(*args, **kwargs)
        return output
    finally:
        _end_function(ends, output)


def _begin_function(cls: type, inputs: Any, ends: list[Callable[[Any], None]]) -> None:
    if not torch_internals.tracing():
        ends += [listener.begin_function(cls.__name__, inputs) for listener in _listeners()]


def _end_function(ends: list[Callable[[Any], None]], output: Any) -> None:
    for end in ends:
        end(output)


def _report(name: str) -> None:
    for listener in _listeners():
        listener.unseen(name)


def _replaying(replay: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(replay)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _report("CUDAGraph.replay")
        return replay(*args, **kwargs)

    return stand_in


def _launching(run: Callable[..., Any]) -> Callable[..., Any]:
    """Triton's own launch hook would not do: inductor builds other launchers while one is set."""

    @functools.wraps(run)
    def stand_in(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not kwargs.get("warmup"):
            _report(f"{getattr(kernel, '__name__', 'a kernel')} (Triton)")
        return run(kernel, *args, **kwargs)

    return stand_in
