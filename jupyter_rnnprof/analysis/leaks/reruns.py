"""Makes the traced re-runs of one sample, under conditions in which only padding can change a result."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...capture.hooks import fastpath
from ...capture.naming.layers import LayerNames
from ...capture.padding.caches import cache_tensor
from ...rerun import precision
from ...rerun.draws import FixedDraws, random_states
from ...rerun.errors import CannotRerun
from ...rerun.muting import Muted
from ...rerun.runner import ModelRunner
from ...rerun.sample import Sample
from ...support.guards import UserCodeError
from ...support.nesting import parts_of, rebuild, tensors_in
from .rewrites import unchanged
from .rows import CheckedBatch
from .trace import Rewrite, Trace, Tracer


class TracedReruns:
    """``left`` counts down the re-runs that may still be made."""

    def __init__(self, sample: Sample, names: LayerNames, muted: Muted, left: int) -> None:
        self._sample, self._names, self._muted, self.left = sample, names, muted, left
        self._widened = True  # Half precision is raised to float32, as its rounding is larger than many a leak.
        self._evaluating = False  # All layers are in eval mode, but for the norms.
        self._was_half = self._training = self._drew = False  # Of the latest re-run.
        precision.without_tf32()

    def first(self, batch: CheckedBatch) -> Trace:
        """It settles the conditions of all the others."""
        try:
            trace = self.run(batch)
            if not self._drew or not self._training:
                return trace
        except CannotRerun:
            raise
        except UserCodeError:
            if not self._was_half and not self._training:
                raise
            self._widened = not self._was_half
        # Python's and numpy's draws cannot be fixed. Most are for training alone, as are masks too long for the row.
        self._evaluating = self._widened
        return self.run(batch)

    def run(self, batch: CheckedBatch, rewrite: Rewrite = unchanged, seed: int = 0) -> Trace:
        """It may raise ``UserCodeError``."""
        if not self.left:
            raise CannotRerun("it gets more kinds of call than the check's re-runs can cover")
        self.left -= 1
        made = batch.arguments()
        # A cache that was empty at the call may have been filled since.
        stale = [name for index, name in enumerate(made) if cache_tensor(name, made[name], not index) is not None]
        runner, arguments = self._prepared(made | dict.fromkeys(stale))
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        tracer, before = Tracer(self._names, arguments, batch.unsure(made), rewrite), random_states()
        try:
            with nn.modules.module.register_module_forward_hook(tracer.end_module), FixedDraws(), tracer:  # type: ignore[no-untyped-call]
                output = runner.forward(arguments)
        finally:
            fastpath.restore()
        self._drew = random_states() != before
        trace = tracer.finish(_results_in(output))
        trace.coarse |= any(".quantized" in type(part).__module__ for part in runner.model.modules())
        return trace

    def _prepared(self, arguments: dict[str, Any]) -> tuple[ModelRunner, dict[str, Any]]:
        sample, modes = self._sample, self._sample.modes
        runner = ModelRunner(replace(sample, modes=replace(modes, autocast=())) if self._widened else sample)
        runner.reset(self._muted)
        parts = list(runner.model.modules())
        self._training = any(getattr(part, "training", False) for part in parts)
        for part in parts:
            drops = "drop" in type(part).__name__.lower() and not part._modules
            if (drops or self._evaluating) and not hasattr(part, "track_running_stats") and hasattr(part, "training"):
                part.training = False
        tensors = [*runner.model.parameters(), *runner.model.buffers(), *tensors_in(arguments)]
        halves = any(tensor.dtype in precision.HALVES for tensor in tensors)
        self._was_half = halves or bool(modes.autocast)
        if halves and self._widened and precision.widen(runner.model):
            wide = {id(one): one.float() for one in tensors_in(arguments) if one.dtype in precision.HALVES}
            arguments = rebuild(arguments, lambda _, value: wide.get(id(value), value))
        return runner, arguments


def _results_in(output: Any) -> dict[int, Tensor]:
    """A cache is no result: under rotary positions, it differs harmlessly."""
    named = output.items() if isinstance(output, Mapping) else (("", part) for part in parts_of(output))
    caches = [] if isinstance(output, Tensor) else [p for n, p in named if cache_tensor(str(n), p, False) is not None]
    skipped = {id(tensor) for tensor in tensors_in(caches)}
    return {index: tensor for index, tensor in enumerate(tensors_in(output)) if id(tensor) not in skipped}
