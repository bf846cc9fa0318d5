"""Keeps a bounded sample of the recurrent layers' calls while a run goes on."""

import copy
import random
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...rerun.sample import Allowance
from ...results.variant import Variant
from ...rules.recurrent import is_packed_call
from ...rules.work import Work
from ...support import torch_internals
from ..hooks.call_log import CallLog
from ..hooks.state import Args
from ..naming.layers import LayerId
from ..padding.claims import lengths_of
from .recurrent_calls import RecurrentCall, RecurrentLayer

_MOST_CALLS = 64
_WITH_VALUES = 2


@dataclass(eq=False)
class Logged:
    """A layer's sample, with the call log of each call, which later tells a dense call's lengths."""

    layer_id: LayerId
    layer: RecurrentLayer
    call_logs: list[CallLog] = field(default_factory=list)


class RecurrentLog:
    """Reservoir sampling, with a generator of its own."""

    def __init__(self, allowance: Allowance) -> None:
        self.layers: dict[Any, Logged] = {}
        self._allowance = allowance
        self._random = random.Random(0)
        self._packs: deque[tuple[Tensor, int]] = deque(maxlen=8)

    def copy(self, call_logs: dict[CallLog, CallLog]) -> "RecurrentLog":
        """``call_logs`` has the copies of those that are still open."""
        twin = copy.copy(self)
        twin.layers = {}
        for key, one in self.layers.items():
            layer = replace(one.layer, calls=one.layer.calls.copy())
            twin.layers[key] = Logged(one.layer_id, layer, [call_logs.get(each, each) for each in one.call_logs])
        return twin

    def note_pack(self, batch_sizes: Tensor, width: int) -> None:
        self._packs.append((batch_sizes, width))

    def padded_width(self, batch_sizes: Tensor) -> int:
        """Of the batch that was packed, or its longest row if the packing was not seen."""
        storage = torch_internals.storage_of(batch_sizes)
        widths = (width for sizes, width in self._packs if torch_internals.storage_of(sizes) == storage)
        return next(widths, len(batch_sizes))

    def add(
        self, layer_id: LayerId, mode: str, accelerated: bool, inputs: Args, work: Work, call_log: CallLog
    ) -> Logged:
        packed, x = is_packed_call(inputs), inputs[0]
        written = Variant.of(packed, accelerated)
        key = (layer_id, written, torch.is_grad_enabled(), inputs[7 if packed else 6], x.size(-1), x.device)
        logged = self.layers.get(key)
        if logged is None:
            logged = self.layers[key] = Logged(layer_id, _describe(layer_id.name, mode, written, inputs))
        layer = logged.layer
        layer.count += 1
        slot = len(layer.calls) if len(layer.calls) < _MOST_CALLS else self._random.randrange(layer.count)
        if slot < _MOST_CALLS and not (slot < len(layer.calls) and layer.calls[slot].values is not None):
            assert work.rows is not None
            lengths = lengths_of(inputs[1]) if packed else None
            call = RecurrentCall(work.rows, self.padded_width(inputs[1]) if packed else work.widths[0], lengths)
            if layer.count <= _WITH_VALUES:
                call = self._with_values(call, inputs, layer)
            layer.calls[slot : slot + 1], logged.call_logs[slot : slot + 1] = [call], [call_log]
        return logged

    def _with_values(self, call: RecurrentCall, inputs: Args, layer: RecurrentLayer) -> RecurrentCall:
        x, packed = inputs[0].detach(), layer.written.skips_padding
        state = inputs[2 if packed else 1]
        states = list(state) if isinstance(state, list | tuple) else [state]
        padded_size = x.new_empty(1).expand(call.rows * call.width * x.size(-1))
        if self._allowance.take([padded_size, *states]) is None:
            return call
        with torch.inference_mode(False):
            if packed:
                values = torch.ops.aten._pad_packed_sequence(x, inputs[1], False, 0.0, call.width)[0]
            else:
                values = (x.transpose(0, 1) if layer.batch_first else x).clone(memory_format=torch.contiguous_format)
            return replace(call, values=values, state=tuple(part.detach().clone() for part in states))


def _describe(name: str, mode: str, written: Variant, inputs: Args) -> RecurrentLayer:
    x, packed = inputs[0], written.skips_padding
    weights, has_biases, num_layers, dropout, train, bidirectional = inputs[2 + packed : 8 + packed]
    device = x.device.type
    autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return RecurrentLayer(
        name=name,
        mode=mode,
        weights=[weight.data for weight in weights],
        weights_need_grad=[weight.requires_grad for weight in weights],
        has_biases=has_biases,
        num_layers=num_layers,
        dropout=dropout,
        train=train,
        bidirectional=bidirectional,
        batch_first=False if packed else inputs[8],
        written=written,
        input_needs_grad=x.requires_grad,
        grad_enabled=torch.is_grad_enabled(),
        autocast=torch.get_autocast_dtype(device) if autocast else None,
    )
