"""Keeps a run's training and validation apart, and adds up the padding of each sequence."""

from ..capture.ledger.groups import CallEntry, CallGroup
from ..capture.ledger.ledger import Ledger
from ..results.cost import total_cost
from ..results.phase import Phase
from ..results.timing import Step
from .estimate import part_of
from .figures import GroupAnalysis
from .positions import PositionTally


def is_training(group: CallGroup) -> bool:
    """Whether most of its calls were in steps with a backward."""
    entries = group.entries[:256]
    return 2 * sum(map(_in_training, entries)) >= len(entries)


def _in_training(call: CallEntry) -> bool:
    return call.passes > 0 or call.step.whole.backward


def phases_of(ledger: Ledger, analyses: list[GroupAnalysis], steps: tuple[Step, ...]) -> tuple[Phase, ...]:
    modes: dict[bool, list[GroupAnalysis]] = {True: [], False: []}
    for analysis in analyses:
        for training, found in modes.items():
            if entries := [entry for entry in analysis.group.entries if _in_training(entry) == training]:
                found.append(part_of(analysis, entries))
    modes = {training: found for training, found in modes.items() if found}
    trained = list({step.index: step.whole.backward for step in ledger.steps}.values())
    phases = []
    for training, found in modes.items():
        places = tuple(place for place, backward in enumerate(trained) if backward == training or len(modes) == 1)
        times = [time for place in places for time in (steps[place].forward_seconds, steps[place].backward_seconds)]
        phases.append(
            Phase(
                training,
                places,
                total_cost(analysis.total() for analysis in found),
                total_cost(analysis.total(backward=True) for analysis in found),
                None if None in times else sum(filter(None, times), 0.0),
                PositionTally().add((analysis.group, analysis.group.entries) for analysis in found).sequences,
            )
        )
    return tuple(phases)
