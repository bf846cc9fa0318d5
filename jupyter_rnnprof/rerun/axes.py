"""A call's sequences, and how its arguments follow them: what it takes to make the call at other lengths."""

from dataclasses import dataclass, field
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
    # Its tensor came out of a layer, so its positions were counted where that layer's input was read.
    computed: bool = field(default=False, compare=False)
    name: str = field(default="", compare=False)  # The argument that it was read on.
    documents: Rows | None = None  # If the rows hold several each: the lengths of all, which add up to the rows'.
    inner: "SequenceAxis | None" = None  # A sequence at each position, such as a word's letters: rows * width rows.
    jagged: bool = False  # The rows lie end to end with no padding. ``width`` is the longest.
    own: "SequenceAxis | None" = field(
        default=None, compare=False
    )  # If lengths were given: what the call itself showed.
    # Where nothing showed the lengths: why, and the ids at the rows' ends, for a pad id that is found later.
    doubt: str = field(default="", compare=False)
    edges: frozenset[int] | None = field(default=None, compare=False)


def is_padded(axis: SequenceAxis) -> bool:
    """Whether some row has both real positions and padding."""
    return not axis.jagged and any(0 < length < axis.width for length in axis.lengths or ())


@dataclass(frozen=True, slots=True)
class ArgumentRole:
    """How one leaf follows the batch: which axis has the rows, and which axes have which sequence's positions."""

    batch: int | None = None
    times: tuple[tuple[int, int], ...] = ()  # Pairs of axis and sequence.
    holds: Literal["data", "lengths", "fractions", "packed data", "width", "rows"] = "data"  # Of ``sequence``.
    sequence: int = 0
    fill: Any = None


Roles = tuple[ArgumentRole, ...]
