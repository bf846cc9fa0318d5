"""Counts one re-run."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..capture.hooks import graph
from ..capture.hooks.call_log import BatchClues, Gradient, Operation
from ..capture.hooks.installation import Hooks
from ..capture.hooks.observer import Observer, OperatorCall
from ..capture.hooks.state import Args, ModuleCall
from ..capture.naming.layers import LayerId, LayerNames
from ..rerun.errors import CannotRerun
from ..rerun.hollow import hollow_products
from ..rerun.runner import ModelRunner, guard, roots_of
from ..rerun.synthesis import BatchShape, arguments_at
from ..results.formula import Shapes, Term
from ..rules.work import Work
from ..support import torch_internals
from ..support.guards import ProfilerError, UserCodeError
from ..support.nesting import first_shape
from .setups import ProbeSetup

_MACS_A_CALL = 4_000_000  # They take about as long as watching one call does.
_HOLLOW_MACS_A_CALL = 5 * _MACS_A_CALL  # What remains is the work between the products.


@dataclass(eq=False)
class ProbeCounts:
    """What each layer did on a batch of one shape."""

    shape: BatchShape
    forward: dict[LayerId, int]
    backward: dict[LayerId, int] | None
    kept_bytes: dict[LayerId, int]
    outputs: dict[LayerId, tuple[int, ...] | None]
    clues: BatchClues
    opaque: bool  # Its backward can be counted only by running it.
    operations: dict[Operation, int]
    gradients: dict[Gradient, int]
    effort: int  # What it took, in calls: a measure of time that no clock has a part in.
    table: Shapes = field(init=False)
    _sums: dict[Term, int] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.table = Shapes.of([(self.shape.widths, self.shape.lengths)])

    def sum(self, term: Term) -> int:
        """A term's value on this batch, which every layer's fit asks for."""
        if term not in self._sums:
            self._sums[term] = int(self.table.sum(term))
        return self._sums[term]


class _Probe(Observer):
    is_probe = True

    def __init__(self, hooks: Hooks, runner: ModelRunner, keep: bool) -> None:
        self.outputs: dict[LayerId, tuple[int, ...] | None] = {}
        self.kept_bytes: dict[LayerId, int] = {}
        self._hooks, self._runner, self._keep = hooks, runner, keep
        self.opaque = False
        self.uncalled: dict[LayerId, None] = {}  # Another layer computed with their weights, as with ``out_proj``'s.
        self._saved: list[tuple[int, LayerId, int]] = []  # At each save: the next node's number, the layer, the bytes.

    def begin_operator(self, call: OperatorCall) -> None:
        # Below autograd, an operator's node has been made already and its inputs saved.
        call.start = torch_internals.next_node_number() - call.dispatched

    def counted(self, layer: LayerId, call: OperatorCall, inputs: Args, work: Work, mark: graph.Mark | None) -> None:
        """What an operator saved goes to the layer that its work does. TorchScript shows too few of a layer's."""
        running = self._hooks.stack.layer
        if running is None or layer is running or layer.scripted or self._hooks.stack.covered:
            return
        self.uncalled[layer] = None
        while mark is not None and self._saved and self._saved[-1][0] > call.start:
            _, charged, size = self._saved.pop()
            self.kept_bytes[charged] -= size
            self.kept_bytes[layer] = self.kept_bytes.get(layer, 0) + size

    def end_layer(self, call: ModuleCall, output: Any) -> None:
        if call.layer not in self.outputs:
            self.outputs[call.layer] = first_shape(output)

    def save(self, tensor: Tensor) -> Tensor | None:
        """Charge each storage that backward needs to the first layer that saves it."""
        with torch_internals.unobserved():
            if (layer := self._hooks.stack.layer) is not None and self._runner.is_new(tensor):
                size = tensor.untyped_storage().nbytes()
                self.kept_bytes[layer] = self.kept_bytes.get(layer, 0) + size
                self._saved.append((torch_internals.next_node_number(), layer, size))
            return tensor.detach() if self._keep else None


def observe(
    runner: ModelRunner,
    names: LayerNames,
    setup: ProbeSetup,
    shape: BatchShape,
    backward: bool = False,
    keep: bool = False,
) -> ProbeCounts:
    """It may raise ``UserCodeError``. Activations are measured and dropped, unless to ``keep`` for backward."""
    runner.reset(setup.muted)
    arguments, hooks = arguments_at(runner.sample, setup.layout, shape), Hooks(names)
    probe, call_log = _Probe(hooks, runner, backward and keep), hooks.stack.call_log
    hooks.state.inspect = guard
    try:
        hooks.install(probe)
        with hollow_products() if setup.hollow else nullcontext():
            with torch.autograd.graph.saved_tensors_hooks(probe.save, lambda tensor: tensor):
                output = runner.forward(arguments)
            counted = backward and _count_backward(hooks, probe, runner, roots_of(output), keep)
        costs = call_log.backward() if counted else None
    finally:
        hooks.uninstall()
    if hooks.state.failure is not None:
        raise ProfilerError(hooks.state.failure)
    forward, calls = call_log.forward(), 20 + len(probe.outputs) + sum(call_log.operations.values())
    effort = calls + sum(forward.values()) // (_HOLLOW_MACS_A_CALL if setup.hollow else _MACS_A_CALL)
    outputs = {**probe.uncalled, **probe.outputs}
    found = probe.kept_bytes, outputs, call_log.clues, probe.opaque, call_log.operations, call_log.gradients
    return ProbeCounts(shape, forward, costs, *found, effort)


def _count_backward(hooks: Hooks, probe: _Probe, runner: ModelRunner, roots: list[Tensor], may_run: bool) -> bool:
    """Says whether it could. The graph tells the cost without running it, unless it has opaque nodes."""
    hooks.counter.flush()
    reach = graph.walk([root.grad_fn for root in roots], hooks.counter.backward.key)
    probe.opaque = bool(reach.opaque)
    if not reach.opaque:
        for _, gradient in reach.costs:
            probe.add_backward(hooks.stack.call_log, gradient, None)
    elif may_run:
        try:
            runner.backward(roots)
        except CannotRerun:
            raise
        except UserCodeError:
            return False
    return may_run or not reach.opaque
