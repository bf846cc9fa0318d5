"""Finds the variables that hold models, so that layers get the names their user knows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ...support.frames import PACKAGE_FOLDER, frame_variables, stack

_NOT_THE_USERS = (str(Path(torch.__file__).parent), PACKAGE_FOLDER)
_MOST_ITEMS = 64


def models_in_scope(namespace: Mapping[str, Any] | None, home: int | None) -> list[tuple[str, nn.Module]]:
    """Every module that a running frame can name, best name first. ``home`` is the id of the frame to prefer."""
    frames = [frame for frame in stack() if not frame.f_code.co_filename.startswith(_NOT_THE_USERS)]
    frames.sort(key=lambda frame: id(frame) != home)
    scopes = [namespace or {}, *(frame_variables(frame) for frame in frames)]
    scopes += {id(frame.f_globals): frame.f_globals for frame in frames}.values()
    variables = [
        (name, value)
        for scope in scopes
        for name, value in list(scope.items())
        # IPython keeps earlier results in _, _5 and Out, and pytest its temporaries in @ names.
        if isinstance(name, str) and name[:1].isalpha() and name != "Out"
    ]
    direct = [(name, value) for name, value in variables if _is_module(value) and name != "self"]
    held = [pair for name, value in variables if not _is_module(value) for pair in _held_by(name, value)]
    methods = [(type(value).__name__, value) for name, value in variables if _is_module(value) and name == "self"]
    return direct + held + methods


def _is_module(value: Any) -> bool:
    # isinstance would ask a lazy proxy for its class, and so run the user's code.
    return issubclass(type(value), nn.Module)


def _held_by(name: str, value: Any) -> Iterator[tuple[str, nn.Module]]:
    cls = type(value)
    items: Any
    if cls in (list, tuple):
        items = ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
    elif cls is dict and len(value) <= _MOST_ITEMS:
        items = ((f"{name}[{key!r}]", item) for key, item in list(value.items()) if _is_module(item))
    elif cls.__dictoffset__ and not issubclass(cls, type | ModuleType | FunctionType | torch.Tensor):
        try:
            fields = list(object.__getattribute__(value, "__dict__").items())
        except (AttributeError, TypeError):
            return
        items = ((key if name == "self" else f"{name}.{key}", item) for key, item in fields if _is_module(item))
    else:
        return
    yield from ((path, item) for path, item in items if _is_module(item))
