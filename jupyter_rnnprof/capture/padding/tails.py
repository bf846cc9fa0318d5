"""The weakest evidence: rows that end, or begin, in a run of one constant step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...results.batch import Side
from .claims import Axes, Claim, Leaf, Strength
from .runs import Flags, one_sided, trailing

_IGNORE_INDEX = -100  # What torch's losses take for no label.


def tail_claim(leaf: Leaf, axes: Axes) -> Claim | None:
    """None unless a constant stands at one end of some rows in a way that real data would not."""
    tensor: Tensor = (leaf.value if leaf.host is None else leaf.host).detach()
    steps = tensor.movedim(axes, (0, 1))
    if steps.size(1) < 2 or tensor.is_complex():
        return None
    claims = []
    sides: tuple[tuple[Side, int], ...] = (("right", -1), ("left", 0))
    for side, end in sides:
        for step in _candidates(steps, end):
            is_pad = _same(steps, step).cpu().numpy()
            runs = trailing(is_pad if side == "right" else is_pad[:, ::-1])
            if _convincing(is_pad, runs, step):
                lengths = tuple((steps.size(1) - runs).tolist())
                fill = step.flatten()[0].item()
                source = f"a constant tail in `{leaf.path}`"
                clean = bool(is_pad.sum() == runs.sum())
                claims.append(Claim(Strength.TAIL, source, lengths, steps.size(1), side, leaf, axes, fill, clean))
    # Constant runs at both ends, or two constants, are a picture's border or silence.
    return claims[0] if len(claims) == 1 else None


def _same(steps: Tensor, step: Tensor) -> Tensor:
    """For each row and position, whether the step there is ``step``."""
    same = steps == step
    if step.is_floating_point() and step.isnan().any():
        same |= steps.isnan() & step.isnan()
    return same.reshape(*steps.shape[:2], -1).all(dim=2)


def _candidates(steps: Tensor, end: int) -> list[Tensor]:
    """The distinct steps at that end which repeat in their row, or are one value throughout."""
    rows = len(steps)
    edge, inner = (steps[:, index].reshape(rows, -1) for index in (end, -2 if end else 1))
    if edge.is_floating_point():
        edge, inner = edge.nan_to_num(3e4), inner.nan_to_num(3e4)
    flat = (edge == edge[:, :1]).all(dim=1) if edge.size(1) > 1 else (edge[:, 0] == 0) | (edge[:, 0] == _IGNORE_INDEX)
    found: list[int] = []
    for row in (flat | (edge == inner).all(dim=1)).nonzero().flatten().tolist():
        if not any(torch.equal(edge[row], edge[other]) for other in found):
            found.append(row)
            if len(found) == 4:
                break
    return [steps[row, end] for row in found]


def _convincing(is_pad: Flags, runs: Any, step: Tensor) -> bool:
    if runs.max() == is_pad.shape[1]:
        return False  # A row of nothing else.
    flat = step.flatten()
    if step.is_floating_point():
        uniform = bool(((flat == flat[0]) | flat.isnan()).all())
        # One value throughout also occurs among real steps: a silent sample, an unknown word's empty vector.
        if uniform and (len(flat) > 1 or runs.max() >= 8):
            return bool(is_pad.sum() - runs.sum() <= max(runs.sum() // 2, is_pad.size // 100))
        return one_sided(is_pad) is not None and (runs.max() >= 2 or uniform)
    if int(flat[0]) == _IGNORE_INDEX:
        return one_sided(is_pad) is not None
    # Among token ids a repeat is common, so the id must stand nowhere else, and often enough not to be chance.
    return one_sided(is_pad) is not None and runs.max() >= 2 and runs.sum() >= (2 if int(flat[0]) == 0 else 3)


def edge_values(leaf: Leaf, axes: Axes) -> frozenset[int]:
    """The ids at either end of the rows. If the pad id is none of them, nothing was padded."""
    tensor = leaf.value if leaf.host is None else leaf.host
    if tensor.is_floating_point():
        return frozenset()
    ends = tensor.movedim(axes, (0, 1))[:, [0, -1]]
    return frozenset(np.unique(ends.cpu().numpy()).tolist())
