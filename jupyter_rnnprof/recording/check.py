"""Runs a recorded call again, and measures how far its outputs and gradients are from the recording.

A call with dropout is checked from CPU to CPU, from the stored generator state. Elsewhere it is listed as not checked.
"""

import math
import platform
import warnings
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .file import Recording
from .manifest import Call
from .rebuild import Rebuilt, TooLargeError, contradiction, load, rebuild
from .standard import STANDARDS

_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# A gradient that is zero on paper is all rounding error, so none is judged finer than this share of the call's largest.
_GRADIENT_FLOOR = 1e-2


@dataclass(frozen=True)
class CallCheck:
    """One call's replay. An error is the largest difference, relative to the largest recorded value."""

    call: Call
    skipped: str | None = None  # Why it was not checked.
    output_error: float | None = None
    gradient_error: float | None = None  # None if no gradient was recorded.
    worst: str = ""  # The tensor with the largest error.
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return max(self.output_error or 0, self.gradient_error or 0) > self.tolerance


def check(recording: Recording, call: Call, device: torch.device, tolerance: float | None = None) -> CallCheck:
    """Replay one call. The tolerance defaults to one that suits its precision."""
    if call.standard not in STANDARDS:
        return CallCheck(call, f"rebuilding a {call.kind} takes your code")
    with warnings.catch_warnings(action="ignore"):
        try:
            rebuilt = rebuild(recording, call, device)
        except TooLargeError as error:
            return CallCheck(call, str(error))
        if call.random_state is not None and (call.device, device.type) != ("cpu", "cpu"):
            return CallCheck(call, "its dropout can be repeated only from one CPU to another")
        try:
            outputs, gradients = _errors(recording, call, rebuilt, device)
        except torch.OutOfMemoryError:
            return CallCheck(call, f"it does not fit in the memory of {device}")
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if call.device != device.type:
                return CallCheck(call, f"it does not run on {device} ({' '.join(str(error).split())[:80]})")
            raise contradiction(recording, call, error) from None
    errors = outputs | {f"the gradient of {name}": error for name, error in gradients.items()}
    outcome = CallCheck(
        call,
        output_error=max(outputs.values()),
        gradient_error=max(gradients.values(), default=None),
        worst=max(errors, key=errors.__getitem__),
        tolerance=_tolerance(recording, call, device) if tolerance is None else tolerance,
    )
    same_masks = (recording.manifest.torch, recording.manifest.machine) == (torch.__version__, platform.machine())
    if outcome.differs and call.random_state is not None and (call.accelerated or not same_masks):
        return CallCheck(call, "its dropout masks were drawn differently there and here")
    return outcome


def _tolerance(recording: Recording, call: Call, device: torch.device) -> float:
    types = {recording.tensors[entry.key].dtype for entry in call.tensors.values()} | {call.autocast}
    # CUDA may compute float32 products in TF32, which keeps as few digits as float16.
    if "float32" in types and (call.device, device.type) != ("cpu", "cpu"):
        types.add("float16")
    return max(_TOLERANCES.get(str(name), 0.0) for name in types) or _TOLERANCES["float32"]


def _errors(
    recording: Recording, call: Call, rebuilt: Rebuilt, device: torch.device
) -> tuple[dict[str, float], dict[str, float]]:
    if call.random_state is not None:
        torch.set_rng_state(load(recording, call.random_state))
    autocast = torch.autocast(device.type, getattr(torch, call.autocast or "bfloat16"), enabled=bool(call.autocast))
    with torch.set_grad_enabled(call.grad_enabled), autocast:
        outputs = rebuilt.run()
    output_errors = {name: _error(each, load(recording, call.tensors[name].key)) for name, each in outputs.items()}

    recorded = {
        name: load(recording, each.gradient) for name, each in call.tensors.items() if each.gradient is not None
    }
    seeds = {name: recorded.pop(name).to(outputs[name]) for name in outputs if name in recorded}
    if not seeds or not recorded:
        return output_errors, {}
    # What was recorded for an output is its total, with the part that came through the call's other outputs.
    for name, seed in seeds.items():
        outputs[name].register_hook(partial(_instead, seed))
    made = torch.autograd.grad(
        [outputs[name] for name in seeds],
        [rebuilt.leaves[name] for name in recorded],
        list(seeds.values()),
        materialize_grads=True,
    )
    # Names that shared a tensor in the run, such as self-attention's three inputs, share its summed gradient.
    totals: dict[str, Tensor] = {}
    for name, gradient in zip(recorded, made, strict=True):
        key = call.tensors[name].key
        totals[key] = totals[key] + gradient if key in totals else gradient
    floor = _GRADIENT_FLOOR * max(map(_largest, recorded.values()))
    return output_errors, {name: _error(totals[call.tensors[name].key], each, floor) for name, each in recorded.items()}


def _instead(total: Tensor, _: Tensor) -> Tensor:
    return total


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def _error(made: Tensor, recorded: Tensor, floor: float = 0.0) -> float:
    if made.shape != recorded.shape:
        return math.inf
    wide = torch.promote_types(recorded.dtype, torch.float32)
    made, recorded = made.detach().cpu().to(wide), recorded.to(wide)
    same = (made == recorded) | (made.isnan() & recorded.isnan())
    if same.all():
        return 0.0
    difference, scale = float((made - recorded)[~same].abs().max()), max(floor, _largest(recorded))
    return difference / scale if scale and math.isfinite(difference) else math.inf
