"""Opens and files each outermost call of the user's run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..rerun.sample import is_training
from ..support import torch_internals
from ..support.nesting import tensors_in
from .generation.finder import LoopFinder
from .generation.outer_loop import OuterLoop
from .generation.past_calls import CallInputs
from .hooks.call_log import CallLog
from .hooks.installation import Hooks
from .hooks.state import Args, Kwargs, ModuleCall
from .ledger.batches import BatchTracker
from .ledger.timeline import PROFILER
from .ledger.used_outputs import OutputUses
from .ledger.window import StepWindow
from .loss_follower import LossFollower
from .naming.layers import LayerId
from .padding.claims import PaddingEvidence
from .padding.lineage import FRESH
from .padding.model_call import ModelCall
from .padding.packing import padded_batch
from .user_loop.reader import UserLoopReader


class ModelCalls:
    """It sets the call log that work is counted into, and says when light calls are of interest."""

    def __init__(self, hooks: Hooks, window: StepWindow, batches: BatchTracker, user_loop: UserLoopReader) -> None:
        self._state, self._stack, self._window, self._batches = hooks.state, hooks.stack, window, batches
        self._loops = LoopFinder(batches.lineage)
        self._user_loop = user_loop
        self._call: ModelCall | None = None
        self._uses, self._losses = OutputUses(), LossFollower(window)
        self._in_loss = False  # The running module has no weights, and was given positions that are followed.

    @property
    def open_loop(self) -> OuterLoop | None:
        return self._loops.loop

    def begin(self, call: ModuleCall) -> None:
        layer, window = call.layer, self._window
        cell = layer.cell and layer.leaf
        keywords = {} if cell else call.keywords()
        self._state.following, self._call, self._in_loss = False, None, False
        self.used((*call.args, *keywords.values()))
        with torch_internals.unobserved():
            inputs = CallInputs.of(call.args, keywords)
            if (turn := self._loops.turn_of(layer, inputs)) is not None:  # All of a generating loop is one step.
                self._stack.call_log = turn
                return
        if layer.device is not None or layer.lazy or window.steps.current is None:  # A loss or a metric begins no step.
            window.begin_call(layer, is_training(call.module))
            if not self._state.active:
                return
        self._loops.signs.wants_flags = not window.is_warming_up
        ledger, device, first = window.ledger, layer.device, next(tensors_in(call.args), None)
        with torch_internals.unobserved():
            if first is not None and (device is None or not first.is_cpu):
                device = first.device
            ledger.timeline.use(device or torch.device("cpu"))
            if cell:
                self._stack.call_log = self._batches.call_log_for([] if first is None else [first])
                self._loops.begin_call(ledger, layer, inputs, self._stack.call_log)
                return
            ledger.timeline.begin(PROFILER)
            try:
                args, keywords = ((), {}) if window.is_warming_up else (call.args, keywords)  # It needs no lengths.
                self._call = ModelCall.of(call.module, args, keywords)
                self._in_loss = self._losses.enters(call.module, self._call)
                self._stack.call_log = CallLog(step=ledger.steps[-1])
                self._loops.begin_call(ledger, layer, inputs, self._stack.call_log)
            finally:
                ledger.timeline.end(PROFILER)
        self._state.following = self._in_loss or self._call.follows_arguments

    def end(self, call: ModuleCall, output: Any) -> None:
        whole, self._call, call_log, lineage = self._call, None, self._stack.call_log, self._batches.lineage
        if whole is not None and torch.is_grad_enabled():
            self._window.steps.returned(tensors_in(output))
        self._loops.rejoin()
        evidence, work, clues = PaddingEvidence(), call_log.operations, call_log.clues  # Filing takes them away.
        if whole is not None and (call_log.operations or call_log.gradients):
            timeline = self._window.ledger.timeline
            timeline.begin(PROFILER)
            try:
                with torch_internals.unobserved():
                    evidence = self._batches.read(call.layer, whole, call_log)
                    if not self._loops.file_inner(evidence, whole.has_cache):
                        self._file(call.layer, whole, call_log, evidence, output)
            finally:
                timeline.end(PROFILER)
        elif lineage and call.args and self._loops.loop is None:
            lineage.follow(None, call.args[:1], output)
        if whole is not None:
            self._user_loop.called(call.layer, whole, output, work, clues, evidence.axes)
        self._loops.end_call(output)
        self._state.following = bool(lineage)

    def _file(self, layer: LayerId, call: ModelCall, call_log: CallLog, evidence: PaddingEvidence, output: Any) -> None:
        work, along_time, outputs = call_log.operations, bool(call_log.clues.shapes), list(tensors_in(output))
        self._batches.file(layer, call, call_log, evidence, output)
        if call_log.group is not None:
            self._uses.watch(call_log.group, outputs)
        if outputs and (along_time or len(outputs) > 1 or not self._losses.through_layer(call.tensors(), outputs[0])):
            self._losses.begin(layer.name, call, work, evidence, outputs, self._batches.lineage.of(outputs[0]))

    def used(self, values: Any) -> None:
        """The cell has computed with these."""
        if self._uses.waiting:
            self._uses.see(tensors_in(values))

    def close(self) -> None:
        """Before the ledger is."""
        self._loops.close()
        self._uses.waiting.clear()
        self._losses.clear()

    def enter_backward(self, reached: Iterable[CallLog], ends_pass: bool = True) -> None:
        """A backward pass has added to these."""
        if not self._stack.calls:
            self._loops.close()
        holders: dict[CallLog, None] = {}
        for call_log in reached:
            if call_log.step is not None:
                self._window.steps.reached(call_log.step)
            holders[holder := call_log.current] = None
            if holder is not call_log:
                holder.merge(call_log)
        for holder in holders:
            holder.passes += ends_pass or not (
                holder.passes or (holder.group and holder.group.entries[holder.entry].passes)
            )
            if holder.group is not None:
                holder.group.enter_gradients(holder)

    def loose_operator(self, operands: list[Tensor], output: Any) -> None:
        loop = self._loops.loop
        self._loops.loose_operator(operands)
        self._stack.call_log = loop.call_log if loop else self._batches.call_log_for(operands, operator=True)
        self._losses.through_layer(operands, output)
        self.follow(None, (operands,), {}, output)

    def follow(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        if self._stack.backward_depth:
            return
        if self._losses and (self._in_loss or not self._stack.calls):
            self._losses.see(func, args, kwargs, output)
        args = (*args, *(value for value in kwargs.values() if isinstance(value, Tensor))) if kwargs else args
        if not args:
            return
        if not self._stack.calls:
            if self._uses.waiting and func not in FRESH:
                self.used(args)
            self._batches.lineage.follow(func, args, output)
            self._loops.see(func, args, output, None)
            self._state.following = bool(self._batches.lineage)
        elif self._call is not None:
            self._call.see(func, args, output)
            self._loops.see(func, args, output, self._stack.call_log)
            self._state.following = self._in_loss or self._call.follows_arguments or bool(self._loops.signs.pending)

    def padding_changed(self, operator: Any, inputs: Args, output: Any) -> None:
        self.used(inputs)
        with torch_internals.unobserved():
            tensor, axis = padded_batch(operator, inputs, output)
        if axis is None or axis.lengths is None:
            return
        if axis.packed:
            self._window.ledger.recurrent.note_pack(output[1], axis.width)
        if not self._stack.calls:
            self._batches.note_padded(tensor, axis)
            if operator is torch.ops.aten._pad_packed_sequence:
                self._losses.unpacked(inputs[0], tensor, axis, inputs[2])
            self._state.following = True
        elif len(packs := self._stack.call_log.clues.packs) < 8 and operator is not torch.ops.aten._pad_packed_sequence:
            packs.append((str(axis.source), axis.lengths, axis.width))
