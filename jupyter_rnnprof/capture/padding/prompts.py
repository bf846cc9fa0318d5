"""What a decoder is given: the start tokens of its first call, or its labels shifted by a position."""

from dataclasses import replace

import numpy as np

from .arguments import pad_id_claim
from .candidates import CandidateBatch
from .claims import Claim, Strength
from .runs import array_of


def start_claim(candidate: CandidateBatch, candidates: list[CandidateBatch]) -> Claim | None:
    """Tokens that all rows share are real, even if the pad id is among them."""
    context = candidate.context
    if context.has_cache or not candidate.readable or candidate.pad_index is None or len(candidate.shape) != 2:
        return None
    memories = [one for one in candidates if one.floating and len(one.shape) == 3]
    if not memories and not (1 in candidate.shape and context.inherited):
        return None
    axes = candidate.orders()[0]
    ids = array_of(candidate.leaf).T if axes[0] else array_of(candidate.leaf)
    rows, width = ids.shape
    if (ids != ids[0]).any():
        return None
    pad_ids = (candidate.pad_index, context.pad_id)
    if width > 1 and (not memories or ids[0, -1] in (0, ids[0, -2], *pad_ids) or ids[0, 0] == ids[0, 1]):
        return None
    if width == 1 and ids[0, 0] in pad_ids and not _begins_batch(candidate, memories):
        return None  # Every row has ended.
    source = f'the start tokens in "{candidate.leaf.path}"'
    return Claim(Strength.PADDING_IDX, source, (width,) * rows, width, "right", candidate.leaf, axes)


def labels_of(candidate: CandidateBatch, candidates: list[CandidateBatch]) -> CandidateBatch | None:
    """The table whose tokens a decoder's input holds one position later, after a start token."""
    if candidate.floating or len(candidate.shape) != 2 or not candidate.leaf.stem & {"dec", "decoder", "tgt"}:
        return None
    for other in candidates:
        alike = other is not candidate and other.shape == candidate.shape and not other.floating
        if alike and other.readable and candidate.readable and candidate.pad_index is not None:
            inputs, labels = (
                array_of(one.leaf).T if candidate.orders()[0][0] else array_of(one.leaf) for one in (candidate, other)
            )
            shifted = inputs[:, 1:] == labels[:, :-1]
            if shifted.size and shifted[:, 0].all() and (shifted | (labels[:, :-1] < 0)).all():
                return other
    return None


def labels_claim(candidate: CandidateBatch, labels: CandidateBatch) -> Claim | None:
    """The shift leaves a shorter row's last label in the input, where the row alone would not have it."""
    axes = candidate.orders()[0]
    pad_ids = (one for one in (candidate.context.pad_id, candidate.pad_index) if one is not None and one >= 0)
    declared = (pad_id_claim(labels.leaf, [axes], one, Strength.PADDING_IDX, f"the pad id {one}") for one in pad_ids)
    claim = labels.tail(axes) or next((one for one in declared if one.shows_padding), None)
    if claim is None or claim.side != "right":
        return None
    row = int(np.argmin(claim.lengths))
    fill = array_of(candidate.leaf)[(-1, row) if axes[0] else (row, -1)]
    return replace(claim, leaf=candidate.leaf, fill=int(fill) if min(claim.lengths) + 1 < (claim.width or 0) else None)


def _begins_batch(candidate: CandidateBatch, memories: list[CandidateBatch]) -> bool:
    """Whether it comes with an encoder's output that the decoder's last call did not have."""
    history, inherited = candidate.context.history, candidate.context.inherited
    if history.tensors is None:
        return True
    if memories:
        return not any(history.was_given(one.leaf.value) for one in memories)
    return all(origin.width > 1 for origin in inherited.values())
