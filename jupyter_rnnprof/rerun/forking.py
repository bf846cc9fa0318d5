"""``os.fork``, in a process that has torch's threads and other libraries' opinions on forking."""

import ctypes
import os
import sys
import threading
import warnings
from pathlib import Path

import torch

from ..support import torch_internals

_OMP_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40
_TOKENIZERS = "TOKENIZERS_PARALLELISM"


def fork() -> int:
    """Nothing is printed, in either process."""
    # Hugging Face's tokenizers print from inside the call unless this is set, before any stream can be redirected.
    unset = _TOKENIZERS not in os.environ
    try:
        if unset:
            os.putenv(_TOKENIZERS, "false")
        with warnings.catch_warnings(action="ignore"):
            return os.fork()
    finally:
        if unset:
            os.unsetenv(_TOKENIZERS)


def rest_openmp() -> bool:
    """End this thread's idle workers, which its next operator starts again, and say whether it could.

    Otherwise GNU OpenMP goes on counting them in the child, takes the cores to be oversubscribed, and puts its threads
    to sleep between operators. Times there would then not be the parent's.
    """
    # In a process that was itself forked the workers may be gone already, and waiting for them would never end.
    forked = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    # New workers would take on this thread's treatment of denormals, which the old ones may not have had.
    if forked or flushes_denormals():
        return False
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    return pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def is_plain_thread() -> bool:
    """Whether torch behaves in this thread as in a new one: with no mode, autocast, hook or transform."""
    states: list[object] = []
    new = threading.Thread(target=lambda: states.append(torch_internals.thread_state()))
    new.start()
    new.join()
    return states == [torch_internals.thread_state()]


def flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0
