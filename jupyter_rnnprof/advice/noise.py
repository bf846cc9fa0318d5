"""Whether a run's timings can be trusted to rank its options."""

from ..results.result import Result
from ..support.formatting import percent

_BUSY = 0.2  # The share of the time spent waiting for a core.
_LEAST_WAIT = 0.05  # Seconds. In a shorter cell, that share is one chance interruption.
_WIDE = 0.3  # How much longer than its quickest run a batch usually took.


def doubt(result: Result) -> str:
    """Why they cannot, as the start of a sentence; empty if they can."""
    timing = result.timing
    in_cell = timing.contention if (timing.contention or 0) * timing.wall >= _LEAST_WAIT else None
    in_reruns = [each.contention for each in (result.comparison, result.calibration, result.cell_fusion) if each]
    if busy := _busy(max(each or 0 for each in (in_cell, *in_reruns))):
        return busy
    if result.calibration and (scatter := result.calibration.scatter or 0) >= _WIDE:
        return f"Repeated timings differed by {percent(scatter)}, as on a busy machine"
    return ""


def of_trial(contention: float | None) -> str:
    return _busy(contention or 0)


def _busy(waited: float) -> str:
    return f"The machine was busy ({percent(waited)} of the time went on waiting for a core)" if waited >= _BUSY else ""
