"""Follows the result of a pooling or a loss, since the cell may yet undo what the padding did to it."""

import weakref
from collections.abc import Container, Iterable
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import Tensor

from ...results.leak import Cause
from ...support.nesting import tensors_in
from ..hooks.state import Args, Kwargs
from .functions import LOSSES
from .maps import name_of

_SCALE_FREE = ("normalize", "cosine_similarity", "cosine_embedding_loss", "layer_norm", "rms_norm", "argmax")
_SELECTIONS = ("where", "masked_fill", "masked_select", "setitem")


class Use(Enum):
    """What the cell did with the result of a pooling or a loss."""

    KEPT = auto()  # A layer or a loss took it as it was.
    RESCALED = auto()
    DROPPED = auto()  # Only some rows were taken, or one number to log.


class ResultUses:
    """It keeps no tensor alive."""

    def __init__(self) -> None:
        self.followed: dict[int, tuple[weakref.ref[Tensor], Cause, set[Use]]] = {}

    def note(self, tensor: Tensor, cause: Cause, uses: set[Use]) -> None:
        self.followed[id(tensor)] = (weakref.ref(tensor, partial(self.followed.pop, id(tensor))), cause, uses)

    def add(self, tensors: Iterable[Tensor], use: Use) -> None:
        for tensor in tensors:
            if (entry := self.followed.get(id(tensor))) is not None:
                entry[2].add(use)

    def see(self, func: Any, args: Args, kwargs: Kwargs, output: Any, positions: Container[int]) -> None:
        """``positions`` has the ids of the tensors that still have a model's positions."""
        tensors = list(tensors_in((*args, *kwargs.values())))
        for tensor in tensors:
            if (entry := self.followed.get(id(tensor))) is None:
                continue
            others = [other for other in tensors if other is not tensor and other.dim()]
            weighs = entry[1] is Cause.SOFTMAX and any(id(other) in positions for other in others)
            use = Use.KEPT if weighs else _use(func, entry[1], tensor, others, output)
            if use is not None:
                entry[2].add(use)
                if output is tensor or output is None:  # It was changed in place.
                    del self.followed[id(tensor)]
            elif isinstance(output, Tensor):
                self.note(output, *entry[1:])


def _use(func: Any, cause: Cause, tensor: Tensor, others: list[Tensor], output: Any) -> Use | None:
    """None if the output stands for the result from now on."""
    name = name_of(func)
    if cause is Cause.LOSS:
        return Use.RESCALED if name in ("mul", "div") else None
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
