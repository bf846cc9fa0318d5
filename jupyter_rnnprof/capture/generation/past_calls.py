"""What the search for loops reads of a call's arguments, and remembers of the call."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from ..hooks.call_log import CallLog
from ..hooks.state import Args, Kwargs
from ..ledger.generations import GENERATED, Moment
from ..ledger.ledger import LooseWork
from ..naming.layers import LayerId
from ..padding.caches import cache_tensor, is_filled
from . import turn_axes
from .feedback import Feedback, Name, Shape
from .stop_tests import Sign

_TOKEN_TYPES = (torch.int64, torch.int32)


@dataclass(slots=True)
class CallInputs:
    """The arguments of an outermost call that is about to run."""

    tensors: list[Tensor]
    tokens: dict[Name, Tensor]
    named: list[tuple[Name, Any]]

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs) -> "CallInputs":
        named: list[tuple[Name, Any]] = [*enumerate(args), *kwargs.items()]
        named += [item for _, value in named if isinstance(value, dict) for item in islice(value.items(), 64)]
        tensors = [(name, value) for name, value in named if isinstance(value, Tensor) and not value.is_nested]
        tokens = {name: one for name, one in tensors if one.dtype in _TOKEN_TYPES and one.dim() <= 2 and one.numel()}
        inner = (one for _, value in named if type(value) is tuple for one in value[:8] if isinstance(one, Tensor))
        return cls([*(tensor for _, tensor in tensors), *inner], tokens, named)

    def has_cache(self) -> bool:
        cached = (cache_tensor(str(name), value, first=name == 0) for name, value in self.named if value is not None)
        return any(tensor is not None and is_filled(tensor) for tensor in cached)


@dataclass(slots=True)
class PastCall:
    """It holds no tensor of the user's."""

    number: int
    layer: LayerId
    call_log: CallLog
    began: Moment
    tokens: dict[Name, Shape]
    embedded: Shape | None  # The rows and width of its first tensor of vectors.
    origins: list[tuple[int, SequenceAxis | None]]  # Of each tensor, the call and the batch that it came from.
    loose: LooseWork  # As it stood before the call.
    evidence: list[SequenceAxis] = field(default_factory=list)
    in_doubt: bool = False  # The evidence was in conflict.
    has_cache: bool = False
    signs: list[Sign] = field(default_factory=list)  # Those that followed it.


def prompt_and_memory(turn: list[PastCall], first: Feedback) -> tuple[SequenceAxis, list[SequenceAxis]]:
    """The prompt, and the other sequences that the first turn read."""
    call, rows, width = turn[0], first.rows, first.width
    read = [axis for each in turn for axis in each.evidence if axis.rows == rows]
    inherited = [axis for each in turn for _, axis in each.origins if axis is not None and axis.rows == rows]
    embedded = first.name is not None and first.name not in call.tokens
    own = [one for one in call.evidence if (one.rows, one.width) == (rows, width) and (embedded or not one.computed)]
    prompt = min(own, key=lambda axis: axis.name != first.name, default=SequenceAxis(rows, width))
    memory = [
        replace(axis, computed=axis.computed or any(other.width == axis.width for other in inherited))
        for axis in turn_axes.distinct([*(one for one in read if one.width != width), *inherited])
        if axis.width > 1 and (axis.width, axis.lengths) != (prompt.width, prompt.lengths)
    ]
    if width == 1 or (prompt.lengths is None and not call.in_doubt):  # Tokens that show no padding have none.
        prompt = replace(prompt, lengths=(width,) * rows, source=prompt.source or "the prompts, which show no padding")
    return replace(prompt, name=(prompt.name or "prompts") if width > 1 else GENERATED), memory
