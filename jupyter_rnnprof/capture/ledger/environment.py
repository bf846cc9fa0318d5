"""Describes the machine that a run took place on."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ... import __version__
from ...results.result import Environment


def describe(device: torch.device) -> Environment:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    threads = torch.get_num_threads()
    return Environment(str(device), hardware, threads, str(torch.__version__), platform.python_version(), __version__)


@cache
def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cuda_peaks() -> dict[int, int]:
    """Each device's peak allocation so far. The user's own statistics are read, never reset."""
    if not torch.cuda.is_initialized():
        return {}
    return {index: torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count())}
