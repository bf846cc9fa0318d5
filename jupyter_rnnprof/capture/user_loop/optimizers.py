"""Sees each optimiser's first step, and finds the layers whose gradients no optimiser uses."""

import gc
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...support.frames import frame_variables
from ..ledger.groups import CallGroup
from ..naming.layers import LayerId, LayerNames
from ..naming.variables import attributes_of
from . import source
from .reach import ReachedValues, words_in
from .scope import Scope, is_a

_MOST_OPTIMIZERS = 16
_READS_GRADIENTS = re.compile(r"^grad$|clip.*grad|grad.*clip|grad_norm")


class OptimizerLog:
    """Weights are known by their ids, and only while the models that hold them are alive."""

    def __init__(self, names: LayerNames) -> None:
        self._names = names
        self._stepped: list[weakref.ref[Any]] = []
        self._sizes: dict[int, int] = {}  # Of the weights that those hold.
        self._with_gradients: set[int] = set()
        self._are_read = False
        self.can_fuse = True

    def is_new(self, optimizer: Any) -> bool:
        return len(self._stepped) < _MOST_OPTIMIZERS and all(one() is not optimizer for one in self._stepped)

    def add(self, optimizer: Any, scope: Scope) -> None:
        """It has just stepped, so the gradients are still there."""
        self._stepped.append(weakref.ref(optimizer))
        held = list(_held_by(optimizer))
        self._sizes |= {id(weight): weight.numel() for weight in held}
        self.can_fuse &= all(one.is_floating_point() and (one.grad is None or not one.grad.is_sparse) for one in held)
        weights = (weight for module in self._names.modules().values() for weight in _own_weights(module))
        self._with_gradients |= {
            id(one) for one in weights if one.requires_grad and one.is_leaf and one.grad is not None
        }
        if not self._with_gradients <= self._sizes.keys():
            self._are_read = self._are_read or _reads_gradients(scope)

    def unstepped(self, groups: Iterable[CallGroup]) -> tuple[str, ...]:
        """Given all the calls of the run. Empty when in doubt."""
        if self._are_read or len(self._stepped) >= _MOST_OPTIMIZERS or self._with_gradients <= self._sizes.keys():
            return ()
        own = {layer: _own_weights(module) for layer, module in self._names.modules().items()}
        sizes = {id(weight): weight.numel() for weights in own.values() for weight in weights}
        unused = (self._with_gradients & sizes.keys()) - self._sizes.keys()
        # An optimiser with as many weights that are no model's may hold copies, as for mixed precision.
        foreign = sum(size for key, size in self._sizes.items() if key not in sizes)
        if not unused or 2 * foreign >= sum(sizes[key] for key in unused):
            return ()
        stepped = [one() for one in self._stepped]
        optimizers = [*stepped, *(one for one in gc.get_objects() if issubclass(type(one), Optimizer))]
        if any(id(weight) in unused for optimizer in optimizers for weight in _held_by(optimizer)):
            return ()
        idle = _holders(layer for layer, weights in own.items() if any(id(one) in unused for one in weights))
        idle -= _holders(layer for layer, weights in own.items() if any(id(one) in self._sizes for one in weights))
        # Gradients may be left over from an earlier cell.
        tallies = [pair for group in groups for pair in group.tallies.items()]
        reached = _holders(layer for layer, tally in tallies if tally.backward)
        idle -= _holders(layer for layer, tally in tallies if tally.forward) - reached
        outermost = [layer for layer in own if layer in idle and layer.parent not in idle]
        return tuple(layer.name for layer in outermost if layer in reached or layer.parent in reached)


def _reads_gradients(scope: Scope) -> bool:
    """Whether a framework clips them, or the user's code has a word for clipping or reading them."""
    owners = (frame_variables(frame).get("self") for frame in scope.frames)
    trainers = [one for one in owners if is_a(one, "Trainer")]
    for own in map(attributes_of, trainers):
        if own.get("gradient_clip_val") or attributes_of(own.get("args")).get("max_grad_norm"):
            return True
    named, words = list[Any](), set[str]()
    for frame in scope.users:
        code, variables = frame.f_code, scope.visible_in(frame)
        words.update(words_in(code))
        named += (variables.get(word) for word in (*words, *code.co_varnames, *code.co_cellvars, *code.co_freevars))
        # A notebook compiles each statement alone.
        words.update(source.attributes_in(source.around(frame)[:1]))
    return any(map(_READS_GRADIENTS.search, ReachedValues(named, words).words))


def _held_by(optimizer: Any) -> Iterator[Tensor]:
    groups = attributes_of(optimizer).get("param_groups")
    for group in groups if type(groups) is list else ():
        yield from (weight for weight in group.get("params", ()) if isinstance(weight, Tensor))


def _own_weights(module: nn.Module) -> list[Tensor]:
    return [
        weight for _, weight in module._parameters.items() if weight is not None and not nn.parameter.is_lazy(weight)
    ]


def _holders(layers: Iterable[LayerId]) -> set[LayerId]:
    """The layers, and all that they are inside."""
    found: set[LayerId] = set()
    for first in layers:
        layer: LayerId | None = first
        while layer is not None and layer not in found:
            found.add(layer)
            layer = layer.parent
    return found
