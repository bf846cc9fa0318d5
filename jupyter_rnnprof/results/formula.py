"""A layer's cost as a function of a batch's shape, and the batches to evaluate it on.

The symbols are B (rows), T (padded width), M (the longest row), L (the rows' lengths), N (their sum) and Q (the sum
of their squares). A model's second sequence has T2, M2, L2, N2 and Q2.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = Literal["T", "M", "L"]


@dataclass(frozen=True, slots=True, order=True)
class Factor:
    """``(size + offset) // stride`` and at least 0: one size of one sequence, after any strides and kernels."""

    size: Size
    sequence: int = 0
    offset: int = 0
    stride: int = 1

    def of(self, sizes: Any) -> Any:
        return np.maximum((sizes + self.offset) // self.stride, 0)

    def __str__(self) -> str:
        text = _symbol("n" if self.size == "L" else self.size, self.sequence)
        if self.offset:
            text = f"({text} {'+' if self.offset > 0 else '-'} {abs(self.offset)})"
        return text if self.stride == 1 else f"({text}//{self.stride})"


@dataclass(frozen=True, slots=True)
class Term:
    """A product of factors, taken once a batch (``rows`` 0), once a row (1) or once a pair of rows (2)."""

    rows: int
    factors: tuple[Factor, ...] = ()

    def __str__(self) -> str:
        own = tuple(factor for factor in self.factors if factor.size == "L")
        shared = _powers(tuple(factor for factor in self.factors if factor.size != "L"))
        if not own:
            return "*".join([*([], ["B"], ["B**2"])[self.rows], *shared])
        if len(own) <= 2 and set(own) == {Factor("L", own[0].sequence)}:
            return "*".join([_symbol("NQ"[len(own) - 1], own[0].sequence), *shared])
        sequences = sorted({factor.sequence for factor in own})
        names, lists = (", ".join(_symbol(letter, sequence) for sequence in sequences) for letter in "nL")
        source = f"zip({lists})" if len(sequences) > 1 else lists
        return "*".join([f"sum({'*'.join(_powers(own))} for {names} in {source})", *shared])


def _symbol(letter: str, sequence: int) -> str:
    return f"{letter}{sequence + 1}" if sequence else letter


def _powers(factors: tuple[Factor, ...]) -> list[str]:
    return [f"{factor}**{power}" if power > 1 else str(factor) for factor, power in Counter(factors).items()]


@dataclass(frozen=True, eq=False)
class Shapes:
    """Many batches, as a table of batch shapes and a table of rows, each with how often its entries occur.

    Integer counts give exact sums. Fractional ones, such as an expectation over shuffles, give floats.
    """

    rows: Array  # (shapes,)
    widths: Array  # (shapes, sequences)
    longest: Array  # (shapes, sequences)
    counts: Array  # (shapes,)
    lengths: Array  # (distinct rows, sequences)
    weights: Array  # (distinct rows,)
    owners: Array | None = None  # The shape that each row belongs to; only terms that mix L with T or M need it.
    _sums: dict[Term, int | float] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, batches: Sequence[tuple[Sequence[int], Sequence[Sequence[int]]]]) -> "Shapes":
        """From one or more batches, each a padded width for every sequence and the rows' lengths in every sequence."""
        rows = np.array([len(lengths[0]) for _, lengths in batches])
        lengths = np.concatenate([np.array(lengths, dtype=np.int64).T for _, lengths in batches])
        longest = np.maximum.reduceat(lengths, np.cumsum(rows) - rows)
        widths = np.array([widths for widths, _ in batches], dtype=np.int64)
        owners = np.repeat(np.arange(len(rows)), rows)
        return cls(rows, widths, longest, np.ones_like(rows), lengths, np.ones_like(owners), owners)

    def alone(self) -> "Shapes":
        """Every row that has any positions as a batch of its own: a formula's total on these is the useful work."""
        real = self.lengths.any(axis=1)
        lengths, weights = self.lengths[real], self.weights[real]
        return Shapes(
            np.ones(len(lengths), np.int64), lengths, lengths, weights, lengths, weights, np.arange(real.sum())
        )

    def filled(self) -> "Shapes":
        """The same batches with every row as long as the padded width: what a packed layer would cost dense."""
        owners = np.arange(len(self.rows))
        return replace(self, longest=self.widths, lengths=self.widths, weights=self.counts * self.rows, owners=owners)

    def sum(self, term: Term) -> int | float:
        """The term's total over all batches. LookupError if that takes a sequence or owners that the tables lack."""
        if term not in self._sums:
            by_row = any(factor.size == "L" for factor in term.factors)
            columns = [self.weights] if by_row else [self.counts, self.rows**term.rows]
            for factor in term.factors:
                sizes = {"T": self.widths, "M": self.longest, "L": self.lengths}[factor.size][:, factor.sequence]
                if by_row and factor.size != "L":
                    if self.owners is None:
                        raise LookupError(f"{term} needs to know which batch each row is in")
                    sizes = sizes[self.owners]
                columns.append(factor.of(sizes))
            self._sums[term] = _sum_of_products(columns)
        return self._sums[term]


def _sum_of_products(columns: list[Array]) -> int | float:
    rough = float(np.prod(columns, axis=0, dtype=np.float64).sum())
    if columns[0].dtype.kind == "f":
        return rough
    return int(np.prod(np.array(columns, dtype=np.int64 if rough < 2**62 else object), axis=0).sum())


@dataclass(frozen=True, slots=True)
class Formula:
    """A sum of terms with exact coefficients. As a string it is a Python expression for one batch."""

    terms: tuple[tuple[Fraction, Term], ...] = ()

    def total(self, shapes: Shapes) -> int:
        """The sum over the batches, to the nearest whole number."""
        return round(sum((weight * shapes.sum(term) for weight, term in self.terms), Fraction(0)))

    @property
    def factors(self) -> set[Factor]:
        return {factor for _, term in self.terms for factor in term.factors}

    def __add__(self, other: "Formula") -> "Formula":
        merged: dict[Term, Fraction] = {}
        for weight, term in self.terms + other.terms:
            merged[term] = merged.get(term, 0) + weight
        return Formula(tuple((weight, term) for term, weight in merged.items() if weight))

    def scaled(self, times: Fraction) -> "Formula":
        return Formula(tuple((weight * times, term) for weight, term in self.terms if times))

    def __str__(self) -> str:
        text = ""
        for weight, term in sorted(self.terms, key=lambda pair: pair[0] < 0):
            symbols = str(term)
            parts = [] if abs(weight) == 1 and symbols else [str(abs(weight))]
            text += (" - " if weight < 0 else " + ") + "*".join(filter(None, [*parts, symbols]))
        return text.removeprefix(" + ").strip() or "0"
