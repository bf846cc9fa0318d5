"""Finds the rows and positions in a model's outputs."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from ..hooks.call_log import Operation
from ..padding.claims import GIVEN, Axes, PaddingEvidence


@dataclass(eq=False, slots=True)
class OutputPositions:
    """One output of one call. Its positions are numbered row by row."""

    model: str
    rows: int
    width: int
    sequences: list[SequenceAxis]  # The call's that have this width. With none, only a target can show the padding.
    certain: bool = False  # It has a result for each position of the input, and not just as many by chance.
    placed: bool = False  # The lengths tell just where its padding is.
    time_major: bool = False
    looped: bool = False  # The cell picked a column other than the first and the last.


def positions_of(
    model: str, tensor: Tensor, sequences: list[SequenceAxis], evidence: PaddingEvidence, first: bool
) -> tuple[OutputPositions, Tensor] | None:
    """With the number of each element's position, in a tensor that has size 1 along the features."""
    shape, last, rows = tensor.shape, tensor.dim() - 1, sequences[0].rows
    anchor = evidence.anchors[0][1] if evidence.anchors else None
    leading: list[Axes] = [(1, 0), (0, 1)] if anchor == (1, 0) else [(0, 1), (1, 0)]
    orders = [axes for axes in dict.fromkeys([*leading, (0, last)]) if shape[axes[0]] == rows and shape[axes[1]] > 1]
    widths = {one.width for one in sequences if one.rows == rows}
    fitting = [axes for axes in orders if shape[axes[1]] in widths]
    sizes = [1] * tensor.dim()
    if fitting or (first and last == 2 and orders):
        batch, time = (fitting or orders)[0]
        width = shape[time]
        sizes[batch], sizes[time] = rows, width
    elif first and last == 1 and (width := shape[0] // rows) in widths - {1} and shape[0] == rows * width:
        batch, time = leading[0]  # The model flattened it.
        sizes[0] = rows * width
    else:
        return None
    found = OutputPositions(model, rows, width, [one for one in sequences if (one.rows, one.width) == (rows, width)])
    found.time_major = batch > time
    # The first output may have as many classes as positions. A square batch has as much padding either way.
    plain = len(fitting) == 1 or (first and last == 2 and fitting[:1] == leading[:1])
    found.certain = plain and last > 1 and len(evidence.axes) == 1
    return found, numbered(found, sizes, tensor.device)


def numbered(output: OutputPositions, sizes: list[int], device: torch.device) -> Tensor:
    places = torch.arange(output.rows * output.width, dtype=torch.int32, device=device).view(output.rows, output.width)
    return (places.T if output.time_major else places).reshape(sizes)


def ends_on_positions(last: tuple[Operation, int], found: OutputPositions, outputs: list[Tensor]) -> bool:
    """Whether the call's last product was on every position. A forecast of as many positions is made once a row."""
    (_, extent, _), times = last
    if not isinstance(extent, int) or extent == found.rows * found.width:
        return True
    pooler = extent == found.rows and times == 1 and any(one.dim() == 2 and len(one) == extent for one in outputs)
    return pooler or any(extent == sum(one.lengths or ()) for one in found.sequences)


def places_padding(evidence: PaddingEvidence) -> bool:
    """Packing gives the lengths in another order than the rows, and padding may lie before an end token."""
    for claim, _ in evidence.claims:
        if claim.leaf is not None or claim.source == GIVEN:
            array = None if claim.leaf is None or claim.fill is None else claim.leaf.array
            if array is None or array.ndim != 2 or claim.axes is None:
                return True
            return np.array_equal((array.T if claim.axes[0] else array) == claim.fill, claim.padding())
    return False
