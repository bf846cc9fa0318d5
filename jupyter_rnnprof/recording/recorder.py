"""Watches a run and records layers' tensors.

The run's results stay bit-identical, but the recorded steps take longer. Calls in other threads or under ``torch.func``
are not recorded, nor are sparse, quantised, meta or distributed tensors. A reentrant checkpoint hides its layers'
gradients. A user's rule is called after each call, with keyword arguments put in their places, and subclasses inherit
it. The layers inside are still recorded by their own rules. A rule that raises loses that call, and leaves a note.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from ..capture.ledger.steps import StepLog
from ..capture.naming.layers import LayerId, LayerNames
from ..results.notes import NoteKind, NoteLog
from ..results.result import Result
from ..rules.registry import RECORDERS
from ..speedup.patch import is_accelerated
from ..support import torch_internals
from ..support.errors import InputError
from ..support.files import writable
from ..support.formatting import listed, plural
from ..support.guards import OwnCode, UserCodeError, user_code
from ..support.torch_internals import unwrapped
from . import standard
from .collector import BeforeCall, Collector, can_store, copy_of, flatten
from .gradients import Source, backward_pass
from .limits import DEFAULT_BYTES, MAX_CALLS, MAX_FILE_BYTES
from .manifest import Call, TensorRole, name_matches


class Recorder:
    """Records layers' inputs, lengths, states, parameters, outputs and gradients, and changes nothing in the run.

    A ``Session`` enters it and tells it where steps begin. The constructor raises ``InputError`` for a bad argument or
    a path that cannot be written. Leaving it writes nothing: call ``save``, after an error too.

    ``layers`` holds names (``model.rnn`` or ``rnn``), shell patterns or class names; a container stands for all that
    is inside it, and none for every layer. Without ``on_step`` the whole block is one step.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        layers: Sequence[str] = (),
        steps: int = 1,
        max_bytes: int = DEFAULT_BYTES,
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        if steps < 1:
            raise InputError(f"{steps} steps cannot be recorded. Give at least 1.")
        if not 0 < max_bytes <= MAX_FILE_BYTES:
            raise InputError(f"A recording's size cap must be above 0 and at most {MAX_FILE_BYTES >> 20:,} MiB.")
        if find_spec("safetensors") is None:
            raise InputError("Recording needs the safetensors package. Install it with pip install safetensors.")
        self.path = writable(path)
        self._patterns, self._steps, self._max_bytes = tuple(layers), steps, max_bytes
        self._names = LayerNames(namespace)
        self._collector = Collector(max_bytes, lambda: self._recording("A gradient"))
        self._step: StepLog | None = None
        self._owner = (0, 0)
        self._handles: list[RemovableHandle] = []
        self._open: dict[int, list[BeforeCall]] = {}
        self._rules: dict[LayerId, Any] = {}
        self._matched: set[str] = set()
        self._left_out: Counter[tuple[StepLog | None, str]] = Counter()
        self._notes = NoteLog()

    def __enter__(self) -> Self:
        self._owner = os.getpid(), threading.get_ident()
        self._handles.append(modules.register_module_forward_pre_hook(self._before))
        self._handles.append(modules.register_module_forward_hook(self._after, with_kwargs=True))
        return self

    def __exit__(self, *_: object) -> None:
        self._unhook()
        self._collector.detach()

    def on_step(self, step: StepLog) -> None:
        self._step = step
        if step.index == 0:  # Any calls so far have turned out to be warm-up.
            self._collector.clear()
        if step.earliest >= self._steps:
            self._unhook()

    def save(self, result: Result | None = None) -> str:
        """Write the file, and return a few sentences that say what it holds and lacks.

        ``result`` is the run's profile, which gives dense recurrent layers their lengths, and the file its leaks.
        If nothing was recorded, no file is written and the sentences say why. Raises ``InputError`` if the file cannot
        be written.
        """
        steps = self._steps if result is None else min(self._steps, max(1, len(result.steps)))
        calls, notes = self._collector.calls_before(steps), self._all_notes(steps)
        if not calls:
            return " ".join([f"Nothing was recorded, so {self.path} was not written.", *(notes or ["No layer ran."])])
        # With a second sequence, a batch's lengths may not be those of a layer that has the same shape.
        batches = result.batches if result is not None and len(result.sequence_ratios) == 1 else ()
        leaks = result.leak_check.leaks if result is not None and result.leak_check else ()
        stored = [*(f"The run had a leak: {leak.sentence}" for leak in leaks), *notes]
        size = self._collector.write(self.path, steps, batches, stored)
        layers, mebibytes = len({call.layer for call in calls.values()}), size / 2**20
        what = f"{plural(len(calls), 'call')} of {plural(layers, 'layer')}"
        return " ".join([f"Recorded {what} in {self.path} ({mebibytes:,.2f} MiB).", *notes])

    def _all_notes(self, steps: int) -> list[str]:
        notes = [f"No layer that ran matches {each[:80]!r}." for each in self._patterns if each not in self._matched]
        lacking = [
            (name, calls) for (step, name), calls in self._left_out.items() if step is None or 0 <= step.index < steps
        ]
        if lacking:
            names = listed(list(dict.fromkeys(name[:80] for name, _ in lacking)))
            notes.append(
                f"To stay within {self._max_bytes / 2**20:,.4g} MiB and {MAX_CALLS:,} calls, it leaves out "
                f"{sum(calls for _, calls in lacking):,} of the calls of {names}."
            )
        return [*notes, *(note.text for note in self._notes)]

    def _unhook(self) -> None:
        while self._handles:
            handle = self._handles.pop()
            handle.remove()
            # Removing the handle leaves this entry behind.
            modules._global_forward_hooks_with_kwargs.pop(handle.id, None)
        self._open.clear()

    def _watching(self) -> bool:
        if torch.compiler.is_compiling() or torch_internals.tracing() or torch_internals.in_functorch():
            return False
        if self._owner != (os.getpid(), threading.get_ident()) or not self._handles:
            return False
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        # A checkpoint calls its layers again during backward.
        return not capturing and backward_pass() is None

    def _before(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        # The profiler may announce step 0 just after this hook, for this very call.
        if self._watching() and (self._step is None or self._step.index >= -1):
            with self._recording(f"A call of a {type(layer).__name__[:40]}"):
                self._prepare(layer, args)

    def _after(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if self._watching() and self._open.get(id(layer)):
            opening = self._open[id(layer)].pop()
            if self._step is None or self._step.index >= 0:
                with self._recording(f"A call of a {type(layer).__name__[:40]}"):
                    self._keep(layer, args, kwargs, output, opening)

    def _prepare(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if (rule := self._rule_for(layer)) is None:
            return
        opening = BeforeCall(torch_internals.next_node_number())
        # Batch norm's running statistics come out changed, so they too are copied first.
        fragile = list(layer.buffers(recurse=False))
        if rule is not standard.describe or standard.standard_name(layer) is None:
            fragile += [value for _, value in flatten(args) if isinstance(value, Tensor)]
        elif layer.training and vars(layer).get("dropout") and vars(layer).get("num_layers") != 1:
            opening.random_state = torch.get_rng_state()
        fragile = list(filter(can_store, fragile))
        if sum(tensor.nbytes for tensor in fragile) > self._collector.room:
            self._left_out[self._step, self._layer_id(layer).name] += 1
            return
        opening.before = {id(tensor): (copy_of(tensor), Source(tensor)) for tensor in fragile}
        self._open.setdefault(id(layer), []).append(opening)

    def _rule_for(self, layer: nn.Module) -> Any:
        """The function that says what to store, or None for a layer that is not recorded."""
        if unwrapped(layer) is not layer or isinstance(layer, parametrize.ParametrizationList):
            return None
        if (layer_id := self._layer_id(layer)) not in self._rules:
            classes = {cls.__name__ for cls in type(layer).__mro__}
            named = {each for each in self._patterns if each in classes or _matches(each, layer_id)}
            above = {each for each in self._patterns for outer in _containers(layer_id) if _matches(each, outer)}
            self._matched |= named | above
            rule = RECORDERS.for_class(type(layer))
            named_leaf = named and layer_id.leaf
            # A scripted module's children run without hooks, so it cannot leave the recording to them.
            scripted = isinstance(layer, torch.jit.ScriptModule)
            if rule is None and (named_leaf or next(layer.parameters(recurse=scripted), None) is not None):
                rule = standard.everything
            self._rules[layer_id] = rule if named or above or not self._patterns else None
        return self._rules[layer_id]

    def _layer_id(self, layer: nn.Module) -> LayerId:
        return self._names.known(layer) or self._names.meet(layer, None)

    def _keep(self, layer: nn.Module, args: Any, kwargs: Any, output: Any, opening: BeforeCall) -> None:
        name, rule = self._layer_id(layer).name, self._rule_for(layer)
        with torch.no_grad(), nullcontext() if rule in (standard.describe, standard.everything) else user_code():
            chosen = rule(layer, standard.inputs_of(layer, args, kwargs), output)
            if not isinstance(chosen, Mapping):
                raise TypeError(f"a recording rule returns a dict of names and tensors, not {type(chosen).__name__}")
        given, returned = ({id(value) for _, value in flatten(each)} for each in ((args, kwargs), output))
        tensors: dict[str, tuple[TensorRole, Tensor]] = {}
        settings = {}
        rebuilt = standard.standard_name(layer) if rule is standard.describe else None
        for part, value in flatten(chosen):
            if not isinstance(value, Tensor):
                settings[part] = value
            elif can_store(value):
                tensors[part] = _role(layer, part, value, id(value) in given, id(value) in returned, rebuilt), value
            else:
                sentence = f"{part[:40]} of {name[:80]} is not an ordinary dense tensor, so it was not stored."
                self._notes.add(NoteKind.RECORDING, sentence)
                rebuilt = None
        if not tensors:
            return
        device = next(iter(tensors.values()))[1].device.type
        autocast: Any = None
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            autocast = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        kind = self._layer_id(layer).kind
        modes = (layer.training, torch.is_grad_enabled(), autocast, is_accelerated(layer))
        call = Call(name, kind, 0, {}, settings, rebuilt, device, *modes)
        if not self._collector.add(call, self._step, tensors, opening):
            self._left_out[self._step, name] += 1

    @contextmanager
    def _recording(self, what: str) -> Iterator[None]:
        """Whatever fails in the block, only ``what`` is lost, and a note says so."""

        def failed(problem: str) -> None:
            self._notes.add(NoteKind.OWN_FAILURE, f"{what} was not recorded, as the profiler failed ({problem}).")

        with OwnCode(failed), torch_internals.unobserved():
            try:
                with user_code(only=RuntimeError):
                    yield
            except UserCodeError as error:
                self._notes.add(NoteKind.RECORDING, f"{what} could not be recorded ({error}).")


def _containers(layer: LayerId) -> Iterator[LayerId]:
    while layer.parent is not None:
        yield (layer := layer.parent)


def _matches(pattern: str, layer: LayerId) -> bool:
    return pattern == layer.kind or name_matches(layer.name, pattern)


def _role(layer: nn.Module, name: str, tensor: Tensor, given: bool, returned: bool, rebuilt: str | None) -> TensorRole:
    # A layer that works in place returns its argument, and then only the name tells before from after.
    if returned and (not given or name.startswith("output")):
        return "output"
    if given:
        return "input"
    if rebuilt:
        return "input" if name == "lengths" else "parameter"
    return "parameter" if any(tensor is own for own in (*layer.parameters(), *layer.buffers())) else "input"
