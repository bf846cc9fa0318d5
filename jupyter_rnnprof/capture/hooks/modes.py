"""The two torch modes that show calls to a counter.

The function mode sees each call from Python. It counts the big ones whole, and takes the dispatch mode away while
they and the light ones run: under a dispatch mode torch is slower and picks other kernels. The dispatch mode is left
with TorchScript and with functions that are built from several products.
"""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...rules import attention, products, recurrent
from ...rules.catalog import COSTS
from ...support import torch_internals
from ...support.torch_internals import (
    dispatch_at,
    dispatch_depth,
    function_depth,
    in_functorch,
    in_jit_trace,
    pop_dispatch,
    push_dispatch,
)
from . import fastpath
from .handling import CallPlan, Handling, plan_function, plan_operator
from .observer import OperatorCall
from .state import Args, HookState, Kwargs

# Looking up a member of an enum takes as long as a call.
_METADATA, _LIGHT, _LINEAR = Handling.METADATA, Handling.LIGHT, torch.nn.functional.linear
_CLAIMED = Handling.CLAIMED
# The rules of the calls that come by the hundred. None is for a whole recurrent layer, of which more is logged.
_FREQUENT = {products.linear, products.matmul, products.add_matmul, recurrent.cell, attention.scaled_dot_product}
_COUNTED = (Handling.CLAIMED, Handling.ACCELERATED)
# A loop's stop test ends in one of these, so they are followed even while nothing else is.
_REDUCTIONS = frozenset(
    getattr(home, name) for home in (torch, Tensor) for name in ("all", "any", "max", "min", "sum", "count_nonzero")
)


