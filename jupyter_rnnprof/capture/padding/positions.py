"""Tables that number a sequence's positions, and so are no sequence of their own."""

import numpy as np

from .candidates import CandidateBatch
from .runs import array_of


def numbers_positions(candidate: CandidateBatch) -> bool:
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
