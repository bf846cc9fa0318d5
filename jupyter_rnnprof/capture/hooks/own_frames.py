"""Tells whether an interrupt has come during the profiler's bookkeeping, or during the user's own code.

A function of ours through which the user's code runs is a *relay*, and sets ``__tracebackhide__``. An interrupt may be
raised in it, so it does its bookkeeping in other functions, and undoes all that it changes in a ``finally``.
"""

from pathlib import Path
from types import FrameType

from ...support import torch_internals
from ...support.frames import PACKAGE_FOLDER

_BOOKKEEPING = tuple(str(Path(PACKAGE_FOLDER, name)) for name in ("capture", "support"))
# A ``with`` block whose start is interrupted never runs its end.
_STARTS_AND_ENDS = ("__enter__", "__exit__", "start", "stop")


def is_bookkeeping(frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__torch_function__":
            return False
        if code.co_name == "__del__":  # Python would drop it.
            return True
        if code is torch_internals.LIFTS_MODE:  # Interrupted there, torch would lose the mode, or put it back late.
            return True
        if code.co_filename.startswith(PACKAGE_FOLDER):
            if "__tracebackhide__" in code.co_varnames:
                return False
            if code.co_filename.startswith(_BOOKKEEPING) or code.co_name in _STARTS_AND_ENDS:
                return True
        frame = frame.f_back
    return False
