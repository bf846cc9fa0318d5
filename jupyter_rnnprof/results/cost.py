"""An amount of work, and how much of it was needed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cost:
    """Multiply-accumulates as executed, and what the same rows would cost alone (None when that is unknown)."""

    macs: int
    useful_macs: int | None

    @property
    def flops(self) -> int:
        return 2 * self.macs

    @property
    def padding_macs(self) -> int | None:
        """The work spent on padding. Work that a batch shares can make rows cost more alone, which counts as none."""
        return None if self.useful_macs is None else max(0, self.macs - self.useful_macs)

    @property
    def waste(self) -> float | None:
        """``1 - useful / executed``; None when the lengths are unknown or there was no work."""
        padding = self.padding_macs
        return None if padding is None or not self.macs else padding / self.macs


def total_cost(costs: Iterable[Cost]) -> Cost:
    """The sum, whose useful part is unknown if any term's is."""
    macs = 0
    useful: int | None = 0
    for cost in costs:
        macs += cost.macs
        useful = None if useful is None or cost.useful_macs is None else useful + cost.useful_macs
    return Cost(macs, useful)


def waste_bounds(costs: Sequence[Cost]) -> tuple[float, float] | None:
    """The sum's waste if the terms whose own is unknown waste nothing, and if all. None if all are unknown."""
    macs, known = sum(cost.macs for cost in costs), total_cost(cost for cost in costs if cost.waste is not None)
    if not known.macs or known.useful_macs is None:
        return None
    return (known.padding_macs or 0) / macs, max(0.0, 1 - known.useful_macs / macs)
