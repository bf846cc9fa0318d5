"""How far a result of the unpadded run is from the padded run's, relative to the largest value."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .plan import are_equal

MASKING = 5e3  # A value past this marks something as masked, and says nothing of the others' scale.


def scale_of(values: Tensor) -> float:
    sizes = values.abs()
    usual = sizes[sizes < MASKING] if (sizes < MASKING).any() else sizes[sizes.isfinite()]
    return float(usual.max()) if usual.numel() else 0.0


def gap_between(old: Any, new: Any, real: Tensor | None = None, least: float = 0.0) -> float:
    """Infinite if they differ in kind or shape, or if a finite value, real or not, has ceased to be."""
    if isinstance(old, PackedSequence) and isinstance(new, PackedSequence):
        old, new = old.data, new.data
    if isinstance(old, float) and isinstance(new, float):
        old, new = torch.tensor(old, dtype=torch.float64), torch.tensor(new, dtype=torch.float64)
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return 0.0 if type(old) is type(new) and are_equal(old, new) else math.inf
    if old.is_nested or (old.shape, old.dtype) != (new.shape, new.dtype) or (old.isfinite() & ~new.isfinite()).any():
        return math.inf
    old, new = (one.detach().flatten() if real is None else one.detach()[real.expand_as(one)] for one in (old, new))
    if not old.is_floating_point():
        return 0.0 if torch.equal(old, new) else math.inf
    differs = (old != new) & ~(old.isnan() & new.isnan())
    if not differs.any():
        return 0.0
    old, new, scale = old[differs].double(), new[differs].double(), max(scale_of(old), least)
    return float(((old - new).abs() / old.abs().clamp(min=scale)).max())
