"""Raises a copy of a model to full precision, so that a difference in its results is not taken for rounding."""

import psutil
import torch
from torch import nn

from ..support.guards import user_code
from .replica import weight_bytes

HALVES = (torch.float16, torch.bfloat16)
TOLERANCE = 1e-4  # A smaller change, relative to the largest value, is rounding.
COARSE_TOLERANCE = 5e-2  # Where half precision or quantisation could not be avoided.


def without_tf32() -> None:
    """For good, so only in a child process."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def widen(model: nn.Module) -> bool:
    """Turn its half-precision weights into float32, and say whether it now has none. That needs room for a copy."""
    halves = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.dtype in HALVES]
    if halves:
        device = halves[0].device
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        if 2 * weight_bytes(model.modules()) >= free / 3:
            return False
        with user_code():
            model.float()
    return True
