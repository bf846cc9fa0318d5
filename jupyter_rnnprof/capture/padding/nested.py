"""Ids with three axes, padded along the last: an example's choices, a document's sentences, or a word's characters."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...rerun.axes import SequenceAxis
from .arguments import looks_like_mask
from .candidates import CandidateBatch
from .claims import GIVEN, Leaf, PaddingEvidence
from .runs import Booleans, array_of, can_read, outer_runs, real_positions
from .tails import tail_claim


def flattened(candidates: list[CandidateBatch], leaves: list[Leaf]) -> PaddingEvidence | None:
    """The reading of a model that makes each of the inner sequences a row of its own."""
    for candidate in filter(_is_nested, candidates):
        (outer, inner, width), shapes = candidate.shape, candidate.context.clues.shapes
        # The rows of another input say that the middle axis holds positions.
        words = any(other.shape == (outer, inner) and other.feeds_model for other in candidates)
        if (
            inner > 1
            and not words
            and (outer * inner, width) in shapes
            and not shapes & {(outer, inner), (inner, outer)}
        ):
            return PaddingEvidence([replace(_inner_axis(candidate, leaves), name=candidate.leaf.path)])
    return None


def add_inner(evidence: PaddingEvidence, candidates: list[CandidateBatch], leaves: list[Leaf]) -> None:
    """Give a sequence the inner one that layers ran over at each of its positions, as over a word's letters."""
    deep = {one.leaf: one for one in candidates if len(one.shape) == 3 + one.floating and one.readable}
    for leaf, axes, index in evidence.placed if deep else ():
        outer = evidence.axes[index]
        if leaf in deep and axes in ((0, 1), (1, 0)) and outer.lengths and outer.inner is None:
            real = real_positions(outer)
            inner = _inner_of(deep[leaf], (real.T if axes[0] else real).reshape(-1), leaves)
            evidence.axes[index] = replace(outer, inner=inner)


def _inner_of(candidate: CandidateBatch, real: Booleans, leaves: list[Leaf]) -> SequenceAxis | None:
    """``real`` says which outer positions are. The model may run over just those, or over all."""
    width, context = candidate.shape[2], candidate.context
    counts = (len(real), int(real.sum()))
    rows = next((count for count in counts if (count, width) in context.clues.shapes), None)
    rows = rows or next((count for count in counts if count * width in context.positions), None)
    if rows is None or width < 2 or not real.any():
        return None
    whole = _inner_axis(candidate, leaves)
    if whole.lengths is None:
        table = candidate.leaf.value.detach().flatten(0, 1)[torch.from_numpy(np.flatnonzero(real))]
        if (tail := tail_claim(Leaf(candidate.leaf.path, table), (0, 1))) is None:
            return None
        found, whole = np.array(tail.lengths), replace(whole, source=tail.source, side=tail.side or "right")
    else:
        found = np.array(whole.lengths)[real]
    lengths = np.zeros(len(real), np.int64)
    lengths[real] = found
    kept = lengths if rows == len(real) else found
    return replace(whole, rows=rows, lengths=tuple(kept.tolist()), name=candidate.leaf.path)


def _is_nested(candidate: CandidateBatch) -> bool:
    return len(candidate.shape) == 3 and candidate.pad_index is not None and candidate.readable


def _pad_id(candidate: CandidateBatch) -> int | None:
    """The user's may be that of another vocabulary."""
    given, own = candidate.context.pad_id, None if candidate.pad_index == -1 else candidate.pad_index
    if candidate.floating or given is None or given == own:
        return own
    ends = array_of(candidate.leaf)[..., -1]
    return given if (ends == given).sum() > (ends == (own or 0)).sum() or (own is None and given == 0) else own


def _inner_axis(candidate: CandidateBatch, leaves: list[Leaf]) -> SequenceAxis:
    rows, width = candidate.shape[0] * candidate.shape[1], candidate.shape[2]
    given, pad_id = candidate.context.given, _pad_id(candidate)
    if given is not None and len(given) == rows and max(given) <= width:
        return SequenceAxis(rows, width, given, GIVEN)
    tables = [leaf for leaf in leaves if isinstance(leaf.value, Tensor) and can_read(leaf.value)]
    for leaf in tables:
        if leaf.value.shape == candidate.shape[:2] and leaf.named_as_lengths and 0 < array_of(leaf).max() <= width:
            lengths = tuple(array_of(leaf).astype(np.int64).clip(0).reshape(-1).tolist())
            return SequenceAxis(rows, width, lengths, f'the argument "{leaf.path}"')
    alike = (leaf for leaf in tables if leaf.value.shape == candidate.shape[:3])
    mask = next((leaf for leaf in alike if looks_like_mask(leaf) and "attention" in leaf.words), None)
    if mask is not None:
        is_pad, source = array_of(mask) == 0, f'the mask "{mask.path}"'
    elif pad_id is not None:
        is_pad, source = array_of(candidate.leaf) == pad_id, f"the pad id {pad_id}"
    else:
        return SequenceAxis(rows, width)
    lengths, side = outer_runs(np.reshape(is_pad, (rows, width)))
    return SequenceAxis(rows, width, lengths, source, side)
