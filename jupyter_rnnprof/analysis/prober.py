"""Probes a model at the shapes asked for, within an allowance of work."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from ..capture.naming.layers import LayerNames
from ..rerun import memory, serving
from ..rerun.axes import SequenceAxis
from ..rerun.errors import CannotRerun, ChildProblem
from ..rerun.runner import ModelRunner
from ..rerun.sample import Sample
from ..rerun.synthesis import BatchShape
from ..support.guards import UserCodeError
from .probe import ProbeCounts, observe
from .setup_search import Outcome, SetupSearch
from .setups import ProbeSetup

_SMALL_POSITIONS = 4096
_USUAL_PROBES = 4
_REPEATS = 4


class Prober:
    """Probes are few rows of a few positions each, since what they show is checked against the real calls anyway.

    ``least`` and ``widest`` are the lengths to start from and to stay within, for each sequence.
    """

    def __init__(
        self,
        sample: Sample,
        names: LayerNames,
        least: tuple[int, ...],
        widest: tuple[int, ...],
        progress: Callable[[float], None],
        *,
        backward: bool,
        hollow: bool,
    ) -> None:
        self._progress, self._made = progress, 0
        self.sample, self.widest = sample, widest
        self.runner = ModelRunner(sample)
        self.probes: list[ProbeCounts] = []
        self.allowance = 0  # The effort that may still be spent on probes that could be done without.
        self._names, self._backward = names, backward
        self._outcomes: dict[tuple[object, ...], Outcome] = {}
        self._repeats: dict[ProbeCounts, ProbeCounts | None] = {}
        self._may_be_opaque = True  # Otherwise no activation need be kept.
        self._random = random.Random(0)
        self._own_batch = BatchShape.of(sample.axes)
        self.setup = SetupSearch(self.runner, self._outcome, least, widest).find(hollow)
        self.at(self.setup.first_shape(sample.axes))

    @property
    def rows_alone(self) -> int:
        return self.setup.rows or 1

    @cached_property
    def small(self) -> ProbeCounts:
        """The probe to repeat. Where a width is fixed, only fewer rows make one small."""
        return (self.setup.pinned and self.at(self.alone(self.setup.shortest))) or self.probes[0]

    @cached_property
    def by_chance(self) -> bool:
        """Whether one batch was seen to take different work at different times."""
        repeats = (self.again(self.small.shape) for _ in range(_REPEATS))
        return any(again is None or again.forward != self.small.forward for again in repeats)

    @cached_property
    def hollowed(self) -> ProbeCounts | None:
        """The small probe without its arithmetic. What differs there depends on the activations."""
        seen = self._observe(replace(self.setup, hollow=True), self.small.shape)
        return None if isinstance(seen, UserCodeError) else seen

    def spend(self, effort: int) -> None:
        """For other work on the probes, which is bounded with them."""
        serving.still_alive()
        self.allowance -= effort

    def at(self, shape: BatchShape) -> ProbeCounts | None:
        """None if the model refuses the shape."""
        seen = self._outcome(self.setup, shape)
        if isinstance(seen, UserCodeError):
            return None
        if seen not in self.probes:
            self.probes.append(seen)
        return seen

    def if_allowed(self, shape: BatchShape) -> ProbeCounts | None:
        """Also None once the allowance is spent."""
        known = (id(self.setup.layout), self.setup.muted, shape) in self._outcomes
        return self.at(shape) if known or self.allowance > 0 else None

    def again(self, shape: BatchShape) -> ProbeCounts | None:
        """A new probe, which is not among the ``probes``."""
        seen = self._observe(self.setup, shape)
        return None if isinstance(seen, UserCodeError) else seen

    def repeated(self, seen: ProbeCounts) -> ProbeCounts | None:
        """The second probe of its shape, with all of its arithmetic."""
        if seen not in self._repeats:
            again = self._observe(replace(self.setup, hollow=False), seen.shape)
            self._repeats[seen] = None if isinstance(again, UserCodeError) else again
        return self._repeats[seen]

    def alone(self, lengths: tuple[int, ...]) -> BatchShape:
        """One row with no padding, or as near to that as the model takes."""
        shape = BatchShape.even(lengths, self.rows_alone)
        return self.setup.shape(self.sample.axes, shape.widths, shape.lengths) if self.setup.pinned else shape

    def like(self, axes: tuple[SequenceAxis, ...]) -> BatchShape:
        """A real call's batch at its own size."""
        shape = BatchShape.of(axes)
        return self.setup.shape(self.sample.axes, shape.widths, shape.lengths)

    def gather(self, count: int) -> None:
        """Probe at random shapes until there are ``count`` observations, or the model has refused too many."""
        for attempt in range(3 * count + 8):
            if len(self.probes) >= count or self.allowance <= 0:
                return
            rows = self.setup.rows or self._random.choice((1, 2) if self.setup.pinned else (1, 2, 2, 3, 3, 4))
            widths, lengths = [], []
            for least, widest in zip(self.setup.shortest, self.widest, strict=True):
                # Going past the widest batch helps where that is tiny, but a table of positions may forbid it.
                most = max(least, min(max(3 * least, least + 12), widest if attempt % 2 else max(widest, 12)))
                widths.append(self._random.randint(least, most))
                lengths.append(sorted((self._random.randint(least, widths[-1]) for _ in range(rows)), reverse=True))
            self.at(self.setup.shape(self.sample.axes, widths, lengths))

    def _outcome(self, setup: ProbeSetup, shape: BatchShape) -> Outcome:
        if (key := (id(setup.layout), setup.muted, shape)) in self._outcomes:
            return self._outcomes[key]
        seen = self._observe(setup, shape)
        # An error holds its frames, and they their activations, so only its words are kept.
        self._outcomes[key] = UserCodeError(str(seen)) if isinstance(seen, UserCodeError) else seen
        return seen

    def _observe(self, setup: ProbeSetup, shape: BatchShape) -> Outcome:
        self._progress(self._made / (self._made + _USUAL_PROBES))
        self._made += 1
        small = shape.rows * max(shape.widths) <= max(_SMALL_POSITIONS, max(self.widest))
        try:
            seen = observe(self.runner, self._names, setup, shape, self._backward, small and self._may_be_opaque)
        except CannotRerun:
            raise
        except UserCodeError as error:
            # That is no refusal, and nothing may be concluded from it. But no count rests on the sample's own batch.
            if memory.ran_out(error) and shape != self._own_batch:
                raise ChildProblem(f"it ran out of memory ({error})") from None
            self.allowance -= min((seen.effort for seen in self.probes), default=0)
            return error
        self._may_be_opaque = seen.opaque
        self.allowance -= seen.effort
        return seen
