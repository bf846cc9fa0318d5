"""Shows every module call to the tracker, by one of two ways.

Global hooks see any call, in its place among the user's own hooks. But they put torch on a slow path, and nothing
fires after an interrupt. So a module that would run no hook but ours is called by a stand-in for ``Module._call_impl``.
That does the little that a familiar layer needs by itself, and nothing inside a call that is not watched.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ...support import torch_internals
from ...support.patches import patched, unpatched
from ...support.torch_internals import in_jit_trace
from .counter import MacCounter
from .familiar import FamiliarLayers
from .observer import Observer
from .state import Args, CallStack, HookState


class ModuleHooks:
    """``handles`` are those of the global hooks. While they are taken away, the stand-in does nothing either."""

    def __init__(
        self, state: HookState, stack: CallStack, counter: MacCounter, observer: Observer, familiar: FamiliarLayers
    ) -> None:
        self._state, self._stack, self._tracker, self._observer = state, stack, counter.modules, observer
        self._familiar, self._mode = familiar, counter.mode
        self.handles: tuple[RemovableHandle, ...] = ()

    def install(self, cleanup: ExitStack) -> None:
        self.handles = (
            cleanup.enter_context(register_module_forward_pre_hook(self._before)),
            cleanup.enter_context(register_module_forward_hook(self._after, always_call=True)),
        )
        cleanup.enter_context(patched(*torch_internals.MODULE_CALL, self._calling))
        cleanup.enter_context(patched(nn.Module, "compile", _binding_torchs_own))

    def _before(self, module: nn.Module, args: Args) -> None:
        # The hooks are global, so a higher-order operator in another thread compiles them with the modules in it.
        if not is_dynamo_compiling() and self._state.active and not torch_internals.tracing():
            if self._stack.is_ours():
                self._tracker.enter(module, args, None, sys._getframe(1))
                return
            with self._state.guard, torch_internals.functions_off():
                if isinstance(module, torch.jit.ScriptModule) or module._parameters or not list(module.children()):
                    weightless = not torch_internals.may_have_weights(module)
                    self._observer.uncounted(f"{type(module).__name__} in another thread", weightless)

    def _after(self, module: nn.Module, args: Args, output: Any) -> None:
        if not is_dynamo_compiling() and self._state.active and self._stack.is_ours():
            self._tracker.leave_hooked(module, output)

    def _calling(self, original: Callable[..., Any]) -> Callable[..., Any]:
        if original is not torch_internals.STOCK_MODULE_CALL:
            return original  # Someone else's stands there, and has to run.
        state, stack, ours, familiar = self._state, self._stack, self.handles[0].id, self._familiar.calls
        thread, calls, tracker, mode = stack.thread, stack.calls, self._tracker, self._mode
        before, after, before_backward, after_backward = torch_internals.GLOBAL_HOOKS

        def stand_in(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_dynamo_compiling() or not state.active or ours not in before or len(before) + len(after) != 2:
                return original(module, *args, **kwargs)
            own = module.__dict__
            if (
                own["_forward_pre_hooks"]
                or own["_forward_hooks"]
                or own["_backward_pre_hooks"]
                or own["_backward_hooks"]
                or before_backward
                or after_backward
                or get_ident() != thread
                or in_jit_trace()
            ):
                return original(module, *args, **kwargs)
            caller = calls[-1] if calls else None
            if state.resting and (caller is None or caller.frame is None):
                return module.forward(*args, **kwargs)
            call = familiar.get(id(module))
            if (
                call is None
                or caller is None
                or not caller.plain
                or stack.backward_depth
                or type(module) is not call.cls
            ):
                if torch_internals.tracing():
                    return original(module, *args, **kwargs)
                output = None
                try:
                    tracker.enter(module, args, kwargs, None)
                    output = module.forward(*args, **kwargs)
                    return output
                finally:
                    tracker.leave(kwargs, output)
            depth, began = len(calls), None
            try:
                try:
                    call.count.calls += 1
                    calls.append(call)
                    began = call.began = call.hand_over(call.layer, None, 0.0)
                except Exception as error:  # noqa: BLE001 (the guard's)
                    state.guard.caught(error)
                if call.stock is None or kwargs:
                    return module.forward(*args, **kwargs)
                return call.stock.run(mode, module, args)
            finally:
                del calls[depth:]
                try:
                    if state.unattached is not None:
                        tracker.flush()
                    if state.active and began is not None:
                        call.hand_over(caller.layer, call.layer, began)
                except Exception as error:  # noqa: BLE001 (the guard's)
                    state.guard.caught(error)

        return stand_in


def stand_in_lifted() -> AbstractContextManager[None]:
    """For a block in which the compiler runs, or ``_call_impl`` is bound for good."""
    return unpatched(*torch_internals.MODULE_CALL)


def _binding_torchs_own(compile_module: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_module)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        with stand_in_lifted():
            return compile_module(*args, **kwargs)

    return stand_in
