"""Keeps the call stack in line with the module hooks."""

import inspect
from types import FrameType
from typing import Any

from torch import nn

from ...support import torch_internals
from ..naming.layers import LayerNames
from .handling import class_rule
from .observer import Observer
from .state import Args, CallStack, HookState, ModuleCall


class ModuleTracker:
    """The only code that adds to the stack or takes from it."""

    def __init__(self, state: HookState, stack: CallStack, names: LayerNames, observer: Observer) -> None:
        self._state, self._stack, self._names, self._observer = state, stack, names, observer

    def enter(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        stack = self._stack
        self.drop_dead(frame)
        layer = self._names.known(module)
        if layer is None:
            if torch_internals.unwrapped(module) is not module:
                return
            with torch_internals.unobserved():
                layer = self._names.meet(module, stack.layer)
        call = ModuleCall(module, layer, frame, args, class_rule(type(module)), stack.covered)
        if not stack.backward_depth:
            self._observer.begin_layer(call)
        if self._state.active:
            stack.calls.append(call)

    def returning(self, module: nn.Module) -> ModuleCall | None:
        """The call that a module's last hook belongs to, now on top of the stack; None if it was never on it."""
        calls = self._stack.calls
        if calls and calls[-1].module is not module:
            self.drop_dead(inspect.currentframe())
        return calls[-1] if calls and calls[-1].module is module else None

    def leave(self, output: Any) -> None:
        call = self._stack.calls.pop()
        if call.layer.lazy:
            with torch_internals.unobserved():
                self._names.refresh(call.module, call.layer)
        if not self._stack.backward_depth:
            self._observer.end_layer(call, output)

    def drop_dead(self, frame: FrameType | None) -> None:
        """Leave the calls that are no longer on Python's stack. No hook fires for them after an interrupt."""
        stack = self._stack
        while stack.calls:
            # The frame that ran the pre-hooks has ended by the time that an error reaches the last hooks.
            wanted, caller = stack.calls[-1].frame.f_back, frame
            while caller is not None and caller is not wanted:
                caller = caller.f_back
            if caller is not None or (stack.backward_depth and len(stack.calls) <= stack.backward_floor):
                return
            self.leave(None)
