"""The lengths that the user passed, batch by batch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...rerun.axes import Rows, SequenceAxis
from ...support import torch_internals
from ..options import as_batches
from .claims import GIVEN


class GivenLengths:
    """It reports lengths that cannot be read or that fit no batch, and never raises."""

    def __init__(self, lengths: object, report: Callable[[str], None]) -> None:
        self._lengths, self._report = lengths, report
        self._offered: Rows | None = None
        self._used = False

    def __bool__(self) -> bool:
        return self._lengths is not None

    def at(self, step: int) -> Rows | None:
        batches: Any = self._lengths
        if callable(batches):
            try:
                value = batches()
                batches = None if value is None else as_batches(value)
            except Exception as error:
                self._report(f"The lengths given could not be read: {error}")
                return None
        if not isinstance(batches, tuple):
            return None
        if len(batches) > 1 and step >= len(batches):
            self._report(f"Lengths were given for {len(batches)} batches, and the run had more.")
            return None
        rows: Rows = batches[step if len(batches) > 1 else 0]
        self._offered = rows
        return rows

    def note_use(self, axes: list[SequenceAxis]) -> None:
        self._used |= any(axis.source == GIVEN or axis.lengths == self._offered for axis in axes)

    def axis_in(self, tensor: Tensor, step: int) -> SequenceAxis | None:
        """For an operator outside any module: the batch that its operand is, or is one position of."""
        lengths = self.at(step)
        for whole in (tensor, torch_internals.base_of(tensor)):
            if lengths and not whole.is_nested and whole.dim() >= 3:
                for rows, width in (whole.shape[:2], whole.shape[1::-1]):
                    if rows == len(lengths) and width >= max(lengths):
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
