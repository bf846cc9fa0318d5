"""Keeps every tensor of one re-run, with the call that made it and the tensors that it was made from."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...capture.hooks import fastpath
from ...capture.naming.layers import LayerId, LayerNames
from ...rerun.runner import ModelRunner
from ...rerun.synthesis import counts_columns
from ...support import torch_internals
from ...support.frames import running_expression
from ...support.nesting import tensors_in
from ...support.places import Place, is_users

_MOST_BYTES = 256 << 20  # Of one trace. Later tensors, but for the outputs, are followed without their values.
_ENCODER = nn.TransformerEncoder.forward.__code__

# It is given a call's name, function and arguments, and makes that call or another.
Rewrite = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]


@dataclass(eq=False, slots=True)
class TracedTensor:
    """As it was when it was made. ``values`` is None if they were not kept, as for what comes from weights alone."""

    shape: tuple[int, ...]
    values: Tensor | None = None
    call: "TracedCall | None" = None
    key: Hashable = None  # The same in another trace of the same shapes.
    from_arguments: bool = False
    unsure: bool = False  # It comes, through no weight, from an argument that may not suit the batch that was made.
    last_weighted: "TracedTensor | None" = None  # The latest on the way here that a call made with a weight.

    @property
    def number(self) -> int:
        return -1 if self.call is None else self.call.number

    @property
    def is_constant(self) -> bool:
        return self.key is None


@dataclass(eq=False, slots=True)
class TracedCall:
    """Of one of torch's functions, or of a module that hides its own, as a scripted one does."""

    number: int
    name: str
    site: Hashable  # The same for each turn of a loop, and in every trace.
    layer: LayerId | None
    place: Place | None  # The innermost line of the user's own.
    inputs: dict[int | str, list[TracedTensor]]  # By the argument that held them.
    flags: list[bool]  # Its arguments that are True or False.
    outputs: list[TracedTensor] = field(default_factory=list)

    def operands(self) -> list[TracedTensor]:
        return [one for held in self.inputs.values() for one in held]


@dataclass
class Trace:
    calls: list[TracedCall] = field(default_factory=list)
    tensors: dict[Hashable, TracedTensor] = field(default_factory=dict)
    sites: Counter[Hashable] = field(default_factory=Counter)
    outputs: dict[int, TracedTensor] = field(default_factory=dict)  # By their places in ``tensors_in(output)``.
    coarse: bool = False  # Some of its arithmetic was in half precision or quantised.
    partial: bool = False  # The model returned no tensor, so ``outputs`` has one from inside it.


