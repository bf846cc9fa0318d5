"""What happened during one outermost call."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..naming.layers import LayerId


class LookUp(NamedTuple):
    """Ids that an embedding read."""

    storage: int | None
    size: int
    pad_index: int  # -1 if it has none.
    words: int  # The size of its table.


@dataclass(slots=True)
class BatchClues:
    """What the operators inside a call revealed about the batch that it was given."""

    shapes: set[tuple[int, int]] = field(default_factory=set)  # Rows and width, as a sequence operator saw them.
    rows: set[int] = field(default_factory=set)
    embeddings: set[LookUp] = field(default_factory=set)
    packs: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # Source, lengths, padded width.


@dataclass(slots=True)
class LayerShare:
    """Calls of one layer that had the same number of positions."""

    macs: int = 0
    calls: int = 0
    packed_macs: int | None = None


@dataclass(eq=False, slots=True)
class CallLog:
    """It outlives the call for as long as the autograd graph does, so it never holds a tensor."""

    shares: dict[tuple[LayerId, int | None], LayerShare] = field(default_factory=dict)
    clues: BatchClues = field(default_factory=BatchClues)
    backward: dict[LayerId, int] = field(default_factory=dict)  # Not yet entered in a group.
    passes: int = 0  # How many backward passes reached it.
    last_pass: int = -1
    holds_backward: bool = False  # The call ran a backward itself, so running it again would train the model.
    step: Any = None  # For a module's call, the step that it began in.
    group: Any = None  # Where it was entered, and its place among the entries there.
    entry: int = 0
    merged_into: "CallLog | None" = None

    def add(self, layer: LayerId, positions: int | None, macs: int, packed_macs: int | None, calls: int = 1) -> None:
        # Packed work is kept apart from dense work over the same number of positions.
        key = (layer, positions if packed_macs is None else -1)
        share = self.shares.get(key)
        if share is None:
            share = self.shares[key] = LayerShare()
        share.macs += macs
        share.calls += calls
        if packed_macs is not None:
            share.packed_macs = (share.packed_macs or 0) + packed_macs

    def merge(self, other: "CallLog") -> None:
        for (layer, positions), share in other.shares.items():
            self.add(layer, positions, share.macs, share.packed_macs, share.calls)
        for layer, macs in other.backward.items():
            self.backward[layer] = self.backward.get(layer, 0) + macs
        other.shares, other.backward, other.merged_into = {}, {}, self

    def copy(self) -> "CallLog":
        return replace(
            self, shares={key: replace(one) for key, one in self.shares.items()}, backward=dict(self.backward)
        )

    def forward(self) -> dict[LayerId, int]:
        totals: dict[LayerId, int] = {}
        for (layer, _), share in self.shares.items():
            totals[layer] = totals.get(layer, 0) + share.macs
        return totals
