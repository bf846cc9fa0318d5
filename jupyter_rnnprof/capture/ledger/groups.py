"""Adds up calls of one model in one mode. Of each call it keeps only the lengths."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from ...rerun.axes import SequenceAxis
from ...rerun.sample import Sample
from ...results.formula import Factor, Term
from ..hooks.call_log import CallLog, LayerShare
from ..naming.layers import LayerId
from ..padding.claims import Leaf
from .steps import StepLog

_PER_ROW = Term(1)
# TorchScript shows a packed RNN only as the products of its positions.
_TAKEN_APART = ("operator", "RNN", "GRU", "LSTM")


@dataclass(slots=True)
class LayerTally:
    """One layer's work in one group."""

    forward: int = 0
    backward: int = 0
    calls_reached: int = 0
    # Needs no probe, for layers that spend the same on each position. None if any call did not fit it.
    useful: int | None = 0
    terms: dict[Term, Fraction | int] = field(default_factory=dict)  # Its formula's coefficients, summed over calls.
    packed: bool = True  # All of its work was on packed input.


@dataclass(slots=True)
class CallEntry:
    """One call."""

    axes: tuple[SequenceAxis, ...]
    step: StepLog
    passes: int = 0  # Backward passes that reached it.
    edges: frozenset[int] | None = None  # With no evidence: the ids at the rows' ends, for a pad id found later.

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has no use for the step, which refers to the autograd graph."""
        return CallEntry, (self.axes, None, self.passes)


@dataclass(eq=False)
class CallGroup:
    """``model`` is None for calls that are no batch of their own, such as a head on final states."""

    model: LayerId | None
    signature: Any = None
    entries: list[CallEntry] = field(default_factory=list)
    tallies: dict[LayerId, LayerTally] = field(default_factory=dict)
    sample: Sample | None = None
    sample_work: dict[LayerId, int] = field(default_factory=dict)  # The forward MACs of the sampled call.
    obstacle: str | None = None  # Why there is no sample.
    numbers: dict[str, int] = field(default_factory=dict)  # The first call's whole-number arguments, by path.
    varying: set[str] = field(default_factory=set)  # Those that have been different since.

    def note_numbers(self, leaves: list[Leaf]) -> bool:
        """Says whether one has changed for the first time."""
        before = len(self.varying)
        for leaf in leaves:
            if type(leaf.value) is int and self.numbers.setdefault(leaf.path, leaf.value) != leaf.value:
                self.varying.add(leaf.path)
        return len(self.varying) > before

    def copy(self) -> "CallGroup":
        """It shares the entries, so those are replaced and not changed when it is analysed."""
        tallies = {layer: replace(tally, terms=dict(tally.terms)) for layer, tally in self.tallies.items()}
        return replace(self, entries=self.entries.copy(), tallies=tallies, sample=self.sample and replace(self.sample))

    def relabel(self, change: Callable[[SequenceAxis, StepLog], SequenceAxis]) -> None:
        """For lengths that turned out to be those of other batches. Only a probe can then tell the useful work."""
        for place, entry in enumerate(self.entries):
            if (axes := tuple(change(axis, entry.step) for axis in entry.axes)) != entry.axes:
                self.entries[place] = replace(entry, axes=axes)
                if any(old.lengths and not new.lengths for old, new in zip(entry.axes, axes, strict=True)):
                    self.sample = None
                elif self.sample is not None and self.sample.axes[0] is entry.axes[0]:
                    self.sample.axes = axes
                for tally in self.tallies.values():
                    tally.useful = None

    def tally(self, layer: LayerId) -> LayerTally:
        tally = self.tallies.get(layer)
        if tally is None:
            tally = self.tallies[layer] = LayerTally()
        return tally

    def enter(self, call_log: CallLog, axes: tuple[SequenceAxis, ...], step: StepLog) -> CallEntry:
        entry = CallEntry(axes, step, call_log.passes)
        self.entries.append(entry)
        sizes = [(axis, sum(axis.lengths), max(axis.lengths)) for axis in axes if axis.lengths]
        certain = len(sizes) == len(axes)
        for (layer, positions), share in call_log.shares.items():
            tally = self.tally(layer)
            tally.forward += share.macs
            if share.macs:
                tally.packed &= share.packed_macs is not None
                fit = _per_position(layer, positions, share, sizes, certain)
                if fit is None or tally.useful is None:
                    tally.useful = None
                else:
                    tally.useful += fit[0]
                    tally.terms[fit[1]] = tally.terms.get(fit[1], 0) + fit[2]
        for layer in {layer for layer, _ in call_log.shares}:
            self.tallies[layer].calls_reached += 1
        for layer, macs in call_log.backward.items():
            self.tally(layer).backward += macs
        call_log.group, call_log.entry = self, len(self.entries) - 1
        call_log.shares, call_log.backward, call_log.clues = {}, {}, type(call_log.clues)()
        return entry


def _per_position(
    layer: LayerId, positions: int | None, share: LayerShare, sizes: list[tuple[SequenceAxis, int, int]], certain: bool
) -> tuple[int, Term, Fraction | int] | None:
    """The useful MACs, and the one term that gives the executed ones with its coefficient."""
    if share.packed_macs is not None:
        real = sizes[0][1] if sizes else 1
        return share.packed_macs, Term(1, (Factor("L"),)), _ratio(share.packed_macs, real)
    if positions is None:
        return None
    fits = []
    for sequence, (axis, real, longest) in enumerate(sizes):
        width = positions // axis.rows if positions % axis.rows == 0 else None
        if width == 1 and share.calls > 1:  # One position at a call.
            repeats = [size for size in (axis.width, longest) if share.calls % size == 0]
            width = repeats[0] if repeats and (layer.cell or share.calls == repeats[0]) else None
        if axis.packed and positions <= axis.rows and layer.kind in _TAKEN_APART:
            fits.append((share.macs, Term(1, (Factor("L", sequence),)), _ratio(share.macs, real)))
        elif width in (axis.width, longest):
            each = _ratio(share.macs, axis.rows * width)
            fits.append((int(each * real), Term(1, (Factor("T" if width == axis.width else "M", sequence),)), each))
        elif positions == real:
            fits.append((share.macs, Term(1, (Factor("L", sequence),)), _ratio(share.macs, real)))
        elif width == 1 and share.calls == 1 and certain and not layer.cell:
            fits.append((share.macs, _PER_ROW, _ratio(share.macs, axis.rows)))
    return fits[0] if len({useful for useful, _, _ in fits}) == 1 else None


def _ratio(macs: int, count: int) -> Fraction | int:
    return macs // count if macs % count == 0 else Fraction(macs, count)
