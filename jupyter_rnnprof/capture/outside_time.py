"""Times the two usual costs outside the model: the optimiser and the DataLoader."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .hooks.installation import Hooks
from .hooks.state import Args, Kwargs
from .ledger.timeline import FUSABLE, LOADING, OPTIMIZER
from .ledger.window import StepWindow


class OutsideTimer:
    """An optimiser's step is no layer's work, so the modes are lifted for it and it runs at full speed."""

    def __init__(self, hooks: Hooks, window: StepWindow) -> None:
        self._hooks, self._window = hooks, window
        self._lifted = False
        self._range: Any = None

    def install(self) -> None:
        self._hooks.cleanup.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        self._hooks.cleanup.enter_context(register_optimizer_step_post_hook(self._after_optimizer))

    def range_changed(self, args: Args, output: Any) -> None:
        if isinstance(args[0], str):
            if args[0].startswith("enumerate(DataLoader)") and self._range is None:
                self._range = output
                self._window.ledger.timeline.begin(LOADING)
        elif args[0] is self._range:
            self._range = None
            self._window.ledger.timeline.end(LOADING)

    def pause(self) -> None:
        """A model is about to run: perhaps inside a collate function, or after an optimiser that raised."""
        self._end_optimizer()
        self._window.ledger.timeline.end(LOADING)

    def _before_optimizer(self, optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        hooks = self._hooks
        # With a closure, the optimiser runs the model too.
        if hooks.state.active and hooks.stack.is_ours() and not any(map(callable, (*args[1:], *kwargs.values()))):
            with hooks.state.guard:
                fusable = any("fused" in group and not group["fused"] for group in optimizer.param_groups)
                self._window.ledger.timeline.begin(FUSABLE if fusable else OPTIMIZER)
            self._lifted |= hooks.lift_modes()

    def _after_optimizer(self, optimizer: Any, args: Args, kwargs: Kwargs) -> None:
        if self._hooks.stack.is_ours():
            with self._hooks.state.guard:
                self._end_optimizer()

    def _end_optimizer(self) -> None:
        self._window.ledger.timeline.end(OPTIMIZER, FUSABLE)
        if self._lifted and self._hooks.state.active:
            self._hooks.push_modes()
        self._lifted = False
