"""What it takes to tell, without the model, how ``unpad`` would run a batch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GroupPrices:
    """What calling a model on a group of rows costs, in units of the time that it spends on one position."""

    call: float
    column: float  # For each position of the group's width, as a loop over positions costs.
    pair: float  # For each pair of positions in a row, as attention costs.
    skipping: float  # For taking the real positions out ahead of each position-wise layer, and putting them back.
    skipped_share: float  # Of a padded position's cost, the part which that saves.
    splits: bool = True  # Whether a batch may be run as several groups.
    keeps_width: bool = False  # Whether the longest rows must stay at the batch's width.


@dataclass(frozen=True, slots=True)
class Unpadding:
    """A model for which ``unpad`` was shown to be exact."""

    prices: GroupPrices
    position_wise: tuple[str, ...] = ()  # The layers that can run on the real positions alone.
