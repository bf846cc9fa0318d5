"""Runs position-wise layers, such as linear layers and feed-forward blocks, on the real positions alone."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from ..support import torch_internals

# For each layer's path in the model, whether its tensors have time as their first axis and rows as their second.
PositionWise = Mapping[str, bool]


def is_checkpointed() -> bool:
    """Whether backward may run the caller again, when nothing of ``unpad`` is in force."""
    return torch_internals.saved_tensors_hooked() or torch_internals.in_function_forward()


def on_positions(forward: Callable[..., Any], index: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The layer's output at these places of the first two axes, which it is given as one row."""

    def pick(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.flatten(0, 1).index_select(0, index.to(value.device)).unsqueeze(0)

    output: Tensor = forward(*map(pick, args), **{name: pick(value) for name, value in kwargs.items()}).squeeze(0)
    return output


class Skipping:
    """``real`` says which positions of the running group are real, as (rows, width). With None, nothing is skipped."""

    def __init__(self) -> None:
        self._thread, self._checkpointed = get_ident(), is_checkpointed()
        self.set(None)

    def set(self, real: Tensor | None) -> None:
        self._real, self._indices = real, dict[tuple[bool, torch.device], Tensor]()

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
            output = on_positions(forward, index, args, kwargs)
            whole = output.new_zeros((real.numel(), *output.shape[1:]))
            return whole.index_put_((index.to(output.device),), output).unflatten(0, real.shape)

        return skipping
