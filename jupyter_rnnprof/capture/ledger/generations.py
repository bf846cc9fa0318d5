"""What is kept of a generating loop besides its turns' work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...rerun.axes import SequenceAxis
from ...support.clocks import Clock

GENERATED = "tokens fed back"
NO_END = "the loop, which ends no row"
Moment = tuple[Clock | None, Any]  # A clock, and a mark of its.


@dataclass(frozen=True, slots=True)
class Generation:
    """None is unknown."""

    tokens: int | None
    finished: int | None
    moments: tuple[Moment, Moment, Moment]  # When prefill began, when decoding did, and when that ended.

    @classmethod
    def of(
        cls, turns: Sequence[SequenceAxis], moments: tuple[Moment, Moment, Moment], beams: int = 1, failed: bool = False
    ) -> "Generation":
        """From each turn's new positions. A last turn that ``failed`` gave no token."""
        if any(turn.lengths is None for turn in turns):
            return cls(None, None, moments)
        alive = [sum(turn.lengths or ()) for turn in turns]
        return cls(sum(alive[: len(alive) - failed]) // beams, sum(turn.rows for turn in turns) - sum(alive), moments)
