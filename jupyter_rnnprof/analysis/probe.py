"""Counts one re-run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..capture.hooks import graph
from ..capture.hooks.call_log import BatchClues
from ..capture.hooks.counter import Counter, ModuleCall
from ..capture.hooks.modes import Args
from ..capture.naming.layers import LayerId, LayerNames
from ..rerun.axes import Roles
from ..rerun.runner import ModelRunner, roots_of
from ..rerun.synthesis import BatchShape, arguments_at
from ..results.formula import Shapes
from ..rules.work import Work
from ..support import torch_internals
from ..support.nesting import first_shape


@dataclass(eq=False)
class ProbeCounts:
    """What each layer did on a batch of one shape."""

    shape: BatchShape
    forward: dict[LayerId, int]
    backward: dict[LayerId, int] | None
    kept_bytes: dict[LayerId, int]
    outputs: dict[LayerId, tuple[int, ...] | None]
    clues: BatchClues
    table: Shapes = field(init=False)

    def __post_init__(self) -> None:
        self.table = Shapes.of([(self.shape.widths, self.shape.lengths)])


class _Probe(Counter):
    def __init__(self, names: LayerNames, runner: ModelRunner, keep: bool) -> None:
        super().__init__(names)
        self.inspect = runner.guard
        self.backward.sees_recomputation = False
        self.outputs: dict[LayerId, tuple[int, ...] | None] = {}
        self.kept_bytes: dict[LayerId, int] = {}
        self._shared, self._keep = runner.shared, keep
        self._storages: dict[int, StorageWeakRef] = {}

    def end_layer(self, running: ModuleCall, output: Any) -> None:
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


def observe(
    runner: ModelRunner, names: LayerNames, layout: Roles, shape: BatchShape, backward: bool, small: bool
) -> ProbeCounts:
    """Raises whatever the model raises. Unless the batch is ``small``, its activations are measured and dropped."""
    arguments = arguments_at(runner.sample, layout, shape)
    probe = _Probe(names, runner, backward and small)
    costs = None
    try:
        probe.install()
        with torch.autograd.graph.saved_tensors_hooks(probe.save, lambda tensor: tensor):
            output = runner.forward(arguments)
        if backward:
            costs = _backward(probe, runner, roots_of(output), small)
    finally:
        probe.uninstall()
        runner.reset()
    if probe.failure is not None:
        raise probe.failure
    return ProbeCounts(shape, probe.call_log.forward(), costs, probe.kept_bytes, probe.outputs, probe.call_log.clues)


def _backward(probe: _Probe, runner: ModelRunner, roots: list[Tensor], may_run: bool) -> dict[LayerId, int] | None:
    """The graph tells the cost without running it, unless it has opaque nodes."""
    probe.flush()
    reach = graph.walk([root.grad_fn for root in roots], probe.backward.key)
    runner.note_leaves(reach.leaves)
    if not reach.opaque:
        for mark, macs in reach.costs:
            probe.add_backward(probe.call_log, mark.layer, macs, None)
    elif may_run:
        try:
            runner.backward(roots)
        except RuntimeError:
            return None
    else:
        return None
    return probe.call_log.backward
