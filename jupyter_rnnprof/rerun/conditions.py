"""The conditions under which a child does a task: the parent's settings of torch, and none of its observers."""

import logging
import os
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ..support import torch_internals
from ..support.formatting import one_line
from . import memory
from .errors import ChildLost
from .forking import flushes_denormals
from .serving import Task

# Those that choose a kernel or a tensor's type, by their paths in torch: attributes, and pairs of functions. The
# functions are set first, since the older of them overwrite the attributes for precision.
_FLAGS = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.enabled",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.quantized.engine",
)
_SETTERS = {
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "_C._get_cudnn_allow_tf32": "_C._set_cudnn_allow_tf32",
    "get_num_threads": "set_num_threads",
    "get_default_dtype": "set_default_dtype",
    "get_default_device": "set_default_device",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# With these, a module that the user's code imports could join the job.
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Conditions:
    """Read in the parent for each task, since the user may have changed them since the child began."""

    settings: dict[str, Any]
    flushes_denormals: bool
    devices: tuple[torch.device, ...]  # The accelerators that the run used.
    current_gpu: int | None
    allowance: int  # Bytes of the host's memory.

    @classmethod
    def now(cls, devices: tuple[torch.device, ...], allowance: int) -> "Conditions":
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() and devices else None
        settings = {path: _read(path) for path in (*_SETTERS, *_FLAGS)}
        return cls(settings, flushes_denormals(), devices, gpu, allowance)

    def run(self, task: Task, *, progress: Callable[[float], None]) -> Any:
        """Only for a child: nothing is put back."""
        self._impose()
        try:
            return task(progress=progress)
        finally:
            self._check_devices()

    def _impose(self) -> None:
        torch_internals.drop_global_hooks()
        logging.disable(sys.maxsize)  # A handler may rotate the user's log files, or send mail.
        warnings.simplefilter("ignore")
        for name in _LAUNCHERS:
            os.environ.pop(name, None)
        if self.current_gpu is not None:
            torch.cuda.set_device(self.current_gpu)
        for path, value in self.settings.items():
            if value is not None and _read(path) != value:
                _write(path, value)
        torch.set_flush_denormal(self.flushes_denormals)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        for device in self.devices:
            memory.limit_device(device)
        memory.limit_child(self.allowance)

    def _check_devices(self) -> None:
        """After a failed assertion in a kernel, every later call fails, so nothing that the task found can be used."""
        try:
            for device in self.devices:
                torch.accelerator.synchronize(device)
        except RuntimeError as error:
            raise ChildLost(f"one of its kernels failed on the device ({one_line(error)})") from None


def _read(path: str) -> Any:
    found = attrgetter(path)(torch)
    try:
        return found() if path in _SETTERS else found
    except RuntimeError:  # An older function for precision has no answer once the attributes have been used.
        return None


def _write(path: str, value: Any) -> None:
    if path in _SETTERS:
        attrgetter(_SETTERS[path])(torch)(value)
    else:
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(torch), name, value)
