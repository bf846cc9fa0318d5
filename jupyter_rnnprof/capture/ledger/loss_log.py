"""What the cell's losses and poolings did with padded positions."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...results.leak import Cause, RowChange
from ...support.places import Place
from ..losses.outputs import OutputPositions
from ..losses.terms import TermCount, count_terms
from ..losses.uses import Use

_ROUNDING = 1e-4


class CellSite(NamedTuple):
    """An operator that reduced the positions of a model's output."""

    model: str
    place: Place | None
    operator: str
    cause: Cause
    time_major: bool


class Pooling(NamedTuple):
    change: float
    row: RowChange
    only_scale: bool  # The padding adds nothing but to the divisor.


class LossLog:
    def __init__(self) -> None:
        self.losses: dict[CellSite, TermCount] = {}
        self.poolings: dict[CellSite, Pooling] = {}  # With the largest change.
        self.uses: dict[CellSite, set[Use]] = {}
        self.pooled: set[str] = set()  # The models whose positions were reduced with no mask, even over zeros.
        self.own_width: set[str] = set()  # The models whose first output was once not as wide as their input.
        # Our tensors on their way to the host, for each turn of a loop over the output, and the last CUDA event.
        self._queue: dict[tuple[CellSite, OutputPositions], tuple[list[list[Tensor]], Any]] = {}

    def add(self, site: CellSite, output: OutputPositions, tensors: list[Tensor]) -> None:
        """It waits for no device.

        A loss gives what ``count_terms`` reads, and a pooling what ``pooling_change`` returns. ``Cause.OTHER`` stands
        for any reduction over positions, and gives whether none was masked.
        """
        device, event = next((tensor.device for tensor in tensors if tensor.is_cuda), None), None
        if device is not None:
            tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            event = torch.cuda.current_stream(device).record_event()
        turns, earlier = self._queue.get((site, output), ([], None))
        self._queue[site, output] = ([*turns, tensors], event or earlier)

    def read(self, wait: bool = False) -> None:
        """Enter what has reached the host."""
        for (site, output), (turns, arrived) in list(self._queue.items()):
            if arrived is not None:
                if not (wait or arrived.query()):
                    return
                arrived.synchronize()
            del self._queue[site, output]
            arrays = [np.concatenate([one.numpy().ravel() for one in each]) for each in zip(*turns, strict=True)]
            if site.cause is Cause.LOSS:
                earlier = self.losses.get(site, TermCount())
                self.losses[site] = earlier.plus(count_terms(output, arrays, earlier.fill))
            elif site.cause is Cause.OTHER:
                self.pooled.update([site.model] * bool(arrays[0].any()))
            elif not (output.looped and site.cause is Cause.FIRST_COLUMN):
                change, sequence = float(arrays[0].max()), output.sequences[0]
                if self.poolings.get(site, (_ROUNDING,))[0] < change < torch.inf:
                    row = RowChange(min(sequence.lengths or ()), sequence.width, sequence.side)
                    self.poolings[site] = Pooling(change, row, bool(arrays[1].max() < _ROUNDING))

    def leaks(self, site: CellSite) -> bool:
        return self._takes_in_padding(site) and not self._may_be_undone(site)

    def in_doubt(self) -> set[str]:
        """The models with a pooling that took in padding, which the cell may have made up for."""
        return {site.model for site in self.poolings if self._takes_in_padding(site) and self._may_be_undone(site)}

    def _takes_in_padding(self, site: CellSite) -> bool:
        if site.cause is Cause.LOSS:
            count = self.losses[site]
            return count.leaks or (count.assumed and site.model not in self.own_width)
        uses = self.uses.get(site, set()) - {Use.SCALED}
        rescaled = Use.RESCALED in uses and not self.poolings[site].only_scale
        kept = not uses or Use.KEPT in uses or Use.CORRECTED in uses
        return site.model not in self.own_width and (kept or rescaled)

    def _may_be_undone(self, site: CellSite) -> bool:
        uses = self.uses.get(site, set())
        only_scale = not self.losses[site].adds if site.cause is Cause.LOSS else self.poolings[site].only_scale
        return Use.CORRECTED in uses or (only_scale and Use.SCALED in uses)

    def copy(self) -> "LossLog":
        twin = LossLog()
        vars(twin).update({name: held.copy() for name, held in vars(self).items()})
        return twin
