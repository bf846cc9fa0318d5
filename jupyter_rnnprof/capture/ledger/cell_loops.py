"""What is kept of the loops over RNN cells: one turn's calls, each loop's size, and the time that they took."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..naming.layers import LayerId


@dataclass(frozen=True, slots=True)
class TensorForm:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorForm":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad)


@dataclass(frozen=True, slots=True)
class MadeTensor:
    """The latest output of one of the turn's calls."""

    call: int
    output: int


@dataclass(frozen=True, slots=True)
class OutsideTensor:
    """One that the loop did not make: a weight, a whole sequence, or with ``per_turn`` each item of a list."""

    key: int
    form: TensorForm
    per_turn: bool = False


@dataclass(frozen=True, slots=True)
class TurnIndex:
    """The loop's counter, in an index."""

    offset: int = 0


class CallRole(Enum):
    CELL = auto()
    READS = auto()  # One position of a sequence.
    WRITES = auto()  # One position of a sequence.
    GATHERS = auto()  # Into its own last result, as a running loss does.
    MAPS = auto()  # It could take all positions at once.


@dataclass(frozen=True, slots=True)
class TurnCall:
    """One call of a torch function. Its arguments hold the three classes above in place of tensors and counters."""

    role: CallRole
    func: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    outputs: tuple[TensorForm, ...]
    cell: str = ""  # The layer's name.
    axis: int = 0  # Of the positions, in the sequence that it reads or writes.

    @property
    def inputs(self) -> list[MadeTensor | OutsideTensor]:
        """Without a cell's state and weights."""
        return list(references_in(self.args[:1] if self.role is CallRole.CELL else (self.args, self.keywords)))


Turn = tuple[TurnCall, ...]


def references_in(value: Any) -> Iterator[MadeTensor | OutsideTensor]:
    if isinstance(value, MadeTensor | OutsideTensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from references_in(item)


class LoopSize(NamedTuple):
    rows: int
    turns: int
    trained: bool


@dataclass(eq=False)
class CellLoops:
    """All the runs of one loop in one gradient mode."""

    cells: tuple[LayerId, ...]
    grad: bool
    turns: dict[int, Turn] = field(default_factory=dict)  # By their rows.
    sizes: Counter[LoopSize] = field(default_factory=Counter)
    seconds: float = 0.0  # Forward and backward, on the host's clock and slowed by the profiler.


class CellLoopLog:
    def __init__(self) -> None:
        self.loops: dict[tuple[tuple[LayerId, ...], bool], CellLoops] = {}
        self.refused: set[LayerId] = set()  # Each was seen in a loop that no fused layer can replace.

    def fusable(self) -> list[CellLoops]:
        return [loops for loops in self.loops.values() if loops.turns and self.refused.isdisjoint(loops.cells)]

    def copy(self) -> "CellLoopLog":
        twin = CellLoopLog()
        twin.loops = {key: replace(one, sizes=one.sizes.copy()) for key, one in self.loops.items()}
        twin.refused = self.refused.copy()
        return twin
