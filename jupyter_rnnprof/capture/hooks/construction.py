"""Tells the building of a model, whose products happen once and are no part of any step, from its use."""

import sys
from types import FrameType

from torch import nn
from torch.nn.utils import parametrize

from ...support.frames import frame_variables

_METHODS = ("__init__", "reset_parameters")
_FUNCTIONS = (nn.Module.apply, nn.init.orthogonal_, parametrize.register_parametrization)
_CODES = {function.__code__ for function in _FUNCTIONS}
_NAMES = {*_METHODS, *(code.co_name for code in _CODES)}


class Construction:
    """A constructor that is already running when this is made has the whole run in it, and is disregarded."""

    def __init__(self) -> None:
        self._around = 0
        self._around = self._innermost()

    def is_running(self) -> bool:
        return self._innermost() != self._around

    def _innermost(self) -> int:
        """The id of the innermost frame that builds a module, or else of the one that is disregarded."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name in _NAMES and _builds_module(frame):
                return id(frame)
            frame = frame.f_back
        return self._around


def _builds_module(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name not in _METHODS or not code.co_argcount:
        return code in _CODES
    return issubclass(type(frame_variables(frame).get(code.co_varnames[0])), nn.Module)
