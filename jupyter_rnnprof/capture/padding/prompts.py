"""The start tokens with which a decoder is first called."""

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
    source = f"the start tokens in `{candidate.leaf.path}`"
    return Claim(Strength.PADDING_IDX, source, (width,) * rows, width, "right", candidate.leaf, axes)


def _begins_batch(candidate: CandidateBatch, memories: list[CandidateBatch]) -> bool:
    """Whether it comes with an encoder's output that the decoder's last call did not have."""
    history, inherited = candidate.context.history, candidate.context.inherited
    if history.tensors is None:
        return True
    if memories:
        return not any(history.was_given(one.leaf.value) for one in memories)
    return all(origin.width > 1 for origin in inherited.values())
