"""The options that save time outside the model. Each one's gain is a bound: that of its part's time vanishing."""

from collections.abc import Iterator

from ..predict.observed import Setting
from ..predict.whole_cell import unwatched
from ..results.result import Result
from ..results.timing import other_seconds
from . import snippets
from .option import Option, OptionKind

_WORDS = {
    OptionKind.LOADER: (
        "Speed up the data loader",
        "The rows must fit in memory, and random augmentation is drawn only once. Otherwise, try num_workers.",
    ),
    OptionKind.OPTIMIZER: ("Fuse the optimiser", "Nothing but rounding."),
    OptionKind.ACCUMULATE: (
        "Step the optimiser less often",
        "The batch that each update sees is larger, so training changes, and the learning rate may need to.",
    ),
    OptionKind.OUTSIDE: (
        "Find the slow code around the model",
        "It depends on what that code does. Set-up that the cell does only once counts here too.",
    ),
}


def outside_options(result: Result, now: Setting) -> Iterator[Option]:
    """The loader, the optimiser and the rest of the cell, each where it takes a fifth of the time or more."""
    timing = unwatched(result.timing)
    if timing.outside is None or timing.outside >= timing.wall:
        return
    loading, optimizer = min(timing.loading, timing.outside), min(timing.optimizer, timing.outside)
    fusable = min(timing.fusable, optimizer)
    other = other_seconds(timing)
    for member in result.ranks.slow if result.ranks else ():  # A job takes its slowest rank's time, not the mean.
        loading, other = max(loading, member.loading_seconds or 0), max(other, member.other_seconds or 0)
        scale = max(1.0, (member.optimizer_seconds or 0) / optimizer) if optimizer else 1.0
        optimizer, fusable = optimizer * scale, fusable * scale
    parts = (loading, fusable, optimizer - fusable, other)
    for (kind, (title, cost)), seconds in zip(_WORDS.items(), parts, strict=True):
        if timing.wall > seconds and (seconds >= 0.2 * timing.wall or seconds >= timing.outside / 3 > timing.wall / 6):
            gain, code = timing.wall / (timing.wall - seconds), snippets.outside_code(result, now, kind.value)
            if code is not None:
                yield Option(kind.value, title, gain, None, "upper bound", 1.0, cost, code, waste=result.forward.waste)
