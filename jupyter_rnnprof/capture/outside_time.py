"""Times the two usual costs outside the model: the optimiser and the DataLoader."""

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..support import torch_internals
from .hooks.installation import Watch
from .hooks.modes import Args
from .ledger.timeline import Stopwatch


class OutsideTimer:
    """An optimiser's step is no layer's work, so the modes are lifted for it and it runs at full speed."""

    def __init__(self, watch: Watch) -> None:
        self.optimizer, self.fusable, self.loading = Stopwatch(), Stopwatch(), Stopwatch()
        self._watch = watch
        self._lifted = False
        self._range: Any = None

    def install(self) -> None:
        self._watch.cleanup.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._watch.cleanup.enter_context(register_optimizer_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Any, args: Args, kwargs: dict[str, Any]) -> None:
        watch = self._watch
        # With a closure, the step runs the model too.
        if not watch.active or not watch.is_ours() or any(callable(arg) for arg in (*args[1:], *kwargs.values())):
            return
        self.optimizer.start()
        if any("fused" in group and not group["fused"] for group in optimizer.param_groups):
            self.fusable.start()
        if torch_internals.function_modes()[-1:] == [watch.functions] and torch_internals.lift_dispatch(
            watch.operators
        ):
            self._lifted = torch_internals.remove_mode(watch.functions)

    def _after_step(self, optimizer: Any, args: Args, kwargs: dict[str, Any]) -> None:
        if self._watch.is_ours():
            self.end_step()

    def end_step(self) -> None:
        """Also for a step that raised, and so never reached its last hook."""
        self.fusable.stop()
        self.optimizer.stop()
        if self._lifted and self._watch.active:
            torch_internals.push_dispatch(self._watch.operators)
            torch_internals.push_function(self._watch.functions)
        self._lifted = False

    def range_changed(self, args: Args, output: Any) -> None:
        if isinstance(args[0], str):
            if args[0].startswith("enumerate(DataLoader)") and self._range is None:
                self._range = output
                self.loading.start()
        elif args[0] is self._range:
            self._range = None
            self.loading.stop()

    def pause(self) -> None:
        """A model is about to run, perhaps inside a collate function."""
        self.end_step()
        self.loading.stop()
