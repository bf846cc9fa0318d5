"""What a strategy is given to run one direction of one layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from .layout import PackedLayout

T = TypeVar("T")


class Weights(NamedTuple, Generic[T]):
    """One value for each parameter of a direction, in PyTorch's order; None where the layer has no such parameter."""

    w_ih: T
    w_hh: T
    b_ih: T | None = None
    b_hh: T | None = None
    w_hr: T | None = None


def name_weights(values: Sequence[T], has_biases: bool) -> Weights[T]:
    """Name one direction's share of a flat parameter list."""
    return Weights(*values) if has_biases else Weights(values[0], values[1], None, None, *values[2:])


@dataclass(frozen=True)
class Direction:
    """One direction of one layer on one batch. `initial` holds h, and c for an LSTM, with a row for each sequence."""

    mode: str
    layout: PackedLayout
    reverse: bool
    data: Tensor
    initial: Sequence[Tensor]
    weights: Weights[Tensor]

    def read(self, packed: Tensor, start: int, stop: int) -> Tensor:
        """Positions `start:stop` of `packed`, in the order that this direction visits them. Possibly a view."""
        return packed.index_select(0, self.layout.mirror[start:stop]) if self.reverse else packed[start:stop]

    def write(self, packed: Tensor, start: int, stop: int, values: Tensor) -> None:
        """The inverse of `read`."""
        if self.reverse:
            # NumPy moves whole rows, where `index_copy_` moves one number at a time.
            packed.numpy()[self.layout.mirror.numpy()[start:stop]] = values.numpy()
        else:
            packed[start:stop] = values

    def deliver(self, request: "Request", start: int, stop: int, grad_rows: Tensor) -> None:
        """Hand over the input's gradient at positions `start:stop`."""
        assert request.grad_data is not None
        if request.accumulate:
            request.grad_data[start:stop].add_(grad_rows)
        else:
            self.write(request.grad_data, start, stop, grad_rows)


@dataclass(frozen=True)
class Request:
    """The gradients that reach a direction, and those that are wanted from it.

    `grad_final` is overwritten with the initial states' gradients. The input's gradient is written to `grad_data`, or
    added to it if `accumulate`, which is never so for a reverse direction.
    """

    grad_output: Tensor | None
    grad_final: Sequence[Tensor]
    grad_data: Tensor | None
    accumulate: bool
    wants_h0: bool
    wants: Weights[bool]


class Strategy(Protocol):
    """A way to run a direction. Neither method is recorded by autograd, and all tensors are detached."""

    name: str

    def forward_macs(self, layout: PackedLayout, weights: Weights[Tensor]) -> int:
        """The multiply-accumulates that `forward` executes."""

    def backward_macs(self, layout: PackedLayout, weights: Weights[Tensor], wants_data: bool, wants_h0: bool) -> int:
        """The multiply-accumulates that `backward` executes, for the weights that require gradients."""

    def forward(self, direction: Direction, out: Tensor, keep: bool) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Fill `out`; return the final states and, if `keep`, the tensors that `backward` needs."""

    def backward(self, direction: Direction, kept: Sequence[Tensor], request: Request) -> Weights[Tensor | None]:
        """Return the weights' gradients, and deliver the others. May be called again with the same `kept`."""
