"""Runs position-wise layers, such as linear layers and feed-forward blocks, on the real positions alone."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..support import torch_internals

# For each layer's path in the model, whether its tensors have time as their first axis and rows as their second.
PositionWise = Mapping[str, bool]

_REMEMBERED = 4


def is_checkpointed() -> bool:
    """Whether backward may run the caller again, when nothing of ``unpad`` is in force."""
    return torch_internals.saved_tensors_hooked() or torch_internals.in_function_forward()


def picked(tensor: Tensor, index: Tensor) -> Tensor:
    """These places of its first two axes, as one row."""
    return tensor.flatten(0, 1).index_select(0, index.to(tensor.device)).unsqueeze(0)


def on_positions(forward: Callable[..., Any], pick: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Tensor:
    """The layer's output when it is given only what ``pick`` takes of each tensor."""

    def each(value: Any) -> Any:
        return pick(value) if isinstance(value, Tensor) else value

    output: Tensor = forward(*map(each, args), **{name: each(value) for name, value in kwargs.items()})
    return output


class _Picked(NamedTuple):
    """A padded tensor and its real positions, which stay so until either is written to."""

    whole: Tensor
    real: Tensor
    versions: tuple[int, int]


def _versions(whole: Tensor, real: Tensor) -> tuple[int, int]:
    return torch_internals.version_of(whole), torch_internals.version_of(real)


class Skipping:
    """``real`` says which positions of the running group are real, as (rows, width). With None, nothing is skipped."""

    def __init__(self) -> None:
        self._thread, self._checkpointed = get_ident(), is_checkpointed()
        self.set(None)

    def set(self, real: Tensor | None) -> None:
        self._real, self._indices = real, dict[tuple[bool, torch.device], Tensor]()
        self._latest = deque[_Picked](maxlen=_REMEMBERED)

    @contextmanager
    def of(self, model: nn.Module, layers: PositionWise) -> Iterator[None]:
        """The layers' ``forward`` is replaced for this block only, so no copy or checkpoint ever holds it."""
        replaced: list[tuple[dict[str, Any], Any]] = []
        try:
            for path, time_major in layers.items():
                layer = model.get_submodule(path)
                replaced.append((vars(layer), vars(layer).get("forward")))
                vars(layer)["forward"] = self._forward(layer.forward, time_major)
            yield
        finally:
            for own, earlier in reversed(replaced):
                own.pop("forward", None)
                own.update({} if earlier is None else {"forward": earlier})

    def _forward(self, forward: Callable[..., Any], time_major: bool) -> Callable[..., Any]:
        def skipping(*args: Any, **kwargs: Any) -> Any:
            if self._real is None or get_ident() != self._thread or is_checkpointed() > self._checkpointed:
                return forward(*args, **kwargs)
            real = self._real.T if time_major else self._real
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            if not tensors or any(tensor.is_nested or tensor.shape[:2] != real.shape for tensor in tensors):
                return forward(*args, **kwargs)
            if (index := self._indices.get(key := (time_major, tensors[0].device))) is None:
                index = self._indices[key] = real.flatten().nonzero().squeeze(1).to(key[1], non_blocking=True)
            output = on_positions(forward, lambda tensor: self._pick(tensor, index), args, kwargs)
            whole = output.new_zeros((real.numel(), *output.shape[2:]))
            whole = whole.index_put_((index.to(output.device),), output.squeeze(0)).unflatten(0, real.shape)
            self._remember(whole, output)
            return whole

        return skipping

    def _pick(self, whole: Tensor, index: Tensor) -> Tensor:
        """Layers often share an input, or take another's output. Backward then skips the padded tensor altogether."""
        for known in self._latest:
            if known.whole is whole and torch.is_grad_enabled() and known.versions == _versions(whole, known.real):
                return known.real
        self._remember(whole, real := picked(whole, index))
        return real

    def _remember(self, whole: Tensor, real: Tensor) -> None:
        if real.requires_grad:  # Without gradients there is little to save, and inference tensors have no version.
            self._latest.appendleft(_Picked(whole, real, _versions(whole, real)))
