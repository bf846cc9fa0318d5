"""Turns the calls that a watch sees into MACs for each layer."""

import inspect
from collections import Counter as Multiset
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ...rules import catalog
from ...rules.catalog import COSTS
from ...rules.registry import Rule
from ...rules.work import Work
from ...support import torch_internals
from ...support.nesting import tensors_in
from ...support.torch_internals import unwrapped
from ..naming.layers import LayerId, LayerNames
from . import arguments, graph
from .backward import Backward
from .call_log import CallLog
from .handling import CallPlan, Handling, class_rule
from .installation import Watch
from .modes import Args, Kwargs


@dataclass(slots=True)
class ModuleCall:
    """A module call that has begun."""

    module: nn.Module
    layer: LayerId
    frame: FrameType
    args: Args
    rule: Rule | None
    began: float = 0.0


class Counter(Watch):
    """Counts into one ``CallLog`` for each outermost call. Subclasses say what becomes of the call logs."""

    def __init__(self, names: LayerNames) -> None:
        super().__init__()
        self.names = names
        self.stack: list[ModuleCall] = []
        self.call_log = CallLog()
        self.uncounted: Multiset[str] = Multiset()
        self.rule_errors: dict[str, str] = {}
        self.backward = Backward(self)
        self._ruled = 0  # How many of the running layers have a rule that covers what is inside them.
        self._unattached: tuple[graph.Mark, Any] | None = None

    def enter(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        stack = self.stack
        if stack:
            self.drop_dead(frame)
        layer = self.names.known(module)
        if layer is None:
            if unwrapped(module) is not module:
                return
            with torch_internals.unobserved():
                layer = self.names.meet(module, stack[-1].layer if stack else None)
        running = ModuleCall(module, layer, frame, args, class_rule(type(module)))
        if not self.backward_depth:
            self.begin_layer(running)
            if not self.active:
                return
        self._ruled += running.rule is not None
        stack.append(running)

    def leave(self, module: nn.Module, output: Any) -> None:
        if self.stack and self.stack[-1].module is not module:
            self.drop_dead(inspect.currentframe())
        if self.stack and self.stack[-1].module is module:
            self._close(output)

    def drop_dead(self, frame: FrameType | None) -> None:
        """Close the calls that are no longer on Python's stack. No hook fires for them after an interrupt."""
        while self.stack:
            # The frame that ran the pre-hooks has ended by the time that an error reaches the last hooks.
            wanted, caller = self.stack[-1].frame.f_back, frame
            while caller is not None and caller is not wanted:
                caller = caller.f_back
            if caller is not None or (self.backward_depth and len(self.stack) <= self.backward.floor):
                return
            self._close(None)

    def _close(self, output: Any) -> None:
        running = self.stack[-1]
        if running.rule is not None:
            self._ruled -= 1
            if output is not None:
                self._apply_class_rule(running, running.rule, output)
        if running.layer.lazy:
            with torch_internals.unobserved():
                self.names.refresh(running.module, running.layer)
        self.stack.pop()
        if not self.backward_depth:
            self.end_layer(running, output)

    def _apply_class_rule(self, running: ModuleCall, rule: Rule, output: Any) -> None:
        module = running.module
        inputs = arguments.positional(module, running.args, torch_internals.call_keywords(running.frame))
        operands = [*tensors_in(inputs), *module.parameters()]
        work = self._ask(rule, module, running.layer.kind, inputs, output, operands)
        if work is not None:
            self._enter_work(work, running.layer, self.call_log, operands, output, False)

    def _ask(self, rule: Rule, target: Any, name: str, inputs: Args, output: Any, operands: list[Any]) -> Work | None:
        """A rule that fails or declines makes its call uncounted."""
        try:
            with torch_internals.unobserved():
                work = catalog.as_work(rule(target, inputs, output), operands)
        except Exception as error:
            work = None
            self.rule_errors.setdefault(name, f"{type(error).__name__}: {error}")
        if work is None and not self._ruled:
            self.uncounted[name] += 1
        return work

    def end_call(self, plan: CallPlan, args: Args, kwargs: Kwargs, output: Any, start: Any, dispatched: bool) -> None:
        handling = plan.handling
        if handling is Handling.UNCOUNTED:
            if not self._ruled and self.backward.phase() is not None:
                self.uncounted[arguments.name_of(plan.operator)] += 1
        elif handling is Handling.ATTENTION:
            arguments.note_attention(self.call_log.clues, args)
        elif handling is Handling.RANGE:
            self.range_changed(args, output)
        elif handling is Handling.PADDING:
            if not self.backward_depth and output is not None:
                inputs = catalog.in_order(plan.operator, args, kwargs) if kwargs else args
                self.padding_changed(plan.operator, inputs, output)
                if not dispatched:
                    graph.add_shortcut(arguments.operands(inputs), tensors_in(output), self.backward.key)
        else:
            self._count(plan, args, kwargs, output, start, dispatched)

    def _count(self, plan: CallPlan, args: Args, kwargs: Kwargs, output: Any, start: Any, dispatched: bool) -> None:
        phase = self.backward.phase()
        operator, inputs = arguments.as_operator(plan, args, kwargs)
        if phase is None or (output is None and not arguments.ran_before_saving(operator)):
            return
        operands = arguments.operands(inputs)
        work = self._ask(COSTS.rules[operator], operator, arguments.name_of(operator), inputs, output, operands)
        if work is None:
            return
        if plan.handling is Handling.ACCELERATED:
            self.accelerated(work, args, operands)
        current = self.stack[-1].layer if self.stack else None
        layer = current
        if current is None or not current.leaf or phase == "backward":
            layer = self.names.owner(work.weights, current, arguments.is_look_up(operator)) or current
        if phase == "backward":
            self.backward.add_watched(layer, work.macs)
            return
        layer = layer or self.names.stand_in(arguments.name_of(operator), "operator")
        if phase == "recompute":
            call_log = self.backward.call_log or self.call_log
        else:
            call_log = self.call_log if self.stack else self.loose_call_log(operands, output)
            arguments.note_clues(call_log.clues, operator, inputs, work)
        mark = self._enter_work(work, layer, call_log, operands, output, dispatched)
        if phase == "forward":
            self.counted(layer, current, plan, operator, inputs, output, work, mark, start, dispatched)

    def _enter_work(
        self, work: Work, layer: LayerId, call_log: CallLog, operands: list[Tensor], output: Any, dispatched: bool
    ) -> graph.Mark | None:
        if self.backward_depth:
            self.recomputed(layer, 0 if self._ruled else work.macs)
        elif not self._ruled:
            call_log.add(layer, work.positions, work.macs, work.packed_macs)
            self.added(layer, work)
        mark = None
        if work.gradients is not None and output is not None and torch.is_grad_enabled():
            mark = graph.new_mark(layer, call_log, work.gradients, operands)
        if mark is None or dispatched:
            self.backward.remember(layer, call_log, work.macs)
        if mark is not None:
            self._unattached = (mark, output)
            if not dispatched:  # Below autograd an output has no node yet, so its mark waits for the next event.
                self.flush()
        return mark

    def flush(self) -> None:
        if self._unattached is not None:
            (mark, output), self._unattached = self._unattached, None
            try:
                graph.attach(mark, (output,) if isinstance(output, Tensor) else tensors_in(output), self.backward.key)
            except Exception as error:
                self.fail(error)

    def run_backward(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        return self.backward.run(func, args, kwargs)

    def accelerated(self, work: Work, args: Args, operands: list[Tensor]) -> None:
        self.functions.unwatched(arguments.as_accelerated, (work, args, operands), {})

    @property
    def inside_rule(self) -> bool:
        return self._ruled > 0

    def begin_layer(self, running: ModuleCall) -> None:
        """A forward call is about to go on the stack."""

    def end_layer(self, running: ModuleCall, output: Any) -> None:
        """It came off the stack. ``output`` is None if it failed."""

    def loose_call_log(self, operands: list[Tensor], output: Any) -> CallLog:
        """The call log for an operator that runs outside any module."""
        return self.call_log

    def counted(
        self,
        layer: LayerId,
        current: LayerId | None,
        plan: CallPlan,
        operator: Any,
        inputs: Args,
        output: Any,
        work: Work,
        mark: graph.Mark | None,
        start: Any,
        dispatched: bool,
    ) -> None:
        """A forward operator was counted for ``layer`` while ``current`` was running."""

    def added(self, layer: LayerId, work: Work) -> None:
        """Forward work went into a call log."""

    def recomputed(self, layer: LayerId, macs: int) -> None:
        """Forward work ran again during backward."""

    def padding_changed(self, operator: Any, inputs: Args, output: Any) -> None:
        """A batch was padded, packed or unpacked."""

    def range_changed(self, args: Args, output: Any) -> None:
        """A named range opened or closed."""

    def begin_backward(self, roots: list[Tensor]) -> None:
        """An outermost backward pass is about to run."""

    def end_backward(self) -> None:
        """It ended, or failed."""

    def add_backward(self, call_log: CallLog, layer: LayerId, macs: int, payload: Any) -> None:
        call_log.backward[layer] = call_log.backward.get(layer, 0) + macs
