"""Runs the user's compiled code eagerly, and leaves alone what torch compiles for itself.

The compiler must never meet the hooks and modes: it would trace them, or give a function up for good. But
``flex_attention``, ``cond`` and the other higher-order operators compile their arguments even in eager code, and lose
the gradients of the tensors that those close over if they cannot. So the watching steps aside while one of them runs.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, Protocol

import torch

from ...support import compiler_internals, frames, torch_internals
from ...support.compiler_internals import CompiledCall
from ...support.patches import patched
from .flex import FlexCall
from .modes import Listener


class CompileListener(Protocol):
    """One installation of the hooks."""

    @property
    def is_probe(self) -> bool: ...
    def ran_eagerly(self) -> None: ...
    def counter_here(self) -> Listener | None: ...
    def stepped_aside(self, operator: str | None) -> AbstractContextManager[object]: ...


class _Compiling(threading.local):
    """The outermost call in this thread that is being left alone, and what to do when it ends."""

    call: tuple[FrameType, ExitStack] | None = None
    recomputing = 0  # Of checkpoints whose forward ran eagerly.

    def until_end_of(self, frame: FrameType) -> ExitStack:
        self.call = frame, (ending := ExitStack())
        ending.enter_context(patched(*compiler_internals.compiler_switch(), _switching))
        return ending


_COMPILING = _Compiling()
_LISTENERS: list[CompileListener | None] = []


@contextmanager
def compiled_code_runs_eagerly(listener: CompileListener | None = None) -> Iterator[None]:
    """Unlike the "force_eager" stance, it keeps higher-order operators right, and leaves the user's stance alone."""
    with (
        patched(*compiler_internals.call_start(), _starting),
        patched(*compiler_internals.compiler_switch(), _switching),
        patched(torch.export, "export", _exporting),
        patched(*compiler_internals.GLOBAL_HOOK_CHECK, _without_warning),
    ):
        _LISTENERS.append(listener)
        try:
            yield
        finally:
            _LISTENERS.remove(listener)
            running = list(filter(compiler_internals.is_compiled_call, frames.stack()))
            if running and not _LISTENERS and _COMPILING.call is None:  # The last step ended inside compiled code.
                _COMPILING.until_end_of(running[-1])


def _starting(original: Callable[[], Any]) -> Callable[[], Any]:
    def stand_in() -> Any:
        frame = sys._getframe(1)
        if _COMPILING.call is None and compiler_internals.is_compiled_call(frame):
            _step_aside_if_needed(frame)
        return original()

    return stand_in


def _step_aside_if_needed(frame: FrameType) -> None:
    call = CompiledCall.of(frame)
    # Compiling a fused kernel anew for each shape would take a re-run far too long.
    rerunning = any(listener is None or listener.is_probe for listener in _LISTENERS)
    if (call.required or (call.torchs_own and not rerunning)) and not compiler_internals.is_forced_eager():
        ending = _COMPILING.until_end_of(frame)
        for listener in filter(None, _LISTENERS.copy()):
            counter = None if call.attention is None else listener.counter_here()
            flex = counter and call.attention and FlexCall(counter, frame, call.attention)
            ending.enter_context(listener.stepped_aside(None if flex else call.operator))
            if flex:
                ending.callback(flex.end)
    elif not _COMPILING.recomputing and compiler_internals.is_recomputing():  # Its forward came before the watching.
        _step_aside(_COMPILING.until_end_of(frame), "compiled code")


class _EagerRecomputation:
    """A checkpoint must repeat what its forward did, with the same dropout masks, even once the watching has ended."""

    is_probe = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        depth = _COMPILING.recomputing
        try:
            _COMPILING.recomputing = depth + 1
            with nullcontext() if _LISTENERS else compiled_code_runs_eagerly(self):
                return self._function(*args)
        finally:
            _COMPILING.recomputing = depth

    def ran_eagerly(self) -> None:
        pass

    def counter_here(self) -> None:
        pass

    def stepped_aside(self, operator: str | None) -> AbstractContextManager[object]:
        return nullcontext()


def _switching(set_compiler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def stand_in(compiler: Any) -> Any:
        # Any Python function that is called after the compiler has been set would be compiled.
        return set_compiler(_compiler_for(sys._getframe(1), compiler))

    return stand_in


def _compiler_for(frame: FrameType, compiler: Any) -> Any:
    """None is given as a call ends, and makes one that begins run eagerly."""
    if not compiler_internals.is_compiled_call(frame):
        return compiler
    if _COMPILING.call is not None:
        outermost, ending = _COMPILING.call
        if compiler is None:
            torch_internals.drop_stale_dispatch_keys()
            if frame is outermost:
                _COMPILING.call = None
                ending.close()
        return compiler
    if compiler is None or not _LISTENERS:
        return compiler
    for listener in filter(None, _LISTENERS):
        listener.ran_eagerly()
    for owner, name in compiler_internals.recomputations():
        if not isinstance(function := getattr(owner, name), _EagerRecomputation):
            setattr(owner, name, _EagerRecomputation(function))
    compiler_internals.excuse_from_compiling()
    return None


def _exporting(export: Callable[..., Any]) -> Callable[..., Any]:
    """A strict export runs the compiler without any compiled callable.

    A name that was imported before the watching began does not lead here, and a strict export through it fails.
    """

    @functools.wraps(export)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        aside = ExitStack()
        try:
            _step_aside(aside, None)
            return export(*args, **kwargs)
        finally:
            _come_back(aside)

    return stand_in


def _step_aside(aside: ExitStack, operator: str | None) -> None:
    for listener in filter(None, _LISTENERS):
        aside.enter_context(listener.stepped_aside(operator))


def _come_back(aside: ExitStack) -> None:
    """A function of its own, so that an interrupt waits for it."""
    aside.close()


def _without_warning(has_global_hooks: Callable[[], Any]) -> Callable[[], Any]:
    """torch warns a compiled model's user about global hooks, which here are not theirs."""
    return lambda: not (_LISTENERS and compiler_internals.is_compiler(sys._getframe(1))) and has_global_hooks()
