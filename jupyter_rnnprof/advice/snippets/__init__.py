"""The code that applies an option, in the names of the user's own cell.

It is written to run in a new cell, once or twice. Where the profiled cell would undo it, a comment says where it goes.
"""

from ...lengths.batching import grouped_policy
from ...predict.observed import Setting
from ...results.change import Change
from ...results.result import Result
from . import batches, models, outside
from .pieces import CannotApply, joined
from .rebatching import is_left_padded

__all__ = ["bucketing_policy", "code_for", "is_left_padded", "outside_code"]


def bucketing_policy(result: Result) -> str:
    """The policy that the code for bucketing would give this cell."""
    trainer = result.loop.trainer
    return grouped_policy(trainer.accumulation) if trainer and result.training else "bucketed"


def code_for(result: Result, now: Setting, change: Change) -> str | None:
    """One piece of code that makes the whole change to a cell that batches as ``now``. None if it cannot be made."""
    try:
        return joined([*batches.pieces(result, now, change), *models.pieces(result, change)]) or None
    except CannotApply:
        return None


def outside_code(result: Result, now: Setting, name: str) -> str | None:
    """Likewise for the option of this name that saves time outside the model."""
    try:
        return joined([outside.WRITERS[name](result.loop)])
    except CannotApply:
        return None
