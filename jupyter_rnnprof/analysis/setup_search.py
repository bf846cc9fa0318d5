"""Finds a way of calling a model at other shapes that it accepts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..rerun.errors import CannotRerun
from ..rerun.muting import refusing_method
from ..rerun.runner import ModelRunner
from ..rerun.synthesis import BatchShape
from ..support.guards import UserCodeError
from .probe import ProbeCounts
from .setups import ProbeSetup

Outcome = ProbeCounts | UserCodeError

_MOST_MUTED = 4
_MOST_TRIES = 200
_USUAL_LENGTHS = 2


class SetupSearch:
    """``probe`` runs the model with the ``runner``. ``least`` and ``widest`` bound each sequence's lengths."""

    def __init__(
        self,
        runner: ModelRunner,
        probe: Callable[[ProbeSetup, BatchShape], Outcome],
        least: tuple[int, ...],
        widest: tuple[int, ...],
    ) -> None:
        self._runner, self._probe, self._least, self._widest = runner, probe, least, widest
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

    def _try(self, setup: ProbeSetup, shape: BatchShape) -> Outcome:
        self._tries += 1
        if isinstance(outcome := self._probe(setup, shape), UserCodeError):
            self._problem = str(outcome)
        return outcome

    def _first_accepted(self, groups: Iterable[list[ProbeSetup]]) -> ProbeSetup | None:
        for setups in groups:
            runs = []
            for setup in setups if self._tries < _MOST_TRIES else ():
                seen = self._try(setup, shape := setup.first_shape(self._axes))
                if isinstance(seen, UserCodeError):
                    continue
                # With as many rows as positions, the wrong axes run too, but the layers then see other rows.
                if not seen.clues.rows or shape.rows in seen.clues.rows:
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
        """A loop to a constant may do without the last position, but it takes no turn less for that."""
        if self._narrowed(setup, sequences, lambda width: width // 2):
            return True
        seen, own = self._narrowed(setup, sequences, lambda width: width - 1), self._narrowed(setup, (), int)
        half = max(self._axes[sequence].width for sequence in sequences) // 2
        return seen is not None and not (own and _turns(seen) == _turns(own) > half)

    def _narrowed(
        self, setup: ProbeSetup, sequences: tuple[int, ...], narrower: Callable[[int], int]
    ) -> ProbeCounts | None:
        """The probe of the sampled batch with these sequences cut, in the first layout that runs."""
        own = BatchShape.of(self._axes)
        widths = tuple(narrower(width) if index in sequences else width for index, width in enumerate(own.widths))
        lengths = tuple(tuple(min(n, width) for n in rows) for width, rows in zip(widths, own.lengths, strict=True))
        outcomes = (self._try(replace(setup, layout=layout), BatchShape(widths, lengths)) for layout in self._layouts)
        return next((seen for seen in outcomes if isinstance(seen, ProbeCounts)), None)

    def _setups(self, base: ProbeSetup, usual: bool = False) -> Iterator[list[ProbeSetup]]:
        """The freest first, in groups that differ only in layout."""
        axes, layouts, ladder = self._axes, self._layouts, list(self._ladder())
        batched = any(role.batch is not None or role.holds == "packed data" for role in layouts[0])
        may_be_tight = any(axis.lengths and max(axis.lengths) == axis.width for axis in axes)
        for rows in (None, axes[0].rows)[not batched :][: 1 if usual else 2]:
            for shortest in ladder[:-1][:_USUAL_LENGTHS] if usual else ladder:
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


def _turns(seen: ProbeCounts) -> int:
    """Of its longest loop."""
    return max(seen.operations.values(), default=0)
