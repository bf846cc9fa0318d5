"""Everything that a run has shown so far, in a size that grows only with the lengths kept."""

import copy
from collections import Counter
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch

from ...rerun.axes import SequenceAxis
from ...rerun.sample import Allowance
from ...results.batch import Unit
from ...results.loop import UserLoop
from ...results.notes import NoteLog
from ...support.clocks import contention_since, queued_seconds
from ..hooks.call_log import CallLog, Operation
from ..naming.layers import LayerId, LayerNames
from ..padding.claims import Axes, PaddingEvidence
from ..padding.model_call import ModelCall
from .cell_loops import CellLoopLog
from .environment import cuda_peaks
from .generations import Generation, Moment
from .groups import CallEntry, CallGroup
from .loss_log import LossLog
from .recurrent_log import RecurrentLog
from .sampling import SampleKeeper
from .steps import StepLog
from .timeline import Timeline

_MOST_OPEN = 8
LooseWork = dict[CallLog, dict[Operation, int]]


@dataclass(slots=True)
class LayerStats:
    """What is known of a layer besides its MACs."""

    calls: int = 0
    hooked: bool = False  # A hook announced it, so its calls are not inferred from its operators.
    last_call_log: CallLog | None = None
    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    extra_flops: int = 0
    recomputed_macs: int = 0
    recurrent: bool = False
    accelerated: bool = False
    saved_macs: int | None = None


