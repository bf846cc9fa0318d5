"""Builds a recorded standard layer again, after checking that its claims agree and need no absurd memory."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .file import Recording, damaged
from .limits import MAX_WORKING_VALUES
from .manifest import Call
from .standard import STANDARDS, Standard, named_outputs, packed_lengths

# What torch raises for arguments that a layer cannot take.
_REFUSALS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class TooLargeError(Exception):
    """A sound call that would take more memory to replay than the limit allows."""


@dataclass(frozen=True)
class Rebuilt:
    """A layer with the recorded weights, and its arguments."""

    standard: Standard
    layer: nn.Module
    arguments: dict[str, Any]
    leaves: dict[str, Tensor]  # The inputs and parameters, by their names in the recording.

    def run(self) -> dict[str, Tensor]:
        """Call it, and name the outputs as the recording does."""
        return named_outputs(self.standard, self.layer(**self.arguments))


def load(recording: Recording, key: str) -> Tensor:
    """One tensor, on the CPU."""
    stored = recording.tensors[key]
    dtype = getattr(torch, stored.dtype)
    if not stored.size:
        return torch.empty(stored.shape, dtype=dtype)
    content = bytearray()
    for chunk in recording.chunks(key):
        content += chunk
    return torch.frombuffer(content, dtype=dtype).reshape(stored.shape)


def rebuild(recording: Recording, call: Call, device: torch.device) -> Rebuilt:
    """The call, ready to run. ``InputError`` if the recording contradicts itself, found before any weight is loaded."""
    try:
        sketch = _assemble(recording, call, torch.device("meta"))
        values = max(_working_values(recording, call, sketch), _repeated_values(recording, call))
        if values > MAX_WORKING_VALUES:
            raise TooLargeError(f"it would work on {values:,} values at once, and the limit is {MAX_WORKING_VALUES:,}")
    except _REFUSALS as error:
        raise contradiction(recording, call, error) from None
    return _assemble(recording, call, device)


def contradiction(recording: Recording, call: Call, error: Exception) -> Exception:
    """The error for a call that cannot have run as the recording says."""
    cause = " ".join(str(error).split())[:200]
    return damaged(recording.path, f"the call of {call.layer!r} does not fit its {call.standard} ({cause})")


def _assemble(recording: Recording, call: Call, device: torch.device) -> Rebuilt:
    standard = STANDARDS[str(call.standard)]
    config = {name: call.settings[f"config.{name}"] for name in standard.config}
    if config.get("num_layers", 0) > len(call.tensors):
        raise ValueError(f"it claims {config['num_layers']} layers")
    layer = standard.cls(
        **{name: tuple(each) if type(each) is list else each for name, each in config.items()}, device="meta"
    )
    leaves: dict[str, Tensor] = {}
    for name, entry in call.tensors.items():
        stored = recording.tensors[entry.key]
        if name in ("batch_sizes", "lengths"):
            leaves[name] = load(recording, entry.key)
        elif entry.role != "output" and device.type == "meta":
            leaves[name] = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device=device)
        elif entry.role != "output":
            leaves[name] = load(recording, entry.key).to(device)
    weights = {name: leaves[name] for name, entry in call.tensors.items() if entry.role == "parameter"}
    layer.requires_grad_(False).load_state_dict(weights, assign=True)
    leaves |= dict(layer.named_parameters())
    for name, tensor in leaves.items():
        tensor.requires_grad_(call.tensors[name].needs_grad)
    if isinstance(layer, nn.RNNBase):
        layer.flatten_parameters()
    return Rebuilt(standard, layer.train(call.training), _arguments(recording, call, standard, leaves), leaves)


def _arguments(recording: Recording, call: Call, standard: Standard, leaves: dict[str, Tensor]) -> dict[str, Any]:
    known = {**call.settings, **leaves}
    arguments = {name: known[name] for name in standard.arguments if name in known}
    if "h0" in leaves:
        arguments["hx"] = (leaves["h0"], leaves["c0"]) if "c0" in leaves else leaves["h0"]
    if "batch_sizes" in leaves:
        # The kernels trust these two, and would read outside their buffers.
        sizes, order = leaves["batch_sizes"], leaves.get("sorted_indices")
        sound = sizes.dim() == 1 and sizes.dtype is torch.int64 and bool((sizes[:-1] >= sizes[1:]).all())
        if not sound or sizes[-1] < 1 or sum(sizes.tolist()) != len(leaves["input"]):
            raise ValueError("its batch sizes do not describe its packed input")
        if leaves["lengths"].shape != (int(sizes[0]),):
            raise ValueError("it has more or fewer lengths than rows")
        stored_order = None if order is None else load(recording, call.tensors["sorted_indices"].key)
        if stored_order is not None and not torch.equal(stored_order.sort().values, torch.arange(int(sizes[0]))):
            raise ValueError("its sorted indices are not an order of its rows")
        lengths = packed_lengths(sizes, None if stored_order is None else stored_order.argsort())
        if not torch.equal(lengths, leaves["lengths"]):
            raise ValueError("its lengths do not match its batch sizes")
        arguments["input"] = PackedSequence(leaves["input"], sizes, order)
    elif "lengths" in leaves:
        lengths, shape = leaves["lengths"], leaves["input"].shape
        rows, width = shape[:2] if call.settings["config.batch_first"] else shape[1::-1]
        if lengths.shape != (rows,) or lengths.dtype is not torch.int64 or ((lengths < 0) | (lengths > width)).any():
            raise ValueError("its lengths do not fit its input")
    return arguments


def _working_values(recording: Recording, call: Call, sketch: Rebuilt) -> int:
    """About how many values the largest intermediate result holds. It also checks the outputs' shapes."""
    layer, leaves = sketch.layer, sketch.leaves
    recorded = {name: recording.tensors[each.key].shape for name, each in call.tensors.items() if each.role == "output"}
    if isinstance(layer, nn.RNNBase):
        # On the meta device these run position by position, far more slowly than for real.
        leading, directions = tuple(leaves["input"].shape[:-1]), 1 + layer.bidirectional
        if recorded.keys() != set(sketch.standard.outputs):
            raise ValueError("it has other outputs")
        if recorded["output"] != (*leading, directions * (layer.proj_size or layer.hidden_size)):
            raise ValueError("its output has another shape")
        sizes: tuple[int, ...] = (*leading, 4 * layer.hidden_size, directions, layer.num_layers)
        return math.prod(max(1, size) for size in sizes)
    if getattr(layer, "momentum", 0) is None:
        vars(layer)["momentum"] = 0.1  # A cumulative average reads its count, which has no value on the meta device.
    with torch.no_grad():
        # Recorded under autocast, an input may be narrower than the weights.
        floats = {name: each.float() for name, each in sketch.arguments.items() if _is_real(each)}
        state = sketch.arguments.get("hx")
        floats |= {"hx": tuple(each.float() for each in state)} if type(state) is tuple else {}
        made = named_outputs(sketch.standard, layer.float()(**{**sketch.arguments, **floats}))
    if {name: tuple(each.shape) for name, each in made.items()} != recorded:
        raise ValueError("its output has another shape")
    largest: int = max(math.prod(max(1, size) for size in each.shape) for each in made.values())
    if isinstance(layer, nn.MultiheadAttention):
        positions = leaves["key"].shape[-2 if layer.batch_first else 0]
        return largest + int(leaves["query"].numel() // layer.embed_dim * positions * layer.num_heads)
    if padding := _padding(layer):
        shape = leaves["input"].shape
        padded = math.prod(size + 2 * pad for size, pad in zip(shape[-len(padding) :], padding, strict=True))
        return largest + int(math.prod(shape[: -len(padding)]) * padded)
    return largest


def _padding(layer: Any) -> tuple[int, ...]:
    """A convolution's, on each side of each axis, or more."""
    padding = getattr(layer, "padding", ())
    if isinstance(padding, str):
        return tuple(gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True))
    return tuple(padding)


def _repeated_values(recording: Recording, call: Call) -> int:
    """Each name gets a copy of its own, and any number of names can point at one tensor."""
    uses = Counter(entry.key for entry in call.tensors.values())
    return sum((count - 1) * math.prod(recording.tensors[key].shape) for key, count in uses.items())


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
