"""Where the run's time went, in all and in each step."""

from itertools import groupby
from operator import attrgetter

from ..capture.ledger.ledger import Ledger
from ..capture.ledger.timeline import BACKWARD
from ..results.timing import Step, Timing


def timing_of(ledger: Ledger) -> Timing:
    timeline = ledger.timeline
    clocks = [clock.name for clock in timeline.clocks.values() if clock is not None]
    timed = timeline.whole
    backward = timeline.totals[BACKWARD].seconds if BACKWARD in timeline.totals else 0.0
    forward = sum((total.seconds for owner, total in timeline.totals.items() if owner is not BACKWARD), 0.0)
    return Timing(
        clock=min(clocks, default="host") if timed else "none",
        wall=max(0.0, (ledger.wall or 0.0) - ledger.host.profiler.seconds),
        forward=forward if timed else None,
        backward=backward if timed else None,
        loading=ledger.host.loading.seconds,
        optimizer=ledger.host.optimizer.seconds,
        fusable=ledger.host.fusable.seconds,
        profiler=ledger.host.profiler.seconds,
        contention=ledger.contention,
    )


def steps_of(ledger: Ledger) -> tuple[Step, ...]:
    timeline, steps = ledger.timeline, []
    for _, found in groupby(ledger.steps, attrgetter("index")):
        parts = list(found)
        pairs = [timeline.steps.get(part, (0.0, 0.0)) for part in parts]
        forward, backward = map(sum, zip(*pairs, strict=True)) if timeline.whole else (None, None)
        steps.append(Step(max(0.0, parts[0].start - ledger.began), forward, backward, sum(part.macs for part in parts)))
    return tuple(steps)
