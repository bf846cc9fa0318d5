"""Finds a way of calling a model at other shapes that it accepts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..rerun.axes import Roles, SequenceAxis
from ..rerun.errors import CannotRerun
from ..rerun.muting import Muted, refusing_method
from ..rerun.runner import ModelRunner
from ..rerun.synthesis import BatchShape
from ..support.guards import UserCodeError

_MOST_MUTED = 4
_MOST_TRIES = 200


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


class SetupSearch:
    """``rows_seen`` probes the model, and gives the numbers of rows that its layers saw, or raises its error."""

    def __init__(
        self,
        runner: ModelRunner,
        rows_seen: Callable[[ProbeSetup, BatchShape], Collection[int]],
        least: tuple[int, ...],
        widest: tuple[int, ...],
    ) -> None:
        self._runner, self._rows_seen, self._least, self._widest = runner, rows_seen, least, widest
        self._axes, self._layouts = runner.sample.axes, runner.sample.layouts
        self._problem, self._tries = "no probe was made", 0

    def find(self, hollow: bool) -> ProbeSetup:
        """The freest. Most models take the first that is tried; the others are first run on their own batch."""
        free = ProbeSetup(self._layouts[0], None, False, self._least, hollow=hollow)
        if found := self._first_accepted(self._setups(free, usual=True)):
            return found
        if (own := self._for_own_batch(free)) is not None:
            free = replace(free, muted=own.muted)
            if own.muted and (found := self._first_accepted(self._setups(free, usual=True))):
                return found
            free = replace(free, pinned=self._pinned(free), refusal=self._problem)
        if found := self._first_accepted(self._setups(free)):
            return found
        raise CannotRerun(f"it fails at other lengths ({self._problem})")

    def _try(self, setup: ProbeSetup, shape: BatchShape) -> Collection[int] | UserCodeError:
        self._tries += 1
        try:
            return self._rows_seen(setup, shape)
        except CannotRerun:
            raise
        except UserCodeError as error:
            self._problem = str(error)
            return error

    def _first_accepted(self, groups: Iterable[list[ProbeSetup]]) -> ProbeSetup | None:
        for setups in groups:
            runs = []
            for setup in setups if self._tries < _MOST_TRIES else ():
                rows = self._try(setup, shape := setup.first_shape(self._axes))
                if isinstance(rows, UserCodeError):
                    continue
                # With as many rows as positions, the wrong axes run too, but the layers then see other rows.
                if not rows or shape.rows in rows:
                    return setup
                runs.append(setup)
            if runs:
                return runs[0]
        return None

    def _for_own_batch(self, setup: ProbeSetup) -> ProbeSetup | None:
        """The model once took this batch, so what refuses it now is something around the model that has changed."""
        for _ in range(1 + _MOST_MUTED):
            outcome = self._try(setup, BatchShape.of(self._axes))
            if not isinstance(outcome, UserCodeError):
                return setup
            if (method := refusing_method(self._runner.model, outcome)) is None:
                return None
            setup = replace(setup, muted=(*setup.muted, method))
        return None

    def _pinned(self, setup: ProbeSetup) -> tuple[int, ...]:
        wide = [sequence for sequence, axis in enumerate(self._axes) if axis.width > 2]
        pinned = tuple(sequence for sequence in wide if not self._takes_narrower(setup, (sequence,)))
        # Two sequences may only have to be as wide as each other.
        return () if len(pinned) > 1 and self._takes_narrower(setup, pinned) else pinned

    def _takes_narrower(self, setup: ProbeSetup, sequences: tuple[int, ...]) -> bool:
        own = BatchShape.of(self._axes)
        for narrower in ([width // 2 for width in own.widths], [width - 1 for width in own.widths]):
            widths = tuple(narrower[index] if index in sequences else width for index, width in enumerate(own.widths))
            lengths = tuple(tuple(min(n, width) for n in rows) for width, rows in zip(widths, own.lengths, strict=True))
            for layout in self._layouts:
                if not isinstance(self._try(replace(setup, layout=layout), BatchShape(widths, lengths)), UserCodeError):
                    return True
        return False

    def _setups(self, base: ProbeSetup, usual: bool = False) -> Iterator[list[ProbeSetup]]:
        """The freest first, in groups that differ only in layout."""
        axes, layouts, most = self._axes, self._layouts, 1 if usual else None
        batched = any(role.batch is not None or role.holds == "packed data" for role in layouts[0])
        may_be_tight = any(axis.lengths and max(axis.lengths) == axis.width for axis in axes)
        for rows in (None, axes[0].rows)[not batched :][:most]:
            for shortest in list(self._ladder())[:most]:
                for tight in (False, True)[: 1 + may_be_tight]:
                    for one_wide in (False, True)[: 1 + (self._widest[0] == 1)]:
                        setup = replace(base, rows=rows, tight=tight, shortest=shortest, one_wide=one_wide)
                        yield [replace(setup, layout=layout) for layout in layouts]

    def _ladder(self) -> Iterator[tuple[int, ...]]:
        """Kernels and strides set a least length."""
        times, pairs = 1, list(zip(self._least, self._widest, strict=True))
        while True:
            yield tuple(max(1, min(times * least, width // 2)) for least, width in pairs)
            if all(2 * times * least >= width for least, width in pairs):
                break
            times *= 3
        yield tuple(max(1, width - 3) for width in self._widest)
