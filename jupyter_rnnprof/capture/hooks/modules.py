"""Keeps the call stack in line with the module calls."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from ...rules.catalog import COSTS
from ...rules.registry import Rule
from ...support import torch_internals
from ...support.torch_internals import functions_off
from ..naming.layers import LayerId, LayerNames
from .handling import class_rule
from .observer import Observer
from .state import Args, CallStack, HookState, Kwargs, ModuleCall


class ModuleTracker:
    """The only code that adds to the stack or takes from it.

    ``enter`` and ``leave`` run for every layer, so they keep their own guard, and the function mode is turned off only
    where tensors may be read: around an outermost call, a rule, and a probe's observer.
    """

    def __init__(
        self,
        state: HookState,
        stack: CallStack,
        names: LayerNames,
        observer: Observer,
        flush: Callable[[], None],
        count: Callable[[ModuleCall, Rule, Any], None],
        begin_in_backward: Callable[[ModuleCall], None],
    ) -> None:
        self._state, self._stack, self._names, self._observer = state, stack, names, observer
        self.flush, self._count, self._probing = flush, count, observer.is_probe
        self._begin_in_backward = begin_in_backward

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs | None, frame: FrameType | None) -> None:
        """A hook is not given ``kwargs``, and gives the ``frame`` that runs it instead."""
        state, stack = self._state, self._stack
        calls = stack.calls
        try:
            if calls and calls[-1].frame is not None:
                self.drop_dead(inspect.currentframe())
            if not calls and stack.is_building():
                return
            layer = self._names.known(module) or self._meet(module)
            if layer is None:
                return
            cls = type(module)
            rule = COSTS.derived[cls] if cls in COSTS.derived else class_rule(cls)
            covered = calls[-1].covered or calls[-1].rule is not None if calls else False
            call = ModuleCall(module, layer, frame, args, kwargs, rule, covered, not (frame or rule or covered))
            if stack.backward_depth:
                self._begin_in_backward(call)
                self._observer.begin_recomputed(call)
            elif calls and not self._probing:
                self._observer.begin_layer(call)
            else:
                with functions_off():
                    self._observer.begin_layer(call)
            if state.active:
                calls.append(call)
        except Exception as error:  # noqa: BLE001 (the guard's)
            state.guard.caught(error)

    def leave(self, kwargs: Kwargs | None, output: Any) -> None:
        """End the call that was entered with this very dict, if it got on the stack. With None, a hook's."""
        state, stack = self._state, self._stack
        calls = stack.calls
        if not (state.active and calls):
            return
        try:
            if state.unattached is not None:
                self.flush()
            if calls[-1].kwargs is not kwargs:
                if not any(call.kwargs is kwargs for call in calls):
                    return
                while calls[-1].kwargs is not kwargs:
                    self._pop(None)
            call = calls[-1]
            if call.rule is not None and output is not None:
                with functions_off():
                    self._count(call, call.rule, output)
            if len(calls) == 1 or self._probing or call.layer.lazy or stack.backward_depth:
                self._pop(output)
            else:
                del calls[-1]
                self._observer.end_layer(call, output)
        except Exception as error:  # noqa: BLE001 (the guard's)
            state.guard.caught(error)

    def leave_hooked(self, module: nn.Module, output: Any) -> None:
        """For a module's last hook, which also fires for calls that were never on the stack."""
        calls = self._stack.calls
        with self._state.guard:
            if calls and calls[-1].module is not module:
                self.drop_dead(inspect.currentframe())
        if calls and calls[-1].module is module and calls[-1].frame is not None:
            self.leave(None, output)

    def drop_dead(self, frame: FrameType | None) -> None:
        """Leave the calls that are no longer on Python's stack, as no hook fires after an interrupt; with None, all."""
        stack = self._stack
        while stack.calls and not (stack.backward_depth and len(stack.calls) <= stack.backward_floor):
            if frame is not None and _is_running(stack.calls[-1], frame):
                return
            self._pop(None)

    def _meet(self, module: nn.Module) -> LayerId | None:
        if torch_internals.unwrapped(module) is not module:
            return None
        with torch_internals.unobserved():
            return self._names.meet(module, self._stack.layer)

    def _pop(self, output: Any) -> None:
        call = self._stack.calls.pop()
        if call.on_end is not None:
            call.on_end()
        if call.layer.lazy:
            with torch_internals.unobserved():
                self._names.refresh(call.module, call.layer)
        if self._stack.backward_depth:
            self._observer.end_inner()
        else:
            with functions_off():
                self._observer.end_layer(call, output)


def _is_running(call: ModuleCall, frame: FrameType | None) -> bool:
    if call.frame is None:
        return True
    wanted = call.frame.f_back  # The frame that ran the pre-hooks has ended by the time that an error reaches the last.
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None
