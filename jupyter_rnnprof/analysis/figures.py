"""What is worked out about each group of calls, and each layer in it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..capture.ledger.groups import CallGroup
from ..capture.naming.layers import LayerId
from ..rerun.axes import SequenceAxis
from ..results.cost import Cost, total_cost
from ..results.formula import Formula, Shapes

if TYPE_CHECKING:
    from .fidelity import ReferenceProbe
    from .setups import ProbeSetup


@dataclass
class LayerAnalysis:
    """One layer in one group. None is unknown."""

    useful: int | None = None
    useful_backward: int | None = None
    forward: Formula | None = None
    backward: Formula | None = None
    turn: Formula | None = None  # Forward, for one turn of a generating loop, as most of its turns read.
    dimensions: list[Formula | None] | None = None
    kept: Formula | None = None
    kept_bytes: int | None = None
    kept_padding_bytes: int | None = None


@dataclass(eq=False)
class GroupAnalysis:
    group: CallGroup
    layers: dict[LayerId, LayerAnalysis] = field(default_factory=dict)
    shapes: Shapes | None = None
    obstacle: str | None = None  # Why the model could not be probed.
    setup: "ProbeSetup | None" = None  # Set if it could.
    position_bytes: float = 0.0  # Roughly the memory that a re-run takes for each position of its batch.
    least_length: int = 1  # The shortest first sequence that it was seen to accept.
    reference: "ReferenceProbe | None" = None  # Set if the probes do the work that the real calls did.
    one_width: bool = False  # It ran at the sample's width, and raised at every other that was tried.
    # Experts, whose figures are known only together.
    pools: dict[tuple[LayerId, ...], LayerAnalysis] = field(default_factory=dict)
    # No probe can tell their useful work: it is on inner sequences, or they are experts.
    beyond_probes: set[LayerId] = field(default_factory=set)
    loops: dict[LayerId, frozenset[int]] = field(default_factory=dict)  # The sequences that each took turns over.

    def pooled(self) -> set[LayerId]:
        return {layer for layers in self.pools for layer in layers}

    def total(self, backward: bool = False) -> Cost:
        """Of all its layers."""
        pooled = self.pooled()
        alone = (((layer,), self.layers[layer]) for layer in self.group.tallies if layer not in pooled)
        costs = []
        for layers, figures in (*self.pools.items(), *alone):
            tallies = [self.group.tallies[layer] for layer in layers]
            macs = sum(tally.backward if backward else tally.forward for tally in tallies)
            costs.append(Cost(macs, (figures.useful_backward if backward else figures.useful) if macs else 0))
        return total_cost(costs)


def sum_if_known(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def shapes_of(calls: list[tuple[SequenceAxis, ...]]) -> Shapes | None:
    """Rows of unknown length fill their width."""
    if not calls or any(not axes or len({axis.rows for axis in axes}) > 1 for axes in calls):
        return None
    return Shapes.of([([a.width for a in axes], [a.lengths or (a.width,) * a.rows for a in axes]) for axes in calls])


def alone_of(calls: list[tuple[SequenceAxis, ...]]) -> Shapes | None:
    """Each row as a batch of its own, or each document if the rows hold several."""
    split = [
        (SequenceAxis(len(axes[0].documents), axes[0].width, axes[0].documents),)
        if len(axes) == 1 and axes[0].documents
        else axes
        for axes in calls
    ]
    shapes = shapes_of(split)
    return shapes and shapes.alone()
