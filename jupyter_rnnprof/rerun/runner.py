"""Runs a sample's model, in a child process."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..support import torch_internals
from ..support.guards import user_code
from ..support.nesting import rebuild, split_arguments, tensors_in
from . import serving
from .errors import CannotRerun
from .indices import check_indices
from .muting import Muted, mute
from .sample import Sample


class ModelRunner:
    """Call ``reset`` before each run, so that one does not start from the state that the last one left in the model."""

    def __init__(self, sample: Sample) -> None:
        assert serving.in_child(), "The user's code is never called again in the user's process."
        self.sample = sample
        self._storages: dict[int, StorageWeakRef] = {}

    def reset(self, muted: Muted) -> None:
        serving.still_alive()
        self.model = self.sample.model.private_copy()
        mute(self.model, muted)
        self._weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._storages = {key: storage for key, storage in self._storages.items() if not storage.expired()}
        self._own = {torch_internals.storage_of(one) for one in (*self.model.parameters(), *self.model.buffers())}

    def is_new(self, tensor: Tensor) -> bool:
        """Whether its memory is neither the model's own nor seen before, as a global table was in an earlier run."""
        key = torch_internals.storage_of(tensor)
        if key is None or key in self._own or key in self._storages:
            return False
        self._storages[key] = StorageWeakRef(tensor.untyped_storage())  # It keeps the key from being used again.
        return True

    def forward(self, arguments: dict[str, Any]) -> Any:
        # Fresh containers each time, since the model may take them apart.
        args, kwargs = split_arguments(rebuild(arguments, _fresh), self.sample.positional)
        modes = self.sample.modes
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode() if modes.inference else torch.set_grad_enabled(modes.grad))
            for device, dtype in modes.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            stack.enter_context(user_code())
            return self.model(*args, **kwargs)

    def rehearse_backward(self, roots: list[Tensor]) -> None:
        """A hook on a gradient runs the user's code too, and only running backward shows what that does."""
        with _Guarded():  # type: ignore[no-untyped-call]
            self.backward(roots)

    def backward(self, roots: list[Tensor]) -> None:
        serving.require_backward()
        with user_code():
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])

    def rewind(self) -> None:
        """Drop the gradients, as a training loop does between steps."""
        for weight in self._weights:
            weight.grad = None


def guard(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Stops an operator that would wait for other ranks, or fail in a way that cannot be caught."""
    if "c10d" in overload.namespace:
        raise CannotRerun("it communicates with other ranks")
    if isinstance(overload, torch_internals.Overload) and any(map(on_accelerator, tensors_in(args))):
        check_indices(overload, args, kwargs)


def on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu and torch_internals.has_values(tensor)


class _Guarded(torch_internals.DispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guard(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _fresh(path: str, value: Any) -> Any:
    return value


def roots_of(output: Any) -> list[Tensor]:
    """The outputs that a backward could start from."""
    return list({id(tensor): tensor for tensor in tensors_in(output) if tensor.grad_fn is not None}.values())
