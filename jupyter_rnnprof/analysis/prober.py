"""Chooses the shapes at which a model is probed, and finds out which of them it accepts."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from ..capture.naming.layers import LayerNames
from ..rerun.axes import Roles, SequenceAxis
from ..rerun.errors import CannotRerun
from ..rerun.runner import ModelRunner
from ..rerun.sample import Sample
from ..rerun.synthesis import BatchShape
from ..support.guards import UserCodeError
from .probe import ProbeCounts, observe

PROBE_SECONDS = 20.0  # For one model. What is not known by then stays unknown.
_SMALL_POSITIONS = 4096
_USUAL_PROBES = 4


@dataclass(frozen=True)
class ProbeSetup:
    """A way of calling a model that it accepts."""

    layout: Roles
    rows: int | None  # Set if it accepts only this many.
    tight: bool  # It fails unless some row fills the width, as when it masks an unpacked output.
    shortest: tuple[int, ...]  # Lengths at which it runs, for each sequence.
    one_wide: bool = False  # Its first sequence must stay one position wide, like that of a decoder in a loop.

    def shape(
        self, axes: tuple[SequenceAxis, ...], widths: Sequence[int], lengths: Sequence[Sequence[int]]
    ) -> BatchShape:
        """The nearest shape that the call's sequences can take."""
        final_widths: list[int] = []
        final_lengths = []
        for axis, width, rows in zip(axes, widths, lengths, strict=True):
            if self.one_wide and not final_widths:
                width, rows = 1, (1,) * len(rows)
            final_lengths.append(tuple(rows) if axis.lengths else (width,) * len(rows))
            final_widths.append(max(final_lengths[-1]) if axis.packed or self.tight else width)
        return BatchShape(tuple(final_widths), tuple(final_lengths))


class Prober:
    """Probes are few rows of a few positions each, since what they show is checked against the real calls anyway."""

    def __init__(
        self,
        sample: Sample,
        names: LayerNames,
        backward: bool,
        widest: tuple[int, ...],
        progress: Callable[[float], None],
    ) -> None:
        self._progress, self._made = progress, 0
        self.sample, self.widest = sample, widest
        self.runner = ModelRunner(sample)
        self.probes: list[ProbeCounts] = []
        self._names, self._backward = names, backward
        self._memory: dict[BatchShape, ProbeCounts | None] = {}
        self._may_be_opaque = True  # Otherwise no activation need be kept.
        self._random = random.Random(0)
        self._deadline = perf_counter() + PROBE_SECONDS
        self.setup = self._find_setup()

    @property
    def rows_alone(self) -> int:
        return self.setup.rows or 1

    def _find_setup(self) -> ProbeSetup:
        problem = "no probe was made"
        for setups in self._setups():
            runs = []
            for setup in setups:
                shape = self._first_shape(setup)
                try:
                    seen = self._observe(setup.layout, shape)
                except CannotRerun:
                    raise
                except UserCodeError as error:
                    problem = str(error)
                    continue
                # With as many rows as positions, the wrong axes run too, but the layers then see other rows.
                if not seen.clues.rows or shape.rows in seen.clues.rows:
                    return setup
                runs.append(setup)
            if runs:
                return runs[0]
        raise CannotRerun(f"it fails at other lengths ({problem})")

    def _setups(self) -> Iterator[list[ProbeSetup]]:
        """The freest first, in groups that differ only in layout."""
        axes, layouts = self.sample.axes, self.sample.layouts
        batched = any(role.batch is not None or role.holds == "packed data" for role in layouts[0])
        may_be_tight = any(axis.lengths and max(axis.lengths) == axis.width for axis in axes)
        for rows in (None, axes[0].rows)[not batched :]:
            for shortest in self._ladder():
                for tight in (False, True)[: 1 + may_be_tight]:
                    for one_wide in (False, True)[: 1 + (self.widest[0] == 1)]:
                        yield [ProbeSetup(layout, rows, tight, shortest, one_wide) for layout in layouts]

    def _ladder(self) -> Iterator[tuple[int, ...]]:
        """Kernels and strides set a least length."""
        length = 4
        while True:
            yield tuple(max(1, min(length, width // 2)) for width in self.widest)
            if 2 * length >= max(self.widest):
                break
            length *= 3
        yield tuple(max(1, width - 3) for width in self.widest)

    def _first_shape(self, setup: ProbeSetup) -> BatchShape:
        rows = setup.rows or (2 if self.sample.axes[0].rows == 3 else 3)
        longest = [least + 1 + (least + 1 in (rows, rows - 1)) * 2 for least in setup.shortest]
        for index in range(1, len(longest)):  # With equal widths, a mask made for the wrong sequence would fit.
            while longest[index] in longest[:index]:
                longest[index] += 1
        lengths = [[most, *[least] * (rows - 1)] for most, least in zip(longest, setup.shortest, strict=True)]
        return setup.shape(self.sample.axes, [most + 1 for most in longest], lengths)

    def _observe(self, layout: Roles, shape: BatchShape) -> ProbeCounts:
        if perf_counter() > self._deadline:
            raise CannotRerun(f"probing it takes more than {PROBE_SECONDS:.0f} s")
        self._progress(self._made / (self._made + _USUAL_PROBES))
        self._made += 1
        small = shape.rows * max(shape.widths) <= max(_SMALL_POSITIONS, max(self.widest))
        seen = observe(self.runner, self._names, layout, shape, self._backward, small and self._may_be_opaque)
        self._may_be_opaque = seen.opaque
        return seen

    def at(self, shape: BatchShape) -> ProbeCounts | None:
        """None if the model refuses the shape, or the time is up."""
        if shape not in self._memory:
            self._memory[shape] = seen = self.again(shape)
            if seen is not None:
                self.probes.append(seen)
        return self._memory[shape]

    def again(self, shape: BatchShape) -> ProbeCounts | None:
        try:
            return self._observe(self.setup.layout, shape)
        except UserCodeError:
            return None

    def alone(self, lengths: tuple[int, ...]) -> ProbeCounts | None:
        return self.at(BatchShape.even(lengths, self.rows_alone))

    def like(self, axes: tuple[SequenceAxis, ...]) -> ProbeCounts | None:
        """A real call's batch at its own size."""
        shape = BatchShape.of(axes)
        return self.at(self.setup.shape(self.sample.axes, shape.widths, shape.lengths))

    def gather(self, count: int) -> None:
        """Probe at random shapes until there are ``count`` observations, or the model has refused too many."""
        for attempt in range(3 * count + 8):
            if len(self.probes) >= count:
                return
            rows = self.setup.rows or self._random.choice((1, 2, 2, 3, 3, 4))
            widths, lengths = [], []
            for least, widest in zip(self.setup.shortest, self.widest, strict=True):
                # Going past the widest batch helps where that is tiny, but a table of positions may forbid it.
                most = max(least, min(max(3 * least, least + 12), widest if attempt % 2 else max(widest, 12)))
                widths.append(self._random.randint(least, most))
                lengths.append(sorted((self._random.randint(least, widths[-1]) for _ in range(rows)), reverse=True))
            self.at(self.setup.shape(self.sample.axes, widths, lengths))
