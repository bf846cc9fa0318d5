"""The terms of torch's loss functions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..hooks.state import Args, Kwargs
from .maps import PositionMap

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_BY_ELEMENT = "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss binary_cross_entropy"
LOSSES = {
    *_BY_CLASS,
    *(getattr(functional, name) for name in _BY_ELEMENT.split()),
    functional.binary_cross_entropy_with_logits,
    functional.ctc_loss,
}
_MOST_RECOMPUTED = 1 << 24  # Elements. More might not fit in the memory that the user's step leaves.


def terms_of(found: PositionMap, func: Any, args: Args, kwargs: Kwargs, first: bool) -> PositionMap | None:
    """The map of the terms before they are reduced. ``first`` says that ``found`` is the first argument's."""
    scores, target = args[:2] if first else args[1::-1]
    if func is functional.ctc_loss:
        if not first or scores.dim() != 3 or found.places.size(2) > 1:
            return None
        lengths = torch.as_tensor(args[2]).to(scores.device, non_blocking=not scores.is_cpu).view(1, -1, 1)
        return found.masked(torch.arange(len(scores), device=scores.device).view(-1, 1, 1) < lengths)
    if target.numel() > _MOST_RECOMPUTED:
        return None
    if func not in _BY_CLASS:
        return found.compared(target) if target.shape == scores.shape else None
    if not first or scores.dim() < 2:
        return None
    if target.is_floating_point():
        return found.compared(target).without([1])
    if (terms := found.without([1])) is None:
        return None
    kept = target != kwargs["ignore_index"]
    if (weight := kwargs["weight"]) is not None:
        kept &= weight.detach()[target.long().clamp(0, len(weight) - 1)] != 0
    terms = terms._replace(places=torch.maximum(terms.places, ~terms.places))  # Scores of zero still give a term.
    return terms.compared(target).masked(kept)


def averages(func: Any, args: Args, kwargs: Kwargs) -> tuple[bool, bool]:
    """Whether the loss divides by all of its terms, even the masked ones, and whether no weights may make up for it."""
    reduction = kwargs.get("reduction") if _by_element(func, args) else None
    return reduction in ("mean", "batchmean"), reduction == "mean" and kwargs.get("weight") is None


def _by_element(func: Any, args: Args) -> bool:
    return func is not functional.ctc_loss and (func not in _BY_CLASS or args[1].is_floating_point())


def values_of(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    """The terms, where only they can show what was masked: by weights, or by zeros in both tensors."""
    if not _by_element(func, args):
        return None
    settings = {name: value for name, value in kwargs.items() if name not in ("size_average", "reduce")}
    with torch.no_grad():
        terms: Tensor = func(*args, **settings | {"reduction": "none"})
    return terms
