"""Runs a sample's replica, and puts back whatever that changes."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..support import torch_internals
from ..support.guards import user_code
from ..support.nesting import rebuild, tensors_in
from .journal import Journal
from .replica import CannotRerun
from .sample import Sample
from .sandbox import silence


class ModelRunner:
    """Use it inside a sandbox, and call ``reset`` after every run, even one that failed."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.model = sample.model.replica()
        self._journal = Journal(self.model)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        # The memory that existed before any re-run: the user's weights, and whatever else their code can reach.
        self.shared = {torch_internals.storage_of(tensor) for tensor in self._journal.tensors} - {None}
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._foreign = False

    def guard(self, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called before each operator of a watched run. What it saves is restored after unwatched runs too."""
        if "c10d" in overload.namespace:
            raise CannotRerun("it communicates with other ranks")
        if isinstance(overload, torch_internals.Overload):
            for tensor in tensors_in(list(torch_internals.written_arguments(overload, args, kwargs))):
                key = torch_internals.storage_of(tensor)
                if key in self.shared and key is not None and key not in self._originals:
                    self._originals[key] = (tensor.untyped_storage(), tensor.untyped_storage().clone())

    def forward(self, arguments: dict[str, Any]) -> Any:
        # Fresh containers each time, since the model may take them apart.
        modes, items = self.sample.modes, list(rebuild(arguments, _fresh).items())
        with ExitStack() as stack:
            stack.enter_context(silence())
            stack.enter_context(torch.inference_mode() if modes.inference else torch.set_grad_enabled(modes.grad))
            for device, dtype in modes.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            split = self.sample.positional
            stack.enter_context(user_code())
            return self.model(*(value for _, value in items[:split]), **dict(items[split:]))

    def note_leaves(self, leaves: list[Tensor]) -> None:
        """Learn whether backward would reach a tensor of the user's, whose gradient must not change."""
        ours = {id(weight) for weight in self.weights}
        self._foreign |= any(
            id(leaf) not in ours and torch_internals.storage_of(leaf) in self.shared for leaf in leaves
        )

    def rehearse_backward(self, roots: list[Tensor]) -> None:
        """A hook on a gradient runs the user's code too, and only running backward shows what that does."""
        with _Guarded(self):
            self.backward(roots)

    def backward(self, roots: list[Tensor]) -> None:
        gradients = [torch.ones_like(root) for root in roots]
        with silence(), user_code():
            torch.autograd.backward(roots, gradients, inputs=self.weights if self._foreign else None)

    def rewind(self) -> None:
        """Drop the gradients, as a training loop does between steps."""
        for weight in self.weights:
            weight.grad = None

    def reset(self) -> None:
        self._journal.restore()
        self.rewind()
        for storage, original in self._originals.values():
            storage.copy_(original)


class _Guarded(torch_internals.DispatchMode):
    def __init__(self, runner: ModelRunner) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._runner = runner

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._runner.guard(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _fresh(path: str, value: Any) -> Any:
    return value


def roots_of(output: Any) -> list[Tensor]:
    """The outputs that a backward could start from."""
    return list({id(tensor): tensor for tensor in tensors_in(output) if tensor.grad_fn is not None}.values())
