"""Which ranks of a distributed job a profile covers, and how long they waited for each other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .cost import Cost

MAX_RANKS = 1 << 20
_NAMED_RUNS = 24
# "forward" is beyond what a larger batch explains, and is "core" if the rank was waiting for one.
DelayCause = Literal["loading", "optimizer", "other", "validation", "forward", "core"]


@dataclass(frozen=True, slots=True)
class StepActivities:
    """One rank's measured seconds outside its model, from the start of each step to that of the next."""

    loading: tuple[float, ...]
    optimizer: tuple[float, ...]
    collectives: tuple[float, ...]  # Those outside backward.
    profiler: tuple[float, ...]
    # Ready to run with no core free, within any part of a step but the last. Linux only.
    queued: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class Origin:
    """The process that one rank's profile came from. It tells one job's files from another's."""

    rank: int
    job: str = ""  # What the launcher calls the job; empty if the ranks were started by hand.
    host: str = ""
    started: float = 0.0  # Unix time.
    finished: float = 0.0
    unsynced: tuple[int, ...] = ()  # The steps under DDP's ``no_sync``, whose backward waits for no other rank.
    activities: StepActivities | None = None


@dataclass(frozen=True, slots=True)
class Delay:
    """One cause for which a rank is slower than a quick one. Seconds are measured, over the steps of ``Pace``."""

    cause: DelayCause
    seconds: float  # The excess.
    own_seconds: float
    usual_seconds: float  # The quick rank's.
    usual_rank: int


@dataclass(frozen=True, slots=True)
class Pace:
    """The part of a job over which its ranks' speeds were compared."""

    steps: int
    seconds: float
    meet: bool  # The ranks train together, so that each waits for the slowest.


@dataclass(frozen=True, slots=True)
class Member:
    """One rank's part of a merged profile."""

    rank: int
    host: str
    steps: int
    forward: Cost
    padding_share: float | None
    forward_seconds: float | None
    backward_seconds: float | None  # Under DDP this includes the waiting.
    waiting_seconds: float | None = None  # Predicted.
    slowest_steps: int | None = None  # The steps in which this rank had the longest batch.
    stopped_by: str | None = None
    loading_seconds: float | None = None
    optimizer_seconds: float | None = None
    other_seconds: float | None = None  # Outside the model, and in none of the others.
    collective_seconds: float | None = None
    delays: tuple[Delay, ...] = ()  # The largest first.

    @property
    def delay_seconds(self) -> float:
        return sum(delay.seconds for delay in self.delays)


@dataclass(frozen=True, slots=True)
class Waiting:
    """The time that ranks lose to the one with the longest batch. Seconds are predicted, and are means over ranks."""

    driver: str  # What the forward time follows: "padded steps", "longest row", "real steps" or "MACs".
    step_seconds: tuple[float, ...]  # At each training step that all the ranks ran.
    slowest: tuple[int | None, ...]  # The rank waited for at each of those steps; None if all had the same work.
    model_seconds: float  # Measured: forward and backward in those steps, the waiting included.
    bucketed_seconds: float | None = None  # The waiting, had ``BucketBatchSampler`` dealt the same rows.
    bucketed_saving: float | None = None  # All the time that it would save, on padding too. It can be negative.

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds)

    @property
    def share(self) -> float | None:
        """The waiting, as a fraction of the model's time."""
        return self.seconds / self.model_seconds if self.model_seconds else None

    @property
    def recovered_seconds(self) -> float | None:
        """The part of the waiting that bucketing would remove."""
        return None if self.bucketed_seconds is None else self.seconds - self.bucketed_seconds


@dataclass(frozen=True)
class Ranks:
    """One rank of a distributed job (``origin``), or a merge of several (``members``)."""

    world_size: int
    origin: Origin | None = None
    members: tuple[Member, ...] = ()
    waiting: Waiting | None = None
    waiting_unknown: str | None = None  # Why a merge has no ``waiting``.
    pace: Pace | None = None
    pace_unknown: str | None = None

    @property
    def slow(self) -> list[Member]:
        """Those with a delay, the slowest first."""
        return sorted((member for member in self.members if member.delays), key=lambda member: -member.delay_seconds)

    @property
    def missing(self) -> tuple[int, ...]:
        """The ranks that this profile does not cover."""
        present = {member.rank for member in self.members} | ({self.origin.rank} if self.origin else set())
        return tuple(rank for rank in range(self.world_size) if rank not in present)

    def ended(self, unsynced: Sequence[int] = (), activities: StepActivities | None = None) -> "Ranks":
        """This rank's entry for a profile that is saved now."""
        origin = self.origin and replace(
            self.origin, finished=time.time(), unsynced=tuple(unsynced), activities=activities
        )
        return replace(self, origin=origin)


def name_ranks(ranks: Sequence[int]) -> str:
    """Ascending ranks in words: ``rank 3``, or ``ranks 1, 4-7``."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    named = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_NAMED_RUNS]]
    more = sum(last - first + 1 for first, last in runs[_NAMED_RUNS:])
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(named)}" + (f" and {more:,} more" if more else "")
