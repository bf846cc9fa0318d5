"""``Lengths``, a data set's sequence lengths as a histogram. ``sources.as_lengths`` makes one from users' data."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..support.arrays import Ints
from ..support.errors import InputError

MAX_LENGTH = 2**31 - 1
MAX_ROWS = 10**12
MAX_EXPANDED_ROWS = 200_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Lengths:
    """How many rows have each length. Two are equal when their histograms are, whatever their names and row order.

    Make one with ``from_rows`` or ``from_histogram``. ``values`` ascend, and every one of ``counts`` is positive.
    """

    values: Ints
    counts: Ints
    name: str = ""
    column: str = ""  # Which column of a file or table was read, in words.
    _rows: NDArray[np.int32] | None = None

    @classmethod
    def from_rows(cls, rows: ArrayLike, name: str = "", column: str = "") -> Self:
        """From one length for each row. The order is remembered, so that a sampler can index the rows."""
        checked = whole_numbers(rows, name or "lengths").astype(np.int32)
        if not checked.size:
            raise InputError(f"{name or 'lengths'} holds no lengths. Give at least one.")
        if checked.max() <= checked.size:
            tally = np.bincount(checked)
            values = np.flatnonzero(tally)
            counts = tally[values]
        else:
            values, counts = np.unique(checked, return_counts=True)
        checked.setflags(write=False)
        return cls(_frozen(values), _frozen(counts), name, column, checked)

    @classmethod
    def from_histogram(cls, values: ArrayLike, counts: ArrayLike, name: str = "", column: str = "") -> Self:
        """From lengths, in any order and perhaps repeated, and the number of rows that have each."""
        label = name or "lengths"
        lengths, tallies = whole_numbers(values, label), whole_numbers(counts, label, "count", MAX_ROWS)
        if lengths.size != tallies.size:
            raise InputError(f"{label} has {lengths.size} lengths but {tallies.size} counts. Give one count for each.")
        if tallies.sum(dtype=np.float64) > MAX_ROWS:
            raise InputError(f"{label} counts more than the limit of {MAX_ROWS:,} rows. Scale the counts down.")
        if not tallies.any():
            raise InputError(f"{label} holds no lengths. Give at least one with a count above zero.")
        distinct, slots = np.unique(lengths[tallies > 0], return_inverse=True)
        return cls(_frozen(distinct), _frozen(np.bincount(slots, weights=tallies[tallies > 0])), name, column)

    @cached_property
    def count(self) -> int:
        """Rows, those of length zero included."""
        return int(self.counts.sum())

    @cached_property
    def total(self) -> int:
        """Real positions in all rows."""
        return exact_dot(self.values, self.counts)

    @property
    def longest(self) -> int:
        return int(self.values[-1])

    @property
    def shortest(self) -> int:
        return int(self.values[0])

    @property
    def zeros(self) -> int:
        """Rows of length zero, which ``pack_padded_sequence`` refuses."""
        return int(self.counts[0]) if self.shortest == 0 else 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def std(self) -> float:
        return float(np.sqrt(np.average((self.values - self.mean) ** 2, weights=self.counts)))

    @property
    def has_row_order(self) -> bool:
        """Whether ``rows()`` is in the order of the data set. A histogram has lost that order."""
        return self._rows is not None

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence on the column that was read, if one was, to stand beside any figure made from these lengths."""
        return (f"The lengths are from {self.name}, {self.column}.",) if self.column else ()

    def quantile(self, share: float) -> int:
        """The least length that at least this share of the rows fit in."""
        if not 0 <= share <= 1:
            raise InputError(f"{share!r} is not a share. Give a number from 0 to 1.")
        return int(self.values[np.searchsorted(np.cumsum(self.counts), share * self.count)])

    def rows(self) -> Ints:
        """One length for each row: in the data set's order if that is known, else ascending."""
        if self._rows is not None:
            return self._rows.astype(np.int64)
        if self.count > MAX_EXPANDED_ROWS:
            raise InputError(f"{self.count:,} rows are too many to list (limit {MAX_EXPANDED_ROWS:,}). Use sample().")
        return np.repeat(self.values, self.counts)

    def sample(self, size: int, seed: int = 0) -> Ints:
        """Lengths of ``size`` rows in random order, drawn without replacement unless there are too few."""
        drawn = np.random.default_rng(seed).choice(self.count, whole_number(size, "size", 0), replace=size > self.count)
        return self.at_ranks(drawn)

    def at_ranks(self, ranks: Ints) -> Ints:
        """The lengths at these places, counted from 0, among the rows in ascending order."""
        return self.values[np.searchsorted(np.cumsum(self.counts), ranks, side="right")]

    def truncated(self, max_length: int | None) -> "Lengths":
        """The same rows, with the longer ones cut to ``max_length``."""
        if max_length is None or whole_number(max_length, "max_length") >= self.longest:
            return self
        return Lengths.from_histogram(np.minimum(self.values, int(max_length)), self.counts, self.name, self.column)

    def scaled(self, count: int) -> "Lengths":
        """The same shape with ``count`` rows, taken at evenly spaced quantiles."""
        edges = np.rint(np.cumsum(self.counts) * (whole_number(count, "count") / self.count))
        return Lengths.from_histogram(self.values, np.diff(edges, prepend=0), self.name, self.column)

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.blake2b(self.values.tobytes() + self.counts.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Lengths) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        zeros = f", {self.zeros:,} of length zero" if self.zeros else ""
        name = f" {self.name!r}" if self.name else ""
        name += f", {self.column}" if self.column else ""
        return f"<Lengths{name}: {self.count:,} rows{zeros}, {self.total:,} positions, longest {self.longest:,}>"


