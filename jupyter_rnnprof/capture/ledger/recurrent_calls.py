"""A bounded sample of each recurrent layer's calls, kept for timing it packed against dense."""

from dataclasses import dataclass, field

from torch import Tensor

from ...results.variant import Variant


@dataclass(frozen=True)
class RecurrentCall:
    """The shape of one call."""

    rows: int
    width: int  # The padded width; for input that arrived packed, the longest row.
    lengths: tuple[int, ...] | None  # At this layer (after any strides), in no particular order. None if unknown.
    # The rest is kept for the first few calls only, under the sample byte cap. Detached copies.
    values: Tensor | None = None  # Time-major and padded, (width, rows, features), with rows as in ``lengths``.
    state: tuple[Tensor, ...] | None = None  # h0, and c0 for an LSTM.
    side: str = "right"  # Where ``values`` has its padding.


@dataclass
class RecurrentLayer:
    """One RNN, GRU or LSTM in one way of being called. It is enough to run the layer without the user's module."""

    name: str
    mode: str  # "LSTM", "GRU", "RNN_TANH" or "RNN_RELU".
    weights: list[Tensor]  # Detached, in the order that ``torch.lstm`` takes. Never write to them.
    weights_need_grad: list[bool]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool
    written: Variant
    input_needs_grad: bool
    grad_enabled: bool
    autocast: object  # The autocast dtype on the layer's device, or None.
    backward: bool = False  # Whether a backward reached it.
    count: int = 0  # All of its calls.
    calls: list[RecurrentCall] = field(default_factory=list)  # A uniform sample of at most 64, or all of them.
