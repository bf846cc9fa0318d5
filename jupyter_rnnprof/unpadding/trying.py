"""``unpad`` on a re-run's own copy of a model, in the child, where its check needs no further process."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from ..capture.padding.model_call import ModelCall
from ..rerun.errors import CannotRerun
from ..rerun.sample import GradModes
from ..support.nesting import split_arguments
from .arguments import NoPadding, layouts_of
from .check import FEWEST_ROWS, CheckedCall, find_plan
from .errors import NotExact
from .plan import UnpadPlan
from .unpad import install, obstacle
from .unpadder import Unpadder


def plan_for(model: nn.Module, arguments: dict[str, Any], positional: int, modes: GradModes) -> UnpadPlan | str:
    """What ``unpad`` would do with this call, or why it would run as before."""
    if reason := obstacle(model):
        return reason
    call = ModelCall.of(model, *split_arguments(arguments, positional))
    try:
        if isinstance(layouts := layouts_of(call), NoPadding):
            return "its batch has no padding"
        checked = CheckedCall.of(call, layouts)
        found = find_plan(replace(checked, modes=modes, most_rows=FEWEST_ROWS))
        return str(found) if isinstance(found, NotExact) else found
    except (NotExact, CannotRerun) as reason:
        return str(reason)


def unpadding_by(plan: UnpadPlan) -> Callable[[nn.Module], None]:
    """What unpads each fresh copy of the model that this plan was found for."""
    unpadder = Unpadder(lambda *_: plan)
    return lambda model: install(model, unpadder)
