"""Runs the user's backward pass and counts it."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...support import compiler_internals, torch_internals
from ...support.patches import patched
from ..naming.layers import LayerId, LayerNames
from . import graph, unseen
from .call_log import CallLog, Gradient
from .functions import FunctionChecker
from .modes import FunctionMode
from .modules import ModuleTracker
from .observer import Observer
from .provenance import CallTracer
from .state import Args, CallStack, HookState, Kwargs, ModuleCall
from .unwatched import UnwatchedCalls

Phase = Literal["forward", "recompute", "backward"]


@dataclass(slots=True)
class _ForwardWork:
    """Forward work that may have no mark, by the number that the next autograd node would have had."""

    number: int
    call_log: CallLog
    layers: dict[int, LayerId] = field(default_factory=dict)  # By the MACs of their operators.


@dataclass(slots=True)
class _Pass:
    """One call of ``backward`` or ``grad``."""

    undo: ExitStack = field(default_factory=ExitStack)
    costs: list[tuple[graph.Mark, Gradient]] = field(default_factory=list)
    watched: bool = False
    completed: bool = False


class BackwardCounter:
    """Marked calls are counted from the graph. The modes go on only for opaque nodes, checkpoints and modules."""

    def __init__(
        self,
        state: HookState,
        stack: CallStack,
        names: LayerNames,
        observer: Observer,
        modules: ModuleTracker,
        mode: FunctionMode,
        functions: FunctionChecker,
    ) -> None:
        self._state, self._stack, self._names, self._observer = state, stack, names, observer
        self._modules, self._mode, self._functions = modules, mode, functions
        self.key, self.unwatched = object(), UnwatchedCalls()
        self._node: Any = None  # The opaque node that is running, and where it came from.
        self._origin: _ForwardWork | None = None
        self._passed_over: Any = None  # The last node whose own work was listed, and is not to be counted.
        self._builds_graph = False
        self._expects_engine = False  # A pass has been prepared, and has not started yet.
        self._origins: deque[_ForwardWork] = deque(maxlen=4096)

    @property
    def call_log(self) -> CallLog | None:
        return self._origin.call_log if self._origin else None

    def phase(self) -> Phase | None:
        """What an operator that runs now is part of; None if it is already counted by a mark."""
        stack = self._stack
        if not stack.backward_depth:
            # A pass that starts from gradient edges, or in C++, never shows itself to the function mode.
            return "forward" if torch_internals.current_node() is None else "backward"
        if self._passed_over is not None and self._is_passing_over():
            return "recompute" if torch_internals.saved_tensors_hooked() else None
        if len(stack.calls) > stack.backward_floor or (torch.is_grad_enabled() and not self._builds_graph):
            return "recompute"
        return "backward" if self._node is not None and torch_internals.current_node() is self._node else None

    def repeats_unwatched(self) -> bool:
        """Whether a checkpoint is recomputing what first ran unwatched, and so must get the same kernels again."""
        node = torch_internals.current_node() if self.unwatched else None
        return node is not None and self.unwatched.maker_of(node) is not None

    def begin_module(self, call: ModuleCall) -> None:
        """Turn the modes on for a module that a gradient's hook calls, which then counts as recomputed.

        The function mode stays on until the engine ends the node, to see a backward that the hook runs. The dispatch
        mode ends with the call, as the node itself may pick other kernels under it.
        """
        mode, node = self._mode, torch_internals.current_node()
        if mode.operators in torch_internals.dispatch_modes() or self._state.resting or self.repeats_unwatched():
            return
        if torch_internals.is_in_backward_of(node):  # A mark covers that, or the modes would be on.
            return
        if mode not in torch_internals.function_modes():
            if torch_internals.in_recomputation():
                return
            self._node, self._origin = None, _ForwardWork(0, self._loose_call_log())
            torch_internals.push_function(mode)
        torch_internals.push_dispatch(mode.operators)
        call.on_end = partial(self._end_module, node)

    def _end_module(self, node: Any) -> None:
        if torch_internals.current_node() is node:  # After an interrupt, the engine has restored the modes already.
            torch_internals.remove_mode(self._mode.operators)

    def _loose_call_log(self) -> CallLog:
        """For work whose batch is unknown: a hook may run any earlier call's again."""
        running = self._stack.call_log
        with torch_internals.unobserved():
            self._observer.loose_operator([], None)
        loose, self._stack.call_log = self._stack.call_log, running
        return loose

    def remember(self, layer: LayerId, call_log: CallLog, macs: int) -> None:
        number = torch_internals.next_node_number()
        if not self._origins or self._origins[-1].number != number:
            self._origins.append(_ForwardWork(number, call_log))
        layers = self._origins[-1].layers
        if len(layers) < 64:
            layers.setdefault(macs, layer)

    def add_watched(self, owner: LayerId | None, macs: int) -> None:
        """Count an operator that ran inside an opaque node. ``owner`` holds the weight that it read, if any."""
        layers = self._origin.layers if self._origin else {}
        # The gradient of a product is a product of the same size.
        layer = owner or layers.get(macs) or next(iter(layers.values()), None)
        layer = layer or self._names.stand_in("autograd", "operator")
        if self.call_log is None:
            self._observer.loose_operator([], None)
        self._observer.add_backward(self.call_log or self._stack.call_log, ((layer, None, 0), macs, 0), None)

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        backward_pass = _Pass()
        try:
            self._prepare(func, args, kwargs, backward_pass)
            output = func(*args, **self._keywords(func, args, kwargs, backward_pass))
            backward_pass.completed = True
            return output
        finally:
            self._finish(backward_pass)

    def _prepare(self, func: Any, args: Args, kwargs: Kwargs, backward_pass: _Pass) -> None:
        undo, operators = backward_pass.undo, self._mode.operators
        if self._passed_over is None or not self._is_passing_over():
            with self._state.guard:
                backward_pass.costs = self._begin(func, args, kwargs, undo).costs
        self._expects_engine = True
        undo.enter_context(patched(*torch_internals.ENGINE_ENTRY, self._listing_unseen))
        backward_pass.watched = not self._observer.is_probe and any(mark.hooked for mark, _ in backward_pass.costs)
        if backward_pass.watched:
            undo.callback(torch_internals.remove_mode, self._mode)
        elif torch_internals.is_top_dispatch(operators):
            undo.callback(torch_internals.push_dispatch, torch_internals.pop_dispatch())

    def _listing_unseen(self, run_engine: Callable[..., Any]) -> Callable[..., Any]:
        """A hook that calls no module leaves the modes off, so a pass that it starts has no count."""

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not torch.compiler.is_dynamo_compiling():
                self._note_engine_start()
            return run_engine(*args, **kwargs)

        return stand_in

    def _note_engine_start(self) -> None:
        state, node = self._state, torch_internals.current_node()
        if state.active and not state.resting and self._stack.is_ours():
            expected, self._expects_engine = self._expects_engine, False
            with state.guard:
                if not (expected or node is None or torch_internals.is_in_backward_of(node)):
                    self._observer.uncounted("backward inside a hook")

    def _finish(self, backward_pass: _Pass) -> None:
        with backward_pass.undo, self._state.guard, self._aside(self._stack.backward_depth == 1):
            for mark, gradient in backward_pass.costs if backward_pass.completed else ():
                self._observer.add_backward(mark.call_log, gradient, mark.payload)

    def _aside(self, outermost: bool) -> AbstractContextManager[object]:
        """For work that grows with the graph, and so would pass for a large part of a small model's time."""
        return self._observer.aside() if outermost and self._state.active else nullcontext()

    def _keywords(self, func: Any, args: Args, kwargs: Kwargs, backward_pass: _Pass) -> Kwargs:
        """A watched pass runs with both modes on, so that a checkpoint is recomputed exactly as it first ran.

        If the function mode were back on now, ``func`` would only hand itself to it again. So the mode goes back on
        when ``func`` reads its initial gradients, which it does after that check and before it starts the engine.
        """
        if not backward_pass.watched:
            return kwargs
        mode = self._mode
        name = {torch.autograd.grad: "grad_outputs", torch.autograd.backward: "grad_tensors"}.get(func, "gradient")
        given = kwargs.get(name)

        def initial_gradients() -> Iterator[Any]:
            torch_internals.push_function(mode)
            if given is None:
                yield from [None] * len(_listed(args[0]))
            else:
                yield from [given] if isinstance(given, Tensor) else given

        return {**kwargs, name: initial_gradients()}

    def _begin(self, func: Any, args: Args, kwargs: Kwargs, undo: ExitStack) -> graph.BackwardGraph:
        stack = self._stack
        roots = _listed(args[0])
        wanted = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        if isinstance(wanted, Iterator):  # Such as model.parameters(), which can be read only once.
            wanted = kwargs["inputs"] = list(wanted)
        targets = None if wanted is None else [graph.vertex(end) for end in _listed(wanted)]
        if not stack.backward_depth:
            self._modules.drop_dead(inspect.currentframe())
            stack.backward_floor = len(stack.calls)
            self._builds_graph = bool(kwargs.get("create_graph"))
            stack.call_log.holds_backward |= bool(stack.calls)
        with torch_internals.functions_off():
            ignored = not stack.backward_depth and self._observer.can_ignore_backward()
            with self._aside(not stack.backward_depth):
                reach = graph.walk(() if ignored else map(graph.vertex, roots), self.key, targets or None)
            for node in reach.opaque:
                if self.unwatched and (maker := self.unwatched.maker_of(node)) is not None:
                    self._observer.reached_unwatched(maker)
                else:
                    self._watch(node, undo)
            if ignored and not self._state.resting:
                undo.callback(setattr, self._state, "resting", False)
                self._state.resting = True
            if stack.backward_depth:
                self._observer.begin_inner_backward(reach)
            else:
                tensors = [root for root in roots if isinstance(root, Tensor)]
                self._observer.begin_backward(tensors, reach, self._builds_graph)
        stack.backward_depth += 1
        undo.callback(self._end, self._node, self._origin, self._state.provenance)
        if self._state.provenance is not None:
            self._state.provenance.complete = False
        return reach

    def _watch(self, node: Any, undo: ExitStack) -> None:
        function = torch_internals.function_of(node)
        if function is not None and (work := compiler_internals.compiled_work(function)):
            undo.enter_context(node.register_prehook(partial(self._pass_over, f"{work} backward")))
            return
        undo.enter_context(node.register_prehook(partial(self._open, self._origin_of(node))))
        if "CppNode" in node.name() if function is None else not unseen.is_trusted(function):
            name, saved = node.name(), torch_internals.saved_for_backward(node)
            ends: list[Callable[[Any], None]] = []
            undo.enter_context(
                node.register_prehook(lambda given: ends.append(self._functions.begin(name, (given, saved))))
            )
            undo.enter_context(node.register_hook(lambda results, _: ends.pop()(results)))

    def _pass_over(self, name: str, gradients: Any) -> None:
        """Such a node runs fused kernels, or traces a graph on tensors that are not the user's."""
        if self._state.active:
            self._passed_over = torch_internals.current_node()
            with self._state.guard:
                self._observer.uncounted(name)

    def _is_passing_over(self) -> bool:
        return torch_internals.current_node() is self._passed_over

    def _end(self, node: Any, origin: _ForwardWork | None, provenance: CallTracer | None) -> None:
        stack = self._stack
        self._node, self._origin, self._state.provenance = node, origin, provenance
        try:
            if stack.backward_depth == 1:
                with self._state.guard:
                    self._modules.drop_dead(None)
        finally:
            stack.backward_depth -= 1
        with self._state.guard:
            if stack.backward_depth:
                self._observer.end_inner()
            else:
                self._passed_over = None
                self._observer.end_backward()

    def _origin_of(self, node: Any) -> _ForwardWork | None:
        """The first work that ran after the node was made. A custom function makes no other node in between."""
        number = torch_internals.node_number(node)
        found = None
        for origin in reversed(self._origins):
            if origin.number <= number:
                break
            found = origin
        return None if found and isinstance(node, BackwardCFunction) and found.number != number + 1 else found

    def _open(self, origin: _ForwardWork | None, gradients: Any) -> None:
        """Turn the modes on for one node. The engine restores the thread's modes when the node ends."""
        if self._state.active:
            self._node, self._origin = torch_internals.current_node(), origin
            if self._mode.operators not in torch_internals.dispatch_modes():
                torch_internals.push_dispatch(self._mode.operators)
            if self._mode not in torch_internals.function_modes():
                torch_internals.push_function(self._mode)


def _listed(ends: Any) -> list[Any]:
    if isinstance(ends, dict):
        return list(ends.values())
    if isinstance(ends, Tensor | torch.autograd.graph.GradientEdge):
        return [ends]
    return list(ends)
