"""One call of a model, kept so that it can be run again at other lengths."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..support import torch_internals
from ..support.interrupts import interrupts_held
from ..support.nesting import rebuild
from .axes import Roles, SequenceAxis
from .errors import CannotRerun
from .replica import ModuleNames, replicate, weight_bytes

SAMPLE_BYTES = 64 << 20  # All the sample batches of one run.
SMALL_MODEL_BYTES = 64 << 20  # A larger model's weights are freed when its user lets go of it.


@dataclass(frozen=True)
class GradModes:
    """The switches that were on when the call was made."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def now(cls) -> "GradModes":
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)


def is_training(module: nn.Module) -> bool:
    """A frozen TorchScript module has no such flag."""
    return getattr(module, "training", False)


class Allowance:
    """What is left of the byte cap."""

    def __init__(self) -> None:
        self.left = SAMPLE_BYTES

    def take(self, tensors: list[Tensor]) -> int | None:
        """Charge for copies of the tensors, or give None if they do not fit."""
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors if torch_internals.has_values(tensor))
        if size > self.left:
            return None
        self.left -= size
        return size


class KeptModel:
    """The user's model as it was at one call."""

    def __init__(self, module: nn.Module, names: ModuleNames) -> None:
        self._original, self._names = weakref.ref(module), names
        self._replica: nn.Module | None = replicate(module, names)
        parts = dict(self._replica.named_modules())
        self._training = {name: is_training(part) for name, part in parts.items()}
        self._weights = _describe(self._replica)
        self.small = weight_bytes(parts.values()) <= SMALL_MODEL_BYTES

    @property
    def is_orphan(self) -> bool:
        """Whether its user has let go of the model."""
        return self._original() is None

    @property
    def learns(self) -> bool:
        return any(learns for _, learns in self._weights.values())

    def is_of(self, module: nn.Module) -> bool:
        return self._original() is module

    def private_copy(self) -> nn.Module:
        """For one re-run, in a child."""
        copy = replicate(self._source(), self._names, to_run=True)
        for name, part in copy.named_modules():
            if self._training.get(name, is_training(part)) != is_training(part):
                part.training = self._training[name]
        for name, weight in copy.named_parameters():
            form, learns = self._weights.get(name, (None, False))
            if form != _form(weight):
                raise CannotRerun("its weights have changed their shape, type or device since the run")
            if weight.requires_grad != learns:
                weight.requires_grad_(learns)
        return copy

    def release(self, on_death: Callable[[], object]) -> None:
        """Stop holding the weights. Later re-runs start from the user's model, for as long as the user has it."""
        original, self._replica = self._original(), None
        if original is None:
            on_death()
        else:
            self._original = weakref.ref(original, lambda _: on_death())

    def _source(self) -> nn.Module:
        source = self._original() if self._replica is None else self._replica
        if source is None:
            raise CannotRerun("it has been deleted")
        return source

    def __getstate__(self) -> dict[str, Any]:
        with interrupts_held():  # It switches torch's gradient modes.
            replica = replicate(self._source(), self._names)
        return {"_replica": replica, "_names": self._names, "_training": self._training, "_weights": self._weights}


def _describe(model: nn.Module) -> dict[str, tuple[object, bool]]:
    return {name: (_form(weight), weight.requires_grad) for name, weight in model.named_parameters()}


def _form(weight: Tensor) -> object:
    return None if isinstance(weight, torch_internals.Uninitialized) else (weight.shape, weight.dtype, weight.device)


@dataclass
class Sample:
    """Detached copies of a call's arguments, and how they follow the batch's shape."""

    model: KeptModel
    modes: GradModes
    arguments: dict[str, Any]
    positional: int  # How many of ``arguments``, from the first, were passed by position.
    axes: tuple[SequenceAxis, ...]
    layouts: list[Roles]
    row: int  # The row that other batches are made from.
    whole: bool  # Else only that row was kept, as row 0.
    size: int
    stale: bool = False  # Later calls have shown more of how the arguments follow the batch.


def source_row(axes: tuple[SequenceAxis, ...]) -> int:
    """The longest of the rows that have padding in the most sequences, so that it has both kinds to copy."""
    known = [(np.array(axis.lengths), axis.width) for axis in axes if axis.lengths is not None]
    if not known or any(len(lengths) != axes[0].rows for lengths, _ in known):
        return 0
    padded = np.sum([(lengths < width) & (lengths >= min(3, lengths.max())) for lengths, width in known], axis=0)
    return int(np.lexsort((known[0][0], padded))[-1])


def copy_arguments(
    arguments: dict[str, Any], values: list[Any], layout: Roles, row: int, allowance: Allowance
) -> tuple[dict[str, Any], bool, int]:
    """The copy, whether it has all rows, and its size. ``values`` are the arguments' leaves."""
    size = allowance.take(_tensors(values))
    whole = size is not None
    if size is None:
        values = [
            value.narrow(role.batch, row, 1) if isinstance(value, Tensor) and role.batch is not None else value
            for value, role in zip(values, layout, strict=True)
        ]
        values = [_first_positions(value) if isinstance(value, PackedSequence) else value for value in values]
        size = allowance.take(_tensors(values))
    if size is None:
        raise CannotRerun(f"its arguments are past the {SAMPLE_BYTES >> 20} MiB kept for samples")
    remaining = iter(values)
    made: dict[int, Any] = {}

    def change(_: str, leaf: Any) -> Any:
        value = next(remaining)
        # Attention takes another path when its query, key and value are one tensor.
        if id(leaf) not in made:
            made[id(leaf)] = _copy(value)
        return made[id(leaf)]

    with torch.inference_mode(False), torch_internals.unobserved():
        return rebuild(arguments, change), whole, size


def _first_positions(packed: PackedSequence) -> PackedSequence:
    return packed._replace(data=packed.data[:256])


def _tensors(values: list[Any]) -> list[Tensor]:
    return [v.data if isinstance(v, PackedSequence) else v for v in values if isinstance(v, Tensor | PackedSequence)]


def _copy(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return value._replace(data=_copy(value.data))
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.copy() if isinstance(value, list | np.ndarray) else value
