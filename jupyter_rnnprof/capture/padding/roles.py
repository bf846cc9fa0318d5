"""Says, for each argument of a call, how it would change with the batch's shape."""

from collections.abc import Collection
from itertools import islice, product

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...rerun.axes import ArgumentRole, Roles
from ...rerun.errors import CannotRerun
from ...support import torch_internals
from ...support.nesting import is_integers
from .arguments import looks_like_mask
from .claims import UNBATCHED, Axes, Leaf, PaddingEvidence, Strength

_MOST_LAYOUTS = 12
_SIZE_WORDS = {"batch", "bs", "bsz", "rows", "seq", "seqlen", "total", "width"}


def layouts(leaves: list[Leaf], evidence: PaddingEvidence, varying: Collection[str]) -> list[Roles]:
    """A role for every leaf, likeliest layout first. There are several only where axes have equal sizes.

    ``varying`` has the paths of the numbers that have differed between calls. It may raise ``CannotRerun``.
    """
    if any(axis.jagged for axis in evidence.axes):
        raise CannotRerun("its rows lie end to end, and cannot be made at other lengths")
    for leaf in leaves:
        if leaf.in_cache and leaf.value is None:
            raise CannotRerun(f'it continues from the cache "{leaf.path}", which is not kept')
        if isinstance(leaf.value, Tensor) and (leaf.value.is_nested or torch_internals.has_own_operators(leaf.value)):
            raise CannotRerun(f'"{leaf.path}" is a {type(leaf.value).__name__}, which cannot be made at other lengths')
    choices = [_roles(leaf, evidence, varying) for leaf in leaves]
    picks = islice(product(*(range(len(roles)) for roles in choices)), 50 * _MOST_LAYOUTS)
    likeliest = sorted(picks, key=sum)[:_MOST_LAYOUTS]
    return [tuple(roles[index] for roles, index in zip(choices, pick, strict=True)) for pick in likeliest]


def _roles(leaf: Leaf, evidence: PaddingEvidence, varying: Collection[str]) -> list[ArgumentRole]:
    value, axes = leaf.value, evidence.axes
    claim, sequence = next(((claim, index) for claim, index in evidence.claims if claim.leaf is leaf), (None, 0))
    if claim is not None and claim.strength is Strength.ARGUMENT:
        return [ArgumentRole(0, holds="lengths" if claim.width is None else "fractions", sequence=sequence)]
    placed = [(order, index) for other, order, index in evidence.placed if other is leaf]
    if isinstance(value, PackedSequence):
        return [ArgumentRole(holds="packed data", sequence=placed[0][1])]
    if isinstance(value, int):
        sizes = [ArgumentRole(holds="width", sequence=index) for index, axis in enumerate(axes) if axis.width == value]
        sizes += [ArgumentRole(holds="rows")] * (value == axes[0].rows)
        # It may be a number of beams, or of positions to decode, that is only by chance the same.
        follows = (
            leaf.path in varying
            or leaf.words & _SIZE_WORDS
            or any(c.strength is Strength.PACKING for c, _ in evidence.claims)
        )
        return [ArgumentRole()] if value <= 1 else [*sizes, ArgumentRole()] if follows else [ArgumentRole(), *sizes]
    if is_integers(value) or isinstance(value, np.ndarray):
        return [ArgumentRole(0 if np.shape(value)[:1] == (axes[0].rows,) else None)]
    if not isinstance(value, Tensor):
        return [ArgumentRole()]
    fill = claim.fill if claim is not None else None
    if claim is not None and claim.strength is Strength.MASK and claim.axes is not None:
        batch = claim.axes[0]
        return [ArgumentRole(batch, _time_axes(value, batch, evidence, sequence), fill=fill)]
    if placed and placed[0][0] is not None and placed[0][0][0] == UNBATCHED:
        return [ArgumentRole(None, ((placed[0][0][1], 0),))]
    if placed and placed[0][0] is not None:
        return [
            ArgumentRole(b, ((t, placed[0][1]),), fill=fill) for b, t in _twins(value, placed[0][0], claim is not None)
        ]
    return _bystander(leaf, evidence)


def _twins(tensor: Tensor, axes: Axes, settled: bool) -> list[Axes]:
    """These axes, then others of the same sizes."""
    shape = tensor.shape
    same = [
        (batch, time)
        for batch, time in product(range(len(shape)), repeat=2)
        if batch != time and (shape[batch], shape[time]) == (shape[axes[0]], shape[axes[1]]) and (batch, time) != axes
    ]
    return [axes] if settled and len(shape) == 2 else [axes, *same]


def _time_axes(
    tensor: Tensor, batch: int | None, evidence: PaddingEvidence, preferred: int = 0
) -> tuple[tuple[int, int], ...]:
    """Every axis as wide as a sequence, as in a mask over pairs of positions."""
    order = sorted(range(len(evidence.axes)), key=lambda index: index != preferred)
    pairs = []
    for axis, size in enumerate(tensor.shape):
        sequence = next((index for index in order if evidence.axes[index].width == size), None)
        heads = axis == 1 and tensor.dim() == 4
        if axis != batch and sequence is not None and (size > 1 or tensor.dim() == 2) and not heads:
            pairs.append((axis, sequence))
    return tuple(pairs)


def _bystander(leaf: Leaf, evidence: PaddingEvidence) -> list[ArgumentRole]:
    """An initial state, a label for each row, a causal mask, positions, or something fixed."""
    tensor, rows = leaf.value, evidence.axes[0].rows
    batches = [axis for axis, size in enumerate(tensor.shape[:2]) if size == rows]
    if tensor.dim() == 3 and leaf.sounds_like_state:
        batches.reverse()
    if not (looks_like_mask(leaf) or not tensor.is_floating_point()):
        times = _time_axes(tensor, None, evidence)  # Two, for a causal mask that is added to the scores.
        shared = [ArgumentRole(None, some) for some in dict.fromkeys([times[:1], times]) if some]
        return [*(ArgumentRole(batch) for batch in batches), *shared, ArgumentRole()]
    preferred = next((i for i, (anchor, _) in enumerate(evidence.anchors) if anchor.stem & leaf.stem), 0)
    square = tensor.dim() == 2 and tensor.size(0) == tensor.size(1)
    options = [None, *batches] if square else [*batches, None]
    sequences = dict.fromkeys([preferred, *range(len(evidence.axes))])
    roles = (
        ArgumentRole(batch, _time_axes(tensor, batch, evidence, first)) for first in sequences for batch in options
    )
    return list(dict.fromkeys([*roles, ArgumentRole()]))
