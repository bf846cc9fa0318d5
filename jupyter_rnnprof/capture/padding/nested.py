"""Ids with three axes, padded along the last: an example's choices, a document's sentences, or a word's characters."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ...rerun.axes import SequenceAxis
from .arguments import looks_like_mask
from .candidates import CandidateBatch
from .claims import GIVEN, Leaf, PaddingEvidence
from .runs import array_of, can_read, outer_runs


def flattened(candidates: list[CandidateBatch], leaves: list[Leaf]) -> PaddingEvidence | None:
    """The reading of a model that makes each of the inner sequences a row of its own."""
    for candidate in filter(_is_nested, candidates):
        (outer, inner, width), shapes = candidate.shape, candidate.context.clues.shapes
        if inner > 1 and (outer * inner, width) in shapes and not shapes & {(outer, inner), (inner, outer)}:
            return PaddingEvidence([replace(_inner_axis(candidate, leaves), name=candidate.leaf.path)])
    return None


def inner_padding(candidates: list[CandidateBatch], evidence: PaddingEvidence) -> list[str]:
    """Notes for padding inside real positions, which the rows would also have if each ran alone."""
    placed = [*evidence.anchors, *((leaf, axes) for leaf, axes, _ in evidence.followers)]
    notes = []
    for candidate in filter(_is_nested, candidates):
        if any(leaf is candidate.leaf and axes and 2 not in axes for leaf, axes in placed):
            is_pad = array_of(candidate.leaf) == _pad_id(candidate)
            if (is_pad[..., -1] & ~is_pad[..., 0]).any():
                notes.append(f"`{candidate.leaf.path}` is also padded along its last axis. The waste leaves that out.")
    return notes


def _is_nested(candidate: CandidateBatch) -> bool:
    return len(candidate.shape) == 3 and candidate.pad_index is not None and candidate.readable


def _pad_id(candidate: CandidateBatch) -> int | None:
    return candidate.pad_index if candidate.context.pad_id is None else candidate.context.pad_id


def _inner_axis(candidate: CandidateBatch, leaves: list[Leaf]) -> SequenceAxis:
    rows, width = candidate.shape[0] * candidate.shape[1], candidate.shape[2]
    given, pad_id = candidate.context.given, _pad_id(candidate)
    if given is not None and len(given) == rows and max(given) <= width:
        return SequenceAxis(rows, width, given, GIVEN)
    alike = (leaf for leaf in leaves if isinstance(leaf.value, Tensor) and tuple(leaf.value.shape) == candidate.shape)
    mask = next((leaf for leaf in alike if looks_like_mask(leaf) and "attention" in leaf.words), None)
    if mask is not None and can_read(mask.value):
        is_pad, source = array_of(mask) == 0, f"the mask `{mask.path}`"
    elif pad_id is not None and pad_id >= 0:
        is_pad, source = array_of(candidate.leaf) == pad_id, f"the pad id {pad_id}"
    else:
        return SequenceAxis(rows, width)
    lengths, side = outer_runs(np.reshape(is_pad, (rows, width)))
    return SequenceAxis(rows, width, lengths, source, side)
