"""Times a backward pass layer by layer.

The engine runs a device's nodes from the latest made to the earliest, and adds up a weight's gradient as soon as it is
complete. So a hook is needed only on each node that follows one of another layer's.

A layer's time is that of the nodes that its own code made, and of adding up its weights' gradients. Nodes that
``create_graph=True`` makes belong to the layer whose node made them. A user's hook on a layer's output counts for the
next layer, whose node has just run.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..support import torch_internals
from ..support.patches import patched
from .hooks.graph import BackwardGraph
from .hooks.node_makers import NodeMakers
from .hooks.state import HookState
from .ledger.backward_times import BackwardPart
from .ledger.timeline import BACKWARD, MOST_SPANS, PROFILER, Timeline
from .naming.layers import LayerId


class BackwardTimer:
    """For one outermost pass, from when it is made until ``end``. Its hooks read no gradient and return none."""

    def __init__(self, state: HookState, timeline: Timeline, reach: BackwardGraph, builds_graph: bool) -> None:
        self._state, self._timeline, self._times = state, timeline, timeline.backward
        reached = frozenset([gradient[0][0] for _, gradient in reach.costs])
        # Only a split pass tells whose the nodes are that it makes, and a later pass will run those.
        self._part = BackwardPart(None, True) if builds_graph else self._times.plan(reached, len(reach.nodes))
        self._builds_graph, self._home = builds_graph, get_ident()
        self._makers = {self._home: timeline.makers}  # On CUDA a checkpoint is recomputed in the engine's thread.
        self._worker: int | None = None
        self._layers: list[LayerId | None] = [None]  # Whose work is running, after those whose work it is inside.
        self._handles: list[RemovableHandle] = []
        self._undo = ExitStack()
        self._undo.callback(self._unhook)
        if self._part.split:
            timeline.begin(PROFILER)
            try:
                self._hook(reach)
            finally:
                timeline.end(PROFILER)
            if any(mark.hooked for mark, _ in reach.costs):
                self._undo.enter_context(patched(torch_internals.Recomputation, "__enter__", self._then_enter))
                self._undo.enter_context(patched(torch_internals.Recomputation, "__exit__", self._then_leave))
        self._interrupted, self._began = timeline.switch(self._part), perf_counter()

    def begin_inner(self, reach: BackwardGraph) -> None:
        """A pass is about to run inside this one, as for a reentrant checkpoint. ``leave`` follows at its end."""
        self.enter(None)
        if self._part.split:
            self._hook(reach)

    def enter(self, layer: LayerId | None) -> None:
        """Some work inside a node is another's, as that of a layer which a checkpoint calls again is."""
        self._layers.append(layer)
        self._hand_to(layer)

    def leave(self) -> None:
        if len(self._layers) > 1:
            self._layers.pop()
            self._hand_to(self._layers[-1])

    def end(self, running: LayerId | None) -> None:
        """``running`` is the layer whose forward began the pass, if any."""
        timeline, now = self._timeline, perf_counter()
        with self._undo:
            timeline.switch(self._interrupted)
            timeline.makers.running(running)
            self._times.ended(self._part, now - self._began)
            if len(timeline.calls) < MOST_SPANS:
                timeline.calls.append((BACKWARD, self._began, now))

    def _hook(self, reach: BackwardGraph) -> None:
        makers, untimed = self._makers_here(), self._timeline.untimed
        nodes = sorted(reach.numbered(), key=itemgetter(0), reverse=True)
        if nodes and not makers.remembers(nodes[-1][0]):
            self._times.known = False
            return
        last: object = self
        for number, node, counted_for in nodes:
            # A product is its weight's layer's, even where that layer was never called.
            layer = makers.maker_of(number) if counted_for is None or counted_for in untimed else counted_for
            if layer is not last or reach.is_partial:
                self._handles.append(node.register_prehook(partial(self._reach, last := layer)))

    def _unhook(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _reach(self, layer: LayerId | None, gradients: Any) -> None:
        if self._state.active:
            with self._state.guard:
                if self._worker is None:
                    self._worker = get_ident()
                    torch_internals.after_last_node(self._finish_nodes)
                # Two threads run their nodes side by side, and number those that they make apart.
                if get_ident() != (self._home if self._builds_graph else self._worker):
                    self._times.known = False
                self._layers[-1] = layer
                self._hand_to(layer)

    def _finish_nodes(self) -> None:
        """What follows is no layer's: DDP waits there for the other ranks."""
        if self._state.active:
            with self._state.guard:
                self._hand_to(None)

    def _hand_to(self, layer: LayerId | None) -> None:
        if self._part.split and self._times.known:
            while layer is not None and layer in self._times.hidden:
                layer = layer.parent
            self._timeline.switch(BackwardPart(self._part.kind, True, layer))
            self._makers_here().running(layer)

    def _makers_here(self) -> NodeMakers:
        return self._makers.get(get_ident()) or self._makers.setdefault(get_ident(), NodeMakers())

    def _then_enter(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """What a checkpoint recomputes between its layers is not the work of the node that happened to need it."""
        return self._followed(method, partial(self.enter, None))

    def _then_leave(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return self._followed(method, self.leave)

    def _followed(self, method: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
        def stand_in(*args: Any) -> Any:
            result = method(*args)
            if not torch.compiler.is_dynamo_compiling() and self._state.active and get_ident() == self._worker:
                with self._state.guard:
                    then()
            return result

        return stand_in
