"""Ids with three axes, padded along the last: an example's choices, a document's sentences, or a word's characters."""

import numpy as np
from torch import Tensor

from ...rerun.axes import Axis
from .arguments import looks_like_mask
from .batch_tensor import Carrier
from .claims import GIVEN, Leaf, Reading
from .runs import array_of, outer_runs


def flattened(carriers: list[Carrier], leaves: list[Leaf]) -> Reading | None:
    """The reading of a model that makes each of the inner sequences a row of its own."""
    for carrier in filter(_is_nested, carriers):
        (outer, inner, width), shapes = carrier.shape, carrier.context.clues.shapes
        if inner > 1 and (outer * inner, width) in shapes and not shapes & {(outer, inner), (inner, outer)}:
            return Reading([_inner_axis(carrier, leaves)])
    return None


def inner_padding(carriers: list[Carrier], reading: Reading) -> list[str]:
    """Notes for padding inside real steps, which the rows would also have if each ran alone."""
    placed = [*reading.anchors, *((leaf, axes) for leaf, axes, _ in reading.followers)]
    notes = []
    for carrier in filter(_is_nested, carriers):
        if any(leaf is carrier.leaf and axes and 2 not in axes for leaf, axes in placed):
            is_pad = array_of(carrier.leaf) == _pad_id(carrier)
            if (is_pad[..., -1] & ~is_pad[..., 0]).any():
                notes.append(f"`{carrier.leaf.path}` is also padded along its last axis. The waste leaves that out.")
    return notes


def _is_nested(carrier: Carrier) -> bool:
    return len(carrier.shape) == 3 and carrier.pad_index is not None and carrier.readable


def _pad_id(carrier: Carrier) -> int | None:
    return carrier.pad_index if carrier.context.pad_id is None else carrier.context.pad_id


def _inner_axis(carrier: Carrier, leaves: list[Leaf]) -> Axis:
    rows, width = carrier.shape[0] * carrier.shape[1], carrier.shape[2]
    given, pad_id = carrier.context.given, _pad_id(carrier)
    if given is not None and len(given) == rows and max(given) <= width:
        return Axis(rows, width, given, GIVEN)
    alike = (leaf for leaf in leaves if isinstance(leaf.value, Tensor) and tuple(leaf.value.shape) == carrier.shape)
    mask = next((leaf for leaf in alike if looks_like_mask(leaf) and "attention" in leaf.words), None)
    if mask is not None:
        is_pad, source = array_of(mask) == 0, f"the mask `{mask.path}`"
    elif pad_id is not None and pad_id >= 0:
        is_pad, source = array_of(carrier.leaf) == pad_id, f"the pad id {pad_id}"
    else:
        return Axis(rows, width)
    lengths, side = outer_runs(np.reshape(is_pad, (rows, width)))
    return Axis(rows, width, lengths, source, side)
