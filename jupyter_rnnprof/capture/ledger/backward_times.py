"""Each layer's time in backward, from the passes that were timed layer by layer."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..naming.layers import LayerId

_NODE_SECONDS = 1e-5  # What timing a pass layer by layer costs the host, for each of its nodes.
_ALLOWED_SHARE = 0.02  # Of the host's time in backward.
_LEAST_SAMPLES = 2
_MOST_KINDS = 64


@dataclass(eq=False, slots=True)
class PassKind:
    """Passes that reach the same layers, so that some of them can stand for the rest."""

    samples: int = 0
    credit: float = 0.0  # The seconds that may be spent on timing the next.


class BackwardPart(NamedTuple):
    """Whose a stretch of backward is."""

    kind: PassKind | None  # None for a pass that stands for no other.
    split: bool  # Whether the pass is timed layer by layer.
    layer: LayerId | None = None


@dataclass(slots=True)
class BackwardTimes:
    """A pass is split among its layers whenever that is cheap beside the pass, as it always is in a large model."""

    seconds: dict[BackwardPart, float] = field(default_factory=dict)
    known: bool = True
    hidden: set[LayerId] = field(default_factory=set)  # Their nodes are timed as those of a layer around them.
    _kinds: dict[Hashable, PassKind] = field(default_factory=dict)

    def plan(self, reached: Hashable, nodes: int) -> BackwardPart:
        """How to time a pass. The first of a kind sets up kernels and gradients, so it stands for no other."""
        kind = self._kinds.get(reached)
        if kind is None:
            if len(self._kinds) < _MOST_KINDS:
                self._kinds[reached] = PassKind()
            return BackwardPart(None, True)
        if kind.samples >= _LEAST_SAMPLES and kind.credit < nodes * _NODE_SECONDS:
            return BackwardPart(kind, False)
        kind.samples, kind.credit = kind.samples + 1, 0.0
        return BackwardPart(kind, True)

    def ended(self, part: BackwardPart, host_seconds: float) -> None:
        if part.kind is not None:
            part.kind.credit += _ALLOWED_SHARE * host_seconds

    @property
    def estimated(self) -> float:
        """The seconds of the passes that were not split."""
        return sum((seconds for part, seconds in self.seconds.items() if not part.split), 0.0)

    def by_layer(self) -> dict[LayerId, float] | None:
        """Those passes are shared out as the split ones of their kind were. None if that cannot be done."""
        split: dict[PassKind | None, float] = defaultdict(float)
        for part, seconds in self.seconds.items():
            split[part.kind] += seconds * part.split
        if not self.known or any(seconds and not split[part.kind] for part, seconds in self.seconds.items()):
            return None
        found: dict[LayerId, float] = {}
        for (kind, _, layer), seconds in self.seconds.items():
            if layer is not None:
                rest = seconds and seconds / split[kind] * self.seconds.get(BackwardPart(kind, False), 0.0)
                found[layer] = found.get(layer, 0.0) + seconds + rest
        return found

    def copy(self) -> "BackwardTimes":
        return replace(self, seconds=self.seconds.copy(), hidden=self.hidden.copy())
