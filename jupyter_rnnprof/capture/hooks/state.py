"""What the hooks share: whether they are counting, and which calls are running."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from ...rules.registry import Rule
from ...support import torch_internals
from ...support.guards import OwnCode
from ..naming.layers import LayerId
from .call_log import CallLog
from .construction import Construction
from .provenance import CallTracer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class HookState:
    """The switches that every event reads. A failure under ``guard`` stops the counting, but not the run."""

    def __init__(self) -> None:
        self.active = False
        self.resting = False  # What runs now is in a skipped step, and the modes are off.
        self.following = False  # Whether light calls are of interest.
        self.inspect: Callable[[Any, Args, Kwargs], None] | None = None  # Is shown each operator that no call claimed.
        self.provenance: CallTracer | None = None  # Set in an autograd.Function, and in a loop's first turns.
        self.unattached: tuple[Any, Any] | None = None  # A mark, and the output that has no node for it yet.
        self.failure: str | None = None
        self.guard = OwnCode(self._fail)

    def _fail(self, problem: str) -> None:
        self.failure, self.active = self.failure or problem, False


@dataclass(slots=True)
class ModuleCall:
    """A module call that has begun."""

    module: nn.Module
    layer: LayerId
    frame: FrameType | None  # That which ran the pre-hooks, if a hook announced the call. If not, it has ``kwargs``.
    args: Args
    kwargs: Kwargs | None
    rule: Rule | None
    covered: bool  # A layer around it has a rule, which covers all that runs inside.
    plain: bool  # No rule covers it and no hook announced it, so what runs inside may take the short ways.
    began: float = 0.0
    on_end: Callable[[], None] | None = None  # Only during a backward pass.

    def keywords(self) -> Kwargs:
        return (self.kwargs or {}) if self.frame is None else torch_internals.call_keywords(self.frame)


class CallStack:
    """The module calls and backward passes that are running in the watched thread."""

    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []
        self.call_log = CallLog()  # Where work is counted now.
        self._construction = Construction()
        self.backward_depth = 0
        self.backward_floor = 0  # How many modules were running when the outermost backward pass began.
        self.thread = threading.get_ident()

    @property
    def layer(self) -> LayerId | None:
        return self.calls[-1].layer if self.calls else None

    @property
    def covered(self) -> bool:
        return bool(self.calls) and (self.calls[-1].covered or self.calls[-1].rule is not None)

    def is_building(self) -> bool:
        """Whether a model is being built, outside any call. Nothing that runs for that is counted."""
        return not self.calls and not self.backward_depth and self._construction.is_running()

    def is_ours(self) -> bool:
        """Whether the caller is in this run. On CUDA, a checkpoint is recomputed on the autograd engine's thread."""
        return threading.get_ident() == self.thread or (
            self.backward_depth > 0 and torch_internals.current_node() is not None
        )
