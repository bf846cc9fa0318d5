"""Counts one replay."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..capture.hooks import graph
from ..capture.hooks.call_log import Clues
from ..capture.hooks.counter import Counter, Running
from ..capture.hooks.modes import Args
from ..capture.naming.layers import Identity, Names
from ..rerun.axes import Layout
from ..rerun.runner import Player, roots_of
from ..rerun.synthesis import Shape, arguments_at
from ..results.formula import Shapes
from ..rules.work import Work
from ..support import torch_internals
from ..support.nesting import first_shape


@dataclass(eq=False)
class Observation:
    """What each layer did on a batch of one shape."""

    shape: Shape
    forward: dict[Identity, int]
    backward: dict[Identity, int] | None
    kept_bytes: dict[Identity, int]
    outputs: dict[Identity, tuple[int, ...] | None]
    clues: Clues
    table: Shapes = field(init=False)

    def __post_init__(self) -> None:
        self.table = Shapes.of([(self.shape.widths, self.shape.lengths)])


class _Probe(Counter):
    def __init__(self, names: Names, player: Player, keep: bool) -> None:
        super().__init__(names)
        self.inspect = player.guard
        self.backward.sees_recomputation = False
        self.outputs: dict[Identity, tuple[int, ...] | None] = {}
        self.kept_bytes: dict[Identity, int] = {}
        self._shared, self._keep = player.shared, keep
        self._storages: dict[int, StorageWeakRef] = {}

    def end_layer(self, running: Running, output: Any) -> None:
        if running.layer not in self.outputs:
            self.outputs[running.layer] = first_shape(output)

    def accelerated(self, work: Work, args: Args, operands: list[Tensor]) -> None:
        """A formula gives the stock kernel's cost; what a faster one adds depends on its choice for each batch."""

    def save(self, tensor: Tensor) -> Tensor | None:
        """Charge each storage that backward needs to the first layer that saves it."""
        with torch_internals.unobserved():
            key = torch_internals.storage_of(tensor)
            if key is not None and key not in self._shared and key not in self._storages and self.stack:
                storage, layer = tensor.untyped_storage(), self.stack[-1].layer
                self._storages[key] = StorageWeakRef(storage)
                self.kept_bytes[layer] = self.kept_bytes.get(layer, 0) + storage.nbytes()
            return tensor.detach() if self._keep else None


def observe(player: Player, names: Names, layout: Layout, shape: Shape, backward: bool, small: bool) -> Observation:
    """Raises whatever the model raises. Unless the batch is ``small``, its activations are measured and dropped."""
    arguments = arguments_at(player.sample, layout, shape)
    probe = _Probe(names, player, backward and small)
    costs = None
    try:
        probe.install()
        with torch.autograd.graph.saved_tensors_hooks(probe.save, lambda tensor: tensor):
            output = player.forward(arguments)
        if backward:
            costs = _backward(probe, player, roots_of(output), small)
    finally:
        probe.uninstall()
        player.reset()
    if probe.failure is not None:
        raise probe.failure
    return Observation(shape, probe.visit.forward(), costs, probe.kept_bytes, probe.outputs, probe.visit.clues)


def _backward(probe: _Probe, player: Player, roots: list[Tensor], may_run: bool) -> dict[Identity, int] | None:
    """The graph tells the cost without running it, unless it has opaque nodes."""
    probe.flush()
    reach = graph.walk([root.grad_fn for root in roots], probe.backward.key)
    player.note_leaves(reach.leaves)
    if not reach.opaque:
        for mark, macs in reach.costs:
            probe.add_backward(probe.visit, mark.layer, macs, None)
    elif may_run:
        try:
            player.backward(roots)
        except RuntimeError:
            return None
    else:
        return None
    return probe.visit.backward
