"""Python loops over RNN cells, as timed against the fused layers that could replace them."""

from dataclasses import dataclass
from typing import Literal

CellMode = Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]


@dataclass(frozen=True, slots=True)
class LoopedCell:
    name: str
    mode: CellMode
    input_size: int
    hidden_size: int
    bias: bool
    batch_first: bool  # Of the sequence that its loop reads.


@dataclass(frozen=True, slots=True)
class CellFusion:
    """The gains are time now over time afterwards, each as the least, the likely and the most. None is unknown."""

    cells: tuple[LoopedCell, ...]
    other_work: bool  # The turns hold other calls too, which the gains take to be made once for all positions.
    loop_gains: tuple[float, float, float] | None = None  # Of the loops alone.
    gains: tuple[float, float, float] | None = None  # Of the whole cell.
    same_results: bool | None = None  # Outputs, final states and gradients, to rounding.
    extrapolated: bool = False  # A loop was too slow for the budget, and was timed on fewer turns.
    contention: float | None = None  # As ``Timing.contention``.
    why_not_timed: str = ""