class Listener(Protocol):
    """None of these lets a failure of the profiler's reach the user's code."""

    def before_call(self, call: OperatorCall) -> None: ...
    def after_call(self, call: OperatorCall) -> None: ...
    def is_plain(self, plan: CallPlan, args: Args) -> bool: ...
    def count_plain(self, plan: CallPlan, args: Args, kwargs: Kwargs | None, output: Any) -> None: ...
    def count_linear(self, args: Args, output: Tensor) -> None: ...
    def repeats_unwatched(self) -> bool: ...
    def follow(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None: ...
    def trace(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None: ...
    def begin_function(self, name: str, inputs: Any) -> Callable[[Any], None]: ...
    def unseen(self, name: str) -> None: ...
    def flush(self) -> None: ...
    def run_backward(self, func: Any, args: Args, kwargs: Kwargs) -> Any: ...


class OperatorMode(torch_internals.DispatchMode):
    """Counts the operators that nothing claimed."""

    supports_higher_order_operators = True

    def __init__(self, state: HookState, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state, self.listener = state, listener
        self.muted = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        __tracebackhide__ = True
        state, listener, kwargs = self.state, self.listener, kwargs or {}
        with torch_internals.functions_off():
            if self.muted or not state.active:
                return func(*args, **kwargs)
            listener.flush()
            if state.inspect is not None:
                state.inspect(func, args, kwargs)
            plan = COSTS.derived.get((func, "operator")) or plan_operator(func)
            if plan.handling is Handling.LIGHT:
                output = func(*args, **kwargs)
                if state.following:
                    listener.follow(func, args, kwargs, output)
            elif plan.handling is Handling.WATCHED and plan.rule is not None:
                try:
                    push_dispatch(self)
                    output = plan.rule(*args, **kwargs)
                finally:
                    torch_internals.remove_mode(self)
            else:
                listener.before_call(call := OperatorCall(plan, args, kwargs, True))
                output = call.output = func(*args, **kwargs)
                listener.after_call(call)
            if state.provenance is not None:
                listener.trace(func, args, kwargs, output)
            return output


class FunctionMode(TorchFunctionMode):
    """Sorts the calls from Python."""

    def __init__(self, state: HookState, listener: Listener, operators: OperatorMode) -> None:
        super().__init__()
        self.state, self.listener, self.operators = state, listener, operators

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        __tracebackhide__ = True
        plan = COSTS.derived.get(func) or plan_function(func)
        handling = plan.handling
        if handling is _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        state, operators = self.state, self.operators
        alone = dispatch_depth() == 1 and dispatch_at(0) is operators
        # Nearly every call takes one of these two short ways. The long one would come to the same.
        if alone and state.active and state.inspect is None and state.provenance is None:
            if handling is _LIGHT:
                try:
                    pop_dispatch()
                    output = func(*args, **kwargs) if kwargs else func(*args)
                finally:
                    push_dispatch(operators)
                if state.following or (func in _REDUCTIONS and _is_whole_count(args, output)):
                    self.listener.follow(func, args, kwargs or {}, output)
                return output
            if (
                handling is _CLAIMED
                and plan.rule in _FREQUENT
                and not (types or state.unattached or function_depth() or in_jit_trace() or in_functorch())
                and self.listener.is_plain(plan, args)
            ):
                try:
                    pop_dispatch()
                    output = func(*args, **kwargs) if kwargs else func(*args)
                    if func is _LINEAR and not kwargs:
                        self.listener.count_linear(args, output)
                    else:
                        self.listener.count_plain(plan, args, kwargs, output)
                finally:
                    push_dispatch(operators)
                return output
        listener, kwargs = self.listener, kwargs or {}
        if handling is Handling.DIM:
            fastpath.prepare(sys._getframe(1))
            return func(*args, **kwargs)
        if not state.active:
            fastpath.restore()
            return self.unwatched(func, args, kwargs)
        if handling is Handling.LIGHT:
            output = func(*args, **kwargs) if state.inspect else self.unwatched(func, args, kwargs)
            if state.following or (func in _REDUCTIONS and _is_whole_count(args, output)):
                listener.follow(func, args, kwargs, output)
            if state.provenance is not None:
                listener.trace(func, args, kwargs, output)
            return output
        fastpath.restore()
        listener.flush()
        if handling is Handling.BACKWARD:
            return listener.run_backward(func, args, kwargs)
        if torch_internals.tracing() or (types and not all(issubclass(cls, Tensor) for cls in types)):
            return self.unwatched(func, args, kwargs)  # A trace would record the counting along with the model.
        if listener.repeats_unwatched():
            return self.unwatched(func, args, kwargs)
        if handling is Handling.ATTENTION:
            listener.after_call(OperatorCall(plan, args, kwargs, False))
        # Under vmap a call's shapes hide an axis. The operators have the truth.
        if handling is Handling.WATCHED or handling is Handling.ATTENTION or in_functorch():
            output = func(*args, **kwargs)
            listener.flush()
            return output
        # So they have under a selective checkpoint, which keeps back those whose results it saved.
        if not alone and plan.handling in _COUNTED and torch_internals.in_selective_recomputation():
            output = func(*args, **kwargs)
            listener.flush()
            return output
        if state.inspect is not None and handling is Handling.EMBEDDING:
            return func(*args, **kwargs)  # With max_norm, it writes to the table.
        listener.before_call(call := OperatorCall(plan, args, kwargs, False))
        try:
            call.output = self.unwatched(func, args, kwargs)
        except torch_internals.RecomputationDone:
            listener.after_call(call)
            raise
        listener.after_call(call)
        if state.provenance is not None:
            listener.trace(func, args, kwargs, call.output)
        return call.output

    def unwatched(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        operators = self.operators
        if torch_internals.is_top_dispatch(operators):
            try:
                pop_dispatch()
                return func(*args, **kwargs)
            finally:
                push_dispatch(operators)
        operators.muted += 1  # A mode of the user's lies on top of ours.
        try:
            return func(*args, **kwargs)
        finally:
            operators.muted -= 1


def _is_whole_count(args: Args, output: Any) -> bool:
    """Whether a reduction made one number of flags or integers."""
    if not (args and isinstance(args[0], Tensor) and isinstance(output, Tensor)):
        return False
    with torch_internals.functions_off():
        return output.dim() == 0 and not (args[0].is_floating_point() or args[0].is_complex())
