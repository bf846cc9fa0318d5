"""What the hooks report."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...rules.work import Work
from ..naming.layers import LayerId
from .call_log import CallLog, Gradient
from .graph import BackwardGraph, Mark
from .handling import CallPlan
from .state import Args, Kwargs, ModuleCall


@dataclass(slots=True)
class OperatorCall:
    """A call that a mode saw: of a function from Python, or of an operator that reached the dispatcher."""

    plan: CallPlan
    args: Args
    kwargs: Kwargs
    dispatched: bool
    output: Any = None
    start: Any = None  # The observer's own mark of when it began.


class Observer:
    """Ignores every event. Work is counted into the call stack's ``call_log``, which an observer may replace."""

    # It makes a re-run for counts, and is shown every call, with none of the short ways that the user's run takes.
    is_probe = False

    def begin_layer(self, call: ModuleCall) -> None:
        """A forward call is about to go on the stack."""

    def end_layer(self, call: ModuleCall, output: Any) -> None:
        """It came off the stack. ``output`` is None if it failed."""

    def begin_operator(self, call: OperatorCall) -> None:
        """A call that may do forward work is about to run."""

    def loose_operator(self, operands: list[Tensor], output: Any) -> None:
        """Forward work that ran outside any module is about to be counted."""

    def added(self, layer: LayerId, work: Work) -> None:
        """Forward work went into the call log."""

    def added_linear(self, macs: int) -> None:
        """In place of ``begin_operator``, ``added`` and ``counted``, for a plain ``linear`` of the running layer's."""

    def knows_device(self, device: torch.device) -> bool:
        """Whether ``added_linear`` will do for a call there. It does for the CPU, unless ``is_probe`` is set."""
        return False

    def counted(self, layer: LayerId, call: OperatorCall, inputs: Args, work: Work, mark: Mark | None) -> None:
        """A forward operator was found to belong to ``layer``, which need not be the one that is running."""

    def cell_ran(self, layer: LayerId, operator: Any, inputs: Args, output: Any) -> None:
        """A forward operator of an RNN cell's has been counted."""

    def uncounted(self, name: str, weightless: bool = False) -> None:
        """Something that may be heavy ran, and its cost is unknown."""

    def ran_eagerly(self) -> None:
        """Code that the user compiled is about to run without its compiler."""

    def rule_failed(self, name: str, problem: str, built_in: bool) -> None:
        """The rule for an operator or a class raised."""

    def follow(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        """A light call ended while ``following`` was set, or one that reduced flags or integers to one number."""

    def padding_changed(self, operator: Any, inputs: Args, output: Any) -> None:
        """A batch was padded, packed or unpacked."""

    def range_changed(self, args: Args, output: Any) -> None:
        """A named range opened or closed."""

    def aside(self) -> AbstractContextManager[object]:
        """A block inside a call whose time is ours, and not the model's."""
        return nullcontext()

    def can_ignore_backward(self) -> bool:
        """Whether it is no matter what the pass that is about to run reaches."""
        return False

    def reached_unwatched(self, call_log: CallLog) -> None:
        """Backward is to reach the work of a call that ran unwatched."""

    def begin_backward(self, roots: list[Tensor], reach: BackwardGraph, builds_graph: bool) -> None:
        """An outermost backward pass is about to run."""

    def begin_inner_backward(self, reach: BackwardGraph) -> None:
        """A pass is about to run inside another."""

    def begin_recomputed(self, call: ModuleCall) -> None:
        """A call is about to go on the stack during a backward pass."""

    def end_inner(self) -> None:
        """The latest inner pass or recomputed call ended, or failed."""

    def recomputed(self, layer: LayerId, macs: int) -> None:
        """Forward work ran again during backward."""

    def add_backward(self, call_log: CallLog, gradient: Gradient, payload: Any) -> None:
        """Backward reached the work in ``call_log``."""
        call_log.add_gradient(gradient)

    def end_backward(self) -> None:
        """The pass ended, or failed."""
