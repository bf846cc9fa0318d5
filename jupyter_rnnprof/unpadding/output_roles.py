"""Learns how each leaf of an output follows the batch, from a padded run and runs of two groups of its rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..lengths.grouping import RowGroup
from ..support.arrays import Floats, Ints
from .arguments import ArgumentLayout
from .errors import NotExact
from .gaps import MASKING
from .outputs import OutputRole
from .plan import are_equal
from .trial import OperatorClues, Outcome
from .weighting import Weighting, weighted, weightings_for

_EXACT = 2e-6  # Weightings that come this near a loss cannot be told apart.


@dataclass
class OutputRoles:
    """The first group has the batch's width, and the second is narrower."""

    layout: ArgumentLayout
    lengths: Ints
    groups: list[RowGroup]
    padded: Outcome
    parts: list[dict[str, Any]]

    def learn(self, clues: OperatorClues) -> dict[str, OutputRole]:
        if any(part.keys() != self.padded.leaves.keys() for part in self.parts):
            raise NotExact("it returns a result for each row in a container, and not in a tensor")
        leaves = self.padded.call.leaves
        candidates = () if clues.weighs_classes else weightings_for(self.layout, leaves, clues.ignored)
        weights = self._weights(candidates, self.groups)
        return {path: self._role(path, weights) for path in self.padded.leaves}

    def telling_groups(self, roles: dict[str, OutputRole]) -> list[RowGroup]:
        """Another split of the rows, on which weightings that fitted alike by chance differ, if there is one."""
        rows, width = np.arange(len(self.lengths)), self.groups[0].width
        for pair in combinations(rows, 2):
            groups = [RowGroup(np.array(pair), width, False), RowGroup(np.setdiff1d(rows, pair), width, False)]
            found = (self._weights(role.weightings, groups).values() for role in roles.values())
            if any(len({each.tobytes() for each in weights}) > 1 for weights in found):
                return groups
        return []

    def narrowed(
        self, roles: dict[str, OutputRole], groups: list[RowGroup], parts: list[dict[str, Any]]
    ) -> dict[str, OutputRole]:
        """With only the weightings that also fit the results of these groups."""
        narrowed = dict(roles)
        for path, role in roles.items():
            if role.weightings:
                values = [self.padded.leaves[path], *(part[path] for part in parts)]
                narrowed[path] = replace(role, weightings=_fitting(values, self._weights(role.weightings, groups)))
        return narrowed

    def _weights(self, weightings: Iterable[Weighting], groups: list[RowGroup]) -> dict[Weighting, Floats]:
        return {one: one.weights(self.layout, self.padded.call.leaves, self.lengths, groups) for one in weightings}

    def real(self, path: str, role: OutputRole, lengths: Ints) -> Tensor | None:
        """Where the leaf is real in a padded batch with these lengths, in a shape that broadcasts. None if all is."""
        if role.batch is None or not (role.times or role.strided):
            return None
        narrow = self.groups[1]
        first, second = (
            role.unflattened(part[path], len(group.rows), group.width)
            for part, group in zip(self.parts, self.groups, strict=True)
        )
        real = torch.ones((), dtype=torch.bool)
        for axis in (*role.times, *role.strided):
            counts = lengths * second.size(axis) // narrow.width
            if second.size(axis) != narrow.width:  # The stride's offset is unknown, but for the rows that showed it.
                counts = counts - (lengths != narrow.width)
            flags = torch.arange(first.size(axis)) < torch.from_numpy(counts)[:, None]
            flags = flags.flip(1) if self.layout.side == "left" else flags
            flags = flags.reshape(*flags.shape, *[1] * (first.dim() - 2)).movedim((0, 1), (role.batch, axis))
            real = real & flags
        return (real.flatten(0, 1) if role.flat else real).to(first.device)

    def _role(self, path: str, weights: dict[Weighting, Floats]) -> OutputRole:
        values = [self.padded.leaves[path], *(part[path] for part in self.parts)]
        rows = (len(self.lengths), *(len(group.rows) for group in self.groups))
        widths = (self.groups[0].width, *(group.width for group in self.groups))
        for index, leaf in enumerate(self.padded.call.leaves):
            if leaf.value is values[0] and not isinstance(leaf.value, int):
                return OutputRole(argument=index)
        if all(isinstance(one, Tensor) and not one.is_nested for one in values):
            if len({one.shape for one in values}) > 1:
                return self._filled(path, _by_shape(values, rows, widths))
        elif not all(type(one) in (int, float) for one in values):
            return OutputRole()
        elif tuple(values) == widths:
            return OutputRole(is_width=True)
        if all(are_equal(values[0], other) for other in values[1:]):
            return OutputRole()
        return OutputRole(weightings=_fitting(values, weights))

    def _filled(self, path: str, role: OutputRole) -> OutputRole:
        """A model that marks its padded outputs, as with minus infinity, is taken to rely on that."""
        whole, axes = self.padded.leaves[path].detach(), (*role.times, *role.strided)
        for axis in reversed(axes):
            along, others = (
                self.real(path, replace(role, times=tuple(some), strided=()), self.lengths)
                for some in ([axis], set(axes) - {axis})
            )
            assert along is not None
            padding = whole[(~along if others is None else ~along & others).expand_as(whole)]
            if len(padding) and whole.is_floating_point() and (padding <= -MASKING).all():
                # Scores for pairs of positions get whole rows of it, whose softmax must not be NaN.
                return replace(role, fill=padding.min().item() if others is None else -2 * MASKING)
            if len(padding) and (padding == padding[0]).all():
                return replace(role, fill=padding[0].item())
        return role


def _by_shape(tensors: Sequence[Tensor], rows: tuple[int, ...], widths: tuple[int, ...]) -> OutputRole:
    if len({tensor.dim() for tensor in tensors}) > 1:
        return OutputRole()
    axes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
    flat = rows not in axes and axes[0] == tuple(count * width for count, width in zip(rows, widths, strict=True))
    axes = [rows, widths, *axes[1:]] if flat else axes
    if axes.count(rows) != 1 or any(sizes != rows and sizes[0] != sizes[1] for sizes in axes):
        return OutputRole()
    times = tuple(axis for axis, sizes in enumerate(axes) if sizes == widths)
    strided = tuple(axis for axis, sizes in enumerate(axes) if sizes not in (rows, widths) and sizes[1] != sizes[2])
    return OutputRole(axes.index(rows), times, strided, flat)


def _fitting(values: Sequence[Any], weights: dict[Weighting, Floats]) -> tuple[Weighting, ...]:
    """Those that come about as near as the best. Whether that is near enough is for the trial to say."""
    whole, *parts = (torch.as_tensor(value).detach().double() for value in values)
    errors = {
        one: float((weighted(parts, each) - whole).abs().max() / whole.abs().max())
        for one, each in weights.items()
        if np.isfinite(each).all()
    }
    best = min(filter(np.isfinite, errors.values()), default=0.0)
    return tuple(one for one, error in errors.items() if error <= max(3 * best, _EXACT))
