"""Counts backward from the autograd graph, without watching it run.

A counted call leaves a mark on its outputs' nodes. A walk from the loss skips over each marked call,
so a packed RNN's thousands of nodes cost nothing, and the engine runs exactly as it would without the profiler.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...rules.heavy import sounds_heavy
from ...rules.work import Gradients, Work
from ...support import torch_internals
from ..naming.layers import LayerId
from .call_log import CallLog, Gradient, Operation

# MACs, and the places of the operands whose gradients need them.
Terms = Sequence[tuple[int, Sequence[int]]]

_LEAF = torch_internals.LeafNode
_MARKED: set[type] = set()  # Asking any other kind of node for its metadata would only make it a dict.


@dataclass(eq=False, slots=True)
class Shortcut:
    """One call whose nodes a walk need not look at."""

    edges: Sequence[Any]  # Each operand's node, the tensor if it is a leaf, or None if it needs no gradient.
    nodes: Sequence[Any]  # The nodes among them.


@dataclass(eq=False, slots=True)
class Mark(Shortcut):
    """The backward cost of one call."""

    whole: Gradient  # If every operand that can have a gradient gets one.
    call_log: CallLog
    terms: Terms
    row_terms: Terms  # More of them, spent once a row.
    hooked: bool  # Its saved tensors may be recomputed.
    payload: Any = None

    def gradient(self, needed: set[int]) -> Gradient:
        total, once = (
            sum(macs for macs, places in terms if not needed.isdisjoint(places))
            for terms in (self.terms, self.row_terms)
        )
        return self.whole[0], total + once, once


def new_mark(operation: Operation, call_log: CallLog, work: Work, operands: Iterable[Tensor]) -> Mark | None:
    """None if no operand needs a gradient."""
    places, edges, nodes = _edges(operands)
    if not edges:
        return None
    (terms, total), (row_terms, once) = _by_place(work.gradients or (), places), _by_place(work.row_gradients, places)
    whole = operation, total + once, once
    return Mark(edges, nodes, whole, call_log, terms, row_terms, torch_internals.saved_tensors_hooked())


def mark_linear(operation: Operation, call_log: CallLog, operands: Sequence[Any], output: Tensor, key: object) -> bool:
    """What ``new_mark`` and ``attach`` come to for an input, a weight and a bias. False if none needs a gradient."""
    base = output._base
    node: Any = (output if base is None else base).grad_fn
    if node is None:
        return False
    edges: list[Any] = []
    nodes = []
    for tensor in operands:
        if tensor is None or not tensor.requires_grad:
            edges.append(None)
        elif (source := tensor.grad_fn) is None:
            edges.append(tensor)
        else:
            edges.append(source)
            nodes.append(source)
    macs = operation[2]
    whole = (operation, macs * ((edges[0] is not None) + (edges[1] is not None)), 0)
    terms = ((macs, (0,)), (macs, (1,)))
    node.metadata[key] = Mark(edges, nodes, whole, call_log, terms, (), torch_internals.saved_tensors_hooked())
    _MARKED.add(type(node))
    return True


def add_shortcut(operands: Iterable[Tensor], outputs: Iterable[Tensor], key: object) -> None:
    """For a call that does no product, but whose in-place copies would each have to be watched."""
    _, edges, nodes = _edges(operands)
    if edges:
        attach(Shortcut(edges, nodes), outputs, key)


def _edges(operands: Iterable[Tensor]) -> tuple[dict[int, int], list[Any], list[Any]]:
    """Of those that need gradients: the place of each by its id, their edges, and the nodes among those."""
    places: dict[int, int] = {}
    edges: list[Any] = []
    nodes = []
    for tensor in operands:
        if tensor.requires_grad:
            places[id(tensor)], node = len(edges), tensor.grad_fn
            edges.append(tensor if node is None else node)
            if node is not None:
                nodes.append(node)
    return places, edges, nodes


def _by_place(gradients: Gradients, places: dict[int, int]) -> tuple[Terms, int]:
    """The terms that some operand's gradient needs, and the sum of their MACs."""
    terms, total = [], 0
    for macs, needs in gradients:
        found: tuple[int, ...] = ()
        for tensor in needs:
            if id(tensor) in places:
                found += (places[id(tensor)],)
        if found:
            terms.append((macs, found))
            total += macs
    return terms, total


