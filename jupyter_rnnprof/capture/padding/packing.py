"""What a call to pad, pack or unpack says about a batch."""

from typing import Any

import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from .claims import lengths_of


def padded_batch(operator: Any, inputs: tuple[Any, ...], output: Any) -> tuple[Tensor, SequenceAxis | None]:
    """The tensor that the call made, and its rows' lengths."""
    aten = torch.ops.aten
    if operator is aten.pad_sequence:
        lengths = tuple(int(row.size(0)) for row in inputs[0])
        left = len(inputs) > 3 and inputs[3] == "left"
        axis = SequenceAxis(len(lengths), max(lengths), lengths, "pad_sequence", "left" if left else "right")
        return output, axis if axis.width else None
    if operator is aten._pack_padded_sequence:
        lengths = lengths_of(output[1])
        width = int(inputs[0].size(1 if inputs[2] else 0))
        return output[0], SequenceAxis(len(lengths), width, lengths, "pack_padded_sequence", packed=True)
    lengths = lengths_of(inputs[1])
    return output[0], SequenceAxis(
        len(lengths), int(output[0].size(1 if inputs[2] else 0)), lengths, "pad_packed_sequence"
    )