def whole_number(value: Any, name: str, least: int = 1, most: int = 2**62) -> int:
    """An option's value as an int, or an error that names the option."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1 != 0 or value < least:
        raise InputError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    if not value <= most:
        raise InputError(f"{name} is {value!r}. Give at most {most:,}.")
    return int(value if isinstance(value, Integral) else float(value))


def fault_of(number: float, limit: int = MAX_LENGTH) -> str | None:
    """Why a number is no length or count, or None if it is one."""
    if number != number:
        return "missing"
    if number < 0:
        return "negative"
    if number > limit:
        return f"over the limit of {limit:,}"
    return "fractional" if number % 1 else None


def whole_numbers(data: ArrayLike, label: str, noun: str = "length", limit: int = MAX_LENGTH) -> NDArray[Any]:
    """``data`` as a flat integer array, or an error that names the first item which is no ``noun``."""
    array = np.asarray(data)
    if array.ndim == 2 and 1 in array.shape:
        array = array.reshape(-1)
    if array.ndim != 1:
        raise InputError(f"{label} has shape {array.shape}. Give a flat list with one {noun} for each row.")
    if array.dtype.kind not in "iuf":
        for index, item in enumerate(array):
            if isinstance(item, bool) or not isinstance(item, Real) or array.dtype.kind != "O":
                raise InputError(f"{label}, item {index}: {str(item)[:40]!r} is not a {noun}. Give whole numbers.")
        array = np.clip(array, -1e300, 1e300).astype(np.float64)
    if array.dtype.kind == "f":
        array = array.astype(np.float64, copy=False)
    good = (array >= 0) & (array <= limit)
    if array.dtype.kind == "f":
        good &= array == np.floor(array)
    if not good.all():
        index = int(good.argmin())
        fault = fault_of(float(array[index]), limit)
        way_out = "Correct it or remove it."
        if fault == "fractional" and noun == "length":
            way_out = "If these are seconds, multiply them by the positions in a second, and round."
        raise InputError(f"{label}, item {index}: the {noun} {array[index]} is {fault}. {way_out}")
    return array.astype(np.int64) if array.dtype.kind == "f" or array.dtype == np.uint64 else array


def exact_dot(left: Ints, right: Ints) -> int:
    """The dot product of two arrays with nothing negative, as a Python int that cannot overflow."""
    if float(left.max(initial=0)) * right.sum(dtype=np.float64) < 2**62:
        return int(left @ right)
    return sum(a * b for a, b in zip(left.tolist(), right.tolist(), strict=True))


def _frozen(array: NDArray[Any]) -> Ints:
    copy = array.astype(np.int64)
    copy.setflags(write=False)
    return copy
