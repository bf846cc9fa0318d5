"""Finds the fastest way to unpad one kind of call that gives the padded run's results. It runs in the child.

A few of the batch's rows run padded and unpadded, and the outputs, the gradients and whatever the model keeps are
compared. If groups of rows change them and trimming does not, the plan trims the batch in one call. The user's hooks
are left out, and a branch that those rows do not take is not covered.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..capture.naming.layers import LayerNames
from ..capture.padding.caches import names_cache
from ..capture.padding.model_call import ModelCall
from ..lengths.grouping import RowGroup
from ..rerun import precision
from ..rerun.errors import CannotRerun
from ..rerun.sample import GradModes, KeptModel
from ..support import torch_internals
from ..support.arrays import Ints
from ..support.formatting import percent
from ..support.guards import UserCodeError
from ..support.nesting import rebuild
from .arguments import ArgumentLayout, trimmed, with_leaves
from .errors import Inconclusive, NotExact
from .gaps import MASKING, gap_between, scale_of
from .output_roles import OutputRoles
from .outputs import OutputRole
from .plan import UnpadPlan, call_with
from .prices import prices_of
from .survey import LayerSurvey
from .trial import Outcome, Trials
from .wrapping import forward_beneath

FEWEST_ROWS = 4  # Two groups of two.
_GRADIENT_SLACK = 20  # Gradients are sums of many terms that cancel, so they round more.
_NEGLIGIBLE_GRADIENT = 1e-3  # Of the largest. A key's bias, for one, has no gradient but rounding.


@dataclass(eq=False)
class CheckedCall:
    """A call with padding, and the readings of its arguments to try, each with the lengths that it gives."""

    model: KeptModel
    modes: GradModes
    arguments: dict[str, Any]
    positional: int
    layouts: dict[ArgumentLayout, Ints]
    most_rows: int = 9
    distributed: bool = False

    @classmethod
    def of(cls, call: ModelCall, layouts: list[ArgumentLayout]) -> "CheckedCall":
        def detached(_: str, value: Any) -> Any:
            return value.detach().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

        lengths = {layout: layout.lengths(call.leaves) for layout in layouts}
        model = KeptModel(call.module, LayerNames())
        return cls(model, call.modes, rebuild(call.arguments, detached), call.positional, lengths)


def find_plan(call: CheckedCall, *, progress: Callable[[float], None] | None = None) -> UnpadPlan | NotExact:
    """The plan, or the reason that there is none."""
    precision.without_tf32()
    reasons = []
    for widened in (True, False):
        trials = Trials(call.model, call.modes, call.positional, widened=widened)
        for layout, lengths in call.layouts.items():
            try:
                return _Check(call, trials, layout, lengths).plan()
            except CannotRerun:
                raise
            except UserCodeError as error:
                reasons.append(error)
        if exact := [reason for reason in reasons if isinstance(reason, NotExact)]:
            return type(exact[0])(str(exact[0]))
    return NotExact(f"it does not run on a few trimmed rows ({reasons[0]})")


class _Inexactness(NamedTuple):
    """A difference from the padded run, in words."""

    text: str
    path: str | None = None  # Of the result that changed. None if the run itself failed.


class _Check:
    def __init__(self, call: CheckedCall, trials: Trials, layout: ArgumentLayout, lengths: Ints) -> None:
        self._call, self._trials, self._layout = call, trials, layout
        self._values = list(_argument_leaves(call.arguments).values())
        self._width = layout.size(self._values)[1]
        self._rows, wide = _chosen_rows(lengths, self._width, call.most_rows)
        self._lengths, every = lengths[self._rows], np.arange(len(self._rows))
        self._wide = RowGroup(every[wide], self._width, False)
        self._narrow = RowGroup(every[~wide], int(self._lengths[~wide].max()), False)
        self._every = RowGroup(every, self._width, False)
        self._padded = cache(self._run_padded)

    def plan(self) -> UnpadPlan:
        if self._narrow.width == self._width:
            raise NotExact("its labels or other arguments reach into the padding")
        results = self._padded(tuple(self._every.rows)).leaves.values()
        if any(isinstance(one, Tensor) and one.numel() == 1 and one.isnan() for one in results):
            raise Inconclusive("its loss is NaN on the rows that were checked, as when none of their labels counts")
        plan, survey = self._surveyed()
        bare = replace(plan, position_wise={}, prices=replace(plan.prices, skipped_share=0.0))
        groups = [self._wide, self._narrow]
        if change := self._obstacle(survey) or self._difference(plan, self._every, groups):
            if leak := self._difference(bare, self._narrow, [self._narrow]):
                raise NotExact(self._cause(leak))
            change = self._obstacle(survey) or self._difference(bare, self._every, groups)
            if not change or self._difference(plan, self._every, [self._every]):
                plan = bare
        keeps_width = any(role.strided for role in plan.outputs.values())
        why_whole = f"{change.text} when its rows run in groups" if change else ""
        if why_whole and keeps_width:
            raise NotExact(why_whole)
        prices = replace(plan.prices, splits=not why_whole, keeps_width=keeps_width)
        return replace(plan, prices=prices, why_whole=why_whole)

    def _surveyed(self) -> tuple[UnpadPlan, LayerSurvey]:
        """A plan that has yet to be tried."""
        trials, survey, parts = self._trials, LayerSurvey(), []
        padded, model = self._padded(tuple(self._every.rows)), trials.fresh_model()
        for group in (self._wide, self._narrow):
            with survey.watching(model, len(group.rows), group.width):
                parts.append(trials.run(model, self._arguments(group), _as_written).leaves)
        self._tolerance = precision.COARSE_TOLERANCE if survey.half else precision.TOLERANCE
        self._roles = OutputRoles(self._layout, self._lengths, [self._wide, self._narrow], padded, parts)
        with trials.conditions():
            layers = dict(survey.position_wise(model, self._tolerance)) if np.ptp(self._lengths) else {}
        roles = self._roles.learn(trials.clues)
        if groups := self._roles.telling_groups(roles):
            parts = [trials.run(model, self._arguments(group), _as_written).leaves for group in groups]
            roles = self._roles.narrowed(roles, groups, parts)
        half = survey.half or bool(self._call.modes.autocast) or trials.was_half
        prices = prices_of(model, layers, self._values[self._layout.anchor].device, self._call.modes.grad, half)
        return UnpadPlan(self._layout, roles, prices, layers, self._returned(padded)), survey

    def _returned(self, padded: Outcome) -> str | None:
        """A model may write to its arguments only to hand its results back in a dict that it was given."""
        before = _argument_leaves(self._call.arguments)
        after = _argument_leaves(padded.call.arguments)
        returned = next((name for name, value in padded.call.arguments.items() if value is padded.output), None)
        written = [leaf.path for leaf in padded.call.leaves if _was_written(leaf.value, leaf.version)]
        if not hasattr(padded.output, "update"):
            returned = None
        if written or (returned is None and before.keys() != after.keys()):
            raise NotExact(f'it changes its argument "{[*written, *(before.keys() ^ after.keys())][0]}"')
        return returned

    def _obstacle(self, survey: LayerSurvey) -> _Inexactness | None:
        if {len(self._rows), len(self._narrow.rows)} <= self._trials.clues.drawn:
            return _Inexactness("a random choice of rows, as in mixup, would be among fewer")
        refused = survey.reentrant and self._call.distributed
        return _Inexactness("DDP refuses its reentrant checkpoints") if refused else None

    def _arguments(self, group: RowGroup) -> dict[str, Any]:
        rows = self._rows[group.rows]
        cut = self._layout.cut(self._values, group._replace(rows=rows), torch.from_numpy(rows))
        return with_leaves(self._call.arguments, cut)

    def _run_padded(self, rows: tuple[int, ...]) -> Outcome:
        batch = RowGroup(np.array(rows), self._width, False)
        return self._trials.run(self._trials.fresh_model(), self._arguments(batch), _as_written)

    def _difference(self, plan: UnpadPlan, batch: RowGroup, groups: list[RowGroup]) -> _Inexactness | None:
        """The first thing that changes if this batch is run as these groups."""
        lengths, padded = self._lengths[batch.rows], self._padded(tuple(batch.rows))
        groups = [RowGroup(np.searchsorted(batch.rows, one.rows), one.width, True) for one in groups]
        arguments = self._arguments(batch._replace(width=self._width))
        try:
            unpadded = self._trials.run(
                self._trials.fresh_model(),
                arguments,
                lambda call: plan.run(forward_beneath(call.module), call, lengths, groups),
            )
        except CannotRerun:
            raise
        except UserCodeError as error:
            return _Inexactness(str(error) if isinstance(error, NotExact) else f"it raises {error}")
        reals = {path: self._roles.real(path, role, lengths) for path, role in plan.outputs.items()}
        real = {path: flags for path, flags in reals.items() if flags is not None}
        changes = self._changes(plan.outputs, padded, unpadded, real, len(groups) > 1)
        past = (_Inexactness(f"{what} changes{_by(gap)}", what) for what, gap in changes if not gap <= self._tolerance)
        return next(past, None)

    def _changes(
        self, roles: dict[str, OutputRole], padded: Outcome, unpadded: Outcome, real: dict[str, Tensor], split: bool
    ) -> Iterator[tuple[str, float]]:
        """Each with its size, relative to the largest value."""
        cropped = False
        for path, role in roles.items():
            old, new, flags = padded.leaves[path], unpadded.leaves[path], real.get(path)
            for axis in () if split else role.strided:
                size, cropped = new.size(axis), True
                old, flags = (trimmed(one, axis, size, self._layout.side) for one in (old, real[path]))
            yield f'"{path}"', gap_between(old, new, flags)
            if (
                role.fill <= -MASKING
                and old.shape == new.shape
                and ((old <= -MASKING) & (new > -MASKING)).any()
                and len(role.times) < 2
            ):
                yield f'the masking of "{path}"', math.inf
        for name in sorted(padded.state.keys() | unpadded.state.keys()):
            old, new = padded.state.get(name), unpadded.state.get(name)
            # An activation that it keeps, such as attention's weights, is that of the trimmed batch.
            if split or not isinstance(old, Tensor) or old.shape == getattr(new, "shape", None):
                yield f'"{name.strip()}", which it keeps,', gap_between(old, new)
        for outcome in () if cropped else (padded, unpadded):
            if not outcome.gradients:
                self._trials.backward(outcome, real)
        least = _NEGLIGIBLE_GRADIENT * max((scale_of(one) for one in padded.gradients.values()), default=0.0)
        for name in sorted(padded.gradients.keys() | unpadded.gradients.keys()) if not cropped else ():
            gap = gap_between(padded.gradients.get(name), unpadded.gradients.get(name), least=least)
            yield f'the gradient of "{name}"', gap / _GRADIENT_SLACK

    def _cause(self, change: _Inexactness) -> str:
        padded = self._padded(tuple(self._narrow.rows))
        norms = (one for one in padded.call.module.modules() if hasattr(one, "track_running_stats"))
        if change.path is None:
            return f"{change.text} on a narrower batch"
        if any(one.training or not one.track_running_stats for one in norms):
            cause = "It normalises with batch statistics, which padding is part of"
        elif padded.drew:
            cause = "It draws random numbers outside torch, so its results cannot be compared"
        elif any(map(names_cache, change.path.split("."))):
            cause = "Pass use_cache=False if the cache is not needed"
        else:
            cause = "If that is a leak of padding, run.leaks() in a profile finds its place"
        return f"{change.text} when its padding is trimmed. {cause}"


def _as_written(call: ModelCall) -> Any:
    return call_with(forward_beneath(call.module), call.arguments, call.positional)


def _argument_leaves(arguments: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    rebuild(arguments, found.setdefault)
    return found


def _was_written(value: Any, version: int) -> bool:
    return isinstance(value, Tensor) and torch_internals.version_of(value) != version


def _chosen_rows(lengths: Ints, width: int, most: int) -> tuple[Ints, Any]:
    """Rows from the longest to the shortest, and which of them are to stay at the batch's width.

    Both groups are ragged if they can be, and the narrow one's longest row is not the batch's.
    """
    order = np.argsort(-lengths, kind="stable")
    count = max(FEWEST_ROWS, min(most, len(order)))
    shorter = order[lengths[order] < lengths.max()]
    shorter = shorter if len(shorter) else order
    wide = order[np.linspace(0, len(order) - 1, count - count // 2).round().astype(int)]
    narrow = shorter[np.linspace(len(shorter) // 4, len(shorter) - 1, count // 2).round().astype(int)]
    rows = np.concatenate([wide, narrow])
    ranks = np.argsort(-lengths[rows], kind="stable")
    return rows[ranks], ranks < len(wide)


def _by(gap: float) -> str:
    return f" by {percent(gap, 2 if gap < 0.01 else 0)}" if math.isfinite(gap) else ""
