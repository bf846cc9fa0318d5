"""The few figures that are shown while a run goes on."""

from dataclasses import dataclass
from typing import Literal

from .batch import Unit


@dataclass(frozen=True, slots=True)
class Bounded:
    """A figure, or while some of it is open, a limit that it cannot pass."""

    value: float
    bound: Literal["", "≥", "≤"] = ""


@dataclass(frozen=True, slots=True)
class SoFar:
    """None is unknown."""

    steps: Bounded  # Those that have begun.
    macs: Bounded  # Forward.
    seconds: float | None  # Without the profiler's own.
    rate: Bounded | None  # Real positions a second: those of the first sequence, or those generated.
    padding_share: Bounded | None  # Of all sequences' positions.
    unit: Unit = "positions"
    generating: bool = False
    sequence: str = ""  # The name of the first, if there are several.


@dataclass(frozen=True, slots=True)
class WarmingUp:
    """Nothing is counted yet."""

    step: int  # From 1.
    steps: int
