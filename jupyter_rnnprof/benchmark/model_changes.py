"""Makes an option's change to a re-run's own copy of the model, as the user would to theirs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..capture.naming.layers import LayerNames
from ..results.batch import Batch
from ..results.change import Change
from ..results.variant import Variant
from ..speedup.accelerate import accelerate
from ..unpadding.plan import UnpadPlan
from ..unpadding.trying import unpadding_by


class ModelChanger:
    """``written`` is the cell's variant. A copy of a model that ran under ``unpad`` needs the ``plan`` to do so too."""

    def __init__(self, change: Change, written: Variant | None, plan: UnpadPlan | None, names: LayerNames) -> None:
        self._change, self._written, self._names = change, written, names
        unpads = plan is not None and (change.variant or written) is Variant.UNPADDED
        self._unpad = unpadding_by(plan) if plan and unpads else None

    def __call__(self, batch: Batch, model: nn.Module) -> None:
        change, variant = self._change, self._change.variant
        if variant is Variant.ACCELERATED:
            accelerate(model)
        for part in model.modules():
            if (known := self._names.known(part)) and known.name in change.frozen:
                part.requires_grad_(False)
            if isinstance(part, nn.RNNBase) and variant is Variant.DENSE:
                _wrap(part, _dense)
            elif isinstance(part, nn.RNNBase) and variant and variant.skips_padding:
                _wrap(part, partial(_packed, sorted(batch.lengths, reverse=True), batch.width))
        if self._unpad:
            self._unpad(model)
        if change.no_grad:
            without_gradients(model)


def without_gradients(model: nn.Module) -> None:
    vars(model)["forward"] = torch.no_grad()(model.forward)


def _wrap(layer: nn.RNNBase, call: Callable[..., Any]) -> None:
    vars(layer)["forward"] = partial(call, layer.forward, layer.batch_first)


def _packed(lengths: Sequence[int], width: int, forward: Any, batch_first: bool, input: Any, hx: Any = None) -> Any:
    """A layer that does not run over the batch's rows stays as it is. After a stride, the rows are shorter."""
    if not isinstance(input, Tensor) or input.dim() != 3 or input.size(int(not batch_first)) != len(lengths):
        return forward(input, hx)
    if (own := input.size(int(batch_first))) == 1:
        return forward(input, hx)
    scaled = torch.tensor([math.ceil(length * own / width) for length in lengths])
    output, state = forward(pack_padded_sequence(input, scaled, batch_first, enforce_sorted=False), hx)
    return pad_packed_sequence(output, batch_first, total_length=own)[0], state


def _dense(forward: Any, batch_first: bool, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence):
        return forward(input, hx)
    padded, lengths = pad_packed_sequence(input, batch_first)
    output, state = forward(padded, hx)
    return pack_padded_sequence(output, lengths, batch_first, input.sorted_indices is None), state
