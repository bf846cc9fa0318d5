"""Keeps the fused kernels of torch's attention layers, which give different bits from their slow paths.

Those layers leave the fast path when ``torch.overrides.has_torch_function`` says yes, as it does under any function
mode. No hook fires on a direct ``.forward()``, so the mode cannot be lifted in time. Instead that one question is
answered as it would be without the profiler, by a stand-in that is put in place a few lines before it is asked and
that removes itself.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ...support import torch_internals

_ORIGINAL = torch.overrides.has_torch_function
_OURS = f"{__name__.partition('.')[0]}."
_ASKERS = {cls.forward.__code__ for cls in (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)}


def prepare(caller: FrameType) -> None:
    """Put the stand-in in place if ``caller`` is about to ask."""
    if caller.f_code in _ASKERS:
        torch.overrides.has_torch_function = _stand_in


def restore() -> None:
    """For a layer that took its slow path for another reason, and never asked."""
    if torch.overrides.has_torch_function is _stand_in:
        torch.overrides.has_torch_function = _ORIGINAL


def _stand_in(args: Iterable[Any]) -> bool:
    if sys._getframe(1).f_code not in _ASKERS:
        return bool(_ORIGINAL(args))
    restore()
    modes = torch_internals.function_modes()
    if not all(type(mode).__module__.startswith(_OURS) for mode in modes):
        return bool(_ORIGINAL(args))
    try:
        for mode in modes:
            torch_internals.remove_mode(mode)
        return bool(_ORIGINAL(args))
    finally:
        for mode in modes:
            torch_internals.push_function(mode)
