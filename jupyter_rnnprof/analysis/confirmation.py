"""Holds the estimate of one group's useful MACs against probes, and mends it where they disagree.

A formula stands if it meets every probe and gives exactly what was counted over the real calls. Those tried are the
estimate's, the one that the probes' own operators suggest, and one that is fitted to more probes. Failing all, each
distinct row is run alone. The estimate stays wherever probes cannot do what the real calls did.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial

from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.naming.layers import LayerId
from ..rerun.axes import SequenceAxis
from ..results.formula import Formula, Shapes
from .estimate import estimate
from .figures import GroupAnalysis, LayerAnalysis, alone_of, shapes_of
from .formulas import Fitter, Quantity
from .probe import ProbeCounts
from .prober import Prober

Part = tuple[LayerId, ...]  # One layer, or experts whose figures are known only together.

_MOST_ROWS_ALONE = 2000
_REPEATED = 4


def parts_of(analysis: GroupAnalysis) -> list[Part]:
    pooled = analysis.pooled()
    return [*analysis.pools, *((layer,) for layer in analysis.group.tallies if layer not in pooled)]


def macs_of(part: Part, counts: dict[LayerId, int]) -> int:
    return sum(counts.get(layer, 0) for layer in part)


def _forward_of(part: Part, seen: ProbeCounts) -> int:
    return macs_of(part, seen.forward)


def _backward_of(part: Part, seen: ProbeCounts) -> int | None:
    return None if seen.backward is None else macs_of(part, seen.backward)


class Confirmation:
    """It changes the analysis's figures. ``whole`` is the probe of the sampled call's own batch, if there is one."""

    def __init__(self, analysis: GroupAnalysis, prober: Prober, fitter: Fitter, whole: ProbeCounts | None) -> None:
        assert analysis.shapes is not None
        self._analysis, self._shapes, self._group = analysis, analysis.shapes, analysis.group
        self._prober, self._fitter, self._whole = prober, fitter, whole
        calls = [entry.axes for entry in self._group.entries]
        trained = [entry.axes for entry in self._group.entries for _ in range(entry.passes)]
        self._alone = alone_of(calls) or self._shapes.alone()
        self._trained, self._trained_alone = shapes_of(trained), alone_of(trained)
        self._unknown = {index for index, axis in enumerate(calls[0]) if axis.lengths is None}
        self._documents = any(axis.documents for axes in calls for axis in axes)
        self._rows = Counter(map(tuple, self._alone.lengths.tolist()))
        # Small probes say nothing of a model that cuts or chunks long rows, so some real lengths are probed too.
        rows = sorted(self._rows)
        real = [prober.at(prober.alone(row)) for row in (*rows[:1], *rows[len(rows) // 2 :][:1], *rows[-1:])]
        self._refuses_short_rows = bool(real) and real[0] is None

    def run(self) -> None:
        analysis = self._analysis
        for layers, figures in list(analysis.pools.items()):
            if not self._confirm(layers, figures):  # They may be no experts, but layers at several resolutions.
                del analysis.pools[layers]
                analysis.beyond_probes.difference_update(layers)
        for layer in self._group.tallies:
            if layer not in analysis.beyond_probes:
                self._confirm((layer,), analysis.layers[layer])

    def knows(self, formula: Formula) -> bool:
        """Whether the lengths that it depends on are known."""
        known = len(self._unknown) < self._shapes.widths.shape[1]
        return known and not any(factor.sequence in self._unknown for factor in formula.factors)

    def _confirm(self, part: Part, figures: LayerAnalysis) -> bool:
        """Says whether the useful MACs are known afterwards."""
        tallies, estimated = [self._group.tallies[layer] for layer in part], replace(figures)
        forward, backward = sum(tally.forward for tally in tallies), sum(tally.backward for tally in tallies)
        packed = all(tally.packed for tally in tallies)
        if forward:
            self._forward(part, figures, forward, packed)
        else:
            figures.forward = Formula()
        if not backward:
            figures.useful_backward, figures.backward = 0, Formula()
            return figures.useful is not None
        if figures.useful != estimated.useful:
            figures.useful_backward = None
        if figures.forward != estimated.forward:
            figures.backward = None
        if self._trained is not None:
            self._backward(part, figures, self._trained, backward)
        if figures.useful_backward is None and figures.useful == forward > 0:
            figures.useful_backward = backward
        return figures.useful is not None

    def _forward(self, part: Part, figures: LayerAnalysis, counted: int, packed: bool) -> None:
        quantity = partial(_forward_of, part)
        if figures.forward is not None and self._meets(figures.forward, quantity):
            if figures.useful is None and figures.forward.total(self._shapes) == counted:
                figures.useful = self._useful(figures.forward, self._alone)
            return
        formula = self._first(self._suggested(part, lambda one: one.forward), quantity, self._shapes, counted)
        if formula is None and not self._is_faithful(part):
            return
        if formula is None and not self._prober.setup.pinned:
            formula = self._first([self._fitter.cost(quantity)], quantity, self._shapes, counted)
        refuted, figures.forward = figures.forward is not None, formula
        if packed or self._ran_alone:
            figures.useful = figures.useful if packed else counted
        elif formula is not None:
            useful = self._useful(formula, self._alone)
            stands = self._reaches_short_rows(formula) and not self._hides_a_loop(part, formula)
            figures.useful = useful if stands or useful == figures.useful else None
        elif (useful := self._on_rows_alone(quantity, self._rows)) is not None or refuted:
            figures.useful = useful

    def _backward(self, part: Part, figures: LayerAnalysis, trained: Shapes, counted: int) -> None:
        quantity, alone = partial(_backward_of, part), self._trained_alone or trained.alone()
        times = self._times_forward(part)
        if figures.backward is not None and self._meets(figures.backward, quantity):
            formula = figures.backward if figures.useful_backward is None else None
        elif times is not None and figures.forward is not None:
            formula = figures.forward.scaled(times)
        else:
            formula = self._first(self._suggested(part, lambda one: one.backward), quantity, trained, counted)
            if formula is None and self._needs_the_same_gradients(part):
                fitted = None if self._prober.setup.pinned else self._fitter.cost(quantity)
                if (formula := self._first([fitted], quantity, trained, counted)) is None and times is None:
                    rows = Counter(map(tuple, alone.lengths.tolist()))
                    useful = None if figures.useful is None else self._on_rows_alone(quantity, rows)
                    if useful is not None or figures.backward is not None:
                        figures.useful_backward, figures.backward = useful, None
        if formula is not None and formula.total(trained) == counted:
            figures.backward = formula
            if figures.useful is not None and self.knows(formula):
                figures.useful_backward = self._useful(formula, alone)
        elif times is not None and figures.useful is not None and figures.useful_backward is None:
            passes = {entry.passes for entry in self._group.entries}
            figures.useful_backward = round(times * passes.pop() * figures.useful) if len(passes) == 1 else None

    def _useful(self, formula: Formula, alone: Shapes) -> int | None:
        return max(0, formula.total(alone)) if self.knows(formula) else None

    def _first(
        self, formulas: Iterable[Formula | None], quantity: Quantity, shapes: Shapes, counted: int | None
    ) -> Formula | None:
        found = (one for one in formulas if one is not None and counted in (None, one.total(shapes)))
        return next((one for one in found if self._meets(one, quantity)), None)

    def _meets(self, formula: Formula, quantity: Quantity) -> bool:
        """A probe that left the layer out by chance, as LayerDrop does, says nothing of it."""
        values = [(value, seen) for seen in self._prober.probes if (value := quantity(seen)) is not None]
        missed = [value for value, seen in values if value != formula.total(seen.table)]
        return not any(missed) and len(missed) < len(values) and (not missed or self._prober.by_chance)

    def _suggested(self, part: Part, pick: Callable[[LayerAnalysis], Formula | None]) -> Iterator[Formula | None]:
        found = self._estimate_of_probes
        yield pick(
            found.pools.get(part, LayerAnalysis()) if len(part) > 1 else found.layers.get(part[0], LayerAnalysis())
        )

    @cached_property
    def _estimate_of_probes(self) -> GroupAnalysis:
        """Sizes that were equal by chance in the real calls differ in the probes."""
        group, step = CallGroup(self._group.model), self._group.entries[0].step
        for seen in self._prober.probes:
            sizes = zip(self._prober.sample.axes, seen.shape.widths, seen.shape.lengths, strict=True)
            axes = tuple(SequenceAxis(len(rows), width, rows, packed=axis.packed) for axis, width, rows in sizes)
            work = tuple(seen.operations.items()), tuple(seen.gradients.items())
            group.entries.append(CallEntry(axes, step, *work, passes=int(seen.backward is not None)))
        return estimate(group)

    @cached_property
    def _ran_alone(self) -> bool:
        calls = (entry.axes for entry in self._group.entries)
        return not self._documents and all(axis.lengths == (axis.width,) for axes in calls for axis in axes)

    def _is_faithful(self, part: Part) -> bool:
        """Whether its cost follows from the lengths alone, not from the values or from chance."""
        prober, seen, real = self._prober, self._whole, macs_of(part, self._group.sample_work)
        if not real:
            ran = ((entry, _spent(part, entry)) for entry in self._group.entries)
            entry, real = next((entry, macs) for entry, macs in ran if macs)
            seen = prober.if_allowed(prober.like(entry.axes))
        if seen is not None and macs_of(part, seen.forward) != real and not self._group.tallies[part[0]].packed:
            return False
        smallest = sorted(prober.probes, key=lambda one: one.effort)[:_REPEATED]
        repeats = ((one, prober.repeated(one)) for one in smallest)
        return all(again is not None and _forward_of(part, again) == _forward_of(part, one) for one, again in repeats)

    def _reaches_short_rows(self, formula: Formula) -> bool:
        """A loop to a constant costs the same at every width that it takes, and yet is not all useful."""
        shortest = zip(self._alone.lengths.min(axis=0, initial=1 << 62), self._prober.setup.shortest, strict=True)
        short = {sequence for sequence, (real, taken) in enumerate(shortest) if real < taken}
        return not self._refuses_short_rows or short <= {factor.sequence for factor in formula.factors}

    def _hides_a_loop(self, part: Part, formula: Formula) -> bool:
        """A loop over a width that the probes could not vary looks like a constant."""
        unseen = set(self._prober.setup.pinned) - {factor.sequence for factor in formula.factors}
        call = self._group.entries[0]
        repeats = {times for (layer, _, macs), times in call.operations if macs and layer in part and times > 1}
        return any(times % call.axes[sequence].width == 0 for times in repeats for sequence in unseen)

    def _needs_the_same_gradients(self, part: Part) -> bool:
        """A probe sends a gradient back from every output, and the user's loss may not have."""
        trained = [entry for entry in self._group.entries if entry.passes]
        entry = next((one for one in trained if one.axes[0] is self._prober.sample.axes[0]), trained[0])
        seen = self._prober.if_allowed(self._prober.like(entry.axes))
        spent = sum(macs * times for (operation, macs, _), times in entry.gradients if operation[0] in part)
        return seen is not None and (_backward_of(part, seen) or 0) * entry.passes == spent

    def _times_forward(self, part: Part) -> Fraction | None:
        """Backward's cost over forward's in one pass, if that is the same for each operator in each call."""
        ratios: set[Fraction | None] = set()
        for entry in self._distinct_trained:
            ran = {one: one[2] * times * entry.passes for one, times in entry.operations if one[0] in part and one[2]}
            spent: Counter[object] = Counter()
            for (operation, macs, once_a_row), times in entry.gradients:
                if operation[0] in part and macs:
                    spent[operation] += macs * times
                    # The first turn of a loop, and the first position of a recurrent layer, cost less than the rest.
                    even = not once_a_row and operation[2] * times == ran.get(operation)
                    ratios.update([] if even or operation not in ran else [None])
            if spent.keys() <= ran.keys():
                ratios.update(Fraction(spent[operation], macs) for operation, macs in ran.items())
            else:  # It was counted as it ran. The gradient of a product is a product of the same size.
                whole = ran and not spent.total() % sum(ran.values())
                ratios.add(Fraction(spent.total(), sum(ran.values())) if whole else None)
        return ratios.pop() if len(ratios) == 1 else None

    @cached_property
    def _distinct_trained(self) -> list[CallEntry]:
        entries = (entry for entry in self._group.entries if entry.passes)
        return list({(id(one.operations), id(one.gradients), one.passes): one for one in entries}.values())

    def _on_rows_alone(self, quantity: Quantity, rows: Counter[tuple[int, ...]]) -> int | None:
        """No real call can check this sum, and a probe's row has another row's values, so they must not matter."""
        if not self._can_run_rows_alone:
            return None
        if (hollow := self._prober.hollowed) is not None and quantity(hollow) != quantity(self._prober.small):
            return None
        total = 0
        for row, count in rows.items():
            seen = self._prober.if_allowed(self._prober.alone(row))
            if seen is None or (value := quantity(seen)) is None:
                return None
            total += value * count
        return total // self._prober.rows_alone

    @cached_property
    def _can_run_rows_alone(self) -> bool:
        """A probe's row is made of positions from all over the sample's, and so is no one document."""
        prober, rows = self._prober, sorted(self._rows)
        if self._unknown or self._documents or prober.setup.pinned or self._whole is None:
            return False
        if not 0 < len(rows) <= _MOST_ROWS_ALONE:
            return False
        middle = prober.at(prober.alone(rows[len(rows) // 2]))
        return middle is not None and middle.effort * len(rows) <= prober.allowance


def _spent(part: Part, entry: CallEntry) -> int:
    return sum(macs * times for (layer, _, macs), times in entry.operations if layer in part)
