"""The lengths that the user passed, batch by batch."""

from collections.abc import Callable, Sequence
from typing import Any

from ...rerun.axes import Rows, SequenceAxis
from ...support.errors import InputError
from ...support.guards import UserCodeError, user_code
from .claims import GIVEN


class GivenLengths:
    """It reports lengths that cannot be read or that fit no batch, and never raises."""

    def __init__(self, lengths: Any, report: Callable[[str], None]) -> None:
        self._lengths, self._report = lengths, report
        self.listed: tuple[Rows, ...] = ()  # Set once they have been found to be those of several batches.
        self._offered: Rows | None = None
        self._used = False

    def __bool__(self) -> bool:
        return self._lengths is not None

    def at(self, place: int) -> Rows | None:
        """``place`` is the entry to take from a list of several batches."""
        batches = self._lengths
        if callable(batches):
            try:
                with user_code():
                    value = batches()
                    batches = None if value is None else as_batches(value)
            except UserCodeError as error:
                cause = error.__cause__ if isinstance(error.__cause__, InputError) else error
                self._report(f"The lengths given could not be read: {cause}")
                return None
        if batches is None:
            return None
        if len(batches) > 1:
            self.listed, batches = batches, batches[place : place + 1]
        rows: Rows | None = batches[0] if batches else None
        self._offered = rows or self._offered
        return rows

    def note_use(self, axes: list[SequenceAxis]) -> None:
        self._used |= any(axis.source == GIVEN or axis.lengths == self._offered for axis in axes)

    def axis_in(self, shapes: Sequence[tuple[int, ...]], place: int) -> SequenceAxis | None:
        """For an operator outside any module: the batch, in the first of these shapes that the lengths fit."""
        lengths = self.at(place)
        for rows, width in (pair for shape in shapes if len(shape) >= 3 for pair in (shape[:2], shape[1::-1])):
            if lengths and rows == len(lengths) and width >= max(lengths):
                self._used = True
                return SequenceAxis(rows, width, lengths, GIVEN)
        return None

    def finish(self) -> None:
        if self._offered is not None and not self._used:
            rows, longest = len(self._offered), max(self._offered)
            self._report(
                f"The lengths given ({rows} rows, the longest {longest}) fit none of the batches, and were not used. "
                "Pass one length for each row of a batch, or one such list for each batch."
            )


def as_batches(lengths: Any) -> tuple[Rows, ...]:
    """One batch's lengths or several batches', as the latter."""
    items = _items(lengths)
    if isinstance(_plain(items[0]), list | tuple | range):
        return tuple(_rows(_items(batch)) for batch in items)
    return (_rows(items),)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: Any) -> list[Any]:
    items = _plain(value)
    if not isinstance(items, list | tuple | range) or not items:
        raise InputError(
            f"lengths holds {value!r:.40} where a batch's lengths belong. Pass one whole number for each row, "
            "or one such list for each batch."
        )
    return list(items)


def _rows(items: list[Any]) -> Rows:
    values = [_plain(item) for item in items]
    for value in values:
        whole = type(value) is int or (isinstance(value, float) and value.is_integer())
        if not whole or value < 0:
            raise InputError(f"lengths holds {value!r:.40}, which is not a length. Pass whole numbers, 0 or more.")
    return tuple(int(value) for value in values)
