"""How far a dense layer's results are from a packed one's. Dense reads the padding, and packed does not."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..capture.ledger.recurrent_calls import RecurrentCall
from ..results.batch import Batch
from ..results.variant import Variant
from ..support.guards import user_code
from .layer_workload import LayerCopy

_FEW_ROWS = 4
_LEAST_WINDOW = 8


@dataclass(frozen=True)
class OutputGap:
    """The largest difference over the largest packed value. 0.0 for rounding alone, and None if not finite."""

    outputs: float | None  # On real positions.
    states: float | None
    captured: bool  # Whether the inputs were the run's own, and not random ones with zeros for padding.


@user_code(only=RuntimeError)
def difference(copy: LayerCopy, call: RecurrentCall, share: float = 1.0) -> OutputGap:
    """With dropout off. To keep to ``share`` of the work, it takes a few rows, next to their padding."""
    assert call.lengths is not None
    lengths = torch.tensor(call.lengths, device="cpu")
    rows = lengths.argsort()[int((lengths == 0).sum()) :]
    window = call.width
    if share < 1:
        places = torch.linspace(0, len(rows) - 1, min(len(rows), _FEW_ROWS), device="cpu")
        rows = rows[places.long()]
        window = min(window, max(_LEAST_WINDOW, int(share * call.width)))
    lengths, left = lengths[rows, None], call.side == "left"
    edges = call.width - lengths if left else lengths
    positions = (edges - window // 2).clamp(0, call.width - window) + torch.arange(window, device="cpu")
    real = (positions >= edges if left else positions < edges).to(copy.device)

    with torch.inference_mode(False), torch.no_grad(), torch.autocast(copy.device.type, enabled=False):
        if call.values is None:
            inputs = copy.inputs(Batch((window,) * len(rows), window)).view(len(rows), window, -1) * real[..., None]
        else:
            inputs = call.values[positions, rows[:, None]].to(copy.device, copy.dtype)
        given = [part[:, rows].to(copy.device, copy.dtype).contiguous() for part in call.state or ()]
        state = None if not given else tuple(given) if len(given) > 1 else given[0]
        # Packing wants each row's real positions first.
        kept = real.sum(1).cpu()
        front = (torch.arange(window, device="cpu") < kept[:, None]).to(copy.device)
        moved = torch.zeros_like(inputs)
        moved[front] = inputs[real]
        copy.module.eval()
        try:
            dense, dense_states = _run(copy, Variant.DENSE, inputs, kept, state)
            packed, packed_states = _run(copy, Variant.PACKED, moved, kept, state)
        finally:
            copy.module.train(copy.layer.train)
        states = [_relative(*pair) for pair in zip(dense_states, packed_states, strict=True)]
        outputs = _relative(dense[real], packed[front])
    return OutputGap(_finite(outputs), _finite(max(states)), call.values is not None)


def _run(
    copy: LayerCopy, variant: Variant, inputs: Tensor, lengths: Tensor, state: object
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Rows first, in and out."""
    axis = 0 if copy.layer.batch_first else 1
    outputs, finals = copy.run(variant, inputs.transpose(0, axis), lengths, state)
    return outputs.transpose(0, axis), finals if isinstance(finals, tuple) else (finals,)


def _relative(dense: Tensor, packed: Tensor) -> float:
    gap, size = float((dense - packed).abs().max()), float(packed.abs().max())
    if not math.isfinite(gap):
        return math.inf
    # cuDNN rounds float32 products to ten bits by default.
    exact = packed.dtype == torch.float64 or (packed.dtype == torch.float32 and packed.device.type == "cpu")
    return 0.0 if gap <= size * (1e-4 if exact else 2e-2) else gap / (size or gap)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
