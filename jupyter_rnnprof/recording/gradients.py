"""Catches the gradients of one call, with hooks on the autograd nodes that the call made.

A hook on an input or a parameter would see the sum over all its users, and one on a leaf breaks ``autograd.grad``.

An output's gradient is what ``retain_grad()`` would give. That of an input or a parameter is the part that flowed
through this call, before any clipping or averaging over ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..support import torch_internals

# A node and which of its inputs is meant, or the id of a leaf.
Edge = Hashable
Guard = Callable[[], AbstractContextManager[None]]  # Keeps a failure from the user's backward, and hides the copying.
_NodeGradients = Sequence[Tensor | None]


def edge_of(tensor: Tensor) -> Edge:
    """Where autograd sends the tensor's gradient."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _layouts(base: Tensor, view: Tensor) -> Any:
    """What it takes to cut the view's gradient out of its base's."""
    return base.stride(), (view.shape, view.stride(), view.storage_offset() - base.storage_offset())


class Source:
    """Where the gradient of an input or a parameter goes, noted before a layer can change it in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._base = tensor, torch_internals.base_of(tensor)
        self._edge, self._base_edge = edge_of(tensor), edge_of(self._base)

    def after_call(self) -> tuple[Edge, Any]:
        """The edge, and the layouts if it is that of the base: a view that is changed in place reports to its base."""
        if self._base is self._tensor or edge_of(self._base) == self._base_edge:
            return self._edge, None
        return self._base_edge, _layouts(self._base, self._tensor)


def backward_pass() -> int | None:
    """The identity of the backward pass that is running in this thread."""
    identity = torch._C._current_graph_task_id()
    return None if identity < 0 else identity


class GradientTap:
    """Keeps the gradients of one backward pass: the first of those that reach the most of a call's tensors."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._handles: list[RemovableHandle] = []
        self._pass: int | None = None
        self._best: dict[str, Tensor] = {}
        self._current: dict[str, Tensor] = {}
        self._differentiable = False

    def attach(self, sources: Mapping[str, Source], outputs: Mapping[str, Tensor], first_node: int) -> None:
        """Watch what reaches the outputs, and what the nodes numbered from ``first_node`` pass on to the sources."""
        ends = {key: source.after_call() for key, source in sources.items()}
        keys, layouts = {edge: key for key, (edge, _) in ends.items()}, {key: each for key, (_, each) in ends.items()}
        made = {key: tensor for key, tensor in outputs.items() if _is_new(tensor.grad_fn, first_node)}
        pending: list[Any] = list({tensor.grad_fn for tensor in made.values()})
        seen = set(pending)
        users: Counter[Edge] = Counter()
        while pending:
            node, feeds = pending.pop(), defaultdict(list)
            for index, (following, slot) in enumerate(node.next_functions):
                users[following, slot] += 1
                if (key := _source(following, slot, keys)) is not None:
                    feeds[key].append(index)
                elif following not in seen and _is_new(following, first_node):
                    seen.add(following)
                    pending.append(following)
            if feeds:
                self._handles.append(node.register_hook(partial(self._after_node, feeds, layouts)))
        for key, tensor in made.items():
            self._watch_output(key, tensor, lambda base: users[edge_of(base)] == 1 and base.grad_fn in seen)

    def _watch_output(self, key: str, tensor: Tensor, is_private: Callable[[Tensor], bool]) -> None:
        # Changing a view in place takes its node out of the graph; its base's node stays in.
        base, layouts = torch_internals.base_of(tensor), None
        if base is not tensor and base.numel() == tensor.numel() and is_private(base):
            tensor, layouts = base, _layouts(base, tensor)
        node: Any = tensor.grad_fn
        self._handles.append(node.register_prehook(partial(self._before_node, key, tensor.output_nr, layouts)))

    def _before_node(self, key: str, slot: int, layouts: Any, gradients: _NodeGradients) -> None:
        with self._guard():
            if (gradient := gradients[slot]) is not None and self._wanted():
                self._add(key, gradient, layouts)

    def _after_node(
        self, feeds: Mapping[str, list[int]], layouts: Mapping[str, Any], gradients: _NodeGradients, _: _NodeGradients
    ) -> None:
        with self._guard():
            for key, indices in feeds.items():
                for index in indices:
                    if (gradient := gradients[index]) is not None and self._wanted():
                        self._add(key, gradient, layouts[key])

    def _wanted(self) -> bool:
        if (running := backward_pass()) != self._pass:
            # After create_graph=True, later passes bring second-order terms into the same nodes.
            if self._differentiable:
                return False
            self._best, self._current = self.gradients, {}
            self._pass, self._differentiable = running, torch.is_grad_enabled()
        return True

    def _add(self, key: str, gradient: Tensor, layouts: Any) -> None:
        gradient = gradient.detach().to_dense()
        if layouts is not None:
            base_strides, view = layouts
            gradient = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient).as_strided(*view)
        if key in self._current:
            self._current[key] += gradient.cpu()
        else:
            self._current[key] = gradient.to("cpu", copy=True, memory_format=torch.contiguous_format)

    @property
    def gradients(self) -> dict[str, Tensor]:
        """By the key of the tensor that each belongs to."""
        return self._current if len(self._current) > len(self._best) else self._best

    def detach(self) -> None:
        """Remove the hooks."""
        while self._handles:
            self._handles.pop().remove()


def _is_new(node: Any, first_node: int) -> bool:
    return node is not None and not hasattr(node, "variable") and torch_internals.node_number(node) >= first_node


def _source(node: Any, slot: int, sources: Mapping[Edge, str]) -> str | None:
    if node is None:
        return None
    key = sources.get(id(node.variable) if hasattr(node, "variable") else (node, slot))
    # Autocast makes one cast of a weight for all the calls that use it, so the cast stands for the weight.
    if key is None and node.name() == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable"):
        return sources.get(id(node.next_functions[0][0].variable))
    return key
