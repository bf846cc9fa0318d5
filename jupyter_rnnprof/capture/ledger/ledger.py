"""Everything that a run has shown so far, in a size that grows only with the lengths kept."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import nn

from ...rerun.axes import Axis
from ...rerun.replica import NotReplayable
from ...rerun.sample import Allowance, Model, Sample, copy_arguments, source_row
from ...results.timing import Span
from ...support import torch_internals
from ...support.clocks import queued_seconds
from ..hooks.call_log import Visit
from ..naming.layers import Identity, Names
from ..padding.claims import Axes, Reading
from ..padding.model_call import Root
from ..padding.roles import layouts
from ..padding.tails import edge_values
from .groups import Account
from .recurrent_log import RecurrentLog
from .timeline import Stopwatch, Timeline

MOST_SPANS = 5000
_MOST_SAMPLES = 64
_MOST_SEQUENCES = 3
_MOST_OPEN = 8
_MOST_NOTES = 20


@dataclass(slots=True)
class Stats:
    """What is known of a layer besides its MACs."""

    calls: int = 0
    hooked: bool = False  # A hook announced it, so its calls are not inferred from its operators.
    last_visit: Visit | None = None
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

    names: Names
    began: float = 0.0
    wall: float = 0.0
    stats: dict[Identity, Stats] = field(default_factory=dict)
    accounts: dict[Any, Account] = field(default_factory=dict)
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
    fills: dict[Identity, dict[str, tuple[int, Axes]]] = field(default_factory=dict)
    peak_bytes: int | None = None
    contention: float | None = None
    failure: str | None = None
    stopped_by: str | None = None

    def __post_init__(self) -> None:
        self.queued, self.began = queued_seconds(), perf_counter()
        self.recurrent = RecurrentLog(self.allowance)
        self._open: dict[int, tuple[Axis | None, Visit]] = {}
        self._samples = 0

    def note(self, sentence: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes[sentence] = None

    def stats_of(self, layer: Identity) -> Stats:
        stats = self.stats.get(layer)
        if stats is None:
            stats = self.stats[layer] = Stats()
        return stats

    def span(self, name: str, began: float) -> None:
        if len(self.spans) < MOST_SPANS:
            self.spans.append(Span(name, max(0.0, began - self.began), perf_counter() - began))

    @property
    def step(self) -> int:
        return max(len(self.steps) - 1, 0)

    def loose(self, origin: Axis | None) -> Visit:
        """The open visit that gathers the piecemeal work on one batch, or on no known batch."""
        if id(origin) not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._settle(next(iter(self._open)))
            self._open[id(origin)] = (origin, Visit())
        return self._open[id(origin)][1]

    def settle(self) -> None:
        for key in list(self._open):
            self._settle(key)

    def _settle(self, key: int) -> None:
        origin, visit = self._open.pop(key)
        if visit.shares or visit.backward:
            account = self._account(None, (origin is not None, visit.passes > 0))
            account.enter(visit, () if origin is None else (origin,), self.step)

    def join_steps(self) -> None:
        """Until its first backward, a loop that calls its model twice looks like two steps. Make them one."""
        entries = [entry for account in self.accounts.values() for entry in account.entries]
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

    def _account(self, root: Identity | None, signature: Any) -> Account:
        if (root, signature) not in self.accounts:
            self.accounts[root, signature] = Account(root, signature)
        return self.accounts[root, signature]

    def file(self, module: nn.Module, layer: Identity, root: Root, visit: Visit, reading: Reading, whole: bool) -> None:
        """Enter an outermost call. ``whole`` says that it ran to its end."""
        axes = tuple(reading.axes)
        account = self._account(layer, (root.signature(reading), whole, tuple(a.lengths is None for a in axes)))
        if account.note_numbers(root.leaves) and account.sample is not None:
            account.sample.stale = True
        if account.obstacle is None and _is_better_sample(axes, account.sample):
            try:
                _check_replayable(visit, reading, whole)
                account.sample = self._sample(module, root, reading, account)
                account.sample_work = visit.forward()
            except Exception as error:
                reason = str(error) if isinstance(error, NotReplayable) else f"it could not be copied ({error!r:.80})"
                account.obstacle = reason
        entry = account.enter(visit, axes, self.step)
        for claim, _ in reading.claims:
            if axes[0].from_tail and claim.leaf is not None and claim.axes and isinstance(claim.fill, int):
                self.fills.setdefault(layer, {})[claim.leaf.path] = (claim.fill, claim.axes)
        if len(axes) == 1 and not reading.known and not reading.notes:
            leaf, order = reading.anchors[0]
            if order is not None and order[0] >= 0 and torch_internals.has_values(leaf.value):
                entry.edges = edge_values(leaf, order)

    def _sample(self, module: nn.Module, root: Root, reading: Reading, account: Account) -> Sample:
        old = account.sample
        if old is None:
            self._samples += 1
            if self._samples > _MOST_SAMPLES:
                raise NotReplayable(f"only {_MOST_SAMPLES} kinds of call are sampled")
        else:
            self.allowance.left += old.size
        axes = tuple(reading.axes)
        options, row = layouts(root.leaves, reading, account.varying), source_row(axes)
        values = [leaf.value for leaf in root.leaves]
        arguments, whole, size = copy_arguments(root.arguments, values, options[0], row, self.allowance)
        model = old.model if old else Model(module, self.names.alias)
        return Sample(
            model, root.modes, arguments, root.positional, axes, options if whole else options[:1], row, whole, size
        )


def _is_better_sample(axes: tuple[Axis, ...], sample: Sample | None) -> bool:
    """A batch with padding shows what padding looks like, and one of several rows which axis has the rows."""

    def worth(axes: tuple[Axis, ...]) -> tuple[bool, bool, bool]:
        padded = any(axis.lengths is not None and min(axis.lengths) < axis.width for axis in axes)
        return padded, axes[0].rows > 1, axes[0].width > 3

    return sample is None or (worth(axes), sample.stale) > (worth(sample.axes), False)


def _check_replayable(visit: Visit, reading: Reading, whole: bool) -> None:
    if not whole:
        raise NotReplayable("it failed or returned nothing")
    if visit.holds_backward:
        raise NotReplayable("it runs a backward pass itself")
    if not reading.anchors:
        raise NotReplayable("its arguments hold no padded batch")
    if len(reading.axes) > _MOST_SEQUENCES or len({axis.rows for axis in reading.axes}) > 1:
        raise NotReplayable(f"it takes more than {_MOST_SEQUENCES} sequences, or batches of different sizes")
