"""Puts the hooks and modes in place, and takes every one of them away again."""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...support import torch_internals
from . import fastpath
from .handling import CallPlan
from .modes import Args, FunctionMode, Kwargs, OperatorMode

_RUNNING: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """The frame around a counter: it decides which events are this run's, and contains the counter's failures."""

    def __init__(self) -> None:
        self.active = False
        self.following = False
        self.inspect: Callable[[Any, Args, Kwargs], None] | None = None
        self.failure: Exception | None = None
        self.backward_depth = 0
        self.operators = OperatorMode(self)
        self.functions = FunctionMode(self, self.operators)
        self.thread = threading.get_ident()
        self.cleanup = ExitStack()

    def install(self) -> None:
        """Call ``uninstall`` afterwards even if this raises."""
        self.thread = threading.get_ident()
        cleanup = self.cleanup
        cleanup.enter_context(_CompileOff())
        cleanup.callback(fastpath.restore)
        cleanup.enter_context(register_module_forward_pre_hook(self._before_module))
        cleanup.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        for mode in (self.operators, self.functions):
            cleanup.callback(torch_internals.remove_mode, mode)
        torch_internals.push_dispatch(self.operators)
        torch_internals.push_function(self.functions)
        _RUNNING.add(self)
        self.active = True

    def uninstall(self) -> None:
        self.active = False
        _RUNNING.discard(self)
        self.cleanup.close()
        for mode in (self.operators, self.functions):
            torch_internals.remove_mode(mode)  # In case an earlier call came from inside one of them.

    def fail(self, error: Exception) -> None:
        """Stop counting and let the user's code go on."""
        self.failure = self.failure or error
        self.active = False

    def is_ours(self) -> bool:
        # On CUDA, a checkpoint is recomputed on the autograd engine's thread.
        return threading.get_ident() == self.thread or (
            self.backward_depth > 0 and torch_internals.current_node() is not None
        )

    def _before_module(self, module: nn.Module, args: Args) -> None:
        if self.active and not torch_internals.tracing():
            try:
                with torch_internals.functions_off():
                    if self.is_ours():
                        self.enter(module, args, sys._getframe(1))
                    else:
                        self.elsewhere(module)
            except Exception as error:
                self.fail(error)

    def _after_module(self, module: nn.Module, args: Args, output: Any) -> None:
        if self.active and self.is_ours():
            try:
                with torch_internals.functions_off():
                    self.flush()
                    self.leave(module, output)
            except Exception as error:
                self.fail(error)

    def before_call(self, plan: CallPlan, args: Args, dispatched: bool) -> Any:
        try:
            return self.start_call(plan, args, dispatched)
        except Exception as error:
            return self.fail(error)

    def after_call(self, plan: CallPlan, args: Args, kwargs: Kwargs, output: Any, start: Any, dispatched: bool) -> None:
        if self.active:
            try:
                self.end_call(plan, args, kwargs, output, start, dispatched)
            except Exception as error:
                self.fail(error)

    def enter(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        raise NotImplementedError

    def leave(self, module: nn.Module, output: Any) -> None:
        raise NotImplementedError

    def end_call(self, plan: CallPlan, args: Args, kwargs: Kwargs, output: Any, start: Any, dispatched: bool) -> None:
        raise NotImplementedError

    def run_backward(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def flush(self) -> None:
        raise NotImplementedError

    def start_call(self, plan: CallPlan, args: Args, dispatched: bool) -> Any:
        """What ``end_call`` gets as ``start``. ``dispatched`` says that the call is an operator, not a function."""

    def follow(self, args: Args, output: Any) -> None:
        """A light call ended while ``following`` was set."""

    def elsewhere(self, module: nn.Module) -> None:
        """A module was called in another thread, where the modes do not reach."""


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
    for watch in list(_RUNNING):
        watch.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
