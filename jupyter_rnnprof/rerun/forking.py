"""``os.fork``, in a process that has torch's threads and other libraries' opinions on forking."""

import ctypes
import os
import sys
import warnings
from pathlib import Path

import torch

_OMP_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40
_TOKENIZERS = "TOKENIZERS_PARALLELISM"


def fork() -> int:
    """Nothing is printed, in either process."""
    _rest_openmp()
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


def _rest_openmp() -> None:
    """End this thread's idle workers, which its next operator starts again.

    Otherwise GNU OpenMP goes on counting them in the child, takes the cores to be oversubscribed, and puts its threads
    to sleep between operators. Times there would then not be the parent's.
    """
    # In a process that was itself forked the workers may be gone already, and waiting for them would never end.
    forked = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
    # New workers would take on this thread's treatment of denormals, which the old ones may not have had.
    if not forked and not flushes_denormals():
        pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
        if pause is not None:
            pause(_OMP_PAUSE_SOFT)


def flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0
