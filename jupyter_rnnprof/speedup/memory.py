"""Memory that is cheap to touch for the first time.

Linux hands out fresh memory 4 kB at a time, and those faults can cost as much as a small layer's arithmetic.
"""

import ctypes
import mmap
import sys
from functools import cache

from torch import Tensor

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_HUGE_PAGES_FROM_BYTES = 4 << 20
_LARGEST_REUSED_BYTES = 31 << 20


def buffer(like: Tensor, rows: int, columns: int) -> Tensor:
    """An ordinary uninitialised CPU matrix with the dtype of `like`. As in NumPy, a large one asks for huge pages."""
    tensor = like.new_empty((rows, columns))
    size = tensor.nbytes
    if size >= _HUGE_PAGES_FROM_BYTES and _libc is not None and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def warm_allocator() -> None:
    """Allocate and free one large block, without touching it.

    glibc keeps freed memory for reuse up to twice the largest block that it has seen freed (32 MB at most). Work done
    in small pieces never teaches it that, and would fault the same pages in on every step.
    """
    if _libc is not None:
        _libc.malloc.restype = ctypes.c_void_p
        _libc.free(ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(_LARGEST_REUSED_BYTES))))
