"""Everything that a run has shown so far, in a size that grows only with the lengths kept."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import nn

from ...rerun.axes import SequenceAxis
from ...rerun.replica import CannotRerun
from ...rerun.sample import Allowance, KeptModel, Sample, copy_arguments, source_row
from ...results.timing import Span
from ...support import torch_internals
from ...support.clocks import queued_seconds
from ..hooks.call_log import CallLog
from ..naming.layers import LayerId, LayerNames
from ..padding.claims import Axes, PaddingEvidence
from ..padding.model_call import ModelCall
from ..padding.roles import layouts
from ..padding.tails import edge_values
from .groups import CallGroup
from .recurrent_log import RecurrentLog
from .timeline import Stopwatch, Timeline

MOST_SPANS = 5000
_MOST_SAMPLES = 64
_MOST_SEQUENCES = 3
_MOST_OPEN = 8
_MOST_NOTES = 20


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


@dataclass(slots=True)
class StepLog:
    start: float
    macs: int = 0
    backward: bool = False


@dataclass
class Ledger:
    """A run's books. Skipping warm-up steps is starting a new one."""

    names: LayerNames
    began: float = 0.0
    wall: float = 0.0
    stats: dict[LayerId, LayerStats] = field(default_factory=dict)
    groups: dict[Any, CallGroup] = field(default_factory=dict)
    steps: list[StepLog] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    uncounted: Counter[str] = field(default_factory=Counter)
    timeline: Timeline = field(default_factory=Timeline)
    loading: Stopwatch = field(default_factory=Stopwatch)
    optimizer: Stopwatch = field(default_factory=Stopwatch)
    fusable: Stopwatch = field(default_factory=Stopwatch)
    profiler: Stopwatch = field(default_factory=Stopwatch)
    allowance: Allowance = field(default_factory=Allowance)
    fills: dict[LayerId, dict[str, tuple[int, Axes]]] = field(default_factory=dict)
    peak_bytes: int | None = None
    contention: float | None = None
    failure: str | None = None
    stopped_by: str | None = None

    def __post_init__(self) -> None:
        self.queued, self.began = queued_seconds(), perf_counter()
        self.recurrent = RecurrentLog(self.allowance)
        self._open: dict[int, tuple[SequenceAxis | None, CallLog]] = {}
        self._samples = 0

    def note(self, sentence: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes[sentence] = None

    def stats_of(self, layer: LayerId) -> LayerStats:
        stats = self.stats.get(layer)
        if stats is None:
            stats = self.stats[layer] = LayerStats()
        return stats

    def span(self, name: str, began: float) -> None:
        if len(self.spans) < MOST_SPANS:
            self.spans.append(Span(name, max(0.0, began - self.began), perf_counter() - began))

    @property
    def step(self) -> int:
        return max(len(self.steps) - 1, 0)

    def loose(self, origin: SequenceAxis | None) -> CallLog:
        """The open call log that gathers the piecemeal work on one batch, or on no known batch."""
        if id(origin) not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._settle(next(iter(self._open)))
            self._open[id(origin)] = (origin, CallLog())
        return self._open[id(origin)][1]

    def settle(self) -> None:
        for key in list(self._open):
            self._settle(key)

    def _settle(self, key: int) -> None:
        origin, call_log = self._open.pop(key)
        if call_log.shares or call_log.backward:
            group = self._group(None, (origin is not None, call_log.passes > 0))
            group.enter(call_log, () if origin is None else (origin,), self.step)

    def join_steps(self) -> None:
        """Until its first backward, a loop that calls its model twice looks like two steps. Make them one."""
        entries = [entry for group in self.groups.values() for entry in group.entries]
        unfinished = {entry.step for entry in entries if entry.passes}
        unfinished -= {index for index, step in enumerate(self.steps) if step.backward}
        if not unfinished:
            return
        steps: list[StepLog] = []
        places = []
        for index, step in enumerate(self.steps):
            if index - 1 in unfinished:
                steps[-1].macs += step.macs
                steps[-1].backward = step.backward
            else:
                steps.append(step)
            places.append(len(steps) - 1)
        self.steps = steps
        for entry in entries:
            entry.step = places[entry.step]
        self.timeline.renumber(places)

    def _group(self, model: LayerId | None, signature: Any) -> CallGroup:
        if (model, signature) not in self.groups:
            self.groups[model, signature] = CallGroup(model, signature)
        return self.groups[model, signature]

    def file(
        self,
        module: nn.Module,
        layer: LayerId,
        call: ModelCall,
        call_log: CallLog,
        evidence: PaddingEvidence,
        whole: bool,
    ) -> None:
        """Enter an outermost call. ``whole`` says that it ran to its end."""
        axes = tuple(evidence.axes)
        group = self._group(layer, (call.signature(evidence), whole, tuple(a.lengths is None for a in axes)))
        if group.note_numbers(call.leaves) and group.sample is not None:
            group.sample.stale = True
        if group.obstacle is None and _is_better_sample(axes, group.sample):
            try:
                _check_can_rerun(call_log, evidence, whole)
                group.sample = self._sample(module, call, evidence, group)
                group.sample_work = call_log.forward()
            except Exception as error:
                reason = str(error) if isinstance(error, CannotRerun) else f"it could not be copied ({error!r:.80})"
                group.obstacle = reason
        entry = group.enter(call_log, axes, self.step)
        for claim, _ in evidence.claims:
            if axes[0].from_tail and claim.leaf is not None and claim.axes and isinstance(claim.fill, int):
                self.fills.setdefault(layer, {})[claim.leaf.path] = (claim.fill, claim.axes)
        if len(axes) == 1 and not evidence.known and not evidence.notes:
            leaf, order = evidence.anchors[0]
            if order is not None and order[0] >= 0 and torch_internals.has_values(leaf.value):
                entry.edges = edge_values(leaf, order)

    def _sample(self, module: nn.Module, call: ModelCall, evidence: PaddingEvidence, group: CallGroup) -> Sample:
        old = group.sample
        if old is None:
            self._samples += 1
            if self._samples > _MOST_SAMPLES:
                raise CannotRerun(f"only {_MOST_SAMPLES} kinds of call are sampled")
        else:
            self.allowance.left += old.size
        axes = tuple(evidence.axes)
        options, row = layouts(call.leaves, evidence, group.varying), source_row(axes)
        values = [leaf.value for leaf in call.leaves]
        arguments, whole, size = copy_arguments(call.arguments, values, options[0], row, self.allowance)
        model = old.model if old else KeptModel(module, self.names.alias)
        return Sample(
            model, call.modes, arguments, call.positional, axes, options if whole else options[:1], row, whole, size
        )


def _is_better_sample(axes: tuple[SequenceAxis, ...], sample: Sample | None) -> bool:
    """A batch with padding shows what padding looks like, and one of several rows which axis has the rows."""

    def worth(axes: tuple[SequenceAxis, ...]) -> tuple[bool, bool, bool]:
        padded = any(axis.lengths is not None and min(axis.lengths) < axis.width for axis in axes)
        return padded, axes[0].rows > 1, axes[0].width > 3

    return sample is None or (worth(axes), sample.stale) > (worth(sample.axes), False)


def _check_can_rerun(call_log: CallLog, evidence: PaddingEvidence, whole: bool) -> None:
    if not whole:
        raise CannotRerun("it failed or returned nothing")
    if call_log.holds_backward:
        raise CannotRerun("it runs a backward pass itself")
    if not evidence.anchors:
        raise CannotRerun("its arguments hold no padded batch")
    if len(evidence.axes) > _MOST_SEQUENCES or len({axis.rows for axis in evidence.axes}) > 1:
        raise CannotRerun(f"it takes more than {_MOST_SEQUENCES} sequences, or batches of different sizes")
