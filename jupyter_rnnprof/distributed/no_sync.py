"""Tells the steps that only accumulate gradients from those in which the ranks meet."""

from torch.nn.parallel import DistributedDataParallel

from ..support.frames import frame_variables, stack


def under_no_sync() -> bool:
    """Whether the running model call is that of a DDP model inside its ``no_sync()``."""
    frame = next((frame for frame in stack() if frame.f_code is DistributedDataParallel.forward.__code__), None)
    return frame is not None and not frame_variables(frame)["self"].require_backward_grad_sync
