"""Padding that changes a model's results, and what the check for it covered."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal

from .batch import Side
from .variant import Variant


class Cause(StrEnum):
    """How the padding gets in. The values are stored in profiles."""

    LAST_COLUMN = auto()
    FIRST_COLUMN = auto()  # Of rows that are padded on the left.
    FINAL_STATE = auto()
    LOOP = auto()  # One of the model's own, which runs over padded positions.
    REVERSE_DIRECTION = auto()
    MEAN = auto()  # Or a sum.
    MAX = auto()
    SOFTMAX = auto()
    BATCH_NORM = auto()
    GROUP_NORM = auto()
    INSTANCE_NORM = auto()
    CONVOLUTION = auto()
    MISSING_MASK = auto()
    INVERTED_MASK = auto()
    LEFT_POSITIONS = auto()
    LEFT_PACKED = auto()
    LEFT_RECURRENT = auto()
    RIGHT_PROMPTS = auto()
    BATCH_FIRST = auto()
    LOSS = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class RowChange:
    """The row that was checked, in the positions of the results that were compared, which a stride makes fewer."""

    length: int
    width: int
    side: Side
    # For each real position in order, its largest change relative to the largest value. Empty for a pooled result.
    changes: tuple[float, ...] = ()
    at_layer: bool = False  # They are those of the leaking layer's output, since the model's own is pooled.


@dataclass(frozen=True, slots=True)
class Leak:
    """``kind`` is "output" if a row's real results change with its padding, and "loss" if padding reaches the loss."""

    kind: Literal["output", "loss"]
    layer: str | None  # Where the padding first gets in. None for a loss.
    difference: float  # The largest change, relative to the largest value. For a loss in the cell, its ``share``.
    sentence: str  # The place, the size, the cause and the fix.
    code: str = field(default="", repr=False)  # The fix, if the cause is a known one.
    cause: Cause = field(default=Cause.OTHER, repr=False)
    model: str = field(default="", repr=False)
    place: str | None = field(default=None, repr=False)  # As "model.py:12", if the line is the user's own.
    share: float | None = field(default=None, repr=False)  # Of a loss's terms, those at padded positions.
    row: RowChange | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class VariantEffect:
    """What the whole model's real results would do if its recurrent layers ran dense, or packed."""

    variant: Variant  # The stock one that the cell did not run.
    difference: float  # Relative to the largest value; 0.0 if only rounding differs.
    mends: bool = False  # They change because a leak is gone.


@dataclass(frozen=True, slots=True)
class LeakCheck:
    """Models are listed by name. One can be both checked and unchecked, if only some of its calls were covered."""

    leaks: tuple[Leak, ...] = ()  # Those of outputs first.
    checked: tuple[str, ...] = ()
    unchecked: dict[str, str] = field(default_factory=dict)  # Each reason completes "It was not checked, because".
    tolerance: float = 0.0  # A smaller change, relative to the largest value, was taken for rounding.
    reruns: int = 0
    loss_checked: bool = False  # A loss in the cell, outside the models, was followed.
    effect: VariantEffect | None = None  # None if it is unknown.

    @property
    def found(self) -> tuple[Leak, ...] | None:
        """The leaks; () only if every model was checked and is clean."""
        return self.leaks if self.leaks or (self.checked and not self.unchecked) else None
