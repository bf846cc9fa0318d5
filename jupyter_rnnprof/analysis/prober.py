"""Chooses the shapes at which a model is probed, and finds out which of them it accepts."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

from ..capture.naming.layers import Names
from ..rerun.axes import Axis, Layout
from ..rerun.replica import NotReplayable
from ..rerun.runner import Player
from ..rerun.sample import Sample
from ..rerun.synthesis import Shape
from .probe import Observation, observe

PROBE_SECONDS = 20.0  # For one model. What is not known by then stays unknown.
_SMALL_STEPS = 4096


@dataclass(frozen=True)
class Footing:
    """A way of calling a model that it accepts."""

    layout: Layout
    rows: int | None  # Set if it accepts only this many.
    tight: bool  # It fails unless some row fills the width, as when it masks an unpacked output.
    shortest: tuple[int, ...]  # Lengths at which it runs, for each sequence.
    stepwise: bool = False  # Its first sequence must stay one step wide, like that of a decoder in a loop.

    def shape(self, axes: tuple[Axis, ...], widths: Sequence[int], lengths: Sequence[Sequence[int]]) -> Shape:
        """The nearest shape that the call's sequences can take."""
        final_widths: list[int] = []
        final_lengths = []
        for axis, width, rows in zip(axes, widths, lengths, strict=True):
            if self.stepwise and not final_widths:
                width, rows = 1, (1,) * len(rows)
            final_lengths.append(tuple(rows) if axis.lengths else (width,) * len(rows))
            final_widths.append(max(final_lengths[-1]) if axis.packed or self.tight else width)
        return Shape(tuple(final_widths), tuple(final_lengths))


class Survey:
    """Probes are few rows of a few steps each, since what they show is checked against the real calls anyway."""

    def __init__(self, sample: Sample, names: Names, backward: bool, widest: tuple[int, ...]) -> None:
        self.sample, self.widest = sample, widest
        self.player = Player(sample)
        self.observations: list[Observation] = []
        self._names, self._backward = names, backward
        self._memory: dict[Shape, Observation | None] = {}
        self._random = random.Random(0)
        self._deadline = perf_counter() + PROBE_SECONDS
        self.footing = self._find_footing()

    @property
    def rows_alone(self) -> int:
        return self.footing.rows or 1

    def _find_footing(self) -> Footing:
        problem = "no probe was made"
        for footings in self._footings():
            runs = []
            for footing in footings:
                shape = self._first_shape(footing)
                try:
                    seen = self._observe(footing.layout, shape)
                except NotReplayable:
                    raise
                except Exception as error:
                    problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.120}"
                    continue
                # With as many rows as steps, the wrong axes run too, but the layers then see other rows.
                if not seen.clues.rows or shape.rows in seen.clues.rows:
                    return footing
                runs.append(footing)
            if runs:
                return runs[0]
        raise NotReplayable(f"it fails at other lengths ({problem})")

    def _footings(self) -> Iterator[list[Footing]]:
        """The freest first, in groups that differ only in layout."""
        axes, layouts = self.sample.axes, self.sample.layouts
        batched = any(role.batch is not None or role.holds == "packed" for role in layouts[0])
        may_be_tight = any(axis.lengths and max(axis.lengths) == axis.width for axis in axes)
        for rows in (None, axes[0].rows)[not batched :]:
            for shortest in self._ladder():
                for tight in (False, True)[: 1 + may_be_tight]:
                    for stepwise in (False, True)[: 1 + (self.widest[0] == 1)]:
                        yield [Footing(layout, rows, tight, shortest, stepwise) for layout in layouts]

    def _ladder(self) -> Iterator[tuple[int, ...]]:
        """Kernels and strides set a least length."""
        length = 4
        while True:
            yield tuple(max(1, min(length, width // 2)) for width in self.widest)
            if 2 * length >= max(self.widest):
                break
            length *= 3
        yield tuple(max(1, width - 3) for width in self.widest)

    def _first_shape(self, footing: Footing) -> Shape:
        rows = footing.rows or (2 if self.sample.axes[0].rows == 3 else 3)
        longest = [least + 1 + (least + 1 in (rows, rows - 1)) * 2 for least in footing.shortest]
        for index in range(1, len(longest)):  # With equal widths, a mask made for the wrong sequence would fit.
            while longest[index] in longest[:index]:
                longest[index] += 1
        lengths = [[most, *[least] * (rows - 1)] for most, least in zip(longest, footing.shortest, strict=True)]
        return footing.shape(self.sample.axes, [most + 1 for most in longest], lengths)

    def _observe(self, layout: Layout, shape: Shape) -> Observation:
        if perf_counter() > self._deadline:
            raise NotReplayable(f"probing it takes more than {PROBE_SECONDS:.0f} s")
        small = shape.rows * max(shape.widths) <= max(_SMALL_STEPS, max(self.widest))
        return observe(self.player, self._names, layout, shape, self._backward, small)

    def at(self, shape: Shape) -> Observation | None:
        """None if the model refuses the shape, or the time is up."""
        if shape not in self._memory:
            self._memory[shape] = seen = self.again(shape)
            if seen is not None:
                self.observations.append(seen)
        return self._memory[shape]

    def again(self, shape: Shape) -> Observation | None:
        try:
            return self._observe(self.footing.layout, shape)
        except Exception:
            return None

    def alone(self, lengths: tuple[int, ...]) -> Observation | None:
        return self.at(Shape.even(lengths, self.rows_alone))

    def like(self, axes: tuple[Axis, ...]) -> Observation | None:
        """A real call's batch at its own size."""
        shape = Shape.of(axes)
        return self.at(self.footing.shape(self.sample.axes, shape.widths, shape.lengths))

    def gather(self, count: int) -> None:
        """Probe at random shapes until there are ``count`` observations, or the model has refused too many."""
        for attempt in range(3 * count + 8):
            if len(self.observations) >= count:
                return
            rows = self.footing.rows or self._random.choice((1, 2, 2, 3, 3, 4))
            widths, lengths = [], []
            for least, widest in zip(self.footing.shortest, self.widest, strict=True):
                # Going past the widest batch helps where that is tiny, but a table of positions may forbid it.
                most = max(least, min(max(3 * least, least + 12), widest if attempt % 2 else max(widest, 12)))
                widths.append(self._random.randint(least, most))
                lengths.append(sorted((self._random.randint(least, widths[-1]) for _ in range(rows)), reverse=True))
            self.at(self.footing.shape(self.sample.axes, widths, lengths))
