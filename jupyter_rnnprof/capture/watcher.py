"""Watches the user's own run, and keeps its ledger."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ..rerun.axes import SequenceAxis
from ..results.result import WARM_UP_ONLY
from ..rules.recurrent import is_packed_call
from ..rules.work import Work
from ..support import torch_internals
from ..support.clocks import queued_seconds
from ..support.frames import call_site, stack
from ..support.nesting import first_shape, tensors_in
from .environment import cuda_peaks
from .hooks import graph
from .hooks.call_log import CallLog
from .hooks.counter import Counter, ModuleCall
from .hooks.handling import RECURRENT, CallPlan, Handling
from .hooks.modes import Args
from .ledger.ledger import Ledger, StepLog
from .ledger.timeline import BACKWARD
from .naming.layers import LayerId, LayerNames
from .options import WatchOptions
from .outside_time import OutsideTimer
from .padding.candidates import CallContext
from .padding.claims import GIVEN, PaddingEvidence
from .padding.evidence import read
from .padding.given_lengths import GivenLengths
from .padding.lineage import Lineage
from .padding.model_call import ModelCall, is_time_major
from .padding.packing import padded_batch

_EAGER = (
    "Compiled code ran eagerly while it was watched: the times are those of eager mode, and so are its rounding and "
    "its random numbers. It compiles again afterwards."
)
_SCRIPTED = "TorchScript is counted operator by operator, which slows it: its times are too high."


class Watcher(Counter):
    """One run, from ``start`` to ``stop``."""

    def __init__(self, options: WatchOptions, home: int | None = None) -> None:
        super().__init__(LayerNames(options.namespace, home))
        self.options = options
        self.ledger = Ledger(self.names)
        self.hints = GivenLengths(options.lengths, lambda sentence: self.ledger.note(sentence))
        self.lineage = Lineage()
        self.outside = OutsideTimer(self)
        self.stopped = False
        self._root: ModelCall | None = None
        self._step = -1  # Counted from the first warm-up step.
        self._lead: LayerId | None = None
        self._trained = False  # Whether the latest whole step had a backward.
        self._time_major: dict[LayerId, bool] = {}
        self._backward: tuple[Any, float] = (None, 0.0)
        self._peaks: dict[int, int] = {}
        # A scripted function's operators share its one call site, and so the batch that it packed.
        self._script_pack: tuple[object, SequenceAxis] | None = None

    def start(self) -> None:
        try:
            self.install()
            self.outside.install()
            self._open_books()
        except Exception as error:
            self.fail(error)

    def _open_books(self) -> None:
        self.ledger, self._peaks = Ledger(self.names), cuda_peaks()
        self.uncounted = self.ledger.uncounted
        self.outside.optimizer, self.outside.loading = self.ledger.optimizer, self.ledger.loading
        self.outside.fusable = self.ledger.fusable

    def stop(self, error: BaseException | None = None) -> None:
        """Remove everything, then close the books. A second call only repeats the removal."""
        counting, ended = self.active, perf_counter()
        self.uninstall()
        if self.stopped:
            return
        self.stopped, ledger = True, self.ledger
        try:
            self.outside.pause()
            if counting:
                with torch_internals.unobserved():
                    self.drop_dead(None)
            waiting = perf_counter()
            ledger.timeline.finish()
            ledger.wall = ended - ledger.began + perf_counter() - waiting
            if (
                ledger.queued is not None
                and ledger.wall
                and self.is_ours()
                and (queued := queued_seconds()) is not None
            ):
                ledger.contention = min(1.0, max(0.0, queued - ledger.queued) / ledger.wall)
            self._close_books()
        except Exception as failure:
            self.fail(failure)
        self.stack.clear()
        self.lineage.clear()
        self.names.namespace = self._root = self._unattached = None
        ledger.stopped_by = None if error is None else type(error).__name__
        if self.failure is not None:
            ledger.failure, self.failure = f"{type(self.failure).__name__}: {self.failure}", None
        if self.options.on_stop is not None:
            self.options.on_stop()

    def _close_books(self) -> None:
        if self._step < self.options.skip and self.options.skip:
            self._open_books()
            self.ledger.note(f"The run ended within its {self.options.skip} {WARM_UP_ONLY}.")
        ledger = self.ledger
        ledger.settle()
        ledger.join_steps()
        self.hints.finish()
        for name, problem in self.rule_errors.items():
            ledger.note(f"The rule for {name} failed, so its calls are not counted: {problem}")
        risen = [peak for index, peak in cuda_peaks().items() if peak > self._peaks.get(index, 0)]
        ledger.peak_bytes = max(risen, default=None)
        if not risen and any(device.type == "cuda" for device in ledger.timeline.clocks):
            ledger.note(
                "The run's peak memory is unknown, as it stayed below an earlier peak. "
                "Call torch.cuda.reset_peak_memory_stats() first to see it."
            )

    def _turn(self, layer: LayerId | None) -> None:
        """Begin a new step if this call is the start of one."""
        steps = self.ledger.steps
        again = layer is self._lead and layer is not None and not layer.cell
        if steps and not steps[-1].backward and (not again or (self._trained and torch.is_grad_enabled())):
            return
        self._trained = bool(steps) and steps[-1].backward
        if self._trained:
            self.ledger.settle()
        self._step, self._lead = self._step + 1, layer
        index = self._step - self.options.skip
        if self.options.steps is not None and index >= self.options.steps:
            self.stop()
            return
        if index == 0 and self.options.skip:
            self._open_books()
        ledger = self.ledger
        ledger.steps.append(StepLog(perf_counter() - ledger.began))
        ledger.timeline.step = ledger.step
        if self.options.on_step is not None:
            self.options.on_step(index)

    def begin_layer(self, running: ModuleCall) -> None:
        layer = running.layer
        if not self.stack:
            self._begin_root(running)
            if not self.active:
                return
        stats = self.ledger.stats_of(layer)
        if not stats.hooked:
            stats.hooked, stats.input_shape = True, first_shape(running.args)
            self._note_if_compiled()
        stats.calls += 1
        running.began = perf_counter()
        self.ledger.timeline.switch(layer)

    def _note_if_compiled(self) -> None:
        if any(frame.f_code.co_name == "compile_wrapper" for frame in stack()):
            self.ledger.note(_EAGER)

    def _begin_root(self, running: ModuleCall) -> None:
        layer, first = running.layer, next(tensors_in(running.args), None)
        self.outside.pause()
        if layer.device is not None or layer.lazy or not self.ledger.steps:  # A loss or a metric starts no step.
            self._turn(layer)
            if not self.active:
                return
        ledger = self.ledger
        self.following, self._root = False, None
        if layer.cell and layer.leaf:
            self.call_log = self._call_log_for(first)
        else:
            ledger.profiler.start()
            with torch_internals.unobserved():
                self._root = ModelCall.of(running.module, running.args, torch_internals.call_keywords(running.frame))
            self.call_log = CallLog()
            ledger.profiler.stop()
        device = layer.device
        if first is not None and (device is None or not first.is_cpu):
            device = first.device
        ledger.timeline.use(device or torch.device("cpu"))

    def end_layer(self, running: ModuleCall, output: Any) -> None:
        ledger = self.ledger
        ledger.timeline.switch(self.stack[-1].layer if self.stack else None)
        ledger.span(running.layer.name, running.began)
        stats = ledger.stats_of(running.layer)
        if stats.calls == 1:
            stats.output_shape = first_shape(output)
        if not self.stack:
            root, self._root = self._root, None
            if root is not None and (self.call_log.shares or self.call_log.backward):
                ledger.profiler.start()
                with torch_internals.unobserved():
                    self._end_root(running, root, output)
                ledger.profiler.stop()
            elif self.lineage:
                self.lineage.follow(running.args[:1], output)
            self.following = bool(self.lineage)

    def _end_root(self, running: ModuleCall, root: ModelCall, output: Any) -> None:
        ledger, call_log, tensors = self.ledger, self.call_log, root.tensors()
        origin = self.lineage.of(tensors[0]) if tensors else None
        evidence = self._read(running, root, tensors, origin is not None and origin.source == GIVEN)
        for sentence in evidence.notes:
            ledger.note(sentence)
        if origin is not None and not evidence.known and not call_log.clues.shapes:
            ledger.loose(origin).merge(call_log)
        else:
            ledger.file(running.module, running.layer, root, call_log, evidence, output is not None)
            origin = replace(evidence.axes[0], computed=True) if len(evidence.axes) == 1 and evidence.known else None
        if origin is not None:
            for tensor in tensors_in(output):
                self.lineage.note(tensor, origin)

    def _read(self, running: ModuleCall, root: ModelCall, tensors: list[Tensor], hinted: bool) -> PaddingEvidence:
        """``hinted`` says that the given lengths went to an earlier layer, whose strides may have changed them."""
        layer, call_log = running.layer, self.call_log
        if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
            return PaddingEvidence()
        if root.arrived is not None:
            root.arrived.synchronize()
        if layer not in self._time_major:
            self._time_major[layer] = is_time_major(running.module)
        context = CallContext(
            call_log.clues,
            {positions for _, positions in call_log.shares if positions},
            {(positions, share.calls) for (_, positions), share in call_log.shares.items() if share.calls > 1},
            self._time_major[layer],
            self.hints.at(self._step) if self.hints and not hinted else None,
            self.options.pad_id,
            {id(tensor): origin for tensor in tensors if (origin := self.lineage.of(tensor))},
            self.ledger.fills.get(layer, {}),
            {torch_internals.storage_of(tensor) for tensor in tensors},
            [tensor.numel() for tensor in tensors if not tensor.is_floating_point()],
        )
        evidence = read(root.leaves, context)
        self.hints.note_use(evidence.axes)
        return evidence

    def _call_log_for(self, tensor: Tensor | None) -> CallLog:
        origin = None if tensor is None else self.lineage.of(tensor)
        if origin is None and tensor is not None and self.hints:
            base = torch_internals.base_of(tensor)
            origin = self.lineage.of(base) or self.hints.axis_in(tensor, self._step)
            if origin is not None:
                self.lineage.note(base, origin)
        return self.ledger.loose(origin)

    def loose_call_log(self, operands: list[Tensor], output: Any) -> CallLog:
        followed = (tensor for tensor in operands if self.lineage.of(tensor) is not None)
        tensor = next(followed, None)
        if tensor is None and self._script_pack is not None and self._script_pack[0] == call_site():
            self.call_log = self.ledger.loose(self._script_pack[1])
        else:
            self.call_log = self._call_log_for(operands[0] if tensor is None and operands else tensor)
        self.follow((operands,), output)
        return self.call_log

    def follow(self, args: Args, output: Any) -> None:
        if args and not self.stack and not self.backward_depth:
            self.lineage.follow(args, output)
            self.following = bool(self.lineage)

    def start_call(self, plan: CallPlan, args: Args, dispatched: bool) -> Any:
        """A mark, in case no hook is timing the layer that the call turns out to belong to."""
        if self.backward_depth or plan.handling in (Handling.RANGE, Handling.PADDING, Handling.UNCOUNTED):
            return None
        if self.stack:
            return None if dispatched or self.stack[-1].layer.leaf else self.ledger.timeline.mark()
        self.outside.pause()
        self._turn(None)
        first = next(tensors_in(args), None)
        self.ledger.timeline.use(torch.device("cpu") if first is None else first.device)
        return self.ledger.timeline.mark()

    def added(self, layer: LayerId, work: Work) -> None:
        ledger = self.ledger
        ledger.stats_of(layer).extra_flops += work.extra_flops
        if ledger.steps:
            ledger.steps[-1].macs += work.macs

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
        ledger = self.ledger
        if layer is not current and not self.inside_rule:
            stats = ledger.stats_of(layer)
            if not stats.calls:
                self._note_if_compiled()
                if not dispatched:
                    stats.input_shape, stats.output_shape = first_shape(inputs), first_shape(output)
            stats.calls += not dispatched or stats.last_call_log is not self.call_log
            stats.last_call_log = self.call_log
            if start is None:
                ledger.timeline.untimed.add(layer)
            else:
                ledger.timeline.switch(ledger.timeline.switch(layer, start))
        if dispatched and layer.scripted:
            ledger.note(_SCRIPTED)
        if work.widths and (operator in RECURRENT or work.packed_macs is not None):
            with torch_internals.unobserved():
                self._log_recurrent(layer, plan, operator, inputs, work, mark)

    def _log_recurrent(
        self, layer: LayerId, plan: CallPlan, operator: Any, inputs: Args, work: Work, mark: graph.Mark | None
    ) -> None:
        log, stats = self.ledger.recurrent, self.ledger.stats_of(layer)
        stats.recurrent = True
        stats.accelerated |= plan.handling is Handling.ACCELERATED
        if work.packed_macs and work.positions and work.rows:
            width = log.padded_width(inputs[1]) if is_packed_call(inputs) else work.widths[0]
            dense = work.packed_macs // work.positions * work.rows * width
            stats.saved_macs = (stats.saved_macs or 0) + max(0, dense - work.macs)
        if operator in RECURRENT and work.macs:
            logged = log.add(
                layer, RECURRENT[operator], plan.handling is Handling.ACCELERATED, inputs, work, self.call_log
            )
            if mark is not None:
                mark.payload = logged.layer

    def recomputed(self, layer: LayerId, macs: int) -> None:
        self.ledger.stats_of(layer).recomputed_macs += macs

    def padding_changed(self, operator: Any, inputs: Args, output: Any) -> None:
        with torch_internals.unobserved():
            tensor, axis = padded_batch(operator, inputs, output)
        if axis is None or axis.lengths is None:
            return
        if axis.packed:
            self.ledger.recurrent.note_pack(output[1], axis.width)
        if not self.stack:
            self.lineage.note(tensor, axis)
            self.following = True
            self._script_pack = (call_site(), axis)
        elif len(packs := self.call_log.clues.packs) < 8 and operator is not torch.ops.aten._pad_packed_sequence:
            packs.append((str(axis.source), axis.lengths, axis.width))

    def range_changed(self, args: Args, output: Any) -> None:
        if not self.stack:
            self.outside.range_changed(args, output)

    def elsewhere(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule) or next(module.children(), None) is None or module._parameters:
            self.uncounted[f"{type(module).__name__} in another thread"] += 1

    def begin_backward(self, roots: list[Tensor]) -> None:
        timeline = self.ledger.timeline
        if not self.ledger.steps:
            self._turn(None)
        if roots and not self.stack:
            timeline.use(roots[0].device)
        self._backward = (self.ledger.timeline.switch(BACKWARD), perf_counter())

    def end_backward(self) -> None:
        ledger, (before, began) = self.ledger, self._backward
        ledger.timeline.switch(before)
        ledger.span(BACKWARD, began)
        if ledger.steps:
            ledger.steps[-1].backward = True

    def add_backward(self, call_log: CallLog, layer: LayerId, macs: int, payload: Any) -> None:
        call_log = call_log.merged_into or call_log
        self.ledger.stats_of(layer)
        if payload is not None:
            payload.backward = True
        if call_log.last_pass != self.backward.number:
            call_log.last_pass = self.backward.number
            (call_log.entry or call_log).passes += 1
        if call_log.group is None:
            super().add_backward(call_log, layer, macs, payload)
        else:
            call_log.group.tally(layer).backward += macs
