"""Tensors that go with a sequence and are none of their own: positions, tags, covariates, states and pictures."""

import numpy as np

from .candidates import CandidateBatch
from .claims import Claim
from .runs import array_of, trailing

_FEW_VALUES = 2  # The largest id of a flag or a token type.
_MOST_LAYERS = 8  # Of a recurrent state, both directions counted.
_OFTEN = 0.1  # Of a row's real positions. An unknown word that shares the pad id is rarer.


def _numbers_positions(candidate: CandidateBatch) -> bool:
    """By its name. "pos" may as well be parts of speech, or a positive example, so that must also count up."""
    words = candidate.leaf.words
    if candidate.floating or not words & {"position", "positions", "pos"}:
        return False
    if "pos" not in words:
        return True
    if not candidate.readable or len(candidate.shape) != 2:
        return False
    values = array_of(candidate.leaf)
    return any(((np.diff(table) == 1) | (table[:, 1:] <= 1)).all() for table in (values, values.T))


def _numbers_documents(candidate: CandidateBatch) -> bool:
    """Under such a name it may as well hold a document's tokens, which do not count up."""
    if not (candidate.leaf.names_documents and candidate.readable and len(candidate.shape) == 2):
        return False
    ids = array_of(candidate.leaf)
    return bool(((np.diff(ids) <= 1) & ((np.diff(ids) >= 0) | (ids[:, 1:] <= 0))).all())


def features_among(candidates: list[CandidateBatch]) -> list[CandidateBatch]:
    """Positions, and the flags, token types and tags that stand beside an input of their own size."""
    found = [one for one in candidates[1:] if _numbers_positions(one) or _numbers_documents(one)]
    types = [one for one in candidates if one.leaf.words >= {"token", "type"}]
    found += types if len(found) + len(types) < len(candidates) else []
    inputs = [one for one in candidates if one.feeds_model and one not in found]
    paired = [one for one in inputs if any(other is not one and other.shape[:2] == one.shape for other in inputs)]
    tags = [one for one in paired if _holds_tags(one)]
    return found + [one for one in tags if any(other.shape[:2] == one.shape and other not in tags for other in inputs)]


def _holds_tags(candidate: CandidateBatch) -> bool:
    """Whether it has so few values, or the pad id so often among them, that a run at a row's end means nothing."""
    if not candidate.readable or min(candidate.shape) < 1 or max(candidate.shape) < 2 or candidate.floating:
        return False
    ids = array_of(candidate.leaf).T if candidate.orders()[0][0] else array_of(candidate.leaf)
    if ids.shape[1] < 2 or ids.max() <= _FEW_VALUES:
        return ids.shape[1] > 1 and not candidate.leaf.stem & {"decoder", "tgt"}
    declared = candidate.pad_index if candidate.pad_index not in (None, -1) else candidate.context.pad_id
    is_pad = ids == (declared or 0)
    outside = int(np.minimum(trailing(is_pad) + trailing(is_pad[:, ::-1]), ids.shape[1]).sum())
    return bool(is_pad.sum() - outside > max(1, _OFTEN * (ids.size - outside)))


def is_picture(candidate: CandidateBatch, candidates: list[CandidateBatch]) -> bool:
    """Whether it is a square image in colour beside token ids. A spectrogram has one channel, or another shape."""
    shape = candidate.shape
    square = candidate.floating and len(shape) == 4 and shape[1] == 3 and shape[2] == shape[3]
    return square and any(other.pad_index is not None for other in candidates)


def is_initial_state(candidate: CandidateBatch, candidates: list[CandidateBatch]) -> bool:
    """Whether it has one vector for each row, or each layer and row, in a call that loops over another's positions."""
    if not candidate.floating or len(candidate.shape) != 3:
        return False
    first, second = candidate.shape[:2]
    if 1 not in (first, second) and (
        not candidate.leaf.sounds_like_state or first > _MOST_LAYERS or candidate.any_tail()
    ):
        return False
    if first == 1 < second and candidate.support((0, 1)) > candidate.support((1, 0)):
        return False  # It is a batch of one row.
    for other in candidates:
        for batch, time in other.orders(first if second == 1 else second) if other is not candidate else ():
            rows, width = other.shape[batch], other.shape[time]
            looped = any(
                size in (rows, None) and calls >= max(3, width - 1) for size, calls in candidate.context.repeats
            )
            if looped and width > 1 and time < 2:
                return True
    return False


def is_covariate(candidate: CandidateBatch, tail: Claim, candidates: list[CandidateBatch]) -> bool:
    """Whether a larger input over the same positions goes on where this one's constant tail begins."""
    size, (batch, time) = candidate.leaf.value.numel(), tail.axes or (0, 1)
    for other in candidates:
        if other.floating and other.feeds_model and other.leaf.value.numel() > size and not other.claims:
            alike = len(other.shape) > max(batch, time) and other.shape[batch] == len(tail.lengths)
            if alike and other.shape[time] == tail.width and other.tail((batch, time)) is None:
                return True
    return False
