"""The weakest evidence: rows that end, or begin, in a run of one constant value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...results.batch import Side
from .claims import Axes, Claim, Leaf, Strength
from .runs import Booleans, can_read, one_sided, trailing

_IGNORE_INDEX = -100  # What torch's losses take for no label.


def tail_claim(leaf: Leaf, axes: Axes) -> Claim | None:
    """None unless a constant stands at one end of some rows in a way that real data would not."""
    tensor: Tensor = (leaf.value if leaf.host is None else leaf.host).detach()
    positions = tensor.movedim(axes, (0, 1))
    if positions.size(1) < 2:
        return None
    claims = []
    sides: tuple[tuple[Side, int], ...] = (("right", -1), ("left", 0))
    for side, end in sides:
        for value in _candidates(positions, end):
            is_pad = _same(positions, value).cpu().numpy()
            runs = trailing(is_pad if side == "right" else is_pad[:, ::-1])
            if _convincing(is_pad, runs, value):
                lengths = tuple((positions.size(1) - runs).tolist())
                fill = value.flatten()[0].item()
                source = f"a constant tail in `{leaf.path}`"
                clean = bool(is_pad.sum() == runs.sum())
                claims.append(Claim(Strength.TAIL, source, lengths, positions.size(1), side, leaf, axes, fill, clean))
    # Constant runs at both ends, or two constants, are a picture's border or silence.
    return claims[0] if len(claims) == 1 else None


def _same(positions: Tensor, value: Tensor) -> Tensor:
    """For each row and position, whether it holds ``value``."""
    same = positions == value
    if value.is_floating_point() and value.isnan().any():
        same |= positions.isnan() & value.isnan()
    return same.reshape(*positions.shape[:2], -1).all(dim=2)


def _candidates(positions: Tensor, end: int) -> list[Tensor]:
    """The distinct values at that end which repeat in their row, or are one number throughout."""
    rows = len(positions)
    edge, inner = (positions[:, index].reshape(rows, -1) for index in (end, -2 if end else 1))
    if edge.is_floating_point():
        edge, inner = edge.nan_to_num(3e4), inner.nan_to_num(3e4)
    flat = (edge == edge[:, :1]).all(dim=1) if edge.size(1) > 1 else (edge[:, 0] == 0) | (edge[:, 0] == _IGNORE_INDEX)
    found: list[int] = []
    for row in (flat | (edge == inner).all(dim=1)).nonzero().flatten().tolist():
        if not any(torch.equal(edge[row], edge[other]) for other in found):
            found.append(row)
            if len(found) == 4:
                break
    return [positions[row, end] for row in found]


def _convincing(is_pad: Booleans, runs: Any, value: Tensor) -> bool:
    if runs.max() == is_pad.shape[1]:
        return False  # A row of nothing else.
    flat = value.flatten()
    if value.is_floating_point():
        uniform = bool(((flat == flat[0]) | flat.isnan()).all())
        # One number throughout also occurs among real positions: a silent sample, an unknown word's empty vector.
        if uniform and (len(flat) > 1 or runs.max() >= 8):
            return bool(is_pad.sum() - runs.sum() <= max(runs.sum() // 2, is_pad.size // 100))
        return one_sided(is_pad) is not None and (runs.max() >= 2 or uniform)
    if int(flat[0]) == _IGNORE_INDEX:
        return one_sided(is_pad) is not None
    # Among token ids a repeat is common, so the id must stand nowhere else, and often enough not to be chance.
    return one_sided(is_pad) is not None and runs.max() >= 2 and runs.sum() >= (2 if int(flat[0]) == 0 else 3)


def edge_values(leaf: Leaf, axes: Axes) -> frozenset[int] | None:
    """The ids at either end of the rows. If the pad id is none of them, nothing was padded."""
    tensor = leaf.value if leaf.host is None else leaf.host
    if not can_read(tensor):
        return None
    if tensor.is_floating_point():
        return frozenset()
    ends = tensor.movedim(axes, (0, 1))[:, [0, -1]]
    return frozenset(np.unique(ends.cpu().numpy()).tolist())
