"""Enters what the hooks report in the ledger: each layer's calls and time, and each call's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..results.notes import NoteKind
from ..rules.recurrent import is_packed_call
from ..rules.work import Packed, Work
from ..support import torch_internals
from ..support.nesting import first_shape, tensors_in
from .backward_timer import BackwardTimer
from .cell_loops.finder import CellLoopFinder
from .hooks.call_log import CallLog, Gradient
from .hooks.graph import BackwardGraph, Mark
from .hooks.handling import RECURRENT, Handling
from .hooks.installation import Hooks
from .hooks.observer import Observer, OperatorCall
from .hooks.state import Args, Kwargs, ModuleCall
from .ledger.timeline import PROFILER
from .ledger.window import StepWindow
from .model_calls import ModelCalls
from .naming.layers import LayerId
from .outside_time import OutsideTimer

_EAGER = (
    "Compiled code ran eagerly while it was watched: the times are those of eager mode, and so are its rounding and "
    "its random numbers. It compiles again afterwards."
)
_FROZEN_CAST = (
    "Autocast hides which weights of a frozen module are recurrent, so its DeepSpeed figure is a lower bound."
)
_SCRIPTED = "TorchScript is counted operator by operator, which slows it: its times are too high."
_NO_WORK = (Handling.RANGE, Handling.PADDING, Handling.UNCOUNTED)


class Bookkeeper(Observer):
    """The observer of the user's own run."""

    def __init__(
        self, hooks: Hooks, window: StepWindow, models: ModelCalls, outside: OutsideTimer, cells: CellLoopFinder
    ) -> None:
        self._hooks, self._state, self._stack = hooks, hooks.state, hooks.stack
        self._window, self._models, self._outside, self._cells = window, models, outside, cells
        self._reached: dict[CallLog, None] = {}  # By the backward pass that is running.
        self._backward: BackwardTimer | None = None

    def begin_layer(self, call: ModuleCall) -> None:
        if not self._stack.calls:
            self._outside.pause()
            self._models.begin(call)
            if not self._state.active:
                return
            self._hooks.familiar.keep_for(self._window.ledger.timeline)
            if self._window.is_warming_up:
                self._hooks.rest()
        ledger, layer = self._window.ledger, call.layer
        stats = ledger.stats.get(layer) or ledger.stats_of(layer)
        if not stats.hooked:
            with torch_internals.functions_off():
                stats.hooked, stats.input_shape = True, first_shape(call.args)
        if call.covered:
            ledger.timeline.backward.hidden.add(layer)
        stats.calls += 1
        call.began = ledger.timeline.hand_over(layer)

    def end_layer(self, call: ModuleCall, output: Any) -> None:
        ledger, layer, calls = self._window.ledger, call.layer, self._stack.calls
        ledger.timeline.hand_over(calls[-1].layer if calls else None, layer, call.began)
        stats = ledger.stats.get(layer) or ledger.stats_of(layer)
        if stats.calls == 1:
            with torch_internals.functions_off():
                stats.output_shape = first_shape(output)
        if calls:
            self._hooks.familiar.add(call, stats, ledger.timeline.hand_over)
        else:
            self._hooks.wake()
            self._models.end(call, output)
            self._outside.resume()

    def begin_operator(self, call: OperatorCall) -> None:
        """Marks the time, in case no hook is timing the layer that the call turns out to belong to."""
        layer, first = self._stack.layer, call.args[0] if call.args else None
        if isinstance(first, Tensor) and (type(first) is not Tensor or not first.is_cpu):
            with torch_internals.functions_off():  # A model's inner parts may be on other devices than its first.
                self._window.ledger.timeline.use(first.device)
        if call.plan.handling in _NO_WORK or (
            layer is not None and (layer.leaf or (call.dispatched and layer.scripted))
        ):
            return
        if layer is None:
            self._outside.pause()
            self._window.begin_call(None)
            first = next(tensors_in(call.args), None)
            self._window.ledger.timeline.use(torch.device("cpu") if first is None else first.device)
        call.start = self._window.ledger.timeline.mark()

    def loose_operator(self, operands: list[Tensor], output: Any) -> None:
        self._models.loose_operator(operands, output)

    def added(self, layer: LayerId, work: Work) -> None:
        ledger = self._window.ledger
        ledger.stats_of(layer).extra_flops += work.extra_flops
        ledger.steps[-1].macs += work.macs
        if work.caveat:
            ledger.notes.add(NoteKind.COUNTING, work.caveat)

    def added_linear(self, macs: int) -> None:
        self._window.ledger.steps[-1].macs += macs

    def knows_device(self, device: torch.device) -> bool:
        return device in self._window.ledger.timeline.clocks

    def counted(self, layer: LayerId, call: OperatorCall, inputs: Args, work: Work, mark: Mark | None) -> None:
        ledger, call_log = self._window.ledger, self._stack.call_log
        if layer is not self._stack.layer and not self._stack.covered:
            stats = ledger.stats_of(layer)
            if not stats.calls and not call.dispatched:
                stats.input_shape, stats.output_shape = first_shape(inputs), first_shape(call.output)
            stats.calls += not call.dispatched or stats.last_call_log is not call_log
            stats.last_call_log = call_log
            if call.start is None:
                ledger.timeline.untimed.add(layer)
            else:
                ledger.timeline.switch(ledger.timeline.switch(layer, call.start))
        if call.dispatched and not work.extra_flops and not self._stack.covered:
            ledger.stats_of(layer).extra_flops += ledger.names.frozen_gate_flops(work, self._stack.layer)
            if ledger.names.hides_frozen(work):
                ledger.notes.add(NoteKind.COUNTING, _FROZEN_CAST)
        if call.dispatched and layer.scripted:
            ledger.notes.add(NoteKind.TIMING, _SCRIPTED)
        if work.widths:
            self._log_recurrent(layer, call, inputs, work, mark)
        if not self._stack.calls and not self._stack.backward_depth:
            ledger.timeline.ring_if_due()
        self._outside.resume()

    def cell_ran(self, layer: LayerId, operator: Any, inputs: Args, output: Any) -> None:
        self._cells.cell_ran(layer, operator, inputs, output)

    def uncounted(self, name: str, weightless: bool = False) -> None:
        ledger = self._window.ledger
        ledger.uncounted[name] += 1
        # Without weights it is a transform in a prefetching thread, and no part of the model's time.
        if not weightless and not self._stack.is_ours() and torch_internals.current_node() is None:
            ledger.timeline.other_threads = True

    def ran_eagerly(self) -> None:
        self._window.ledger.notes.add(NoteKind.TIMING, _EAGER)

    def rule_failed(self, name: str, problem: str, built_in: bool) -> None:
        kind, whose = (NoteKind.OWN_FAILURE, "profiler's own ") if built_in else (NoteKind.USERS_RULE, "")
        sentence = f"The {whose}rule for {name} failed, so its calls are not counted: {problem}"
        self._window.ledger.notes.add(kind, sentence, about=name)

    def follow(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        self._models.follow(func, args, kwargs, output)

    def padding_changed(self, operator: Any, inputs: Args, output: Any) -> None:
        self._models.padding_changed(operator, inputs, output)

    def range_changed(self, args: Args, output: Any) -> None:
        if not self._stack.calls:
            self._outside.range_changed(args, output)

    @contextmanager
    def aside(self) -> Iterator[None]:
        timeline = self._window.ledger.timeline
        timeline.begin(PROFILER)
        try:
            yield
        finally:
            timeline.end(PROFILER)

    def can_ignore_backward(self) -> bool:
        steps = self._window.steps
        return self._window.is_warming_up and steps.is_alone and not (steps.current and steps.current.macs)

    def reached_unwatched(self, call_log: CallLog) -> None:
        self._reached[call_log] = None

    def begin_backward(self, roots: list[Tensor], reach: BackwardGraph, builds_graph: bool) -> None:
        self._outside.pause()
        self._models.used(roots)
        self._cells.close()
        if self._window.steps.current is None:
            self._window.begin_call(None)
        timeline = self._window.ledger.timeline
        if roots and not self._stack.calls:
            timeline.use(roots[0].device)
        self._backward = BackwardTimer(self._state, timeline, reach, builds_graph)

    def begin_inner_backward(self, reach: BackwardGraph) -> None:
        if self._backward is not None:
            self._backward.begin_inner(reach)

    def begin_recomputed(self, call: ModuleCall) -> None:
        if self._backward is not None:
            self._backward.enter(call.layer)

    def end_inner(self) -> None:
        if self._backward is not None and self._state.active:
            self._backward.leave()

    def recomputed(self, layer: LayerId, macs: int) -> None:
        self._window.ledger.stats_of(layer).recomputed_macs += macs

    def add_backward(self, call_log: CallLog, gradient: Gradient, payload: Any) -> None:
        if payload is not None:
            payload.backward = True
        if gradient[0][0] not in self._window.ledger.stats:
            self._window.ledger.stats_of(gradient[0][0])
        self._reached[call_log] = None
        call_log.add_gradient(gradient)
        if not self._stack.backward_depth:  # No call from Python began this pass, so none will end it.
            self._models.enter_backward([self._reached.popitem()[0]], ends_pass=False)

    def end_backward(self) -> None:
        timer, self._backward = self._backward, None
        if timer is not None:
            timer.end(self._stack.layer)
        reached, self._reached = self._reached, {}
        self._models.enter_backward(reached)
        self._window.steps.end_backward()
        self._outside.resume()

    def _log_recurrent(self, layer: LayerId, call: OperatorCall, inputs: Args, work: Work, mark: Mark | None) -> None:
        ledger, accelerated = self._window.ledger, call.plan.handling is Handling.ACCELERATED
        mode = call.args[0] if accelerated else RECURRENT.get(call.plan.operator)
        if mode is None and not isinstance(work.extent, Packed):
            return
        stats = ledger.stats_of(layer)
        stats.recurrent = True
        stats.accelerated |= accelerated
        with torch_internals.unobserved():
            if isinstance(work.extent, Packed) and work.extent.real_macs and work.rows:
                width = ledger.recurrent.padded_width(inputs[1]) if is_packed_call(inputs) else work.widths[0]
                dense = work.extent.real_macs // len(inputs[0]) * work.rows * width
                stats.saved_macs = (stats.saved_macs or 0) + max(0, dense - work.macs)
            if mode is not None and work.macs:
                logged = ledger.recurrent.add(layer, mode, accelerated, inputs, work, self._stack.call_log)
                if mark is not None:
                    mark.payload = logged.layer
