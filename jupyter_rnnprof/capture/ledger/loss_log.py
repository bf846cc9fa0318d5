"""What the cell's losses and poolings did with padded positions."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...results.leak import Cause, RowChange
from ...support.places import Place
from ..losses.outputs import OutputPositions
from ..losses.terms import TermCount, count_terms


class CellSite(NamedTuple):
    """An operator that reduced the positions of a model's output."""

    model: str
    place: Place | None
    operator: str
    cause: Cause
    time_major: bool


class _Queued(NamedTuple):
    site: CellSite
    output: OutputPositions
    tensors: list[Tensor]  # Ours, and on their way to the host.
    arrived: Any  # A CUDA event.


class LossLog:
    def __init__(self) -> None:
        self.losses: dict[CellSite, TermCount] = {}
        self.poolings: dict[CellSite, tuple[float, RowChange]] = {}  # With the largest change.
        self.pooled: set[str] = set()  # The models whose positions were reduced with no mask, even over zeros.
        self.own_width: set[str] = set()  # The models whose first output was once not as wide as their input.
        self._queue: deque[_Queued] = deque()

    def add(self, site: CellSite, output: OutputPositions, tensors: list[Tensor]) -> None:
        """For a loss, what ``count_terms`` reads; for a pooling, its change. It waits for no device."""
        device = tensors[0].device
        if device.type == "cuda":
            tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._queue.append(_Queued(site, output, tensors, event))

    def read(self, wait: bool = False) -> None:
        """Enter what has reached the host."""
        while self._queue and (wait or self._queue[0].arrived is None or self._queue[0].arrived.query()):
            site, output, tensors, arrived = self._queue.popleft()
            if arrived is not None:
                arrived.synchronize()
            if site.cause is Cause.LOSS:
                earlier = self.losses.get(site, TermCount())
                arrays = [tensor.numpy().ravel() for tensor in tensors]
                self.losses[site] = earlier.plus(count_terms(output, arrays, earlier.fill))
            elif not (output.looped and site.cause is Cause.FIRST_COLUMN):
                change, sequence = float(tensors[0]), output.sequences[0]
                if self.poolings.get(site, (0.0,))[0] < change < torch.inf:
                    row = RowChange(min(sequence.lengths or ()), sequence.width, sequence.side)
                    self.poolings[site] = (change, row)

    def leaks(self, site: CellSite) -> bool:
        count = self.losses[site]
        return count.leaks or (count.assumed and site.model not in self.own_width)

    def copy(self) -> "LossLog":
        twin = LossLog()
        twin.losses, twin.poolings, twin.own_width = self.losses.copy(), self.poolings.copy(), self.own_width.copy()
        twin.pooled, twin._queue = self.pooled.copy(), self._queue.copy()
        return twin
