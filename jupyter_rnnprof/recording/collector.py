"""Copies calls' tensors, under a size cap, and writes them out.

A call that does not fit is left out whole, and a note names its layer. Weights that have not changed since a layer's
last call are stored once. A dense recurrent layer gets ``lengths`` if the profile found them for a batch of its shape.
"""

import dataclasses
import json
import math
import os
import platform
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import __version__
from ..capture.ledger.steps import StepLog
from ..results.batch import Batch
from ..support.errors import InputError
from ..support.files import replacing
from .gradients import GradientTap, Guard, Source
from .limits import MAX_CALLS, MAX_HEADER_BYTES
from .manifest import Call, Entry, Manifest, TensorRole

_MAX_DEPTH = 8
_TYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
# Upper bounds on what the header and the manifest spend, besides names.
_FILE_OVERHEAD, _CALL_OVERHEAD, _TENSOR_OVERHEAD = 4096, 512, 512


@dataclass
class BeforeCall:
    """How things stood before a call's ``forward`` ran."""

    first_node: int
    random_state: Tensor | None = None
    # By id, the arguments and buffers that ``forward`` may change in place: a copy, and its place in the graph.
    before: dict[int, tuple[Tensor, Source]] = field(default_factory=dict)


def flatten(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and plain settings inside tuples, mappings and dataclasses, under dotted names."""
    if isinstance(value, Tensor) or _is_setting(value):
        yield name, value
    elif depth < _MAX_DEPTH:
        for part, item in _parts(value):
            yield from flatten(item, f"{name}.{part}" if name else str(part), depth + 1)


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= 16 and all(type(each) is int for each in value)
    return value is None or type(value) in (bool, int, str) or (isinstance(value, float) and math.isfinite(value))


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    return ()


def can_store(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor that has values. Copying a distributed one could talk to other ranks."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return ordinary and not tensor.is_meta and tensor.dtype in _TYPES


def copy_of(tensor: Tensor) -> Tensor:
    """A private copy on the CPU."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class Collector:
    """The calls kept so far. A call is kept whole or not at all, and room is held for its gradients."""

    def __init__(self, max_bytes: int, guard: Guard) -> None:
        self._max_bytes, self._guard = max_bytes, guard
        self._taps: list[GradientTap] = []
        self.clear()

    def clear(self) -> None:
        self.detach()
        self.room, self._header_room = self._max_bytes - _FILE_OVERHEAD, MAX_HEADER_BYTES - _FILE_OVERHEAD
        self._calls: list[tuple[Call, StepLog | None]] = []
        self._taps = []
        self._tensors: dict[str, Tensor] = {}
        self._latest: dict[tuple[str, str], str] = {}  # The key of each parameter's last copy.

    def calls_before(self, steps: int) -> dict[int, Call]:
        """The calls of the first steps, each by its place, and with the step that it turned out to be in."""
        calls = (replace(call, step=0 if step is None else step.index) for call, step in self._calls)
        return {place: call for place, call in enumerate(calls) if 0 <= call.step < steps}

    def add(
        self, call: Call, step: StepLog | None, tensors: Mapping[str, tuple[TensorRole, Tensor]], opening: BeforeCall
    ) -> bool:
        """Keep the call, whose ``step`` and ``tensors`` are still to be filled in, unless it would pass a limit."""
        prefix = f"{len(self._calls)}/{call.layer}/".encode(errors="replace").decode()
        entries: dict[str, Entry] = {}
        keys: dict[tuple[bool, int], str] = {}
        new: dict[str, Tensor] = {}
        sources: dict[str, Source] = {}
        outputs: dict[str, Tensor] = {}
        size = 0
        for name, (role, tensor) in tensors.items():
            value, source = (role != "output" and opening.before.get(id(tensor))) or (tensor, Source(tensor))
            needs_grad = tensor.requires_grad and call.grad_enabled
            if (identity := (role == "output", id(tensor))) not in keys:
                key = self._unchanged(call.layer, name, value) if role == "parameter" else None
                if key is None:
                    new[key := prefix + name] = value
                keys[identity] = key
                size += value.nbytes * ((key in new) + needs_grad)
                if needs_grad and role == "output":
                    outputs[key] = tensor
                elif needs_grad:
                    sources[key] = source
            entries[name] = Entry(role, keys[identity], needs_grad)
        if opening.random_state is not None:
            new[prefix + "(random state)"] = opening.random_state
            size += opening.random_state.nbytes
            call = replace(call, random_state=prefix + "(random state)")

        text = _CALL_OVERHEAD + 2 * len(json.dumps([call.layer, call.kind, call.settings]))
        text += sum(_TENSOR_OVERHEAD + 10 * len(json.dumps(prefix + name)) for name in (*entries, "lengths"))
        size += text + 8 * _dense_rows(call, tensors)
        if size > self.room or text > self._header_room or len(self._calls) >= MAX_CALLS:
            return False
        copies = {key: copy_of(value) for key, value in new.items()}
        tap = GradientTap(self._guard)
        tap.attach(sources, outputs, opening.first_node)
        self._tensors |= copies
        self._latest |= {(call.layer, name): each.key for name, each in entries.items() if each.role == "parameter"}
        self._taps.append(tap)
        self._calls.append((replace(call, tensors=entries), step))
        self.room, self._header_room = self.room - size, self._header_room - text
        return True

    def _unchanged(self, layer: str, name: str, value: Tensor) -> str | None:
        """The key of an equal copy. Version counters miss changes made through ``.data``."""
        key = self._latest.get((layer, name))
        if key is None or self._tensors[key].dtype != value.dtype:
            return None
        return key if torch.equal(self._tensors[key], value.detach().cpu()) else None

    def detach(self) -> None:
        """Stop catching gradients."""
        for tap in self._taps:
            tap.detach()

    def write(self, path: str | os.PathLike[str], steps: int, batches: Sequence[Batch], notes: Sequence[str]) -> int:
        """Write the file, all of it or none, and give its size. ``batches`` has dense recurrent calls' lengths."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        from .file import metadata_for

        kept, calls = self.calls_before(steps), []
        used = {key for call in kept.values() for key in (call.random_state, *(e.key for e in call.tensors.values()))}
        tensors = {key: tensor for key, tensor in self._tensors.items() if key in used}
        for index, call in kept.items():
            prefix = f"{index}/{call.layer}/".encode(errors="replace").decode()
            entries = dict(call.tensors)
            keys: dict[str, str] = {}
            for name, entry in call.tensors.items():
                if (gradient := self._taps[index].gradients.get(entry.key)) is not None:
                    key = keys.setdefault(entry.key, f"{prefix}{name} (gradient)")
                    tensors[key] = gradient.to(tensors[entry.key].dtype)
                    entries[name] = replace(entry, gradient=key)
            if batch := self._batch_of(call, batches):
                tensors[prefix + "lengths"] = torch.tensor(batch.lengths, device="cpu")
                entries["lengths"] = Entry("input", prefix + "lengths")
            calls.append(replace(call, tensors=entries, side=batch.side if batch else "right"))
        checksums = {key: zlib.crc32(each.reshape(-1).view(torch.uint8).numpy().data) for key, each in tensors.items()}
        manifest = Manifest(torch.__version__, platform.machine(), __version__, tuple(calls), checksums, tuple(notes))
        layout = {key: (str(each.dtype).removeprefix("torch."), each.shape) for key, each in tensors.items()}
        with replacing(path) as scratch:
            try:
                save_file(tensors, scratch, metadata_for(manifest, layout))
            except SafetensorError as error:
                raise InputError(f"{path} cannot be written: {error}. Choose another folder.") from None
            return scratch.stat().st_size

    def _batch_of(self, call: Call, batches: Sequence[Batch]) -> Batch | None:
        """The step's batch, if exactly one has the shape of this dense recurrent call."""
        if not _is_dense_recurrent(call) or len(shape := self._tensors[call.tensors["input"].key].shape) != 3:
            return None
        rows, width = shape[:2] if call.settings["config.batch_first"] else shape[1::-1]
        same = {each for each in batches if (each.step, len(each.lengths), each.width) == (call.step, rows, width)}
        return same.pop() if len(same) == 1 else None


def _is_dense_recurrent(call: Call) -> bool:
    return call.standard in ("RNN", "GRU", "LSTM") and "lengths" not in call.tensors


def _dense_rows(call: Call, tensors: Mapping[str, tuple[TensorRole, Tensor]]) -> int:
    """At least the number of lengths that ``write`` may add."""
    return max(tensors["input"][1].shape[:2]) if _is_dense_recurrent(call) else 0
