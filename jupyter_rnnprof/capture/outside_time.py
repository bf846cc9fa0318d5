"""Times the two usual costs outside the model: the optimiser and the DataLoader."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..support.patches import patched
from .hooks.installation import Hooks
from .hooks.state import Args, Kwargs
from .ledger.timeline import FUSABLE, LOADING, OPTIMIZER
from .ledger.window import StepWindow

_CLOSURES = (FunctionType, MethodType, functools.partial)


class OutsideTimer:
    """An optimiser's step is no layer's work, so the modes are lifted for it and it runs at full speed."""

    def __init__(self, hooks: Hooks, window: StepWindow, on_batch: Callable[[], None]) -> None:
        self._hooks, self._window, self._on_batch = hooks, window, on_batch
        self._lifted = False
        self._stepping: str | None = None  # The activity of the optimiser whose step is running.
        self._step_code: CodeType | None = None  # Set if that step may call a model at any point, so the modes stay on.
        self._step_patches = ExitStack()
        self._range: Any = None

    def install(self) -> None:
        self._hooks.cleanup.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        self._hooks.cleanup.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        self._hooks.cleanup.callback(self._step_patches.close)
        for owner in (Optimizer, nn.Module):
            self._hooks.cleanup.enter_context(patched(owner, "zero_grad", self._unwatched))

    def range_changed(self, args: Args, output: Any) -> None:
        if isinstance(args[0], str):
            if args[0].startswith("enumerate(DataLoader)") and self._range is None:
                self._range = output
                self._window.ledger.timeline.begin(LOADING)
        elif args[0] is self._range:
            self._range = None
            self._window.ledger.timeline.end(LOADING)
            self._on_batch()

    def pause(self) -> None:
        """A model is about to run: perhaps inside a collate function, or after an optimiser that raised."""
        self._end_optimizer()
        self._window.ledger.timeline.end(LOADING)

    def resume(self) -> None:
        """A model or a backward pass has ended, perhaps inside the step of an optimiser that was given the model."""
        if self._step_code is not None and not self._hooks.stack.calls:
            # No hook fires after a step that raises.
            if any(frame.f_code is self._step_code for frame, _ in traceback.walk_stack(None)):
                self._begin_optimizer()
            else:
                self._end_step()

    def _unwatched(self, zero_grad: Callable[..., Any]) -> Callable[..., Any]:
        """It makes two calls for each weight, and has no hook."""

        @functools.wraps(zero_grad)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_dynamo_compiling() or self._lifted or not self._hooks.stack.is_ours():
                return zero_grad(*args, **kwargs)
            try:
                self._lift()
                return zero_grad(*args, **kwargs)
            finally:
                self._put_back()

        return stand_in

    def _before_optimizer(self, optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """A closure runs the model, so it is wrapped to leave the optimiser's step for that long."""
        if not (self._hooks.state.active and self._hooks.stack.is_ours()):
            return None
        callables = [one for one in (*args[1:], *kwargs.values()) if callable(one)]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        is_plain = type(closure) in _CLOSURES
        with self._hooks.state.guard:
            self._end_step()
            self._stepping = OPTIMIZER
            if len(callables) > is_plain:
                self._step_code = sys._getframe(1).f_code
                self._watch_objects(callables)
            if any("fused" in group and not group["fused"] for group in optimizer.param_groups):
                self._stepping = FUSABLE
        self._begin_optimizer()
        if not is_plain:
            return None
        watched = self._watched(closure)
        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def _watch_objects(self, callables: list[Any]) -> None:
        """The optimiser may use more of an object than its call, so it is given the object itself."""
        for cls in {type(one) for one in callables if not isinstance(one, nn.Module)}:
            if type(inspect.getattr_static(cls, "__call__", None)) is FunctionType:
                self._step_patches.enter_context(patched(cls, "__call__", self._watched))

    def _watched(self, closure: Any) -> Callable[..., Any]:
        @functools.wraps(closure)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._hooks.stack.is_ours():
                return closure(*args, **kwargs)
            with self._hooks.state.guard:
                self._end_optimizer()
            stepping, self._stepping = self._stepping, None
            loss = closure(*args, **kwargs)
            self._stepping = stepping
            if self._step_code is None:
                self._begin_optimizer()
            else:
                self.resume()
            return loss

        return stand_in

    def _after_optimizer(self, optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        if self._hooks.stack.is_ours():
            with self._hooks.state.guard:
                self._end_step()

    def _end_step(self) -> None:
        self._stepping = self._step_code = None
        self._step_patches.close()
        self._end_optimizer()

    def _begin_optimizer(self) -> None:
        if self._stepping is not None and self._hooks.state.active:
            with self._hooks.state.guard:
                self._window.ledger.timeline.begin(self._stepping)
            if self._step_code is None:
                self._lift()

    def _end_optimizer(self) -> None:
        self._window.ledger.timeline.end(OPTIMIZER, FUSABLE)
        self._put_back()

    def _lift(self) -> None:
        self._lifted |= self._hooks.state.active and self._hooks.lift_modes()

    def _put_back(self) -> None:
        if self._lifted and self._hooks.state.active:
            self._hooks.push_modes()
        self._lifted = False
