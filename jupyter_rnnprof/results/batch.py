"""The padded batches that a run was seen to use."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Batch:
    """The first sequence of one batch whose lengths are known."""

    lengths: tuple[int, ...]
    width: int  # The padded width; the longest row if the batch arrived packed.
    step: int = 0  # Its index in ``Result.steps``.
    side: Side = "right"  # Where the padding is.

    @property
    def real_positions(self) -> int:
        return sum(self.lengths)

    @property
    def padded_positions(self) -> int:
        """All of the batch's positions, real and padding."""
        return len(self.lengths) * self.width


@dataclass(frozen=True, slots=True)
class Evidence:
    """How the lengths of some calls of one model were found."""

    model: str
    source: str | None  # A phrase such as "the mask `attention_mask`"; None when nothing revealed them.
    calls: int
