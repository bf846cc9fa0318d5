"""Batches whose rows lie end to end: nested tensors, and flat ones that come with their rows' offsets."""

import numpy as np
from torch import Tensor

from ...rerun.axes import Rows, SequenceAxis
from ...support import torch_internals
from .candidates import CallContext
from .claims import Leaf, PaddingEvidence
from .runs import array_of

_OFFSET_WORDS = {"cu", "cum", "cumulative", "offsets", "ptr", "indptr", "splits", "boundaries"}


def add_nested(evidence: PaddingEvidence, leaf: Leaf, context: CallContext) -> None:
    shapes = torch_internals.row_shapes(leaf.value)
    if not shapes or not shapes[0]:
        return
    lengths = next((sizes for sizes in zip(*shapes, strict=True) if len(set(sizes)) > 1), None)
    axis = _axis(lengths or tuple(shape[0] for shape in shapes), "a nested tensor", context)
    if axis.width and axis not in evidence.axes:
        evidence.axes.append(axis)
        evidence.anchors.append((leaf, None))


def by_offsets(vectors: list[Leaf], leaves: list[Leaf], context: CallContext) -> PaddingEvidence | None:
    """The reading of a call whose ``cu_seqlens``, or the like, rise from 0 to the size of a flat input."""
    evidence = PaddingEvidence()
    for vector in vectors:
        lengths = _lengths_between(vector)
        flat = next((leaf for leaf in leaves if leaf is not vector and lengths and _is_flat(leaf, sum(lengths))), None)
        if flat is None:
            continue
        total, source = sum(lengths), f'the offsets "{vector.path}"'
        if total in context.squares and len(lengths) > 1:  # The rows attend to each other all the same.
            axis = SequenceAxis(1, total, (total,), source, name=flat.path, documents=lengths)
        else:
            axis = _axis(lengths, source, context, flat.path)
        if not any((other.lengths, other.documents) == (axis.lengths, axis.documents) for other in evidence.axes):
            evidence.axes.append(axis)
    return evidence if evidence.axes else None


def _lengths_between(leaf: Leaf) -> Rows:
    """Empty unless the vector could be offsets."""
    named = bool(leaf.words & _OFFSET_WORDS)
    if not named and not (leaf.is_nameless or leaf.sounds_like_lengths):
        return ()
    values = array_of(leaf).reshape(-1) if isinstance(leaf.value, Tensor) else np.asarray(leaf.value)
    if values.dtype.kind not in "iu" or len(values) < (2 if named else 3) or values[0] != 0:
        return ()
    lengths = np.diff(values.astype(np.int64))
    return tuple(lengths.tolist()) if lengths.min() >= (0 if named else 1) and lengths.max() > 0 else ()


def _is_flat(leaf: Leaf, total: int) -> bool:
    value = leaf.value
    if not isinstance(value, Tensor) or value.is_nested:
        return False
    return value.shape[:1] == (total,) or value.shape[:2] == (1, total)


def _axis(lengths: Rows, source: str, context: CallContext, name: str = "") -> SequenceAxis:
    """Unless the model pads the rows itself."""
    rows, width, total = len(lengths), max(lengths), sum(lengths)
    dense = [size // rows for size in context.positions if size > total and size % rows == 0 and size >= rows * width]
    padded = width if width in dense else min(dense, default=None)
    return SequenceAxis(rows, padded or width, lengths, source, name=name, jagged=padded is None)
