"""The model's formulas, added up over one pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, reduce
from operator import add

import numpy as np

from ..lengths import shapes
from ..lengths.batching import Epoch
from ..results.batch import Batch
from ..results.cost import Cost
from ..results.formula import Formula, Shapes, Term
from ..results.result import Result
from ..support.arrays import Floats, Ints


@dataclass(frozen=True)
class LayerFormulas:
    """A layer's formulas, or those of several layers that run the same way. None is unknown."""

    name: str
    forward: Formula | None
    backward: Formula | None
    memory: Formula | None
    packed: bool | None  # None unless it is recurrent.
    position_wise: bool = False  # Under ``unpad``, it can run on the real positions alone.


def formulas_of(result: Result) -> list[LayerFormulas]:
    """A part for each layer that did work in the main mode."""
    packing = {layer.name: layer.packed for layer in result.layers if layer.recurrent}
    position_wise = set(result.unpadding.position_wise if result.unpadding else ())
    return [
        LayerFormulas(
            each.layer,
            each.forward,
            each.backward,
            each.activation_bytes,
            packing.get(each.layer),
            each.layer in position_wise,
        )
        for each in result.scaling
    ]


def merged(parts: Sequence[LayerFormulas], name: str = "") -> list[LayerFormulas]:
    """A few parts with the same totals, so that a slider's cost does not grow with the model."""
    groups: dict[tuple[bool | None, bool], list[LayerFormulas]] = {}
    for part in parts:
        groups.setdefault((part.packed, part.position_wise), []).append(part)
    return [
        LayerFormulas(
            name,
            _sum(part.forward for part in group),
            _sum(part.backward for part in group),
            _sum(part.memory for part in group),
            *kind,
        )
        for kind, group in groups.items()
    ]


def _sum(formulas: Iterable[Formula | None]) -> Formula | None:
    listed = list(formulas)
    known = [formula for formula in listed if formula is not None]
    return reduce(add, known, Formula()) if len(known) == len(listed) else None


@dataclass(frozen=True)
class Memory:
    """Bytes kept for backward."""

    mean: int
    useful: int  # Of the mean batch.
    largest: int


