"""Follows the result of a pooling or a loss, since the cell may yet undo what the padding did to it.

Only the kind of use is judged. The factor of a rescaling is not checked, nor what a masked sum is divided by.
"""

import weakref
from collections.abc import Container, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...results.leak import Cause
from ...support.nesting import tensors_in
from ..hooks.state import Args, Kwargs
from .functions import LOSSES
from .maps import name_of
from .outputs import OutputPositions

_SCALE_FREE = ("normalize", "cosine_similarity", "cosine_embedding_loss", "layer_norm", "rms_norm", "argmax")
_SELECTIONS = ("where", "masked_fill", "masked_select", "setitem")


class Use(Enum):
    """What the cell did with the result of a pooling or a loss."""

    KEPT = auto()  # A layer or a loss took it as it was.
    RESCALED = auto()
    DROPPED = auto()  # Only some rows were taken, or one number to log.
    SCALED = auto()  # Even by a number, after which it is still followed.
    CORRECTED = auto()  # A sum, less something that may be what the padding added.


class Reduction(NamedTuple):
    """One run of a pooling or a loss. All runs of its line share ``uses``."""

    cause: Cause
    uses: set[Use]
    summed: OutputPositions | None  # For a sum, the output that it is of.


class ResultUses:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self.followed: dict[int, tuple[weakref.ref[Tensor], Reduction]] = {}

    def note(self, tensor: Tensor, reduction: Reduction) -> None:
        self.followed[id(tensor)] = (weakref.ref(tensor, partial(self.followed.pop, id(tensor))), reduction)

    def add(self, tensors: Iterable[Tensor], use: Use) -> None:
        for tensor in tensors:
            if (reduction := self._of(tensor)) is not None:
                reduction.uses.add(use)

    def see(self, func: Any, args: Args, kwargs: Kwargs, output: Any, positions: Container[int]) -> None:
        """``positions`` has the ids of the tensors that still have a model's positions."""
        tensors, name = list(tensors_in((*args, *kwargs.values()))), name_of(func)
        if name == "sub" and len(tensors) == 2 and _may_correct(*map(self._of, tensors)):
            self.add(tensors, Use.CORRECTED)
        for tensor in tensors:
            if (reduction := self._of(tensor)) is None:
                continue
            others = [other for other in tensors if other is not tensor and other.dim()]
            weighs = reduction.cause is Cause.SOFTMAX and any(id(other) in positions for other in others)
            if name in ("mul", "div") and not weighs:
                reduction.uses.add(Use.SCALED)
            use = Use.KEPT if weighs else _use(func, reduction.cause, tensor, others, output)
            if use is not None:
                reduction.uses.add(use)
                if output is tensor or output is None:  # It was changed in place.
                    del self.followed[id(tensor)]
            elif isinstance(output, Tensor):
                self.note(output, reduction)

    def _of(self, tensor: Tensor) -> Reduction | None:
        entry = self.followed.get(id(tensor))
        return None if entry is None else entry[1]


def _may_correct(first: Reduction | None, second: Reduction | None) -> bool:
    """The difference of two sums is no correction if they are of two calls, or are rows of the same sum."""
    if first is None or first.summed is None:
        return False
    if second is None:
        return first.cause is not Cause.LOSS
    return second is not first and second.summed is first.summed


def _use(func: Any, cause: Cause, tensor: Tensor, others: list[Tensor], output: Any) -> Use | None:
    """None if the output stands for the result from now on."""
    name = name_of(func)
    if cause is Cause.LOSS:
        return None
    if name in _SELECTIONS or (name == "getitem" and others and output.numel() < tensor.numel()):
        return Use.DROPPED
    if (
        name == "mul"
        and cause is not Cause.MEAN
        and any(one.numel() == len(one) and one.shape[:1] == tensor.shape[:1] for one in others)
    ):
        return Use.DROPPED  # By a mask of rows.
    if name in _SCALE_FREE or (others and name in ("mul", "div")):
        return Use.RESCALED
    if func in LOSSES or (name == "sub" and others):
        return Use.KEPT
    if not isinstance(output, Tensor):
        return None if tensor.dim() else Use.DROPPED  # One number, read to be logged.
    return None if output.dim() or output.requires_grad else Use.DROPPED