def attach(mark: Shortcut, outputs: Iterable[Tensor], key: object) -> None:
    for node in nodes_of(outputs):
        if node not in mark.nodes:
            node.metadata[key] = mark
            _MARKED.add(type(node))


def nodes_of(tensors: Iterable[Tensor]) -> list[Any]:
    """Their nodes and their bases'. An in-place edit of a view takes the view's own out of the graph."""
    nodes = []
    for tensor in tensors:
        if (node := tensor.grad_fn) is not None:
            nodes.append(node)
        if (base := tensor._base) is not None and (node := base.grad_fn) is not None:
            nodes.append(node)
    return nodes


@dataclass
class BackwardGraph:
    """What one backward pass will run."""

    costs: list[tuple[Mark, Gradient]]
    opaque: list[Any]  # Nodes with no mark that may do products: these have to be watched as they run.
    nodes: set[Any]  # Of a marked call, only those of its outputs.
    key: object
    is_partial: bool  # Only some gradients are wanted, so some of the nodes may not run.

    def numbered(self) -> Iterator[tuple[int, Any, LayerId | None]]:
        """Each node that an operator made: its number, itself, and the layer that a mark on it is counted for."""
        for node in self.nodes:
            if type(node) is not _LEAF:
                mark = node.metadata.get(self.key) if type(node) in _MARKED else None
                yield torch_internals.node_number(node), node, mark.whole[0][0] if isinstance(mark, Mark) else None


def walk(roots: Iterable[Any], key: object, targets: list[Any] | None = None) -> BackwardGraph:
    """``roots`` and ``targets`` are nodes or leaf tensors; without targets, every leaf gets a gradient."""
    shortcuts: dict[Shortcut, None] = {}
    opaque: list[Any] = []
    todo = list(dict.fromkeys(root for root in roots if root is not None and not isinstance(root, Tensor)))
    seen = set(todo)
    while todo:
        node = todo.pop()
        cls: type = type(node)
        if cls in _MARKED and (shortcut := node.metadata.get(key)) is not None:
            shortcuts[shortcut] = None
            for source in shortcut.nodes:
                if source not in seen:
                    seen.add(source)
                    todo.append(source)
            continue
        if _is_opaque(cls):
            opaque.append(node)
        for source, _ in node.next_functions:
            if source not in seen and source is not None:
                seen.add(source)
                if type(source) is not _LEAF:
                    todo.append(source)
    marks = [shortcut for shortcut in shortcuts if isinstance(shortcut, Mark)]
    if targets is None:
        return BackwardGraph([(mark, mark.whole) for mark in marks], opaque, seen, key, False)
    wanted = _upstream_of(targets, _readers(seen, shortcuts, key))
    needs = [(mark, {place for place, edge in enumerate(mark.edges) if id(edge) in wanted}) for mark in marks]
    costs = [(mark, mark.gradient(needed)) for mark, needed in needs if id(mark) in wanted]
    return BackwardGraph(costs, opaque, seen, key, True)


def _readers(nodes: Iterable[Any], shortcuts: Iterable[Shortcut], key: object) -> dict[int, list[Any]]:
    """By the id of a node, a shortcut or a leaf tensor, those that pass gradients to it."""
    readers: dict[int, list[Any]] = defaultdict(list)
    for node in nodes:
        if type(node) is _LEAF:
            sources = [node.variable]
        elif type(node) in _MARKED and key in node.metadata:
            sources = [node.metadata[key]]
        else:
            sources = [source for source, _ in node.next_functions if source is not None]
        for source in sources:
            readers[id(source)].append(node)
    for shortcut in shortcuts:
        for edge in shortcut.edges:
            readers[id(edge)].append(shortcut)
    return readers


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
    if cls is _LEAF:
        return False
    match = re.fullmatch(r"(\w+?)Backward(Backward)?\d+", cls.__name__)
    if match is None or issubclass(cls, BackwardCFunction):
        return True  # A custom function, a TorchScript graph, or an in-place operator on a view.
    return sounds_heavy(re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", match[1]).lower())
