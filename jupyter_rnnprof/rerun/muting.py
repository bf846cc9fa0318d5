"""Leaves out of a re-run a model's calls to its framework, which may refuse them once its loop has ended."""

import traceback
from typing import Any

from torch import nn

from ..support.guards import UserCodeError

Muted = tuple[tuple[str, str], ...]  # Each a module's path in the model, and the name of one of its methods.


def refusing_method(model: nn.Module, error: UserCodeError) -> tuple[str, str] | None:
    """The outermost method on the way to the error that a module inherits from another package, such as ``log``."""
    paths = {id(module): path for path, module in model.named_modules()}
    inside = False  # Of a forward. What leads to the first one cannot be left out.
    for frame, _ in traceback.walk_tb(getattr(error.__cause__, "__traceback__", None)):
        name, owner = frame.f_code.co_name, frame.f_locals.get("self")
        home = _package(frame.f_globals.get("__name__", ""))
        inherited = id(owner) in paths and home not in ("torch", _package(type(owner).__module__))
        if name == "forward":
            inside = True
        elif inside and inherited and not name.startswith("__") and callable(getattr(type(owner), name, None)):
            return paths[id(owner)], name
    return None


def mute(model: nn.Module, muted: Muted) -> None:
    """Only for a re-run's own copy."""
    for path, name in muted:
        vars(model.get_submodule(path))[name] = _nothing


def _package(module: str) -> str:
    return module.partition(".")[0]


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
