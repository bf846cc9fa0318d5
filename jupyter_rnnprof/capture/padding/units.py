"""Names a sequence's positions as its user would, from the tensor that the model was given."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...results.batch import Unit
from .claims import PaddingEvidence
from .model_call import ModelCall

_EMBEDDED = {"emb", "embs", "embed", "embeds", "embedded", "embedding", "embeddings", "token", "tokens", "words"}
_AUDIO = {"audio", "wav", "wavs", "wave", "waves", "waveform", "waveforms", "speech"}


def unit_of(call: ModelCall, evidence: PaddingEvidence, looked_up: bool, outputs: set[int]) -> Unit | None:
    """Of the call's first sequence. None if it has none, or if that was computed from something else.

    ``looked_up`` is whether an embedding ran in it, and ``outputs`` the ids of tensors that came out of earlier calls.
    """
    leaves = [leaf for leaf, _ in evidence.anchors] or (call.leaves if evidence.axes or looked_up else [])
    leaf = next((leaf for leaf in leaves if isinstance(leaf.value, Tensor | PackedSequence)), None)
    if leaf is None:
        return None
    packed = isinstance(leaf.value, PackedSequence)
    tensor = leaf.value.data if packed else leaf.value
    if tensor.dtype in (torch.int64, torch.int32):
        return "tokens" if evidence.axes or tensor.dim() > 1 else None  # One id for each row may be its speaker.
    if leaf.words & _EMBEDDED:
        return "tokens"
    if id(tensor) in outputs or tensor.grad_fn is not None or not evidence.axes:
        return None
    values = tensor.dim() == 2 - packed or (not tensor.is_nested and tensor.dim() == 3 and tensor.size(1) == 1)
    if values and (leaf.words & _AUDIO or leaf.name == "input_values"):
        return "audio samples"
    return "frames" if tensor.dim() > 2 - packed or evidence.axes[0].rows == 1 else None
