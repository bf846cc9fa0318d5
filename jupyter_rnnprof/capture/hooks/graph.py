"""Counts backward from the autograd graph, without watching it run.

A counted call leaves a mark on its outputs' nodes. A walk from the loss skips over each marked call,
so a packed RNN's thousands of nodes cost nothing, and the engine runs exactly as it would without the profiler.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...rules.heavy import sounds_heavy
from ...rules.work import Work
from ...support import torch_internals
from .call_log import CallLog, Gradient, Operation


@dataclass(eq=False, slots=True)
class Shortcut:
    """One call whose nodes a walk need not look at."""

    edges: dict[int, Any]  # By id, the operands that need gradients: each one's node, or the tensor if it is a leaf.


@dataclass(eq=False, slots=True)
class Mark(Shortcut):
    """The backward cost of one call."""

    operation: Operation
    call_log: CallLog
    terms: list[tuple[int, tuple[int, ...]]]  # MACs, and the ids of the operands whose gradients need them.
    row_terms: list[tuple[int, tuple[int, ...]]]  # More of them, spent once a row.
    hooked: bool  # Its saved tensors may be recomputed.
    payload: Any = None

    def gradient(self, needed: Any) -> Gradient:
        once = sum(macs for macs, ids in self.row_terms if not needed.isdisjoint(ids))
        return self.operation, once + sum(macs for macs, ids in self.terms if not needed.isdisjoint(ids)), once


def new_mark(operation: Operation, call_log: CallLog, work: Work, operands: Iterable[Tensor]) -> Mark | None:
    """None if no operand needs a gradient."""
    edges = _edges(operands)
    if not edges:
        return None
    terms = [(macs, tuple(map(id, needs))) for macs, needs in work.gradients or ()]
    row_terms = [(macs, tuple(map(id, needs))) for macs, needs in work.row_gradients]
    return Mark(edges, operation, call_log, terms, row_terms, torch_internals.saved_tensors_hooked())


def add_shortcut(operands: Iterable[Tensor], outputs: Iterable[Tensor], key: object) -> None:
    """For a call that does no product, but whose in-place copies would each have to be watched."""
    if edges := _edges(operands):
        attach(Shortcut(edges), outputs, key)


def _edges(operands: Iterable[Tensor]) -> dict[int, Any]:
    return {id(tensor): tensor.grad_fn or tensor for tensor in operands if tensor.requires_grad}


def attach(mark: Shortcut, outputs: Iterable[Tensor], key: object) -> None:
    operands = set(map(id, mark.edges.values()))
    for node in nodes_of(outputs):
        if id(node) not in operands:
            node.metadata[key] = mark


def nodes_of(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Their nodes and their bases'. An in-place edit of a view takes the view's own out of the graph."""
    for tensor in tensors:
        base = torch_internals.base_of(tensor)
        yield from filter(None, (tensor.grad_fn,) if base is tensor else (tensor.grad_fn, base.grad_fn))


@dataclass
class BackwardGraph:
    """What one backward pass will run."""

    costs: list[tuple[Mark, Gradient]]
    opaque: list[Any]  # Nodes with no mark that may do products: these have to be watched as they run.


def walk(roots: Iterable[Any], key: object, targets: list[Any] | None = None) -> BackwardGraph:
    """``roots`` and ``targets`` are nodes or leaf tensors; without targets, every leaf gets a gradient."""
    marks: list[Mark] = []
    opaque: list[Any] = []
    readers: dict[int, list[Any]] = defaultdict(list)
    seen: dict[int, Any] = {}
    todo = list(roots)
    while todo:
        item = todo.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            continue
        if isinstance(item, Shortcut):
            if isinstance(item, Mark):
                marks.append(item)
            sources = list(item.edges.values())
        elif (shortcut := item.metadata.get(key)) is not None:
            sources = [shortcut]
        elif hasattr(item, "variable") and not isinstance(item, BackwardCFunction):
            sources = [item.variable]
        else:
            sources = [node for node, _ in item.next_functions if node is not None]
            if _is_opaque(item.__class__):
                opaque.append(item)
        todo += sources
        if targets is not None:
            for source in sources:
                readers[id(source)].append(item)
    if targets is None:
        return BackwardGraph([(mark, mark.gradient(mark.edges.keys())) for mark in marks], opaque)
    wanted = _upstream_of(targets, readers)
    costs = [(mark, mark.gradient({i for i, edge in mark.edges.items() if id(edge) in wanted})) for mark in marks]
    return BackwardGraph([(mark, cost) for mark, cost in costs if id(mark) in wanted], opaque)


def _upstream_of(targets: list[Any], readers: dict[int, list[Any]]) -> set[int]:
    found: set[int] = set()
    todo = list(targets)
    while todo:
        item = todo.pop()
        if id(item) not in found:
            found.add(id(item))
            todo += readers.get(id(item), ())
    return found


def vertex(end: Any) -> Any:
    """A tensor or gradient edge as ``walk`` takes it."""
    return (end.grad_fn or end) if isinstance(end, Tensor) else end.node


@cache
def _is_opaque(cls: type) -> bool:
    match = re.fullmatch(r"(\w+?)Backward(Backward)?\d+", cls.__name__)
    if match is None or issubclass(cls, BackwardCFunction):
        return True  # A custom function, a TorchScript graph, or an in-place operator on a view.
    return sounds_heavy(re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", match[1]).lower())
