"""What happened during one outermost call."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...rules.work import Extent
from ..naming.layers import LayerId

# Plain tuples, since one is made for every operator that runs.
Operation = tuple[LayerId, Extent, int]  # With its MACs.
Gradient = tuple[Operation, int, int]  # What backward spent on that, and the part of it that it spends once a row.


class LookUp(NamedTuple):
    """Ids that an embedding read."""

    storage: int | None
    size: int
    pad_index: int  # -1 if it has none.
    words: int  # The size of its table.


class RanGroup(NamedTuple):
    """Some rows of a batch, which ``unpad`` ran on their own."""

    rows: tuple[int, ...]  # Their places in the batch.
    lengths: tuple[int, ...]
    width: int
    skipped: bool  # Position-wise layers left out the padding.


@dataclass(slots=True)
class BatchClues:
    """What the operators inside a call revealed about the batch that it was given."""

    shapes: set[tuple[int, int]] = field(default_factory=set)  # Rows and width, as a sequence operator saw them.
    rows: set[int] = field(default_factory=set)
    embeddings: set[LookUp] = field(default_factory=set)
    packs: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # Source, lengths, padded width.


@dataclass(eq=False, slots=True)
class CallLog:
    """It outlives the call for as long as the autograd graph does, so it never holds a tensor."""

    operations: dict[Operation, int] = field(default_factory=dict)  # How often each ran, in the order of first use.
    gradients: dict[Gradient, int] = field(default_factory=dict)  # Likewise, until they are entered in a group.
    clues: BatchClues = field(default_factory=BatchClues)
    row_groups: list[RanGroup] = field(default_factory=list)
    passes: int = 0  # Backward passes that reached it, until they are entered likewise.
    holds_backward: bool = False  # The call ran a backward itself, so running it again would train the model.
    step: Any = None  # For a module's call, the step that it began in.
    group: Any = None  # Where it was entered, and its place among the entries there.
    entry: int = 0
    merged_into: "CallLog | None" = None

    @property
    def current(self) -> "CallLog":
        """The one that holds its work now."""
        return self if self.merged_into is None else self.merged_into.current

    def add(self, operation: Operation, times: int = 1) -> None:
        self.operations[operation] = self.operations.get(operation, 0) + times

    def add_gradient(self, gradient: Gradient, times: int = 1) -> None:
        self.gradients[gradient] = self.gradients.get(gradient, 0) + times

    def merge(self, other: "CallLog") -> None:
        for operation, times in other.operations.items():
            self.add(operation, times)
        for gradient, times in other.gradients.items():
            self.add_gradient(gradient, times)
        self.row_groups = self.row_groups + other.row_groups
        other.operations, other.gradients, other.merged_into = {}, {}, self

    def copy(self) -> "CallLog":
        return replace(self, operations=dict(self.operations), gradients=dict(self.gradients))

    def forward(self) -> dict[LayerId, int]:
        return _by_layer((layer, macs * times) for (layer, _, macs), times in self.operations.items())

    def backward(self) -> dict[LayerId, int]:
        return _by_layer((operation[0], macs * times) for (operation, macs, _), times in self.gradients.items())


def _by_layer(amounts: Iterable[tuple[LayerId, int]]) -> dict[LayerId, int]:
    totals: dict[LayerId, int] = {}
    for layer, macs in amounts:
        totals[layer] = totals.get(layer, 0) + macs
    return totals
