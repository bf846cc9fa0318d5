"""Adds up the real and the padded positions of each sequence that the models were given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..capture.ledger.groups import CallEntry, CallGroup
from ..rerun.axes import Rows
from ..results.batch import SequencePadding
from .sizes import sequences_of

Calls = Iterable[tuple[CallGroup, Sequence[CallEntry]]]


@dataclass(slots=True)
class PositionCount:
    """Of one sequence."""

    real: int = 0
    padded: int = 0  # Real and padding, in the calls that revealed its lengths.
    unrevealed: int = 0  # All of the other calls'.


@dataclass(slots=True)
class PositionTally:
    """Work outside any model counts only if no model's call revealed lengths, as it is then all that there is."""

    _of_models: dict[str, PositionCount] = field(default_factory=dict)
    _outside: dict[str, PositionCount] = field(default_factory=dict)

    def add(self, calls: Calls) -> "PositionTally":
        """A batch that passes through several outermost calls in one step counts once, so add whole steps."""
        seen: dict[tuple[bool, int, int], list[tuple[CallEntry, Rows]]] = {}
        for group, entries in calls:
            outside, turns = group.model is None, group.turns
            counts = self._outside if outside else self._of_models
            for entry in entries:
                for axis in sequences_of(entry.axes):
                    if axis.computed and not outside:
                        continue
                    name, lengths = axis.name or "input", axis.lengths
                    count = counts.get(name) or counts.setdefault(name, PositionCount())
                    if not lengths:
                        count.unrevealed += axis.rows * axis.width
                        continue
                    real = sum(lengths)
                    alike = seen.setdefault((outside, entry.step.index, real), [])
                    if alike and not turns and any(one is not entry and _same(rows, lengths) for one, rows in alike):
                        continue
                    alike.append((entry, lengths))
                    count.real += real
                    count.padded += real if axis.jagged else axis.rows * axis.width
        return self

    @property
    def counts(self) -> dict[str, PositionCount]:
        """By the argument's name, in the order of first use."""
        counts = _copied(self._of_models)
        if not any(count.padded for count in counts.values()):
            for name, count in self._outside.items():
                unrevealed = count.unrevealed + counts.get(name, PositionCount()).unrevealed
                counts[name] = PositionCount(count.real, count.padded, unrevealed)
        return counts

    @property
    def sequences(self) -> tuple[SequencePadding, ...]:
        return tuple(SequencePadding(name, count.real, count.padded) for name, count in self.counts.items())

    def copy(self) -> "PositionTally":
        return PositionTally(_copied(self._of_models), _copied(self._outside))


def _same(one: Rows, other: Rows) -> bool:
    """Packing may have put the rows in another order."""
    return one == other or sorted(one) == sorted(other)


def _copied(counts: dict[str, PositionCount]) -> dict[str, PositionCount]:
    return {name: PositionCount(each.real, each.padded, each.unrevealed) for name, each in counts.items()}
