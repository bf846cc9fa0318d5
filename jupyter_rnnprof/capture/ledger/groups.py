"""Gathers the calls of one model in one mode. Of each call it keeps only the lengths and the operators' sizes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...rerun.axes import SequenceAxis
from ...rerun.sample import Sample
from ...rules.work import Packed
from ..hooks.call_log import BatchClues, CallLog, Gradient, Operation, RanGroup
from ..naming.layers import LayerId
from ..padding.claims import Leaf
from .steps import StepLog

# Each with how often it ran. Calls that did the same share one tuple.
Operations = tuple[tuple[Operation, int], ...]
Gradients = tuple[tuple[Gradient, int], ...]


@dataclass(slots=True)
class LayerTally:
    """One layer's work in one group."""

    forward: int = 0
    backward: int = 0
    packed: bool = True  # All of its work was on packed input.


@dataclass(slots=True)
class CallEntry:
    """One call. A copy of the ledger shares it, so it is replaced and not changed."""

    axes: tuple[SequenceAxis, ...]
    step: StepLog
    operations: Operations = ()
    gradients: Gradients = ()
    passes: int = 0  # Backward passes that reached it.
    prefill: bool = False  # It led up to a generating loop's first token.
    row_groups: tuple[RanGroup, ...] = ()  # If ``unpad`` ran it as these.

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has no use for the step, which refers to the autograd graph."""
        return CallEntry, (self.axes, None, self.operations, self.gradients, self.passes, False, self.row_groups)


@dataclass(eq=False)
class CallGroup:
    """``model`` is None for calls that are no batch of their own, such as a head on final states."""

    model: LayerId | None
    signature: Any = None
    entries: list[CallEntry] = field(default_factory=list)
    sample: Sample | None = None
    sample_work: dict[LayerId, int] = field(default_factory=dict)  # The forward MACs of the sampled call.
    obstacle: str | None = None  # Why there is no sample.
    numbers: dict[str, int] = field(default_factory=dict)  # The first call's whole-number arguments, by path.
    varying: set[str] = field(default_factory=set)  # Those that have been different since.
    turns: bool = False  # Each entry is a turn of a generating loop, with all the calls that it made.
    crossed: bool = False  # Its recurrent or attention layers took the first sequence's rows for its positions.
    # The outputs that the cell went on to compute with, by their places in ``tensors_in(output)``.
    used_outputs: set[int] = field(default_factory=set)
    shared: dict[Any, Any] = field(default_factory=dict)  # The entries' tuples, and their items.

    @property
    def unpadded(self) -> bool:
        return any(entry.row_groups for entry in self.entries)

    @cached_property
    def tallies(self) -> dict[LayerId, LayerTally]:
        """Ask only once the ledger is closed."""
        tallies: dict[LayerId, LayerTally] = {}
        for operations, calls in _distinct([entry.operations for entry in self.entries]):
            for (layer, extent, macs), times in operations:
                tally = tallies.get(layer) or tallies.setdefault(layer, LayerTally())
                tally.forward += macs * times * calls
                tally.packed &= not macs or isinstance(extent, Packed)
        for gradients, calls in _distinct([entry.gradients for entry in self.entries]):
            for ((layer, _, _), macs, _), times in gradients:
                tallies.setdefault(layer, LayerTally()).backward += macs * times * calls
        return tallies

    def note_numbers(self, leaves: list[Leaf]) -> bool:
        """Says whether one has changed for the first time."""
        before = len(self.varying)
        for leaf in leaves:
            if type(leaf.value) is int and self.numbers.setdefault(leaf.path, leaf.value) != leaf.value:
                self.varying.add(leaf.path)
        return len(self.varying) > before

    def copy(self) -> "CallGroup":
        sample = self.sample and replace(self.sample)
        return replace(self, entries=self.entries.copy(), sample=sample, used_outputs=self.used_outputs.copy())

    def relabel(self, change: Callable[[SequenceAxis, StepLog], SequenceAxis]) -> None:
        """For lengths that turned out to be those of other batches."""
        for place, entry in enumerate(self.entries):
            if (axes := tuple(change(axis, entry.step) for axis in entry.axes)) != entry.axes:
                self.entries[place] = replace(entry, axes=axes)
                if any(old.lengths and not new.lengths for old, new in zip(entry.axes, axes, strict=True)):
                    self.sample = None
                elif self.sample is not None and self.sample.axes[0] is entry.axes[0]:
                    self.sample.axes = axes

    def change(self, place: int, **fields: Any) -> None:
        self.entries[place] = replace(self.entries[place], **fields)

    def withdraw(self, call_log: CallLog) -> None:
        """Undo the last ``enter``."""
        call_log.operations, call_log.group = dict(self.entries.pop().operations), None

    def enter(self, call_log: CallLog, axes: tuple[SequenceAxis, ...], step: StepLog) -> CallEntry:
        operations, row_groups = self._share(call_log.operations), tuple(call_log.row_groups)
        self.entries.append(CallEntry(axes, step, operations, row_groups=row_groups))
        call_log.group, call_log.entry = self, len(self.entries) - 1
        call_log.operations, call_log.clues = {}, BatchClues()
        if call_log.gradients:
            self.enter_gradients(call_log)
        return self.entries[-1]

    def enter_gradients(self, call_log: CallLog) -> None:
        """Of a call that has been entered here."""
        entry = self.entries[call_log.entry]
        for gradient, times in entry.gradients:
            call_log.add_gradient(gradient, times)
        gradients, passes = self._share(call_log.gradients), entry.passes + call_log.passes
        self.entries[call_log.entry] = CallEntry(
            entry.axes, entry.step, entry.operations, gradients, passes, entry.prefill, entry.row_groups
        )
        call_log.gradients, call_log.passes = {}, 0

    def _share(self, counts: dict[Any, int]) -> Any:
        shared, items = self.shared, tuple(counts.items())
        found = shared.get(items)
        if found is None:
            found = tuple(shared.setdefault(item, item) for item in items)
            shared[found] = found
        return found


def _distinct(tuples: list[Any]) -> list[tuple[Any, int]]:
    by_id = {id(one): one for one in tuples}
    return [(by_id[key], count) for key, count in Counter(map(id, tuples)).items()]
