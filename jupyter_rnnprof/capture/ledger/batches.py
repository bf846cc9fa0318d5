"""Finds the batch that each outermost call works on, and files the call in the ledger with its lengths."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from ...results.notes import NoteKind
from ...support import torch_internals
from ...support.frames import call_site
from ...support.nesting import tensors_in
from ..hooks.call_log import CallLog
from ..naming.layers import LayerId
from ..padding.candidates import CallContext
from ..padding.claims import GIVEN, PaddingEvidence
from ..padding.evidence import read
from ..padding.given_lengths import GivenLengths
from ..padding.lineage import BatchOrigin, Lineage, PendingBatch, resolved
from ..padding.model_call import ModelCall, is_time_major
from .ledger import Ledger, WaitingWork
from .options import WatchOptions
from .steps import StepLog
from .window import StepWindow


class BatchTracker:
    """When the user lists lengths for each step, a call waits to be read until its step is no longer in doubt."""

    def __init__(self, window: StepWindow, options: WatchOptions) -> None:
        self._window, self._options = window, options
        self.lineage = Lineage()
        self._given = GivenLengths(options.lengths, self._note_on_given)
        self._by_call = False  # Whether the list turned out to have an entry for each call of the one step.
        self._time_major: dict[LayerId, bool] = {}
        # A scripted function's operators share its one call site, and so the batch that it packed.
        self._script_pack: tuple[object, SequenceAxis] | None = None

    def end_call(self, layer: LayerId, call: ModelCall, call_log: CallLog, output: Any) -> None:
        call.returned = output is not None
        origins = [self.lineage.of(tensor) for tensor in call.tensors()]
        file = partial(self._file, layer, call, call_log, origins)
        if self._must_wait(call_log.step):
            call.detach()
            batch: BatchOrigin = self._pending(call_log.step, file, call_log)
        else:
            batch = file(self._window.ledger)
        if batch is not None:
            for tensor in tensors_in(output):
                self.lineage.note(tensor, batch)

    def call_log_for(self, tensors: list[Tensor], operator: bool = False) -> CallLog:
        """For work on these that is no call of its own: an operator outside any module, or an RNN cell."""
        ledger = self._window.ledger
        batch = next(filter(None, map(self.lineage.of, tensors)), None)
        if batch is None and operator and self._script_pack is not None and self._script_pack[0] == call_site():
            batch = self._script_pack[1]
        if batch is None and tensors and self._given:
            base, step = torch_internals.base_of(tensors[0]), ledger.steps[-1]
            shapes = [tuple(each.shape) for each in (tensors[0], base) if not each.is_nested]
            batch = self.lineage.of(base)
            if batch is None:
                find = partial(self._given_in, shapes, step)
                batch = self._pending(step, find) if self._must_wait(step) else find(ledger)
            if batch is not None:
                self.lineage.note(base, batch)
        return batch.call_log if isinstance(batch, PendingBatch) else ledger.loose(batch)

    def note_padded(self, tensor: Tensor, batch: SequenceAxis) -> None:
        """It was padded or packed outside any module."""
        self.lineage.note(tensor, batch)
        self._script_pack = (call_site(), batch)

    def close(self, ran_to_end: bool) -> None:
        """File what is still open, and drop listed lengths that cannot be matched to the steps."""
        steps, ledger, listed = self._window.steps, self._window.ledger, self._given.listed
        count = steps.current.index + self._options.skip + 1 if steps.current else 0
        # More entries than steps may be one for each call, as when gradients are accumulated over several batches.
        too_many = ran_to_end and steps.repeats and listed > count
        self._by_call = too_many and count == 1 and listed == steps.begun
        ledger.file_waiting()
        ledger.file_loose()
        self._given.finish()
        if listed and (steps.surprised or (too_many and not self._by_call)):
            self._note_on_given(
                "The model was called several times in a step, and the lengths given could not be matched to those "
                "calls. Pass a function that gives the current batch's lengths."
            )
            for group in ledger.groups.values():
                if any(axis.source == GIVEN for entry in group.entries for axis in entry.axes):
                    group.forget_lengths()
        self.lineage.clear()

    def _must_wait(self, step: StepLog) -> bool:
        return self._given.listed > 0 and (bool(self._window.ledger.waiting) or step.index > step.earliest)

    def _pending(self, step: StepLog, find: Any, *call_logs: CallLog) -> PendingBatch:
        batch = PendingBatch()

        def file(ledger: Ledger) -> None:
            batch.axis, batch.known = find(ledger), True
            if batch.call_log.shares:
                ledger.loose(batch.axis).merge(batch.call_log)

        self._window.ledger.waiting.append(WaitingWork(step, (*call_logs, batch.call_log), file))
        return batch

    def _place(self, step: StepLog) -> int:
        return step.ordinal if self._by_call else step.index + self._options.skip

    def _given_in(self, shapes: list[tuple[int, ...]], step: StepLog, ledger: Ledger) -> SequenceAxis | None:
        return self._given.axis_in(shapes, self._place(step))

    def _file(
        self, layer: LayerId, call: ModelCall, call_log: CallLog, origins: list[BatchOrigin], ledger: Ledger
    ) -> SequenceAxis | None:
        """Gives the batch that the call's outputs belong to."""
        batches = [each if isinstance(each, SequenceAxis) else None for each in map(resolved, origins)]
        origin = batches[0] if batches else None
        evidence = self._read(layer, call, call_log, batches, ledger)
        for sentence in evidence.notes:
            ledger.notes.add(NoteKind.EVIDENCE, sentence)
        if origin is not None and not evidence.known and not call_log.clues.shapes:
            ledger.loose(origin).merge(call_log)
            return origin
        ledger.file(layer, call, call_log, evidence)
        return replace(evidence.axes[0], computed=True) if len(evidence.axes) == 1 and evidence.known else None

    def _read(
        self, layer: LayerId, call: ModelCall, call_log: CallLog, batches: list[SequenceAxis | None], ledger: Ledger
    ) -> PaddingEvidence:
        tensors = call.tensors()
        if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
            return PaddingEvidence()
        if call.arrived is not None:
            call.arrived.synchronize()
        if layer not in self._time_major:
            self._time_major[layer] = is_time_major(call.module)
        # If the given lengths went to an earlier layer, its strides may have changed them.
        used = any(batch is not None and batch.source == GIVEN for batch in batches[:1])
        context = CallContext(
            call_log.clues,
            {positions for _, positions in call_log.shares if positions},
            {(positions, share.calls) for (_, positions), share in call_log.shares.items() if share.calls > 1},
            self._time_major[layer],
            self._given.at(self._place(call_log.step)) if self._given and not used else None,
            self._options.pad_id,
            {id(tensor): batch for tensor, batch in zip(tensors, batches, strict=True) if batch},
            ledger.fills.get(layer, {}),
            {torch_internals.storage_of(tensor) for tensor in tensors},
            [tensor.numel() for tensor in tensors if not tensor.is_floating_point()],
        )
        evidence = read(call.leaves, context)
        self._given.note_use(evidence.axes)
        return evidence

    def _note_on_given(self, sentence: str) -> None:
        self._window.ledger.notes.add(NoteKind.GIVEN_LENGTHS, sentence)