class Ledger:
    """The books of the steps since it was opened."""

    def __init__(self, names: LayerNames) -> None:
        self.names = names
        self.stats: dict[LayerId, LayerStats] = {}
        self.groups: dict[Any, CallGroup] = {}
        self.steps: list[StepLog] = []
        self.generations: list[Generation] = []
        self.checks_drafts = False  # As speculative decoding does, so that turns do not count tokens.
        self.fills: dict[LayerId, dict[str, tuple[int, Axes]]] = {}
        self.units: frozenset[Unit] = frozenset()  # Of each step's first sequence.
        self.notes, self.uncounted = NoteLog(), Counter[str]()
        self.losses, self.cell_loops = LossLog(), CellLoopLog()
        self.user_loops: dict[bool, UserLoop] = {}  # With a backward and without. Set when the run ends.
        allowance = Allowance()
        self.recurrent, self._samples = RecurrentLog(allowance), SampleKeeper(names, allowance)
        self._stopped = False
        self.contention: float | None = None  # Set when the clock is stopped, as is the next.
        self.peak_bytes: int | None = None
        self.failure: str | None = None
        self.stopped_by: str | None = None
        self._loose: dict[int, tuple[SequenceAxis | None, CallLog, StepLog]] = {}
        self._peaks, self._queued = cuda_peaks(), queued_seconds()
        # An event on a device that holds nothing would give the process a context there, and that takes memory.
        self.timeline = Timeline(torch.device("cuda", index) for index, peak in self._peaks.items() if peak)
        self.began = self.timeline.began

    @property
    def first_turns(self) -> list[CallGroup]:
        """Groups that were withdrawn when they turned out to begin a generating loop. Only their samples are left."""
        return list(self._samples.first_turns.values())

    def sampled(self) -> list[CallGroup]:
        return [group for group in (*self.groups.values(), *self.first_turns) if group.sample is not None]

    def stats_of(self, layer: LayerId) -> LayerStats:
        stats = self.stats.get(layer)
        if stats is None:
            stats = self.stats[layer] = LayerStats()
        return stats

    def begin_step(self, step: StepLog) -> None:
        self.steps.append(step)
        self.timeline.step = step

    def file(self, layer: LayerId, call: ModelCall, call_log: CallLog, evidence: PaddingEvidence) -> None:
        """Enter an outermost call."""
        axes = tuple(evidence.axes)
        shapes, unknown = call_log.clues.shapes, tuple(axis.lengths is None for axis in axes)
        crossed = any((a.width, a.rows) in shapes and (a.rows, a.width) not in shapes for a in axes[:1] if a.lengths)
        group = self._group(layer, (call.signature(evidence), call.returned, unknown, bool(call_log.row_groups)))
        group.crossed |= crossed
        self._samples.offer(group, call, call_log, evidence)
        group.enter(call_log, axes, call_log.step)
        for claim, index in evidence.claims:
            if axes[index].from_tail and claim.leaf is not None and claim.axes and isinstance(claim.fill, int):
                self.fills.setdefault(layer, {})[claim.leaf.path] = (claim.fill, claim.axes)

    def file_turn(self, layer: LayerId, call_log: CallLog, axes: tuple[SequenceAxis, ...], prefill: bool) -> None:
        """Enter one turn of a generating loop."""
        group = self._group(layer, (("turns", prefill, torch.is_grad_enabled()), True))
        group.turns, group.enter(call_log, axes, call_log.step).prefill = True, prefill

    def file_unsampled(self, layer: LayerId, call_log: CallLog, axes: tuple[SequenceAxis, ...]) -> None:
        """Enter a part of a call, which cannot be run again on its own."""
        self._group(layer, (("part", len(axes), torch.is_grad_enabled()), True)).enter(call_log, axes, call_log.step)

    def loose_work(self) -> LooseWork:
        return {call_log: dict(call_log.operations) for _, call_log, _ in self._loose.values()}

    def open_work(self) -> list[tuple[CallGroup, list[CallEntry]]]:
        """The batches of the piecemeal work that has not been entered yet, as calls of a group outside the books."""
        calls = [CallEntry((batch,), step) for batch, log, step in self._loose.values() if batch and log.operations]
        return [(CallGroup(None), calls)]

    def withdraw(self, call_logs: list[CallLog], before: LooseWork) -> CallLog:
        """Take the latest calls out of the books, with the loose work since ``before``, and give them as one."""
        whole, loose = CallLog(step=self.steps[-1]), self.loose_work()
        for call_log in reversed(call_logs):
            if (group := call_log.group) is not None and group.model is not None:
                group.withdraw(call_log)
                if not group.entries:
                    self._samples.discard(group)
                    del self.groups[group.model, group.signature]
        for call_log in call_logs:
            if call_log not in loose and call_log.group is None:
                whole.merge(call_log)
        for call_log, operations in loose.items():
            call_log.operations = dict(before.get(call_log, {}))
            for operation, times in operations.items():
                if since := times - call_log.operations.get(operation, 0):
                    whole.add(operation, since)
        return whole

    def moment(self) -> Moment:
        return self.timeline.clock, self.timeline.mark()

    def loose(self, batch: SequenceAxis | None) -> CallLog:
        """The open call log that gathers the piecemeal work on one batch, or on no known batch."""
        if id(batch) not in self._loose:
            self.file_loose(_MOST_OPEN - 1)
            self._loose[id(batch)] = (batch, CallLog(), self.steps[-1])
        return self._loose[id(batch)][1]

    def file_loose(self, keep: int = 0) -> None:
        """Enter the open call logs, but for the latest ``keep``."""
        while len(self._loose) > keep:
            batch, call_log, step = self._loose.pop(next(iter(self._loose)))
            if call_log.operations or call_log.gradients:
                group = self._group(None, (batch is not None, call_log.passes > 0))
                group.enter(call_log, () if batch is None else (batch,), step)

    def stop_clock(self) -> None:
        """The figures are those of the first call. A later one adds the notes that the timeline has gained since."""
        for note in self.timeline.notes():
            self.notes.add(note.kind, note.text, about=note.kind)
        if not self._stopped:
            self._stopped, self.contention = True, contention_since(self._queued, perf_counter() - self.began)
            risen = [peak for index, peak in cuda_peaks().items() if peak > self._peaks.get(index, 0)]
            self.peak_bytes = max(risen, default=None)

    def close(self) -> None:
        """No more calls will be entered."""
        self._samples.close()
        self.stop_clock()

    def copy(self) -> "Ledger":
        """The books as they stand, with the clock stopped. Nothing that is entered in one shows in the other."""
        twin = copy.copy(self)
        twin.stats = {layer: replace(stats) for layer, stats in self.stats.items()}
        twin.groups = {key: group.copy() for key, group in self.groups.items()}
        twin.steps, twin.generations = self.steps.copy(), self.generations.copy()
        twin.fills = {layer: dict(fills) for layer, fills in self.fills.items()}
        twin.notes, twin.uncounted = copy.deepcopy((self.notes, self.uncounted))
        twin._loose = {key: (batch, log.copy(), step) for key, (batch, log, step) in self._loose.items()}
        twin.timeline, twin.losses = self.timeline.copy(), self.losses.copy()
        twin.cell_loops = self.cell_loops.copy()
        twin.recurrent = self.recurrent.copy({log: twin._loose[key][1] for key, (_, log, _) in self._loose.items()})
        twin.stop_clock()
        return twin

    def _group(self, model: LayerId | None, signature: Any) -> CallGroup:
        if (model, signature) not in self.groups:
            self.groups[model, signature] = CallGroup(model, signature)
        return self.groups[model, signature]
