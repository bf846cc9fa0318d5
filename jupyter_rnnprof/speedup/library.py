"""The compiled time loop, through ctypes: that releases the GIL, and needs no ABI of Python's or of torch's."""

import ctypes
import struct
from pathlib import Path

import torch

from .build import library_path

# In the order of native/call.h.
CELLS = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")
TENSORS = 14


class NativeCall(ctypes.Structure):
    """`Call` in native/call.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("cell", "directions", "steps", "positions", "inputs", "hidden")),
        ("batch_sizes", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("instructions", "threads", "backward")),
        *((name, ctypes.c_void_p * TENSORS) for name in ("values", "gradients")),
        *((name, ctypes.c_int64) for name in ("scratch_floats", "record_floats")),
        *((name, ctypes.c_void_p) for name in ("scratch", "records")),
    )


# The same fields as bytes, which is several times quicker than giving them to the constructor.
pack_call = struct.Struct(f"6qP3q{2 * TENSORS}P2q2P").pack


class Library:
    """`instructions` is the set that calls use: the widest of those that this CPU has, which are in `supported`."""

    def __init__(self, path: Path) -> None:
        loaded = ctypes.CDLL(str(path))
        self.measure, self.run, self.use_openmp = loaded.rnn_measure, loaded.rnn_run, loaded.rnn_use_openmp
        self.measure.argtypes = self.run.argtypes = (ctypes.POINTER(NativeCall),)
        self.run.restype = loaded.rnn_supports.restype = ctypes.c_bool
        self.supported = [
            name for index, name in enumerate(INSTRUCTION_SETS) if loaded.rnn_supports(ctypes.c_int64(index))
        ]
        self.instructions = self.supported[-1]
        self.join_openmp()

    def join_openmp(self) -> None:
        """Run on torch's OpenMP workers, if it has any. A search from its own library finds the runtime it uses."""
        runtime = ctypes.CDLL(torch._C.__file__)
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
        if all(hasattr(runtime, name) for name in names):
            self.use_openmp(*(getattr(runtime, name) for name in names))


def load() -> Library | str:
    """The library, or why there is none."""
    path = library_path()
    if not path.exists():
        stale = any(path.parent.glob("loop-*.so"))
        return "it was compiled from other sources or for another machine" if stale else "it has not been compiled"
    try:
        return Library(path)
    except OSError as error:
        return f"it cannot be loaded ({error})"


# At import, or a later upgrade on disk could pair this module with a library that expects another structure.
LOADED = load()
