"""One run of the check: a copy of the model, without chance or low precision, and all that the run left behind."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..capture.naming.layers import LayerNames
from ..capture.padding.model_call import ModelCall
from ..rerun import precision, serving
from ..rerun.draws import FixedDraws, random_states
from ..rerun.sample import GradModes, KeptModel
from ..support import torch_internals
from ..support.guards import user_code
from ..support.nesting import rebuild, split_arguments
from .outputs import leaves_of

_SMALL_WEIGHT, _NEARLY_ZERO = 0.02, 1e-3
_TORCHS_OWN = frozenset(vars(nn.Module()))
_MEAN = 1  # As torch's kernels number their reductions.


@dataclass
class Outcome:
    call: ModelCall
    output: Any
    leaves: dict[str, Any]
    state: dict[str, Any]
    drew: bool  # It used Python's or numpy's generator, whose draws cannot be fixed.
    gradients: dict[str, Tensor] = field(default_factory=dict)


class OperatorClues(FixedDraws):
    """Notes what a check's results cannot show: what a loss's mean is over, and draws that may pick rows."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ignored: set[int] = set()
        self.weighs_classes = False
        self.drawn: set[int] = set()  # The sizes of the vectors drawn.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        serving.still_alive()
        if func in (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default):
            weight, reduction, ignored = args[2:5]
            self.weighs_classes |= weight is not None and reduction == _MEAN
            self.ignored.add(ignored)
        output = super().__torch_dispatch__(func, types, args, kwargs)
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and getattr(output, "ndim", 0) == 1:
            self.drawn.add(len(output))
        return output


class Trials:
    """If ``widened``, half precision is raised to float32, as its rounding is larger than many a leak."""

    def __init__(self, kept: KeptModel, modes: GradModes, positional: int, *, widened: bool) -> None:
        model = kept.private_copy()
        self.was_half = any(weight.dtype in precision.HALVES for weight in model.parameters())
        self._widened = widened and precision.widen(model)
        self._autocast = () if widened else modes.autocast
        self._grad, self._positional = modes.grad and not modes.inference, positional
        torch.manual_seed(0)
        for weight in model.parameters():  # A branch that starts near zero hides what it will do once it has learnt.
            if weight.requires_grad and weight.is_floating_point() and not (weight.abs() > _NEARLY_ZERO).any():
                weight.data = _SMALL_WEIGHT * torch.randn_like(weight)
        self._kept, self.clues = KeptModel(model, LayerNames()), OperatorClues()
        if self._grad:
            serving.require_backward()

    def fresh_model(self) -> nn.Module:
        return self._kept.private_copy()

    def conditions(self) -> ExitStack:
        """In which all of the model's code is run."""
        stack = ExitStack()
        stack.enter_context(torch.set_grad_enabled(self._grad))
        for device, dtype in self._autocast:
            stack.enter_context(torch.autocast(device, dtype))
        stack.enter_context(self.clues)
        stack.enter_context(user_code())
        return stack

    def run(self, model: nn.Module, arguments: dict[str, Any], how: Callable[[ModelCall], Any]) -> Outcome:
        call = ModelCall.of(model, *split_arguments(rebuild(arguments, self._own_copy), self._positional))
        call.wait_for_copies()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        before = random_states()
        with self.conditions():
            output = how(call)
        return Outcome(call, output, leaves_of(output), dict(_state_of(model)), random_states() != before)

    def backward(self, outcome: Outcome, real: dict[str, Tensor]) -> None:
        """From every real output at once. A gradient is kept as one number for each of its rows."""
        roots = {path: leaf for path, leaf in outcome.leaves.items() if getattr(leaf, "requires_grad", False)}
        if not roots:
            return
        with self.conditions():
            seeds = [_noise(leaf) * real.get(path, 1) for path, leaf in roots.items()]
            torch.autograd.backward(list(roots.values()), seeds)
        inputs = [(leaf.path, leaf.value) for leaf in outcome.call.leaves if isinstance(leaf.value, Tensor)]
        for name, tensor in (*outcome.call.module.named_parameters(), *inputs):
            if tensor.grad is not None and tensor.numel():
                rows = torch.atleast_1d(tensor.grad.to_dense()).unsqueeze(-1).flatten(1).float()
                outcome.gradients[name], tensor.grad = rows @ _noise(rows[0]), None

    def _own_copy(self, _: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        wide = self._widened and value.dtype in precision.HALVES
        return value.detach().to(torch.float32 if wide else value.dtype, copy=True).requires_grad_(value.requires_grad)


def _noise(like: Tensor) -> Tensor:
    """The same for the same shape. It is no draw of torch's, which the check fixes."""
    return (
        torch.arange(1, like.numel() + 1, device=like.device)
        .mul(7919)
        .remainder(1009)
        .div(1009)
        .sub(0.4)
        .to(like.dtype)
        .view(like.shape)
    )


def _state_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """What a ``forward`` may have written: buffers, counters, and results that it keeps, however they are nested."""
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
        for name, value in (own | module._buffers).items():
            for key, leaf in leaves_of(value, f"{path}.{name}".lstrip(".")).items():
                if not isinstance(leaf, Tensor):
                    yield key, leaf
                elif torch_internals.is_readable(leaf) and not isinstance(leaf, nn.Parameter):
                    yield key, leaf.detach()
                    yield f"{key} ", torch_internals.version_of(leaf)  # Copies of the model share a large tensor.
