"""Finds a model's position-wise layers, by trying each on a few positions out of order. It runs in the child."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..rerun.precision import HALVES
from ..support import torch_internals
from ..support.guards import UserCodeError, user_code
from ..support.nesting import tensors_in
from .skipping import is_checkpointed, on_positions, picked

_POSITIONS = 5


@dataclass
class _LayerCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor
    orders: set[bool]  # Whether time came first, for as long as all of the layer's calls agree.


class LayerSurvey:
    def __init__(self) -> None:
        self._calls: dict[nn.Module, _LayerCall] = {}
        self._others: set[nn.Module] = set()
        self.half = False  # Some layer worked in half precision.
        self.reentrant = False  # Some layer ran in a reentrant checkpoint.

    @contextmanager
    def watching(self, model: nn.Module, rows: int, width: int) -> Iterator[None]:
        """A call of the model on a batch of this size."""
        with ExitStack() as hooks:
            for layer in model.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hook = partial(self._see, {False: (rows, width), True: (width, rows)})
                    hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            yield

    def position_wise(self, model: nn.Module, tolerance: float, path: str = "") -> Iterator[tuple[str, bool]]:
        """The outermost of them, each with whether time is its first axis."""
        for name, layer in model.named_children():
            call = None if layer in self._others else self._calls.get(layer)
            if not any(weight.dim() > 1 for weight in layer.parameters()):
                continue
            if call is not None and len(call.orders) == 1 and _is_position_wise(layer, call, tolerance):
                yield path + name, next(iter(call.orders))
            else:
                yield from self.position_wise(layer, tolerance, f"{path}{name}.")

    def _see(
        self, sizes: dict[bool, tuple[int, int]], layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        self.half |= any(tensor.dtype in HALVES for tensor in tensors_in(output))
        self.reentrant |= torch_internals.in_function_forward()
        values = (*args, *kwargs.values(), output)
        tensors = [value for value in values if isinstance(value, Tensor) and not value.is_nested]
        simple = sum(isinstance(value, int | float | str | None) for value in values)
        orders = {order for order, size in sizes.items() if all(one.shape[:2] == size for one in tensors)}
        fits = isinstance(output, Tensor) and len(tensors) + simple == len(values) and len(tensors) > 1
        if fits and tensors[0].is_floating_point() and orders and not is_checkpointed():
            self._calls.setdefault(layer, _LayerCall(args, kwargs, output.detach().clone(), orders)).orders &= orders
        else:
            self._others.add(layer)


def _is_position_wise(layer: nn.Module, call: _LayerCall, tolerance: float) -> bool:
    """Its output must be the one that it gave, and not one bit of it may depend on the other positions."""
    expected = call.output.flatten(0, 1)
    order = torch.randperm(len(expected), generator=torch.Generator().manual_seed(0), device="cpu")
    first, second = order[:_POSITIONS], torch.cat([order[:1], order.flip(0)[: _POSITIONS - 1]])[: len(order)]
    with suppress(UserCodeError), user_code():
        picks = (partial(picked, index=index) for index in (first, second))
        one, other = (on_positions(layer.forward, pick, call.args, call.kwargs).squeeze(0) for pick in picks)
        wanted = expected[first]
        near = one.shape == wanted.shape and (one - wanted).abs().max() <= tolerance * wanted.abs().max()
        return bool(near) and torch.equal(one[0], other[0])
    return False
