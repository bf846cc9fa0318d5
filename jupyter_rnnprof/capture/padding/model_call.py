"""An outermost module call: its arguments as they went in, and the group that it belongs in."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...rerun.sample import GradModes, is_training
from ...support import torch_internals
from ...support.nesting import rebuild
from ..hooks.arguments import parameter_names
from ..hooks.state import Args, Kwargs
from .caches import cache_tensor, is_filled
from .claims import Leaf, PaddingEvidence
from .uses import ArgumentUses, is_in_doubt

_MOST_COPIED_BYTES = 1 << 22


@dataclass(slots=True)
class ModelCall:
    """The containers are copied at once, because a model may take them apart; the tensors are only borrowed."""

    module: nn.Module
    arguments: dict[str, Any]
    positional: int
    modes: GradModes
    training: bool
    leaves: list[Leaf] = field(default_factory=list)
    arrived: Any = None  # A CUDA event after the copies in ``Leaf.host``.
    returned: bool = False  # It ran to its end.
    has_cache: bool = False  # It was given one that holds earlier positions. ``arguments`` has None in its place.
    uses: ArgumentUses | None = None  # If an argument's name leaves open what it is.

    @classmethod
    def of(cls, module: nn.Module, args: Args, kwargs: Kwargs) -> "ModelCall":
        names = parameter_names(module)
        named = {names[index] if index < len(names) else f"args[{index}]": arg for index, arg in enumerate(args)}
        call = cls(module, {}, len(args), GradModes.now(), is_training(module))
        for name, value in (named | kwargs).items():
            call.arguments[name] = None if value is None else call._add_argument(name, value)
        if doubtful := list(filter(is_in_doubt, call.leaves[1:])):
            call.uses = ArgumentUses(doubtful)
        return call

    def _add_argument(self, name: str, value: Any) -> Any:
        cached = None if isinstance(value, int) else cache_tensor(name, value, first=not self.leaves)
        if cached is not None and is_filled(cached):
            self.has_cache = True
            self.leaves.append(Leaf(name, None, in_cache=True))
            return None
        first, copy = len(self.leaves), rebuild({name: value}, self._add_leaf)[name]
        for leaf in self.leaves[first:] if cached is not None else ():
            leaf.in_cache = True
        return copy

    def _add_leaf(self, path: str, value: Any) -> Any:
        leaf = Leaf(path, value)
        self.leaves.append(leaf)
        if isinstance(value, Tensor):
            leaf.version = torch_internals.version_of(value)
            if value.is_cuda and _is_small_and_whole(value) and not torch.cuda.is_current_stream_capturing():
                # Queued ahead of the model's work, so that reading ids and masks later does not wait for that work.
                leaf.host = value.to("cpu", non_blocking=True)
                self.arrived = torch.cuda.current_stream(value.device).record_event()
        return value

    def wait_for_copies(self) -> None:
        """Before any leaf's values are read."""
        if self.arrived is not None:
            self.arrived.synchronize()

    @property
    def follows_arguments(self) -> bool:
        """Whether ``see`` is to be shown the light calls that the model makes."""
        return self.uses is not None and bool(self.uses.open)

    def see(self, func: Any, args: Args, output: Any) -> None:
        """A light call inside the model has ended."""
        if self.uses is not None and self.uses.open:
            self.uses.see(func, args, output)

    def tensors(self) -> list[Tensor]:
        values = (leaf.value for leaf in self.leaves)
        return [
            v.data if isinstance(v, PackedSequence) else v for v in values if isinstance(v, Tensor | PackedSequence)
        ]

    def signature(self, evidence: PaddingEvidence) -> Any:
        """Calls with equal signatures differ only in their batches, so one can stand for all."""
        leaves = tuple((leaf.path, _form(leaf.value)) for leaf in self.leaves)
        anchors = tuple((leaf.path, axes) for leaf, axes in evidence.anchors)
        return self.training, self.modes, leaves, anchors


def _is_small_and_whole(tensor: Tensor) -> bool:
    plain = not tensor.is_floating_point() and torch_internals.is_readable(tensor)
    return plain and tensor.numel() * tensor.element_size() <= _MOST_COPIED_BYTES


def _form(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return PackedSequence, _form(value.data)
    if isinstance(value, Tensor):
        return value.dim(), value.dtype, value.device, value.requires_grad
    return value if isinstance(value, bool) else type(value)


def is_time_major(module: nn.Module) -> bool:
    """Whether the model's first layer with an opinion takes time as its first axis."""
    flags = (vars(part).get("batch_first") for part in module.modules())
    return next((not flag for flag in flags if isinstance(flag, bool)), False)
