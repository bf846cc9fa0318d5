"""Large buffers that are cheap to touch for the first time."""

import ctypes
import mmap
import sys

from torch import Tensor

# Linux hands out a fresh buffer 4 kB at a time unless asked for huge pages, and those faults can cost as much as a
# small layer's arithmetic. NumPy gives the same advice for its own arrays, from the same size up.
_HUGE_FROM_BYTES = 4 << 20
_madvise = getattr(ctypes.CDLL(None), "madvise", None) if sys.platform == "linux" else None


def buffer(like: Tensor, rows: int, columns: int) -> Tensor:
    """An ordinary uninitialised CPU matrix with the dtype of `like`."""
    tensor = like.new_empty((rows, columns))
    size = tensor.nbytes
    if size >= _HUGE_FROM_BYTES and _madvise is not None and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return tensor
