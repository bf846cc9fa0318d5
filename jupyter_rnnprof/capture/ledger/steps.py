"""Decides where each step of the user's loop begins. Nothing else numbers steps: all others hold a ``StepLog``.

A step begins when a model is called after a backward, or when the step's first model is called again. The second may be
the next batch or another view of the same one, and only a backward that reaches both calls tells. So that step is in
doubt for as long as the earlier call's graph is alive, and is joined to the earlier step if such a backward comes.
"""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

import torch
from torch import Tensor

from ...support.frames import running_expression, stack
from ..hooks.graph import nodes_of
from ..naming.layers import LayerId


class _Token:
    """Only the autograd graph holds it, so it dies with the graph."""


@dataclass(eq=False, slots=True)
class StepLog:
    """One step, or a part of one if it has been joined to an earlier."""

    number: int  # As it stood when the step began. Warm-up steps are below 0.
    earliest: int  # The lowest index that it could then still end with.
    ordinal: int  # How many began before it, joined or not.
    site: Hashable  # The expressions that made its first call, and the modes.
    start: float
    macs: int = 0
    backward: bool = False
    joined_to: "StepLog | None" = None
    graph: "weakref.ref[_Token] | None" = None
    may_lead: bool = False  # It may be the next step's first call, made without gradients, as for a pseudo-label.

    @property
    def whole(self) -> "StepLog":
        step = self
        while step.joined_to is not None:
            step = step.joined_to
        return step

    @property
    def index(self) -> int:
        """The step that it is, or is part of, as far as is known now."""
        return self.whole.number

    @property
    def awaits_backward(self) -> bool:
        return self.graph is not None and self.graph() is not None


class StepCounter:
    """``skip`` is the number of warm-up steps."""

    def __init__(self, skip: int) -> None:
        self.skip = skip
        self.begun = 0
        self.joins: set[Literal["views", "loop"]] = set()  # Of calls made by different expressions, or by one.
        self.unlogged = False  # Whether a first model was called again in a step that was known to await its backward.
        self._steps: list[StepLog] = []  # Since the last one that ended with a backward.
        self._ended = 0  # How many of those are sure to have ended.
        self._reached: int | None = None
        self._first_model: LayerId | None = None
        self.training_sites: set[Hashable] = set()  # Where the steps that had a backward began.

    @property
    def current(self) -> StepLog | None:
        return self._steps[-1] if self._steps else None

    @property
    def is_alone(self) -> bool:
        """Whether there is no earlier step that a backward could join the current one to."""
        return len(self._steps) == 1

    def begin(self, model: LayerId | None, training: bool = False) -> StepLog | None:
        """The new step, if this outermost call begins one. ``model`` is None for an operator."""
        last, steps, grad = self.current, self._steps, torch.is_grad_enabled()
        if last is not None and not last.backward:
            if model is None or model is not self._first_model or model.cell:
                return None
            if grad and last.site in self.training_sites:
                self.unlogged = True
                return None
        site = hash((grad, training, *map(running_expression, stack())))
        if last is not None and last.backward:
            if len(steps) > 1 and steps[-2].may_lead and steps[-2].site == site:  # The loop turns there.
                self._join(len(steps) - 2)
            self.training_sites.add(steps[-1].site)
            last, self._steps, self._ended = steps[-1], [], 0
        elif last is not None:
            last.may_lead = grad and last.site not in (site, *(step.site for step in steps[-2:-1]))
        number = -self.skip if last is None else last.number + 1
        step = StepLog(number, self._earliest(number, site), self.begun, site, perf_counter())
        self._steps.append(step)
        self._first_model, self._reached, self.begun = model, None, self.begun + 1
        return step

    def returned(self, outputs: Iterable[Tensor]) -> None:
        """An outermost call gave these."""
        step = self._steps[-1]
        token = (step.graph and step.graph()) or _Token()
        step.graph = weakref.ref(token)
        for node in nodes_of(outputs):
            node.metadata[token] = None

    def reached(self, step: StepLog) -> None:
        """The running backward pass reached a call of that step."""
        place = step.index - self._steps[0].number
        if place >= 0 and (self._reached is None or place < self._reached):
            self._reached = place

    def end_backward(self) -> None:
        if self._reached is not None and self._reached < len(self._steps) - 1:
            self._join(self._reached)
        self._steps[-1].backward, self._reached = True, None

    def _join(self, place: int) -> None:
        for step in self._steps[place + 1 :]:
            step.joined_to = self._steps[place]
        self._steps[place].backward = True
        self.joins.add(
            "views" if len({step.site for step in self._steps[place:]}) == len(self._steps) - place else "loop"
        )
        del self._steps[place + 1 :]

    def _earliest(self, number: int, site: Hashable) -> int:
        """The first step that one which begins now could be joined to."""
        steps = self._steps
        # A call that is made again, after its last call's graph has gone, is in a loop whose turns are steps.
        for place in range(max(self._ended, len(steps) - 2), len(steps)):
            if steps[place].site == site and not steps[place].awaits_backward:
                self._ended = place + 1
        while self._ended < len(steps):
            step, *later = steps[self._ended : self._ended + 2]
            if step.awaits_backward or (step.may_lead and all(each.awaits_backward for each in later)):
                return step.number
            self._ended += 1
        return number
