"""The padded batches that a run was seen to use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from .cost import Cost

Side = Literal["left", "right"]
Unit = Literal["tokens", "frames", "audio samples", "positions"]  # What users call a row's positions.


def common_unit(units: Iterable[Unit]) -> Unit:
    """The one that all are, and otherwise the word that covers any."""
    distinct = set(units)
    return distinct.pop() if len(distinct) == 1 else "positions"


@dataclass(frozen=True, slots=True)
class Batch:
    """One batch whose lengths are known. They are those of its first sequence."""

    lengths: tuple[int, ...]
    width: int  # The padded width; the longest row if the batch arrived packed.
    step: int = 0  # Its index in ``Result.steps``.
    side: Side = "right"  # Where the padding is.
    other_lengths: tuple[tuple[int, ...], ...] = ()  # The same rows in each of the model's further sequences.
    other_widths: tuple[int, ...] = ()

    @property
    def real_positions(self) -> int:
        return sum(self.lengths)

    @property
    def padded_positions(self) -> int:
        """All of the batch's positions, real and padding."""
        return len(self.lengths) * self.width

    @property
    def sequences(self) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        """The width and the lengths of each."""
        return (self.width, *self.other_widths), (self.lengths, *self.other_lengths)


@dataclass(frozen=True, slots=True)
class SequencePadding:
    """One of the sequences that the models were given, over the calls that revealed its lengths."""

    name: str  # The argument that held it.
    real_positions: int
    padded_positions: int  # Real and padding. It is 0 if no call revealed them.

    @property
    def padding_share(self) -> float | None:
        return 1 - self.real_positions / self.padded_positions if self.padded_positions else None


def summed(sequences: Iterable[SequencePadding]) -> tuple[SequencePadding, ...]:
    """One for each name."""
    totals: dict[str, tuple[int, int]] = {}
    for each in sequences:
        real, padded = totals.get(each.name, (0, 0))
        totals[each.name] = real + each.real_positions, padded + each.padded_positions
    return tuple(SequencePadding(name, *counts) for name, counts in totals.items())


def share_of(sequences: Sequence[SequencePadding], work: Cost) -> float | None:
    """The padding of all together. It is unknown if one's is, unless ``work`` is known to do without that one."""
    padded = sum(each.padded_positions for each in sequences)
    if not padded or (work.useful_macs is None and not all(each.padded_positions for each in sequences)):
        return None
    return 1 - sum(each.real_positions for each in sequences) / padded


@dataclass(frozen=True, slots=True)
class Evidence:
    """How the lengths of some calls of one model were found."""

    model: str
    source: str | None  # A phrase such as 'the mask "attention_mask"'; None when nothing revealed them.
    calls: int
