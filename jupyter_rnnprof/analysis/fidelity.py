"""Whether a re-run does the work that the real call did. If not, neither its memory nor its time is the model's.

A fresh process lacks what the user changed in a module, and any re-run can build up state that the user's loop clears.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..capture.ledger.groups import CallGroup
from ..rerun.errors import CannotRerun
from ..rerun.synthesis import BatchShape
from .probe import ProbeCounts
from .prober import Prober

_SAME = 1.05  # The ratio of two totals that are the same but for a router's choices.
_BY_CHANCE = 1.5  # The same for a model that drops layers at random.
_TRIES = 6
OTHER_WORK = "it does other work there than it did in the run"


@dataclass(frozen=True)
class ReferenceProbe:
    """A small batch, and its forward MACs, which timed re-runs must give before they begin and after they end."""

    shape: BatchShape
    macs: int
    tolerance: float

    def check(self, probe: Callable[[], ProbeCounts]) -> None:
        if not any(_is_near(_total(probe()), self.macs, self.tolerance) for _ in range(_TRIES)):
            raise CannotRerun(OTHER_WORK)


def reference_probe(prober: Prober, group: CallGroup, whole: ProbeCounts | None) -> ReferenceProbe | None:
    """None if the probes are not faithful. ``whole`` is that of the sampled call's own batch, if the model took it."""
    least = prober.small
    totals = [_total(least)]
    for attempt in range(_TRIES):
        if (again := prober.again(least.shape) if attempt else prober.repeated(least)) is None:
            return None
        totals.append(_total(again))
        # Chance gives less work as often as more, and state that builds up gives only more.
        tolerance = _SAME if totals == sorted(totals) else _BY_CHANCE
        repeats = _is_near(totals[-1], totals[0], tolerance)
        if repeats and (whole is None or _is_near(_total(whole), sum(group.sample_work.values()), tolerance)):
            return ReferenceProbe(least.shape, totals[0], tolerance)
    return None


def _total(seen: ProbeCounts) -> int:
    return sum(seen.forward.values())


def _is_near(one: int, other: int, ratio: float) -> bool:
    return one <= other * ratio and other <= one * ratio
