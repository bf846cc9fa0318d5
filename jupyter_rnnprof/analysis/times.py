"""Where the run's time went, in all and in each step."""

from itertools import groupby
from operator import attrgetter

from ..capture.ledger.ledger import Ledger
from ..capture.ledger.timeline import BACKWARD, COLLECTIVES, FUSABLE, LOADING, OPTIMIZER, PROFILER
from ..results.timing import Step, Timing


def timing_of(ledger: Ledger) -> Timing:
    timeline = ledger.timeline
    timed = timeline.whole
    backward = timeline.totals[BACKWARD].seconds if BACKWARD in timeline.totals else 0.0
    forward = sum((total.seconds for owner, total in timeline.totals.items() if owner is not BACKWARD), 0.0)
    spent = timeline.activities if timed else timeline.on_host
    optimizer, profiler = spent[OPTIMIZER] + spent[FUSABLE], spent[PROFILER] if timed else 0.0
    # What the host did before the run first used the device still counts, if that was then busy with earlier work.
    parts = forward + backward + spent[LOADING] + optimizer + spent[COLLECTIVES] if timed else 0.0
    return Timing(
        clock=timeline.elapsed_by,
        wall=max(parts, timeline.elapsed - profiler),
        forward=forward if timed else None,
        backward=backward if timed else None,
        loading=spent[LOADING],
        optimizer=optimizer,
        fusable=spent[FUSABLE],
        profiler=profiler,
        contention=ledger.contention,
        collectives=spent[COLLECTIVES],
    )


def steps_of(ledger: Ledger) -> tuple[Step, ...]:
    timeline, steps = ledger.timeline, []
    for _, found in groupby(ledger.steps, attrgetter("index")):
        parts = list(found)
        pairs = [timeline.steps.get(part, (0.0, 0.0)) for part in parts]
        forward, backward = map(sum, zip(*pairs, strict=True)) if timeline.whole else (None, None)
        steps.append(Step(max(0.0, parts[0].start - ledger.began), forward, backward, sum(part.macs for part in parts)))
    return tuple(steps)
