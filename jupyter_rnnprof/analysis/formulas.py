"""Finds the exact formula behind a layer's probes, or that there is none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations, product

import numpy as np
from sympy import ZZ
from sympy.polys.matrices import DomainMatrix

from ..rerun.axes import SequenceAxis
from ..results.formula import Factor, Formula, Size, Term
from .probe import ProbeCounts
from .prober import Prober

Quantity = Callable[[ProbeCounts], int | None]
Stride = tuple[int, int]  # Offset and stride: some convolutions leave (length + offset) // stride positions.
TermBasis = Callable[[Sequence[Stride]], list[Term]]

SPARE_PROBES = 3  # Beyond the unknowns. A wrong formula would have to meet each of them by chance.
_PLAIN: Stride = (0, 1)
_STEPS_A_CALL = 500  # Of an elimination. They take about as long as watching one call does.
_MOST_STRIDES = 12  # For each sequence.


def _sizes(axis: SequenceAxis) -> tuple[Size, ...]:
    return ("T",) if axis.lengths is None else ("L", "M") if axis.packed else ("T", "L", "M")


class Fitter:
    """Fits in exact arithmetic, so a formula either meets every probe or is not given."""

    def __init__(self, prober: Prober, known: Sequence[Factor]) -> None:
        """``known`` are the widths that the operators were seen to have."""
        self._prober = prober
        self._axes = prober.sample.axes
        self._strides: list[list[Stride]] = [[_PLAIN] for _ in self._axes]
        self._solved: dict[tuple[object, ...], Formula | None] = {}
        for factor in known:
            strides = self._strides[factor.sequence]
            if (factor.offset, factor.stride) not in strides and len(strides) < _MOST_STRIDES:
                strides.append((factor.offset, factor.stride))

    def cost(self, quantity: Quantity) -> Formula | None:
        self._prober.gather(len(self._cost_terms([_PLAIN] * len(self._axes))) + SPARE_PROBES)
        return self._fit(quantity, self._cost_terms) or self._mixed(quantity)

    def size(self, quantity: Quantity) -> Formula | None:
        """For one axis of a layer's output."""
        data = self._data(quantity)
        if (key := ("size", tuple(data))) not in self._solved:
            self._solved[key] = self._one_term(data)
        if self._solved[key] is None:
            self._prober.gather(len(self._size_terms([_PLAIN] * len(self._axes))) + SPARE_PROBES)
        return self._solved[key] or self._fit(quantity, self._size_terms)

    def _one_term(self, data: list[tuple[ProbeCounts, int]]) -> Formula | None:
        """A multiple of one term, which takes few probes to tell."""
        if len(data) <= SPARE_PROBES:
            return None
        bases = (self._size_terms(strides) for strides in product(*self._strides))
        first, size = max(data, key=lambda pair: pair[1])
        for term in dict.fromkeys(term for basis in bases for term in basis):
            if first.sum(term) and all(value * first.sum(term) == size * seen.sum(term) for seen, value in data):
                return Formula(((Fraction(size, first.sum(term)), term),) if size else ())
        return None

    def approximate(self, quantity: Quantity, like: Formula | None, widths: Iterable[Factor]) -> Formula | None:
        """For memory, which allocators round: least squares over the terms of the layer's cost and ``widths``."""
        plain = [Factor("L" if self._axes[0].packed else "T")]
        by_position = [Term(1, (factor,)) for factor in sorted(widths) or plain]
        terms = list(dict.fromkeys([*(term for _, term in (like or Formula()).terms), *by_position, Term(0)]))
        shared = [Term(0, term.factors) for term in by_position if term.factors[0].size != "L"]
        more = list(dict.fromkeys([*terms, Term(1), *shared]))
        for basis in (terms, more, self._cost_terms([_PLAIN] * len(self._axes))):
            self._prober.gather(len(basis) + SPARE_PROBES)
            if (exact := self._solve(basis, data := self._data(quantity))) is not None:
                return exact
        if len(data) <= len(terms):
            return None
        matrix = np.array([[seen.table.sum(term) for term in terms] for seen, _ in data], dtype=np.float64)
        values = np.array([value for _, value in data], dtype=np.float64)
        scale = 1 / np.sqrt(np.maximum(values, 1))
        weights = np.linalg.lstsq(matrix * scale[:, None], values * scale, rcond=None)[0]
        return Formula(
            tuple((Fraction(round(w)), term) for w, term in zip(weights, terms, strict=True) if round(w) > 0)
        )

    def _factors(self, strides: Sequence[Stride]) -> list[list[Factor]]:
        pairs = enumerate(zip(self._axes, strides, strict=True))
        return [[Factor(size, sequence, *stride) for size in _sizes(axis)] for sequence, (axis, stride) in pairs]

    def _cost_terms(self, strides: Sequence[Stride]) -> list[Term]:
        groups = self._factors(strides)
        factors = [factor for group in groups for factor in group]
        products: list[tuple[Factor, ...]] = [(factor,) for factor in factors]
        products += [(factor, factor) for factor in factors]
        products += [pair for one, other in combinations(groups, 2) for pair in product(one, other)]
        if len(groups) == 1:  # Decoding that attends to all it has written, with no cache.
            products += [(factor,) * 3 for factor in factors[:2]]
        terms = [Term(1, factors) for factors in (*products, ())]
        if self._prober.setup.rows is None:
            shared = [factor for factor in factors if factor.size != "L"]
            terms += [Term(0, (factor,)) for factor in shared] + [Term(0, (f, f)) for f in shared if f.size == "T"]
            terms += [Term(0), Term(2)]
        return terms

    def _size_terms(self, strides: Sequence[Stride]) -> list[Term]:
        factors = [factor for group in self._factors(strides) for factor in group]
        once = [Term(0, (factor,)) for factor in factors if factor.size != "L"]
        return [Term(0), Term(1), *once, *(Term(1, (factor,)) for factor in factors)]

    def _data(self, quantity: Quantity) -> list[tuple[ProbeCounts, int]]:
        return [(seen, value) for seen in self._prober.probes if (value := quantity(seen)) is not None]

    def _fit(self, quantity: Quantity, basis: TermBasis) -> Formula | None:
        tried: set[tuple[Stride, ...]] = set()
        for searched in (False, True):
            if searched:
                self._find_strides(quantity)
            for strides in product(*self._strides):
                if tried and self._prober.allowance <= 0:
                    return None
                if strides not in tried:
                    tried.add(strides)
                    data = self._data(quantity)
                    if (formula := self._solve(basis(strides), data)) is not None:
                        return self._simplest(formula, strides, basis, data)
        return None

    def _mixed(self, quantity: Quantity) -> Formula | None:
        """For a layer that works at several resolutions: a stride's offsets together give any pattern of its period."""
        if len(self._axes) > 1 or not self._repeats(quantity):
            return None
        for period in (2, 4, 3):
            strides = dict.fromkeys([*self._strides[0], *((offset, period) for offset in range(period))])
            terms = [Term(1, (self._factors([stride])[0][0],)) for stride in strides]
            terms = list(dict.fromkeys(self._cost_terms([_PLAIN]) + terms))
            self._prober.gather(len(terms) + 2 * SPARE_PROBES)
            if (formula := self._solve(terms, self._data(quantity))) is not None:
                return formula
        return None

    def _repeats(self, quantity: Quantity) -> bool:
        again = self._prober.repeated(first := self._prober.small)
        return again is not None and quantity(again) == quantity(first)

    def _solve(self, terms: list[Term], data: list[tuple[ProbeCounts, int]]) -> Formula | None:
        key = (tuple(terms), tuple(data))
        if key not in self._solved:
            self._prober.spend(len(data) * len(terms) ** 2 // _STEPS_A_CALL)
            self._solved[key] = _solve(terms, data)
        return self._solved[key]

    def _simplest(
        self, formula: Formula, strides: tuple[Stride, ...], basis: TermBasis, data: list[tuple[ProbeCounts, int]]
    ) -> Formula:
        """Fold a constant into the offset, as in ``(T - 3)//2``: the formula then gives no work for too short a row."""
        weights = {len(term.factors): weight for weight, term in formula.terms}
        top = max(weights, default=0)
        if top == 0 or top - 1 not in weights or (top == 2 and len(formula.terms) < 2):
            return formula
        guess = weights[top - 1] / (top * weights[top])
        for sequence in sorted({factor.sequence for factor in formula.factors}):
            offset, stride = strides[sequence]
            shifts = [int(guess)] if guess.denominator == 1 else []
            for shift in dict.fromkeys([*shifts, *(range(-3, 4) if stride > 1 or 0 in weights else ())]):
                moved = (*strides[:sequence], (offset + shift * stride, stride), *strides[sequence + 1 :])
                simpler = self._solve(basis(moved), data)
                if simpler is not None and len(simpler.terms) < len(formula.terms):
                    formula = simpler
        return formula

    def _find_strides(self, quantity: Quantity) -> None:
        """Two neighbouring lengths at which the quantity jumps give a stride and its phase."""
        for sequence, known in enumerate(self._strides):
            jumps = list(self._jumps(quantity, sequence))
            if len(jumps) == 2:
                stride = jumps[1] - jumps[0]
                if (found := (-jumps[0] % stride, stride)) not in known and len(known) < 2 * _MOST_STRIDES:
                    known.append(found)

    def _jumps(self, quantity: Quantity, sequence: int) -> Iterator[int]:
        prober = self._prober

        def value(length: int) -> int | None:
            least = prober.setup.shortest
            seen = prober.if_allowed(prober.alone((*least[:sequence], length, *least[sequence + 1 :])))
            return None if seen is None else quantity(seen)

        low, most = prober.setup.shortest[sequence] + 1, prober.widest[sequence]
        for _ in range(2):
            level, high = value(low), low + 1
            while high <= most and value(high) == level:
                low, high = high, high + 2 * (high - low)
            if level is None or high > most + 2 * (high - low) or value(high) in (None, level):
                return
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if value(middle) == level else (low, middle)
            yield high
            low = high


def _solve(terms: list[Term], data: list[tuple[ProbeCounts, int]]) -> Formula | None:
    """The solution that uses the earliest terms, if there is one and the probes are enough to doubt it."""
    if data and not any(value for _, value in data):
        return Formula()
    rows = [[*(ZZ(seen.sum(term)) for term in terms), ZZ(value)] for seen, value in data]
    if not rows:
        return None
    reduced, denominator, pivots = DomainMatrix(rows, (len(rows), len(terms) + 1), ZZ).rref_den()
    if len(terms) in pivots or len(rows) - len(pivots) < SPARE_PROBES:
        return None
    weights = [Fraction(int(row[-1]), int(denominator)) for row in reduced.to_list()]
    return Formula(tuple((weight, terms[pivot]) for weight, pivot in zip(weights, pivots, strict=False) if weight))
