"""Puts the hooks and modes in place, and takes every one of them away again."""

import os
import sys
import warnings
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...support import torch_internals
from ..naming.layers import LayerNames
from . import fastpath
from .counter import MacCounter
from .observer import Observer
from .state import Args, CallStack, HookState

_RUNNING: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


class Hooks:
    """One installation. It is made in the thread that it watches."""

    def __init__(self, names: LayerNames) -> None:
        self.state, self.stack, self.cleanup = HookState(), CallStack(), ExitStack()
        self._names = names
        self._modes: tuple[Any, ...] = ()

    def install(self, observer: Observer) -> None:
        """Call ``uninstall`` afterwards even if this raises."""
        self._observer = observer
        self.counter = MacCounter(self.state, self.stack, self._names, observer)
        self._modes = (self.counter.mode.operators, self.counter.mode)
        cleanup = self.cleanup
        cleanup.enter_context(_CompileOff())
        cleanup.callback(fastpath.restore)
        cleanup.enter_context(register_module_forward_pre_hook(self._before_module))
        cleanup.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        self.push_modes()
        _RUNNING.add(self)
        self.state.active = True

    def uninstall(self) -> None:
        """A call from inside one of the modes cannot remove that one, so call it again later."""
        self.state.active = False
        _RUNNING.discard(self)
        for mode in self._modes[::-1]:
            torch_internals.remove_mode(mode)
        self.cleanup.close()

    def lift_modes(self) -> bool:
        """Take both modes off until ``push_modes``, unless others lie on top of them; and say whether it did."""
        operators, functions = self._modes
        on_top = torch_internals.function_modes()[-1:] == [functions]
        return on_top and torch_internals.lift_dispatch(operators) and torch_internals.remove_mode(functions)

    def push_modes(self) -> None:
        torch_internals.push_dispatch(self._modes[0])
        torch_internals.push_function(self._modes[1])

    def _before_module(self, module: nn.Module, args: Args) -> None:
        if self.state.active and not torch_internals.tracing():
            with self.state.guard, torch_internals.functions_off():
                if self.stack.is_ours():
                    self.counter.modules.enter(module, args, sys._getframe(1))
                elif isinstance(module, torch.jit.ScriptModule) or module._parameters or not list(module.children()):
                    self._observer.uncounted(f"{type(module).__name__} in another thread")

    def _after_module(self, module: nn.Module, args: Args, output: Any) -> None:
        if self.state.active and self.stack.is_ours():
            with self.state.guard, torch_internals.functions_off():
                counter = self.counter
                counter.flush()
                if call := counter.modules.returning(module):
                    if call.rule is not None and output is not None:
                        counter.count_module(call, call.rule, output)
                    counter.modules.leave(output)


class _CompileOff:
    """Compiled code runs eagerly: one call under a dispatch mode would stop it from compiling for good."""

    def __enter__(self) -> None:
        self._stance = torch.compiler.set_stance("force_eager")
        # torch warns a compiled model's user about global hooks, which here are not theirs.
        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        self._filter = warnings.filters[0]

    def __exit__(self, *exception: Any) -> None:
        filters: Any = warnings.filters
        if self._filter in filters:
            filters.remove(self._filter)
        self._stance.__exit__(None, None, None)


def _leave_child_alone() -> None:
    """A forked DataLoader worker inherits the hooks and modes, and nothing there would ever read its counts."""
    for hooks in list(_RUNNING):
        hooks.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