class EpochCost:
    """Evaluates parts on one epoch. ``packed`` changes how the recurrent layers run; None leaves them as written."""

    def __init__(
        self,
        epoch: Epoch,
        ratios: Sequence[float],
        parts: Sequence[LayerFormulas],
        packed: bool | None = None,
        listed: Sequence[Batch] = (),
    ) -> None:
        self._epoch, self._ratios, self._packed, self._listed = epoch, np.array(ratios), packed, listed
        self._changed = packed is not None and any(part.packed is (not packed) for part in parts)
        self._parts = parts
        self.known = True  # False if the formulas do not hold on these batches.
        self.exact = len(ratios) == 1  # Whether every total so far is a count, not a mean over shuffles.

    def cost(self, parts: Sequence[LayerFormulas], backward: bool = False) -> Cost | None:
        """The parts' total; None if there are none, or any is unknown."""
        macs = useful = 0
        for part in parts:
            formula = part.backward if backward else part.forward
            if formula is None or not self.known:
                return None
            try:
                macs += self._of_part(formula, part)
                useful += formula.total(self._alone)
            except LookupError:
                return None
        return Cost(macs, useful) if parts else None

    def memory(self) -> Memory | None:
        """None if any part's is unknown. Packed and dense kernels keep different tensors, so also if that changed."""
        formula = _sum(part.memory for part in self._parts)
        if formula is None or not self._parts or self._changed or not self.known:
            return None
        epoch = self._epoch
        try:
            total = self._executed(formula, None, counts=False)
            # What a batch keeps once, however many rows it has, is not kept again for each row.
            rows = epoch.lengths.count / epoch.batches.sum()
            useful = sum(
                float(weight) * self._alone.sum(term) * rows ** (term.rows - 1) for weight, term in formula.terms
            )
            each = sum((float(weight) * self._per_batch(term) for weight, term in formula.terms), 0.0 * epoch.rows)
        except LookupError:
            return None
        mean = max(0, round(total / epoch.batches.sum()))
        largest = round(float(each[epoch.batches >= min(1e-3, epoch.batches.max())].max()))
        return Memory(mean, min(mean, max(0, round(useful / epoch.batches.sum()))), max(mean, largest))

    def _of_part(self, formula: Formula, part: LayerFormulas) -> int:
        return self._executed(formula, part.packed)

    def _executed(self, formula: Formula, packed: bool | None, counts: bool = True) -> int:
        if self._changed and packed is False and self._packed:
            return formula.total(self._alone)
        total = Fraction(0)
        for weight, term in formula.terms:
            if self._changed and not self._packed:
                # With no unpacking to cut them, later layers get the whole width too.
                sizes = "LM" if packed else "M"
                factors = (replace(each, size="T") if each.size in sizes else each for each in term.factors)
                term = Term(term.rows, tuple(factors))
            value = self._sum(term)
            if counts and not isinstance(value, int):
                self.exact = False
            total += weight * Fraction(value)
        return round(total)

    def _sum(self, term: Term) -> int | float:
        if self._listed:
            return self._by_width.sum(term)
        sizes = {factor.size for factor in term.factors}
        if "L" in sizes and len(sizes) > 1:
            return self._mixed(term)
        if not sizes and self._epoch.policy == "random":
            return self._by_count.sum(term)
        return (self._by_longest if "M" in sizes else self._by_width).sum(term)

    def _mixed(self, term: Term) -> int | float:
        """A term in the rows' lengths and the batch's width, as where real positions attend to padded ones."""
        own = tuple(factor for factor in term.factors if factor.size == "L")
        shared = [factor for factor in term.factors if factor.size != "L"]
        found = self._longest_shapes if any(factor.size == "M" for factor in shared) else self._shapes
        sizes = {"T": self._widths_of(found), "M": self._sequences(found.widths)}
        others = np.prod([factor.of(sizes[factor.size][:, factor.sequence]) for factor in shared], axis=0)
        if not np.ptp(others):
            return int(others[0]) * self._by_width.sum(Term(1, own))
        if len(own) > 1 or own[0].offset or own[0].stride != 1:
            raise LookupError(f"{term} needs to know which batch each row is in")
        positions = found.batches * found.mean_real_positions * self._ratios[own[0].sequence]
        if self._epoch.basis == "exact" and found is self._shapes:
            return sum(int(a) * int(b) for a, b in zip(np.rint(positions), others, strict=True))
        return float(positions @ others)

    def _per_batch(self, term: Term) -> Floats:
        """The term for the fullest batch of each shape, taking its rows to be of equal length."""
        epoch = self._epoch
        mean = epoch.mean_real_positions / epoch.rows
        if epoch.policy in ("fixed", "random"):
            # The fullest of n shuffled batches is about sqrt(2 ln n) deviations up.
            mean = mean + epoch.lengths.std * np.sqrt(2 * np.log(epoch.batch_count) / epoch.rows)
        mean = np.minimum(mean, epoch.widths)
        value: Floats = epoch.rows.astype(np.float64) ** term.rows
        for factor in term.factors:
            value = value * factor.of((mean if factor.size == "L" else epoch.widths) * self._ratios[factor.sequence])
        return value

    @cached_property
    def _shapes(self) -> shapes.ShapeCounts:
        epoch = self._epoch
        return shapes.ShapeCounts(epoch.rows, epoch.widths, epoch.batches, epoch.mean_real_positions)

    @cached_property
    def _longest_shapes(self) -> shapes.ShapeCounts:
        """The batches by their longest row, which under the fixed policy is as in shuffled batches."""
        epoch = self._epoch
        return shapes.of_random(epoch.lengths, epoch.batch_size) if epoch.policy == "fixed" else self._shapes

    @cached_property
    def _by_width(self) -> Shapes:
        if self._listed:
            return Shapes.of([batch.sequences for batch in self._listed])
        return self._table(self._shapes, self._epoch.basis == "exact")

    @cached_property
    def _by_longest(self) -> Shapes:
        return self._table(self._longest_shapes, False) if self._epoch.policy == "fixed" else self._by_width

    @cached_property
    def _by_count(self) -> Shapes:
        """The number of batches and of their rows, which no shuffle changes."""
        epoch = self._epoch
        if epoch.basis == "exact":
            return self._by_width
        return self._table(shapes.of_fixed(epoch.lengths, epoch.batch_size, epoch.lengths.longest), True)

    @cached_property
    def _alone(self) -> Shapes:
        return self._by_width.alone()

    def _table(self, found: shapes.ShapeCounts, exact: bool) -> Shapes:
        lengths = self._epoch.lengths
        varies = self._epoch.basis == "estimated" or shapes.shuffle_matters(lengths, self._epoch.batch_size)
        certain = exact or not varies
        counts = np.rint(found.batches).astype(np.int64) if certain else found.batches
        longest = self._sequences(found.widths)
        return Shapes(
            found.rows, self._widths_of(found), longest, counts, self._sequences(lengths.values), lengths.counts
        )

    def _widths_of(self, found: shapes.ShapeCounts) -> Ints:
        fixed = self._epoch.policy == "fixed"
        return self._sequences(np.full_like(found.widths, self._epoch.widths[0]) if fixed else found.widths)

    def _sequences(self, sizes: Ints) -> Ints:
        """A column for each of the model's sequences. A row with any positions has at least one in each."""
        return np.array(np.maximum(np.rint(sizes[:, None] * self._ratios), sizes[:, None] > 0), dtype=np.int64)
