"""What one layer did in a run, and how its cost grows with the batch."""

from dataclasses import dataclass

from .cost import Cost
from .formula import Formula


@dataclass(frozen=True, slots=True)
class Layer:
    """One module, or the operators that ran outside any module.

    Costs and times are the layer's own, without those of the layers inside it, so the layers add up to the run.
    None always means unknown or not applicable, never zero.
    """

    name: str
    kind: str  # The class name.
    calls: int
    parameters: int
    forward: Cost
    backward: Cost
    seconds: float | None = None  # Forward time, measured.
    seconds_error: float | None = None  # The standard error of ``seconds``, from the spread between steps.
    formula: str | None = None  # Forward MACs of one batch, as a Python expression in the symbols of ``Formula``.
    input_shape: tuple[int, ...] | None = None  # Of the first call.
    output_shape: tuple[int, ...] | None = None
    shape: str | None = None  # The output shape in symbols, such as "(B, T, 256)".
    total_macs: int = 0  # Forward MACs with those of all the layers inside it.
    recomputed_macs: int = 0  # Forward work done again during backward, for a checkpoint. Not part of ``backward``.
    recurrent: bool = False  # An RNN, GRU or LSTM over whole sequences, which could run packed or dense.
    packed: bool = False
    saved_macs: int | None = None  # For a packed layer, the forward MACs that the padded batches would have added.
    accelerated: bool = False
    deepspeed_flops: int = 0
    activation_bytes: int | None = None  # Kept for backward, measured on one batch (``Result.picture``).
    activation_padding_bytes: int | None = None  # The part of those that holds padding, predicted.
    backward_seconds: float | None = None  # Measured, with the time in which a checkpoint recomputes it.


@dataclass(frozen=True, slots=True)
class Scaling:
    """One layer's cost for any batch, in the cell's main mode. None where no formula matched every counted call."""

    layer: str
    forward: Formula | None
    backward: Formula | None  # Empty if the cell ran no backward.
    activation_bytes: Formula | None = None  # An approximate fit, unlike the two above.
