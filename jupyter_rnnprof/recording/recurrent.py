"""A recording's recurrent layers, in the form that packed against dense is timed on."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..capture.ledger.recurrent_calls import RecurrentCall, RecurrentLayer
from ..results.variant import Variant
from .file import Recording
from .limits import MAX_WORKING_VALUES
from .manifest import Call
from .rebuild import Rebuilt, TooLargeError, rebuild

_SAMPLED_CALLS = 64
_CALLS_WITH_VALUES = 4


def recurrent_layers(recording: Recording, device: torch.device) -> tuple[list[RecurrentLayer], list[str]]:
    """One entry for each layer and way of calling it, with its first call's weights; and a note on each left out."""
    groups: dict[object, list[Call]] = {}
    for call in recording.manifest.calls:
        if call.standard in ("RNN", "GRU", "LSTM"):
            kind = (call.layer, "batch_sizes" in call.tensors, call.training, call.grad_enabled, call.autocast)
            groups.setdefault(kind, []).append(call)
    layers, notes = [], []
    for calls in groups.values():
        try:
            layers.append(_layer(recording, calls, device))
        except TooLargeError as error:
            notes.append(f"{calls[0].layer} was not timed: {error}.")
    return layers, notes


def _layer(recording: Recording, calls: list[Call], device: torch.device) -> RecurrentLayer:
    first = calls[0]
    rebuilt = rebuild(recording, first, device)
    module, packed = rebuilt.layer, "batch_sizes" in first.tensors
    assert isinstance(module, nn.RNNBase)
    weights = list(module.parameters())
    count = min(len(calls), _SAMPLED_CALLS)
    sample = [calls[index * len(calls) // count] for index in range(count)]
    return RecurrentLayer(
        name=first.layer,
        mode=module.mode,
        weights=[weight.detach() for weight in weights],
        weights_need_grad=[weight.requires_grad for weight in weights],
        has_biases=module.bias,
        num_layers=module.num_layers,
        dropout=module.dropout,
        train=first.training,
        bidirectional=module.bidirectional,
        batch_first=module.batch_first,
        written=Variant.of(packed, first.accelerated),
        input_needs_grad=first.tensors["input"].needs_grad,
        grad_enabled=first.grad_enabled,
        autocast=getattr(torch, first.autocast) if first.autocast else None,
        backward=any(entry.gradient for call in calls for entry in call.tensors.values()),
        count=len(calls),
        calls=[
            _call(call, rebuild(recording, call, device), with_values=index < _CALLS_WITH_VALUES)
            for index, call in enumerate(sample)
        ],
    )


def _call(call: Call, rebuilt: Rebuilt, *, with_values: bool) -> RecurrentCall:
    given, leaves = rebuilt.arguments["input"], rebuilt.leaves
    lengths = tuple(leaves["lengths"].tolist()) if "lengths" in leaves else None
    state = tuple(leaves[name].detach() for name in ("h0", "c0") if name in leaves)
    if isinstance(given, PackedSequence):
        positions = int(given.batch_sizes[0]) * len(given.batch_sizes)
        values = positions * max(given.data.shape[1], 4 * call.settings["config.hidden_size"])
        if values > MAX_WORKING_VALUES:
            raise TooLargeError(f"padded, it would work on {values:,} values, and the limit is {MAX_WORKING_VALUES:,}")
        padded = pad_packed_sequence(given)[0]
    elif given.dim() == 2:
        padded, lengths, state = given.unsqueeze(1), (len(given),), tuple(each.unsqueeze(1) for each in state)
    else:
        padded = given.transpose(0, 1) if call.settings["config.batch_first"] else given
    width, rows = padded.shape[:2]
    if not with_values:
        return RecurrentCall(rows, width, lengths)
    return RecurrentCall(rows, width, lengths, padded.detach().contiguous(), state or None, call.side)
