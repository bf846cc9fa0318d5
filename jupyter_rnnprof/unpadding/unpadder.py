"""Decides, for each call of one model, whether to unpad it. A mode's first batch with padding goes to the check."""

import math
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..capture.grouped_calls import GroupedCall, left_out_of_times
from ..capture.naming.layers import LayerNames
from ..capture.padding.caches import is_cache
from ..capture.padding.claims import PaddingEvidence
from ..capture.padding.model_call import ModelCall
from ..lengths.grouping import RowGroup
from ..rerun.child import Child, end_idle_child
from ..rerun.errors import CannotRerun
from ..rerun.replica import LeftBehind
from ..speedup.stock import transform_in_force
from ..support import torch_internals
from ..support.arrays import Ints
from ..support.guards import OwnCode, UserCodeError, user_code
from .arguments import ArgumentLayout, NoPadding, layouts_of
from .check import CheckedCall, find_plan
from .errors import Inconclusive, NotExact
from .plan import UnpadPlan
from .wrapping import forward_beneath

_MOST_CHECKS = 24  # For one model.
_MOST_MODES = 256
_MOST_FAILURES = 8  # Of calls in a row whose groups raise, or of checks that are inconclusive.
_COUNTS = {"step", "steps", "epoch", "iter", "iteration", "idx", "batch", "width", "seq", "items"}


class _Checked(NamedTuple):
    """A plan, and what its check covered."""

    plan: UnpadPlan
    layers: Hashable
    ragged: bool
    loose: bool  # Even its longest row had padding.
    widest: float


@dataclass
class _Mode:
    """Calls that differ only in their batches."""

    checked: list[_Checked] = field(default_factory=list)
    no_padding: NoPadding | None = None
    failures: int = 0
    refusals: int = 0  # Plans that it has stay in use when a later check is refused.

    def failed(self, plan: UnpadPlan, error: UserCodeError) -> None:
        """Outputs that belie a plan, unlike an error of the model's own, call for a new check."""
        self.failures += 1
        if isinstance(error, NotExact):
            self.checked = [each for each in self.checked if each.plan is not plan]


class _Unpadded(NamedTuple):
    call: ModelCall
    mode: _Mode
    plan: UnpadPlan
    lengths: Ints
    groups: list[RowGroup]


def tell(model: nn.Module, what: str) -> None:
    """It is shown, and not raised as a warning, which a filter could turn into an error in the user's run."""
    warnings.showwarning(f"{type(model).__name__} {what}.", RuntimeWarning, "rp.unpad", 0, line="")