class Tracer(TorchFunctionMode):
    """For one call of a model, in a child. ``unsure`` has the ids of arguments."""

    def __init__(self, names: LayerNames, arguments: dict[str, Any], unsure: set[int], rewrite: Rewrite) -> None:
        super().__init__()
        self.trace, self._names, self._rewrite = Trace(), names, rewrite
        self._live: dict[int, tuple[weakref.ref[Tensor], TracedTensor]] = {}
        self._room = _MOST_BYTES
        for index, tensor in enumerate(tensors_in(arguments)):
            traced = self._keep(tensor, index)
            traced.from_arguments, traced.unsure = not counts_columns(tensor), id(tensor) in unsure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, frame = str(getattr(func, "__name__", "")), kwargs or {}, sys._getframe(1)
        if name == "dim" and frame.f_code.co_name == "forward":
            _choose_path(frame, args[0])
        output = self._rewrite(name, func, args, kwargs)
        written = args[:1] if name == "__setitem__" else output
        if isinstance(written, Tensor | tuple | list) and (made := list(tensors_in(written))):
            self._add(name.strip("_"), frame, {**dict(enumerate(args)), **kwargs}, made, _writes(name))
        return output

    def end_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """A forward hook. It accounts for the outputs that no call was seen to make."""
        with torch_internals.functions_off():
            if unseen := [tensor for tensor in tensors_in(output) if self._known(tensor) is None]:
                self._add(type(module).__name__, sys._getframe(1), dict(enumerate(args)), unseen, False)

    def finish(self, outputs: dict[int, Tensor]) -> Trace:
        for index, tensor in outputs.items():
            found = self.trace.outputs[index] = self._known(tensor) or self._keep(tensor, ("output", index))
            found.values = _copy(tensor)
        if not outputs:  # It returned Python's own values, such as a list of tags, which the last scores stand for.
            scores = [one for one in self.trace.tensors.values() if one.last_weighted is one]
            self.trace.outputs, self.trace.partial = dict(enumerate(scores[-1:])), True
        return self.trace

    def _add(self, name: str, frame: FrameType, given: dict[Any, Any], made: list[Tensor], writes: bool) -> None:
        held = {
            key: [value] if isinstance(value, Tensor) else list(tensors_in([value])) for key, value in given.items()
        }
        inputs = {key: [self._traced(one) for one in tensors] for key, tensors in held.items() if tensors}
        operands = [one for tensors in inputs.values() for one in tensors]
        if writes:
            made = [*made, *(base for one in made if (base := torch_internals.base_of(one)) is not one)]
        else:  # Such as ``contiguous``, which may give back its argument.
            made = [one for one in made if self._known(one) is None]
        if not made or (operands and all(one.is_constant for one in operands)):
            for tensor in made:
                self._live[id(tensor)] = (weakref.ref(tensor), TracedTensor(_shape(tensor)))
            return
        trace, (layer, place, lines) = self.trace, self._origin(frame)
        flags = [value for value in given.values() if isinstance(value, bool)]
        call = TracedCall(len(trace.calls), name, (name, layer, lines), layer, place, inputs, flags)
        trace.calls.append(call)
        trace.sites[call.site] += 1
        trace.coarse |= any(one.is_quantized or one.dtype in (torch.float16, torch.bfloat16) for one in made)
        weighted = any(one.is_constant for one in operands)
        earlier = max(filter(None, (one.last_weighted for one in operands)), key=attrgetter("number"), default=None)
        for index, tensor in enumerate(made):
            call.outputs.append(one := self._keep(tensor, (call.site, trace.sites[call.site], index)))
            one.call, one.from_arguments = call, any(operand.from_arguments for operand in operands)
            one.last_weighted = one if weighted else earlier
            one.unsure = not weighted and any(operand.unsure for operand in operands)

    def _origin(self, frame: FrameType | None) -> tuple[LayerId | None, Place | None, Hashable]:
        """The module whose method is running, the user's line, and the expressions from that method inwards."""
        layer, place, lines = None, None, []
        while frame is not None and frame.f_code is not ModelRunner.forward.__code__ and not (layer and place):
            code = frame.f_code
            if place is None and is_users(code.co_filename):
                place = Place.of(frame)
            if layer is None:
                lines.append(running_expression(frame))
                if code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                    layer = self._names.known(owner)
            frame = frame.f_back
        return layer, place, tuple(lines)

    def _known(self, tensor: Tensor) -> TracedTensor | None:
        entry = self._live.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _traced(self, tensor: Tensor) -> TracedTensor:
        return self._known(tensor) or TracedTensor(_shape(tensor))

    def _keep(self, tensor: Tensor, key: Hashable) -> TracedTensor:
        values = _copy(tensor) if self._room > 0 else None
        self._room -= 0 if values is None else values.nbytes
        traced = self.trace.tensors[key] = TracedTensor(_shape(tensor), values, key=key)
        self._live[id(tensor)] = (weakref.ref(tensor), traced)
        return traced


def _choose_path(frame: FrameType, source: Tensor) -> None:
    """The fast paths of torch's attention layers hide their calls, so one is taken only where its results differ.

    An encoder's gives zeros at padded positions. A layer's reads a mask of weights as one of flags.
    """
    fastpath.restore()
    mask = frame.f_locals.get("src_key_padding_mask")
    weights = isinstance(mask, Tensor) and torch_internals.is_readable(mask) and bool((mask > 0).any())
    if source.is_nested or weights or (frame.f_code is _ENCODER and mask is not None):
        fastpath.prepare(frame)


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return in_place or name in (
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__itruediv__",
        "__ior__",
        "__iand__",
    )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _copy(tensor: Tensor) -> Tensor | None:
    if not torch_internals.is_readable(tensor):
        return None
    with torch_internals.unobserved():
        return tensor.detach().to("cpu", copy=True)
