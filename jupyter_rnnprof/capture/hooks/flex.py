"""Counts a call of ``flex_attention`` from outside, since the watching steps aside while it runs.

What its ``score_mod`` computes is not counted. Before torch 2.13, a call may be listed as uncounted instead.
"""

import sys
import threading
from types import FrameType
from typing import Any

from torch import Tensor

from ...rules import attention
from ...rules.catalog import COSTS
from ...support import compiler_internals, torch_internals
from .handling import CallPlan, Handling
from .modes import Listener
from .observer import OperatorCall
from .state import Args


class _Running(threading.local):
    applied: list[Args] | None = None  # The arguments of the latest ``autograd.Function``, while a call runs.


_RUNNING = _Running()


def function_applied(args: Args) -> None:
    """Only here do the tensors that a ``score_mod`` closes over show themselves."""
    if _RUNNING.applied is not None:
        _RUNNING.applied[:] = [args]


class FlexCall:
    """One call, which runs in the compiler's ``frame``. Each running profile has its own."""

    def __init__(self, counter: Listener, frame: FrameType, inputs: Args) -> None:
        self._counter, self._frame, self._first_node = counter, frame, torch_internals.next_node_number()
        plan = CallPlan(Handling.CLAIMED, attention.FLEX, COSTS.rules[attention.FLEX])
        self._call = OperatorCall(plan, inputs, {}, False)
        if _RUNNING.applied is None:
            _RUNNING.applied = []
        self._applied = _RUNNING.applied
        with torch_internals.functions_off():
            counter.flush()
            counter.before_call(self._call)

    def end(self) -> None:
        call, _RUNNING.applied = self._call, None
        call.output = compiler_internals.result_of(self._frame)
        if call.output is None and not isinstance(sys.exception(), torch_internals.RecomputationDone):
            return
        with torch_internals.functions_off():
            captured = [one for args in self._applied for one in args if self._is_captured(one)]
            call.args = (*call.args, None, None, captured)
            self._counter.after_call(call)

    def _is_captured(self, value: Any) -> bool:
        """The copies of the query, key and value that autocast makes are newer than the call."""
        if not isinstance(value, Tensor) or not value.requires_grad or any(value is one for one in self._call.args):
            return False
        return value.grad_fn is None or torch_internals.node_number(value.grad_fn) < self._first_node
