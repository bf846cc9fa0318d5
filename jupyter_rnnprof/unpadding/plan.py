"""How one kind of call is unpadded, and the call itself.

``forward`` and the hooks inside the model run once for each group, so what is drawn once a call, as by LayerDrop, is
drawn once a group. Hooks on the model itself run once, and see the whole batch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..capture.padding.model_call import ModelCall
from ..capture.padding.runs import real_positions
from ..lengths.grouping import RowGroup, cheapest_groups
from ..rerun.axes import SequenceAxis
from ..results.unpadding import GroupPrices
from ..support.arrays import Floats, Ints
from ..support.nesting import split_arguments
from .arguments import ArgumentLayout, with_leaves
from .errors import NotExact
from .outputs import GroupOutput, OutputRole, joined, leaves_of, with_output_leaves
from .skipping import Skipping
from .weighting import weighted

Forward = Callable[..., Any]
# Is entered around each group's call, with the leaves of its arguments.
Around = Callable[[RowGroup, list[Any]], AbstractContextManager[object]]


def call_with(forward: Forward, arguments: dict[str, Any], positional: int) -> Any:
    args, kwargs = split_arguments(arguments, positional)
    return forward(*args, **kwargs)


@dataclass(frozen=True)
class UnpadPlan:
    layout: ArgumentLayout
    outputs: dict[str, OutputRole]  # By the leaves' paths.
    prices: GroupPrices
    position_wise: dict[str, bool] = field(default_factory=dict)
    returned: str | None = None  # The argument, a dict, that the model adds its results to and returns.
    why_whole: str = ""  # Why its batches are only trimmed, and not split.

    def groups(self, call: ModelCall, lengths: Ints) -> list[RowGroup]:
        width = self.layout.size([leaf.value for leaf in call.leaves])[1]
        groups = cheapest_groups(lengths, width, self.prices)
        if len(groups) > 1 and self._weights(call, lengths, groups) is None:
            return cheapest_groups(lengths, width, replace(self.prices, splits=False))
        return groups

    def run(
        self, forward: Forward, call: ModelCall, lengths: Ints, groups: list[RowGroup], around: Around | None = None
    ) -> Any:
        """The batch's output. It raises what the model does, or ``NotExact``."""
        values, side = [leaf.value for leaf in call.leaves], self.layout.side
        device, width = values[self.layout.anchor].device, self.layout.size(values)[1]
        # All at once and first, since a copy from the host may wait for the kernels ahead of it.
        indices = torch.from_numpy(np.concatenate([group.rows for group in groups])).to(device)
        outputs, parts, skipping = [], [], Skipping()
        with skipping.of(call.module, self.position_wise if any(group.skips for group in groups) else {}):
            for group, index in zip(groups, indices.split([len(group.rows) for group in groups]), strict=True):
                axis = SequenceAxis(len(group.rows), group.width, tuple(lengths[group.rows].tolist()), side=side)
                skipping.set(torch.from_numpy(real_positions(axis).copy()) if group.skips else None)
                cut = self.layout.cut(values, group, index if len(groups) > 1 else None)
                with around(group, cut) if around else nullcontext():
                    outputs.append(call_with(forward, with_leaves(call.arguments, cut), call.positional))
                if (leaves := leaves_of(outputs[-1])).keys() != self.outputs.keys():
                    raise NotExact("it returns other results than it did when it was checked")
                parts.append(GroupOutput(list(leaves.values()), axis.rows, group.width, index))
        if len(groups) == 1 and groups[0].width == width:
            return outputs[0]
        weights = self._weights(call, lengths, groups) if len(groups) > 1 else {}
        if weights is None:
            raise NotExact("nothing tells how to weigh its loss")
        return with_output_leaves(
            outputs[0],
            [
                self._leaf(role, place, parts, values, weights.get(place))
                for place, role in enumerate(self.outputs.values())
            ],
        )

    def _leaf(
        self, role: OutputRole, place: int, parts: list[GroupOutput], values: list[Any], weights: Floats | None
    ) -> Any:
        width, found = self.layout.size(values)[1], [part.leaves[place] for part in parts]
        if role.argument is not None:
            return values[role.argument]
        if role.is_width:
            return width
        if weights is not None:
            return weighted(found, weights)
        if role.batch is not None and (len(parts) > 1 or role.times):
            return joined(role, place, parts, width, self.layout.side)
        if not all(are_equal(found[0], other) for other in found[1:]):
            raise NotExact(f'"{list(self.outputs)[place]}" cannot be put together')
        return found[0]

    def _weights(self, call: ModelCall, lengths: Ints, groups: list[RowGroup]) -> dict[int, Floats] | None:
        """For each loss by its place. None if the weightings that the check left open differ on this batch."""
        weights = {}
        for place, role in enumerate(self.outputs.values()):
            if found := [each.weights(self.layout, call.leaves, lengths, groups) for each in role.weightings]:
                if not all((other == found[0]).all() for other in found):
                    return None
                weights[place] = found[0]
        return weights


def are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return one is other or (isinstance(other, Tensor) and torch.equal(one, other))
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one is other or one == other)
