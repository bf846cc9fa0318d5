"""What is kept of a generating loop besides its turns' work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...rerun.axes import Rows, SequenceAxis
from ...support.clocks import Clock
from ..naming.layers import LayerId

GENERATED = "tokens fed back"
NO_END = "the loop, which ends no row"
STOP_TEST = "the loop's stop test"
TurnAxes = tuple[SequenceAxis, ...]  # The new positions, and then the sequences that the turn reads.
Moment = tuple[Clock | None, Any]  # A clock, and a mark of its.


@dataclass(frozen=True, slots=True)
class Generation:
    """None is unknown."""

    model: LayerId
    turns: int
    first: TurnAxes
    last: TurnAxes
    ends: Rows | None  # The turns that each row needed. Unknown too if the loop dropped or added rows.
    tokens: int | None
    finished: int | None
    moments: tuple[Moment, Moment, Moment]  # When prefill began, when decoding did, and when that ended.

    @property
    def seconds(self) -> tuple[float, float] | None:
        """Of prefill and of decoding, if one clock saw them to their end."""
        (clock, began), (second, decoding), (third, ended) = self.moments
        if clock is None or second is not clock or third is not clock:
            return None
        if any(mark is None for mark in (began, decoding, ended)) or not clock.reached(ended):
            return None
        return max(0.0, clock.seconds(began, decoding)), max(0.0, clock.seconds(decoding, ended))

    @classmethod
    def of(
        cls,
        model: LayerId,
        turns: Sequence[TurnAxes],
        moments: tuple[Moment, Moment, Moment],
        beams: int = 1,
        failed: bool = False,
    ) -> "Generation":
        """A last turn that ``failed`` gave no token."""
        outline, fed = (model, len(turns), turns[0], turns[-1]), [axes[0].lengths or () for axes in turns]
        if not all(fed):
            return cls(*outline, None, None, None, moments)
        alive = list(map(sum, fed))
        ends = None if failed or len(set(map(len, fed))) > 1 else tuple(map(sum, zip(*fed, strict=True)))
        tokens = sum(alive[: len(alive) - failed]) // beams
        return cls(*outline, ends, tokens, sum(map(len, fed)) - sum(alive), moments)
