"""Adds up calls of one model in one mode. Of each call it keeps only the lengths."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ...rerun.axes import Axis
from ...rerun.sample import Sample
from ...results.formula import Factor, Term
from ..hooks.call_log import Share, Visit
from ..naming.layers import Identity
from ..padding.claims import Leaf

_PER_ROW = Term(1)
# TorchScript shows a packed RNN only as the products of its steps.
_TAKEN_APART = ("operator", "RNN", "GRU", "LSTM")


@dataclass(slots=True)
class Tally:
    """One layer's work in one account."""

    forward: int = 0
    backward: int = 0
    visits: int = 0
    # An estimate that needs no replay, for layers that spend the same on each step. None if any call did not fit it.
    useful: int | None = 0
    terms: dict[Term, Fraction | int] = field(default_factory=dict)  # Its formula's coefficients, summed over calls.
    packed: bool = True  # All of its work was on packed input.


@dataclass(slots=True)
class Entry:
    """One call."""

    axes: tuple[Axis, ...]
    step: int
    passes: int = 0  # Backward passes that reached it.
    edges: frozenset[int] | None = None  # With no evidence: the ids at the rows' ends, for a pad id found later.


@dataclass(eq=False)
class Account:
    """``root`` is None for calls that are no batch of their own, such as a head on final states."""

    root: Identity | None
    signature: Any = None
    entries: list[Entry] = field(default_factory=list)
    tallies: dict[Identity, Tally] = field(default_factory=dict)
    sample: Sample | None = None
    sample_work: dict[Identity, int] = field(default_factory=dict)  # The forward MACs of the sampled call.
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

    def tally(self, layer: Identity) -> Tally:
        tally = self.tallies.get(layer)
        if tally is None:
            tally = self.tallies[layer] = Tally()
        return tally

    def enter(self, visit: Visit, axes: tuple[Axis, ...], step: int) -> Entry:
        entry = Entry(axes, step, visit.passes)
        self.entries.append(entry)
        sizes = [(axis, sum(axis.lengths), max(axis.lengths)) for axis in axes if axis.lengths]
        certain = len(sizes) == len(axes)
        for (layer, positions), share in visit.shares.items():
            tally = self.tally(layer)
            tally.forward += share.macs
            if share.macs:
                tally.packed &= share.packed_macs is not None
                fit = _stepwise(layer, positions, share, sizes, certain)
                if fit is None or tally.useful is None:
                    tally.useful = None
                else:
                    tally.useful += fit[0]
                    tally.terms[fit[1]] = tally.terms.get(fit[1], 0) + fit[2]
        for layer in {layer for layer, _ in visit.shares}:
            self.tallies[layer].visits += 1
        for layer, macs in visit.backward.items():
            self.tally(layer).backward += macs
        visit.account, visit.entry = self, entry
        visit.shares, visit.backward, visit.clues = {}, {}, type(visit.clues)()
        return entry


def _stepwise(
    layer: Identity, positions: int | None, share: Share, sizes: list[tuple[Axis, int, int]], certain: bool
) -> tuple[int, Term, Fraction | int] | None:
    """The useful MACs, and the one term that gives the executed ones with its coefficient."""
    if share.packed_macs is not None:
        real = sizes[0][1] if sizes else 1
        return share.packed_macs, Term(1, (Factor("L"),)), _ratio(share.packed_macs, real)
    if positions is None:
        return None
    fits = []
    for sequence, (axis, real, longest) in enumerate(sizes):
        steps = positions // axis.rows if positions % axis.rows == 0 else None
        if steps == 1 and share.calls > 1:  # One step at a call.
            repeats = [size for size in (axis.width, longest) if share.calls % size == 0]
            steps = repeats[0] if repeats and (layer.cell or share.calls == repeats[0]) else None
        if axis.packed and positions <= axis.rows and layer.kind in _TAKEN_APART:
            fits.append((share.macs, Term(1, (Factor("L", sequence),)), _ratio(share.macs, real)))
        elif steps in (axis.width, longest):
            each = _ratio(share.macs, axis.rows * steps)
            fits.append((int(each * real), Term(1, (Factor("T" if steps == axis.width else "M", sequence),)), each))
        elif positions == real:
            fits.append((share.macs, Term(1, (Factor("L", sequence),)), _ratio(share.macs, real)))
        elif steps == 1 and share.calls == 1 and certain and not layer.cell:
            fits.append((share.macs, _PER_ROW, _ratio(share.macs, axis.rows)))
    return fits[0] if len({useful for useful, _, _ in fits}) == 1 else None


def _ratio(macs: int, count: int) -> Fraction | int:
    return macs // count if macs % count == 0 else Fraction(macs, count)
