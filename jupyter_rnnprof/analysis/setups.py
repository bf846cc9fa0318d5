"""How a model must be called, if it is to take a batch of another shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..rerun.axes import Roles, SequenceAxis
from ..rerun.muting import Muted
from ..rerun.synthesis import BatchShape


@dataclass(frozen=True)
class ProbeSetup:
    """A way of calling a model that it accepts."""

    layout: Roles
    rows: int | None  # Set if it accepts only this many.
    tight: bool  # It fails unless some row fills the width, as when it masks an unpacked output.
    shortest: tuple[int, ...]  # Lengths at which it runs, for each sequence.
    one_wide: bool = False  # Its first sequence must stay one position wide, like that of a decoder in a loop.
    pinned: tuple[int, ...] = ()  # The sequences that it refuses to take narrower than they were in the sample.
    refusal: str = ""  # What it raised then.
    muted: Muted = ()
    hollow: bool = False  # Probes skip the arithmetic of its products.

    def shape(
        self, axes: tuple[SequenceAxis, ...], widths: Sequence[int], lengths: Sequence[Sequence[int]]
    ) -> BatchShape:
        """The nearest shape that the call's sequences can take."""
        final_widths, final_lengths = [], []
        for sequence, (axis, width, rows) in enumerate(zip(axes, widths, lengths, strict=True)):
            if self.one_wide and not sequence:
                width, rows = 1, (1,) * len(rows)
            elif sequence in self.pinned:
                width, rows = axis.width, [min(length, axis.width) for length in rows]
                rows[0] = width if axis.packed or self.tight else rows[0]
            final_lengths.append(tuple(rows) if axis.lengths else (width,) * len(rows))
            final_widths.append(max(final_lengths[-1]) if axis.packed or self.tight else width)
        return BatchShape(tuple(final_widths), tuple(final_lengths))

    def first_shape(self, axes: tuple[SequenceAxis, ...]) -> BatchShape:
        """A small batch with padding, in which no two sizes are equal."""
        rows = self.rows or (2 if axes[0].rows == 3 else 3)
        longest = [least + 1 + (least + 1 in (rows, rows - 1)) * 2 for least in self.shortest]
        for index in range(1, len(longest)):  # With equal widths, a mask made for the wrong sequence would fit.
            while longest[index] in longest[:index]:
                longest[index] += 1
        lengths = [[most, *[least] * (rows - 1)] for most, least in zip(longest, self.shortest, strict=True)]
        return self.shape(axes, [most + 1 for most in longest], lengths)
