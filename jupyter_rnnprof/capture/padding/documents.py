"""Finds the documents that are packed in a batch's rows: by positions that restart, their ids, or a mask of blocks.

A ``BlockMask`` is not read, so documents that only it marks are taken for one row.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ...rerun.axes import SequenceAxis
from .candidates import CallContext
from .claims import UNBATCHED, Leaf, PaddingEvidence
from .runs import Booleans, array_of, can_read, real_positions, trailing

_POSITION_WORDS = {"position", "positions", "pos"}


def add_documents(evidence: PaddingEvidence, leaves: list[Leaf], context: CallContext) -> None:
    """To the first sequence, if it is the only one of its width."""
    if not evidence.anchors or evidence.notes or context.has_cache or (order := evidence.anchors[0][1]) is None:
        return
    axis = evidence.axes[0]
    if axis.width < 3 or any(other.width == axis.width for other in evidence.axes[1:]):
        return
    for leaf in leaves[1:] if leaves[0] is evidence.anchors[0][0] else leaves:
        if _may_mark_documents(leaf) and (found := _read(leaf, axis, order[0] not in (0, UNBATCHED))) is not None:
            evidence.axes[0] = found if axis.width in context.squares else _as_it_ran(found)
            return


def _as_it_ran(axis: SequenceAxis) -> SequenceAxis:
    """No layer worked across the documents, so with no padding they are the rows of a jagged batch."""
    if axis.documents is None or sum(axis.documents) < axis.rows * axis.width:
        return axis
    return SequenceAxis(len(axis.documents), max(axis.documents), axis.documents, axis.source, jagged=True)


def _may_mark_documents(leaf: Leaf) -> bool:
    value = leaf.value
    if not isinstance(value, Tensor) or leaf.in_cache or value.dim() == 0 or not can_read(value):
        return False
    if value.dim() >= 2 and value.size(-1) == value.size(-2) and (leaf.sounds_like_mask or leaf.is_nameless):
        return True
    return not value.is_floating_point() and (bool(leaf.words & _POSITION_WORDS) or _numbers_documents(leaf))


def _numbers_documents(leaf: Leaf) -> bool:
    """A mask may hold each document's number in place of ones."""
    return leaf.names_documents or (leaf.name == "attention_mask" and array_of(leaf).max(initial=0) > 1)


def _read(leaf: Leaf, axis: SequenceAxis, time_major: bool) -> SequenceAxis | None:
    values, real = array_of(leaf), real_positions(axis)
    table = values.T if time_major else values
    if table.shape in ((axis.width,), (1, axis.width), real.shape) and values.dtype.kind in "iu":
        table = np.broadcast_to(table, real.shape).astype(np.int64)
        by_position = bool(leaf.words & _POSITION_WORDS)
        found = (
            _by_positions(table, real) if by_position else _by_ids(table, real) if _numbers_documents(leaf) else None
        )
        source = f'the {"positions" if by_position else "documents"} in "{leaf.path}"'
    elif values.shape[-2:] == (axis.width, axis.width):
        found, source = _by_blocks(values, real), f'the mask "{leaf.path}"'
    else:
        return None
    if found is None:
        return None
    starts, real = found
    starts = real & (starts | ~np.pad(real, ((0, 0), (1, 0)))[:, :-1])
    sizes = np.diff(np.flatnonzero(np.append(starts[real], True)))
    if np.bincount(np.nonzero(starts)[0][sizes > 1], minlength=1).max() < 2:
        return None  # Padding alone also gives documents of one position.
    lengths = tuple(real.sum(axis=1).tolist())
    source = axis.source if axis.source and lengths == axis.lengths and min(lengths) < axis.width else source
    return replace(axis, lengths=lengths, source=source, from_tail=False, documents=tuple(sizes.tolist()))


def _by_positions(positions: Any, real: Booleans) -> tuple[Booleans, Booleans] | None:
    """Where documents start, and which positions are real."""
    first = np.ones_like(real[:, :1])
    counts_on = np.concatenate([first, np.diff(positions) == 1], axis=1)
    if (counts_on | ~real).all():
        return None
    starts, after_real = ~counts_on, np.concatenate([~first, real[:, :-1]], axis=1)
    real = _without_singles(starts, real)
    restarts = positions[starts & real & after_real]
    return (starts, real) if len(restarts) and (restarts == positions[real].min()).all() else None


def _by_ids(ids: Any, real: Booleans) -> tuple[Booleans, Booleans] | None:
    """They rise by one, and padding has a lower one than the first."""
    real = real & (ids >= ids[:, :1])
    steps = np.diff(ids, prepend=ids[:, :1])
    rising = ((steps == 0) | (steps == 1) | ~real).all() and (real[:, :-1] >= real[:, 1:]).all()
    return (steps == 1, real) if rising else None


def _by_blocks(mask: Any, real: Booleans) -> tuple[Booleans, Booleans] | None:
    rows, width = real.shape
    masks = mask.reshape(-1, width, width)
    if len(masks) > 1 and len(masks) % rows:
        return None
    masks = np.broadcast_to(masks[:: max(1, len(masks) // rows)], (rows, width, width))
    row, position = divmod(int(real.argmax()), width)
    allowed = masks == masks[row, position, position]  # A real position sees itself.
    if len(np.unique(masks[row][~allowed[row]])) != 1:
        return None
    real = real & allowed.diagonal(axis1=1, axis2=2)
    linked = (allowed | allowed.transpose(0, 2, 1)) & real[:, :, None] & real[:, None, :]
    places = np.arange(width)
    reach = np.maximum.accumulate(np.where(real, width - 1 - linked[:, :, ::-1].argmax(axis=2), places), axis=1)
    starts = np.concatenate([np.ones_like(real[:, :1]), reach[:, :-1] < places[1:]], axis=1)
    return starts, _without_singles(starts, real)


def _without_singles(starts: Booleans, real: Booleans) -> Booleans:
    """Several documents of one position each at a row's end are padding."""
    runs = trailing(starts | ~real) - trailing(~real)
    ends = real.shape[1] - trailing(~real) - np.where(runs > 1, runs, 0)
    kept: Booleans = real & (np.arange(real.shape[1]) < ends[:, None])
    return kept
