"""A call's sequences, and how its arguments follow them: what it takes to make the call at other lengths."""

from dataclasses import dataclass
from typing import Any, Literal

from ..results.batch import Side

Rows = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class SequenceAxis:
    """One of a call's sequences."""

    rows: int
    width: int
    lengths: Rows | None = None
    source: str | None = None
    side: Side = "right"
    packed: bool = False  # It arrived as a PackedSequence.
    from_tail: bool = False
    computed: bool = False  # As a tensor's origin: the tensor came out of a layer.


@dataclass(frozen=True, slots=True)
class ArgumentRole:
    """How one leaf follows the batch: which axis has the rows, and which axes have which sequence's positions."""

    batch: int | None = None
    times: tuple[tuple[int, int], ...] = ()  # Pairs of axis and sequence.
    holds: Literal["data", "lengths", "fractions", "packed data", "width", "rows"] = "data"  # Of ``sequence``.
    sequence: int = 0
    fill: Any = None


Roles = tuple[ArgumentRole, ...]