class Unpadder(LeftBehind):
    def __init__(
        self, find_plan: Callable[[ModelCall, list[ArgumentLayout]], UnpadPlan | NotExact] | None = None
    ) -> None:
        self._find_plan = find_plan or _in_child
        self._modes: dict[Hashable, _Mode] = {}
        self._told: set[str] = set()
        self._checks = 0
        self._running = threading.Lock()

    def call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = forward_beneath(model)
        if torch.compiler.is_compiling():
            _tell_of_compiler()
        elif not self._running.locked():  # A call from inside it, or from another thread, runs as before.
            with self._running:
                if (unpadded := self._prepared(model, args, kwargs)) is not None:
                    try:
                        return self._run(unpadded, forward, args, kwargs)
                    except UserCodeError as error:
                        unpadded.mode.failed(unpadded.plan, error)
                        self._tell(model, "ran a batch as before, because its groups of rows failed", f" ({error})")
        return forward(*args, **kwargs)

    def _run(self, unpadded: _Unpadded, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, mode, plan, lengths, groups = unpadded
        size = plan.layout.size([leaf.value for leaf in call.leaves])
        with GroupedCall(call, size, lengths) as watched, user_code():
            output = plan.run(forward, call, lengths, groups, watched.group)
        mode.failures = 0
        if plan.returned is None:
            return output
        given = dict(zip(call.arguments, (*args, *kwargs.values()), strict=True))[plan.returned]
        given.update(output)
        return given

    def _prepared(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Unpadded | None:
        """None if the call is to run as before."""
        with OwnCode(lambda problem: self._tell(model, "runs as before, because unpad failed", f" ({problem})")):
            try:
                _refuse_other_uses()
                with torch_internals.unobserved():
                    return self._planned(ModelCall.of(model, args, kwargs))
            except (NotExact, CannotRerun) as reason:
                self._tell(model, f"runs as before, because {reason}")
        return None

    def _planned(self, call: ModelCall) -> _Unpadded | None:
        if call.has_cache or any(is_cache(name, value) for name, value in call.arguments.items()):
            raise NotExact("it is given a cache to fill, as in generate()")
        if call.training:  # A gradient cache repeats such a call with gradients, and relies on the same dropout masks.
            call.modes = replace(call.modes, grad=True, inference=False)
        if (key := _key(call)) not in self._modes and len(self._modes) >= _MOST_MODES:
            raise NotExact("it gets too many kinds of call")
        mode = self._modes.setdefault(key, _Mode())
        if mode.failures >= _MOST_FAILURES or (mode.refusals >= _MOST_FAILURES and not mode.checked):
            return None
        call.wait_for_copies()
        values = [leaf.value for leaf in call.leaves]
        for checked in (each for each in mode.checked if each.plan.layout.fits(values)):
            plan = checked.plan
            lengths, width = plan.layout.lengths(call.leaves), plan.layout.size(values)[1]
            if lengths.min() == width:
                return None
            if width > checked.widest:
                raise NotExact(f"a batch is wider than the {checked.widest:,} positions that it was made for")
            if (checked.ragged or not np.ptp(lengths)) and (checked.loose or lengths.max() == width):
                groups = plan.groups(call, lengths)
                if len(groups) == 1 and groups[0].width == width and not groups[0].skips:
                    return None
                if checked.layers == _layers(call.module):
                    return _Unpadded(call, mode, plan, lengths, groups)
        try:
            return self._planned(call) if mode.refusals < _MOST_FAILURES and self._check(call, mode) else None
        except (NotExact, CannotRerun) as reason:
            mode.refusals += 1 if isinstance(reason, Inconclusive) else _MOST_FAILURES
            raise

    def _check(self, call: ModelCall, mode: _Mode) -> bool:
        """Says whether it added a plan, which it cannot from a batch without padding."""
        if mode.no_padding is not None and mode.no_padding.holds(call.leaves):
            return False
        if torch_internals.current_node() is not None:  # Backward is repeating a call that ran as before.
            return False
        if isinstance(layouts := layouts_of(call), NoPadding):
            mode.no_padding = layouts
            return False
        if (checks := self._checks + 1) > _MOST_CHECKS:
            raise NotExact("it gets too many kinds of call")
        self._checks = checks
        with left_out_of_times():
            plan = self._find_plan(call, layouts)
        if isinstance(plan, NotExact):
            raise plan
        if plan.why_whole:
            self._tell(call.module, f"skips only part of its padding, because {plan.why_whole}")
        lengths, width = plan.layout.lengths(call.leaves), plan.layout.size([leaf.value for leaf in call.leaves])[1]
        covered = _layers(call.module), bool(np.ptp(lengths)), lengths.max() < width, _trained_width(call.module)
        mode.checked.insert(0, _Checked(plan, *covered))
        return True

    def _tell(self, model: nn.Module, what: str, detail: str = "") -> None:
        """Once, whatever the figures in it."""
        if (kind := "".join(filter(str.isalpha, what))) not in self._told:
            self._told.add(kind)
            tell(model, what + detail)


def _in_child(call: ModelCall, layouts: list[ArgumentLayout]) -> UnpadPlan | NotExact:
    checked = CheckedCall.of(call, layouts)
    checked.distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    devices = {tensor.device for tensor in (*call.tensors(), *call.module.parameters())}
    child = Child(LayerNames(), lambda: [checked], devices, slowest=0.0)
    try:
        return child.run(partial(find_plan, checked))
    except CannotRerun as error:
        return NotExact(f"it could not be checked in another process: {error}")
    finally:
        end_idle_child(child)


def _refuse_other_uses() -> None:
    if transform := transform_in_force():
        raise NotExact(transform)
    if torch_internals.saved_tensors_hooked():
        raise NotExact("all of it runs in a checkpoint that is not reentrant, or under hooks on its saved tensors")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise NotExact("a CUDA graph is being captured")


def _key(call: ModelCall) -> Any:
    """A number may be a switch, unless it is named as a count or a size. A factor is one while it is zero."""
    switches = tuple(
        bool(leaf.value) if leaf.words & _COUNTS or leaf.sounds_like_lengths else leaf.value
        for leaf in call.leaves
        if isinstance(leaf.value, int)
    )
    settings = tuple(
        (name, value if isinstance(value, str) else bool(value))
        for name, value in (*call.arguments.items(), *vars(call.module).items())
        if isinstance(value, str | int | float | None)
    )
    return call.signature(PaddingEvidence()), call.positional, switches, settings


def _trained_width(model: nn.Module) -> float:
    """Past it, Hugging Face's rotary embeddings may stretch to the batch's longest row."""
    config = getattr(model, "config", None)
    settings = {**getattr(config, "__dict__", {}), **(getattr(config, "rope_parameters", None) or {})}
    limits = (value for name, value in settings.items() if name.endswith("max_position_embeddings"))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=math.inf)


def _layers(model: nn.Module) -> Hashable:
    """It changes when a layer is replaced, added, or set to train."""
    found, pending = [], [model]
    for layer in pending:
        found.append((type(layer), layer.training))
        pending += [child for child in layer._modules.values() if child is not None]
    return hash(tuple(found))


def _tell_of_compiler() -> None:
    """The compiler calls this once as it traces, and leaves it out of the graph."""
    warnings.showwarning("A model runs as before under torch.compile.", RuntimeWarning, "rp.unpad", 0, line="")


torch_internals.mark_constant(_tell_of_compiler)
