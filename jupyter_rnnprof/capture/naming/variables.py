"""Finds the variables that hold models, so that layers get the names their user knows."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ...support.frames import PACKAGE_FOLDER, frame_variables, stack

_NEVER_READ = (str(Path(torch.__file__).parent), PACKAGE_FOLDER)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_ITEMS = 64

Named = list[tuple[str, nn.Module]]


class ModelsInScope:
    """The modules that the running frames hold. ``home`` is the id of the frame whose names are preferred.

    Only the user's code gives names. A library's variables just show what larger model a module is part of.
    """

    def __init__(self, namespace: Mapping[str, Any] | None, home: int | None) -> None:
        frames, users = running_frames(home)
        frames.reverse()
        variables = {frame: frame_variables(frame) for frame in frames}
        users.sort(key=lambda frame: id(frame) != home)
        module_scopes = {id(frame.f_globals): frame.f_globals for frame in users}.values()
        outside = set(takewhile(lambda frame: not _is_module(variables[frame].get("self")), frames))

        # Best name first.
        self.named = _named([namespace or {}, *(variables[frame] for frame in users), *module_scopes])
        # Without the locals of a module's own methods, such as the `layer` of a loop over its layers.
        self.named_outside = _named(
            [namespace or {}, *(variables[frame] for frame in users if frame in outside), *module_scopes]
        )
        self.all = [value for frame in frames for value in variables[frame].values() if _is_module(value)]


def running_frames(home: int | None) -> tuple[list[FrameType], list[FrameType]]:
    """The frames outside torch and this package, innermost first; and those of them that run the user's own code."""
    frames = [frame for frame in stack() if not frame.f_code.co_filename.startswith(_NEVER_READ)]
    # An installed package is the user's if it is the program that was started, or has the `with` block in it.
    own = {_package(getattr(sys.modules.get("__main__"), "__dict__", {}))}
    own.update(_package(frame.f_globals) for frame in frames if id(frame) == home)
    return frames, [
        frame for frame in frames if is_users_file(frame.f_code.co_filename) or _package(frame.f_globals) in own
    ]


def own_variables(scope: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """IPython keeps earlier results in _, _5 and Out, and pytest its temporaries in @ names."""
    named = ((name, value) for name, value in list(scope.items()) if isinstance(name, str))
    return [(name, value) for name, value in named if name[:1].isalpha() and name != "Out"]


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own, read without any of its code. Classes, modules, functions and tensors count as having none."""
    cls = type(value)
    if not cls.__dictoffset__ or issubclass(cls, type | ModuleType | FunctionType | torch.Tensor):
        return {}
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def _package(module_scope: Mapping[str, Any]) -> str:
    return str(module_scope.get("__package__") or module_scope.get("__name__")).partition(".")[0]


def is_users_file(path: str) -> bool:
    return not (
        "site-packages" in path or "dist-packages" in path or path.startswith((_STANDARD_LIBRARY, *_NEVER_READ))
    )


def _named(scopes: Iterable[Mapping[str, Any]]) -> Named:
    variables = [pair for scope in {id(scope): scope for scope in scopes}.values() for pair in own_variables(scope)]
    direct = [(name, value) for name, value in variables if _is_module(value) and name != "self"]
    return direct + [pair for name, value in variables if not _is_module(value) for pair in _held_by(name, value)]


def _is_module(value: Any) -> bool:
    # isinstance would ask a lazy proxy for its class, and so run the user's code.
    return issubclass(type(value), nn.Module)


def _held_by(name: str, value: Any) -> Iterator[tuple[str, nn.Module]]:
    """``self`` is no name, so its attributes are looked into as variables are: ``self.pipe`` gives ``pipe.model``."""
    cls = type(value)
    items: Any
    if cls in (list, tuple):
        items = ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
    elif cls is dict and len(value) <= _MOST_ITEMS:
        items = ((f"{name}[{key!r}]", item) for key, item in list(value.items()) if _is_module(item))
    elif name == "self":
        fields = list(attributes_of(value).items())
        others = [(key, item) for key, item in fields if key != "self" and not _is_module(item)]
        items = [*fields, *(pair for key, item in others for pair in _held_by(key, item))]
    else:
        items = ((f"{name}.{key}", item) for key, item in list(attributes_of(value).items()) if _is_module(item))
    yield from ((path, item) for path, item in items if _is_module(item))
