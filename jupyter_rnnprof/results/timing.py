"""Where a run's time went."""

from dataclasses import dataclass

NO_CLOCK = "none"


@dataclass(frozen=True, slots=True)
class Timing:
    """Measured seconds. On CUDA, what the host does while the device is busy takes none.

    Where the model's are None, ``loading`` and ``optimizer`` are the host's time in them, and no parts of anything.
    """

    clock: str  # "host" or "CUDA events". With "none" no clock followed the device, and ``wall`` is only the host's.
    wall: float  # The whole cell, less ``profiler``.
    forward: float | None
    backward: float | None
    loading: float = 0.0  # Waiting for a DataLoader; part of ``outside``.
    optimizer: float = 0.0  # Part of ``outside``.
    fusable: float = 0.0  # The part of ``optimizer`` in optimisers that take ``fused=True`` and did not have it.
    profiler: float = (
        0.0  # The profiler's own bookkeeping between calls, as far as it is known to have held up the run.
    )
    contention: float | None = None  # The share of the run in which its thread was ready but had no core. Linux only.
    collectives: float = 0.0  # A rank's time in those outside backward, waiting included. Part of ``outside``.

    @property
    def outside(self) -> float | None:
        """The time in which no layer and no backward ran."""
        if self.forward is None or self.backward is None:
            return None
        return max(0.0, self.wall - self.forward - self.backward)


def other_seconds(timing: Timing) -> float:
    """The part of ``outside`` that is in no loader, optimiser or collective. Ask only if ``outside`` is known."""
    assert timing.outside is not None
    return max(0.0, timing.outside - timing.loading - timing.optimizer - timing.collectives)


@dataclass(frozen=True, slots=True)
class Step:
    """One turn of the loop: it begins when a model is called after a backward, or the first model again."""

    start: float  # Seconds since the run began, on the host clock.
    forward_seconds: float | None
    backward_seconds: float | None  # Under DDP this includes waiting for the other ranks.
    macs: int  # Forward.


@dataclass(frozen=True, slots=True)
class Span:
    """One call of a layer, the layers inside it included, or one backward (``name`` "backward")."""

    name: str
    start: float  # Seconds since the run began, on the host clock.
    seconds: float  # On the host clock: on CUDA, the time to launch the work.
