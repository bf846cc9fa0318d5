"""A change that was tried: the whole model, timed before and after it on the cell's own rows."""

from dataclasses import dataclass

from .change import Change


@dataclass(frozen=True, slots=True)
class TimedChange:
    """The times are the model's, for all the batches of the cell's main mode."""

    change: Change
    before: float
    after: float
    error: float  # Of the natural logarithm of their ratio.
    batches: float = 1.0  # How many there would be, for each that there is now.
    agrees: bool | None = None  # Whether the outputs matched with and without the parts that leave the padding alone.
    mixes_rows: bool = False  # Batch norm is training, so a row's results depend on the others in its batch.
    contention: float | None = None  # As ``Timing.contention``.
