"""Applies the rules to the calls that the modes see, and counts their MACs for each layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...rules import attention, catalog
from ...rules.catalog import COSTS
from ...rules.registry import Rule, is_built_in
from ...rules.work import Work
from ...support import torch_internals
from ...support.guards import OwnCode, UserCodeError, user_code
from ...support.nesting import tensors_in
from ..naming.layers import LayerId, LayerNames
from . import arguments, graph
from .backward import BackwardCounter
from .call_log import CallLog
from .functions import FunctionChecker
from .handling import CallPlan, Handling
from .modes import FunctionMode, OperatorMode
from .modules import ModuleTracker
from .observer import Observer, OperatorCall
from .state import Args, CallStack, HookState, Kwargs, ModuleCall

_PLAIN, _STRIDED = (Tensor, nn.Parameter), torch.strided
_LEFT_OUT = CallPlan(Handling.LIGHT)


class MacCounter:
    """The listener of both modes."""

    def __init__(self, state: HookState, stack: CallStack, names: LayerNames, observer: Observer) -> None:
        self._state, self._stack, self._names, self._observer = state, stack, names, observer
        self.modules = ModuleTracker(
            state, stack, names, observer, self.flush, self.count_module, lambda call: self.backward.begin_module(call)
        )
        self.mode = FunctionMode(state, self, OperatorMode(state, self))
        self._functions = FunctionChecker(state, self.unseen)
        self.backward = BackwardCounter(state, stack, names, observer, self.modules, self.mode, self._functions)
        self._rule_guards: dict[str, OwnCode] = {}  # For the built-in rules, by the operator's name.

    def before_call(self, call: OperatorCall) -> None:
        if not self._stack.backward_depth:
            with self._state.guard:
                if not self._stack.calls and call.plan.handling is not Handling.RANGE and self._stack.is_building():
                    call.plan = _LEFT_OUT
                else:
                    self._observer.begin_operator(call)

    def after_call(self, call: OperatorCall) -> None:
        if self._state.active and call.plan is not _LEFT_OUT:
            with self._state.guard:
                self._handle(call)

    def is_plain(self, plan: CallPlan, args: Args) -> bool:
        """Whether the call is of dense tensors and plainly the running layer's, as attention, with no weights, is."""
        stack = self._stack
        if not stack.calls or stack.backward_depth or self._observer.is_probe or len(args) < 2:
            return False
        call, x, other = stack.calls[-1], args[0], args[1]
        return (
            (call.layer.leaf or plan.rule is attention.scaled_dot_product)
            and call.rule is None
            and not call.covered
            and type(x) in _PLAIN
            and x.layout is _STRIDED
            and (type(other) is tuple or (type(other) in _PLAIN and other.layout is _STRIDED))
            and (x.is_cpu or self._observer.knows_device(x.device))
            and torch_internals.current_node() is None
        )

    def count_plain(self, plan: CallPlan, args: Args, kwargs: Kwargs | None, output: Any) -> None:
        """What ``after_call`` comes to for such a call. No mode is on."""
        stack, operator = self._stack, plan.operator
        try:
            inputs = catalog.in_order(operator, args, kwargs) if kwargs else args
            work = COSTS.rules[operator](operator, inputs, output)
        except Exception:  # noqa: BLE001 (the long way meets it again, and reports it)
            work = None
        if not isinstance(work, Work):
            self.after_call(OperatorCall(plan, args, kwargs or {}, False, output))
            return
        try:
            arguments.note_clues(stack.call_log.clues, operator, inputs, work)
            self._enter_work(work, stack.calls[-1].layer, stack.call_log, arguments.operands(inputs), output, False)
            if stack.calls[-1].layer.cell:
                self._observer.cell_ran(stack.calls[-1].layer, operator, inputs, output)
        except Exception as error:  # noqa: BLE001 (the guard's)
            self._state.guard.caught(error)

    def count_linear(self, args: Args, output: Tensor) -> None:
        """What ``count_plain`` comes to for ``linear``, which most of a Transformer's counted calls are."""
        try:
            layer, call_log, features = self._stack.calls[-1].layer, self._stack.call_log, args[1].shape[-1]
            macs = output.numel() * features
            operation = (layer, args[0].numel() // features if features else None, macs)
            call_log.operations[operation] = call_log.operations.get(operation, 0) + 1
            self._observer.added_linear(macs)
            if not (output.requires_grad and graph.mark_linear(operation, call_log, args, output, self.backward.key)):
                self.backward.remember(layer, call_log, macs)
        except Exception as error:  # noqa: BLE001 (the guard's)
            self._state.guard.caught(error)

    def repeats_unwatched(self) -> bool:
        return self.backward.repeats_unwatched()

    def follow(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        try:
            self._observer.follow(func, args, kwargs, output)
        except Exception as error:  # noqa: BLE001 (the guard's)
            self._state.guard.caught(error)

    def trace(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        self._functions.trace(func, args, kwargs, output)

    def begin_function(self, name: str, inputs: Any) -> Callable[[Any], None]:
        return self._functions.begin(name, inputs)

    def unseen(self, name: str) -> None:
        """List work that has no count, unless a rule or a mark covers it."""
        with self._state.guard:
            if not self._stack.covered and self.backward.phase() is not None and not self._stack.is_building():
                self._observer.uncounted(name)

    def flush(self) -> None:
        state = self._state
        if state.unattached is not None:
            (mark, output), state.unattached = state.unattached, None
            with state.guard, torch_internals.functions_off():
                graph.attach(mark, (output,) if isinstance(output, Tensor) else tensors_in(output), self.backward.key)

    def run_backward(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        if self._stack.is_building():
            return self.mode.unwatched(func, args, kwargs)
        return self.backward.run(func, args, kwargs)

    def count_module(self, call: ModuleCall, rule: Rule, output: Any) -> None:
        """Count a returning layer by its class's rule."""
        if self._stack.backward_depth and torch_internals.in_selective_recomputation():
            if not call.covered:  # The rule cannot tell which of the layer's products were saved.
                self._observer.uncounted(f"{call.layer.kind} recomputed in part")
            return
        inputs = arguments.positional(call.module, call.args, call.keywords())
        operands = [*tensors_in(inputs), *call.module.parameters()]
        work = self._ask(rule, call.layer.kind, (call.module, inputs, output), operands, call.covered)
        if work is not None:
            self._enter_work(work, call.layer, self._stack.call_log, operands, output, call.covered)

    def _handle(self, call: OperatorCall) -> None:
        handling, operator = call.plan.handling, call.plan.operator
        if handling is Handling.UNCOUNTED:
            self.unseen(arguments.name_of(operator))
        elif handling is Handling.ATTENTION:
            arguments.note_attention(self._stack.call_log.clues, call.args)
        elif handling is Handling.RANGE:
            self._observer.range_changed(call.args, call.output)
        elif handling is not Handling.PADDING:
            self._count(call)
        elif not self._stack.backward_depth and call.output is not None:
            inputs = catalog.in_order(operator, call.args, call.kwargs) if call.kwargs else call.args
            self._observer.padding_changed(operator, inputs, call.output)
            if not call.dispatched:
                graph.add_shortcut(arguments.operands(inputs), tensors_in(call.output), self.backward.key)

    def _count(self, call: OperatorCall) -> None:
        stack, phase, output = self._stack, self.backward.phase(), call.output
        operator, inputs = arguments.as_operator(call.plan, call.args, call.kwargs)
        if phase is None or (output is None and not arguments.ran_before_saving(operator)):
            return
        name, operands, covered = arguments.name_of(operator), arguments.operands(inputs), stack.covered
        work = self._ask(COSTS.rules[operator], name, (operator, inputs, output), operands, covered)
        if work is None:
            return
        layer = current = stack.layer
        if current is None or not current.leaf or phase == "backward":
            layer = self._names.owner(work.weights, current, arguments.is_look_up(operator)) or current
        if phase == "backward":
            self.backward.add_watched(layer, work.macs)
            return
        layer = layer or self._names.stand_in(name, "operator")
        if phase == "recompute":
            call_log = self.backward.call_log or stack.call_log
            self._enter_work(work, layer, call_log, operands, output, covered, call.dispatched)
            return
        if current is None:
            self._observer.loose_operator(operands, output)
        arguments.note_clues(stack.call_log.clues, operator, inputs, work)
        mark = self._enter_work(work, layer, stack.call_log, operands, output, covered, call.dispatched)
        self._observer.counted(layer, call, inputs, work, mark)
        if layer.cell and not call.dispatched:
            self._observer.cell_ran(layer, operator, inputs, output)

    def _ask(self, rule: Rule, name: str, question: Args, operands: list[Tensor], covered: bool) -> Work | None:
        """A rule that fails or declines makes its call uncounted."""
        work, failed = None, self._observer.rule_failed
        built_in = is_built_in(rule)
        if built_in and name not in self._rule_guards:
            self._rule_guards[name] = OwnCode(partial(failed, name, built_in=True))
        guard = self._rule_guards[name] if built_in else user_code()
        try:
            with guard, torch_internals.unobserved():
                if not (built_in and torch_internals.is_sharded(question[2])):
                    work = catalog.as_work(rule(*question), operands)
        except UserCodeError as error:
            failed(name, str(error), built_in=False)
        if work is None and not covered:
            self._observer.uncounted(name)
        return work

    def _enter_work(
        self,
        work: Work,
        layer: LayerId,
        call_log: CallLog,
        operands: list[Tensor],
        output: Any,
        covered: bool,
        dispatched: bool = False,
    ) -> graph.Mark | None:
        operation = (layer, work.extent, work.macs)
        if self._stack.backward_depth:
            self._observer.recomputed(layer, 0 if covered else work.macs)
        elif not covered:
            for extent, macs in work.parts or [operation[1:]]:
                call_log.add((layer, extent, macs))
            self._observer.added(layer, work)
        mark = None
        if work.gradients is not None and output is not None and torch.is_grad_enabled():
            mark = graph.new_mark(operation, call_log, work, operands)
        if mark is None or dispatched:
            self.backward.remember(layer, call_log, work.macs)
        if mark is not None:
            self._state.unattached = (mark, output)
            if not dispatched:  # Below autograd an output has no node yet, so its mark waits for the next event.
                self.flush()
        return mark
