"""What earlier calls have shown that bears on the next."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ...rerun.axes import Rows, SequenceAxis
from ...rules.work import Stride
from .crossing import Crossing


@dataclass(slots=True)
class ModelHistory:
    """Of one model. It keeps no tensor alive."""

    time_major: bool  # What its layers say, for when the sizes cannot.
    layout: object = None  # Of its last call whose step was not in doubt.
    tensors: list["weakref.ref[Tensor]"] | None = None  # Those of its last call.
    crossings: defaultdict[str, Crossing] = field(default_factory=lambda: defaultdict(Crossing))  # By the path.
    zero_is_data: set[str] = field(default_factory=set)  # The paths of ids that had a 0 inside a row, and no padding.

    def was_given(self, tensor: Tensor) -> bool:
        return any(one() is tensor for one in self.tensors or ())


@dataclass(slots=True)
class StrideHistory:
    """The convolutions that the latest batches went through, which give the lengths of what came out."""

    _latest: deque[tuple[SequenceAxis, list[Stride]]] = field(default_factory=lambda: deque(maxlen=8))

    def note(self, axis: SequenceAxis, strides: list[Stride]) -> None:
        self._latest.appendleft((axis, strides))

    def widths_of(self, origin: SequenceAxis) -> dict[int, Rows]:
        strides = next((strides for axis, strides in self._latest if axis == origin), [])
        return after_strides(origin.width, origin.lengths or (), strides)


def after_strides(width: int, lengths: Rows, strides: Iterable[Stride]) -> dict[int, Rows]:
    """The rows' lengths at each width that the convolutions give, this one first."""
    found = {width: lengths}
    for before, offset, stride in strides:
        if before in found and (after := (before + offset) // stride) not in found:
            found[after] = tuple(length and max(0, (length + offset) // stride) for length in found[before])
    return found
