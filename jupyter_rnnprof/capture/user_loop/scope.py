"""The variables of the running frames, and the names by which new code could reach an object."""

import ast
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ...results.loop import CELL, Variable
from ...support.frames import frame_variables
from ..naming.variables import attributes_of, own_variables, running_frames
from . import source

_MOST_ITEMS = 128
_LONGEST_KEY = 40
_MOST_HELD = 16  # Models, loaders or the like in one container. A notebook may have very many longer ones.
_DATA = {int, float, bool, str, type(None), list, tuple, dict, Tensor}


class NamedValue(NamedTuple):
    """An object, under one of its names."""

    variable: Variable
    value: Any
    is_read: bool  # The running code goes this way, so it would see another object that was put there.


def is_a(value: Any, class_name: str, *packages: str) -> bool:
    """By name, since the library may not be installed. ``isinstance`` could also run a proxy's code."""
    return any(
        base.__name__ == class_name and (not packages or str(base.__module__).partition(".")[0] in packages)
        for base in type(value).__mro__
    )


def keyed(value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a small list, tuple or mapping, each with the text that indexes it."""
    if is_a(value, "UserDict", "collections"):
        value = attributes_of(value).get("data")
    for base in (list, tuple):
        if issubclass(type(value), base) and base.__len__(value) <= _MOST_ITEMS:
            yield from ((f"[{index}]", item) for index, item in enumerate(base.__iter__(value)))
    if issubclass(type(value), dict) and dict.__len__(value) <= _MOST_ITEMS:
        pairs = [(key, item) for key, item in dict.items(value) if type(key) is str]
        yield from ((f'["{key}"]', item) for key, item in pairs if key.isidentifier() and len(key) <= _LONGEST_KEY)


def attributed(value: Any) -> list[tuple[str, Any]]:
    """An object's public attributes, each with the text that reads it."""
    own = [(key, item) for key, item in list(attributes_of(value).items())[:_MOST_ITEMS] if type(key) is str]
    return [(f".{key}", item) for key, item in own if key[:1].isalpha() and key.isidentifier()]


class Scope:
    """It holds the frames and their variables, so it must not outlive the hook that made it."""

    def __init__(self, namespace: Mapping[str, Any] | None, home: int | None) -> None:
        self.frames, self.users = running_frames(home)
        is_cell = (one for one in self.users if id(one) == home or (home is None and _is_top(one, namespace)))
        self._cell = next(is_cell, None)
        if self._cell is not None:  # What called it, such as a test runner, is no part of the loop.
            self.users = self.users[: self.users.index(self._cell) + 1]
        self.notebook = namespace if namespace is not None else self._cell.f_globals if self._cell else {}

    def find(self, wanted: Callable[[Any], bool]) -> Variable | None:
        """The best name of a wanted object."""
        return next((one.variable for one in self.named if wanted(one.value)), None)

    def name_of(self, value: Any) -> Variable | None:
        return None if value is None else self.find(lambda other: other is value)

    def visible_in(self, frame: FrameType) -> dict[str, Any]:
        outer = frame.f_back if frame.f_code.co_name.startswith("<") and frame.f_back in self.users else None
        shared = self.visible_in(outer) if outer and frame.f_code.co_name != "<module>" else frame.f_globals
        return {**shared, **frame_variables(frame)}

    def variable(self, name: str, frame: FrameType) -> Variable:
        """The one that a frame reads by this name."""
        code = frame.f_code
        if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) or frame.f_globals is not self.notebook:
            return Variable(name, function_of(frame))
        return Variable(name, CELL if name in self._bound else None)

    def value_of(self, node: ast.expr, variables: Mapping[str, Any]) -> Any:
        """Of a constant, a name, or a plain attribute or item of those; None for any other expression."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return variables.get(name)
            case ast.Attribute(value=owner, attr=name):
                return attributes_of(self.value_of(owner, variables)).get(name)
            case ast.Subscript(value=owner, slice=ast.Constant(value=str() | int() as key)):
                return dict(keyed(self.value_of(owner, variables))).get(
                    f'["{key}"]' if type(key) is str else f"[{key}]"
                )
        return None

    @cached_property
    def named(self) -> list[NamedValue]:
        """Best first: the notebook's variables, what those hold, and then the same for each function."""
        read = {name for frame in self.users for name in frame.f_code.co_names}
        read.update(name.id for name in (source.names_in(source.tree_of(self._cell)) if self._cell else ()))
        shared = [
            NamedValue(Variable(name, CELL if name in self._bound else None), value, name in read)
            for name, value in own_variables(self.notebook)
        ]
        shared.sort(key=lambda one: not one.is_read)
        found = [*shared, *_inside(shared)]
        for frame in reversed(self.users):
            if not frame.f_code.co_name.startswith("<"):
                made_in = frame.f_code.co_name
                own = [NamedValue(Variable(k, made_in), v, True) for k, v in own_variables(frame_variables(frame))]
                found += [*own, *_inside(own)]
        return found

    @cached_property
    def _bound(self) -> set[str]:
        return set(source.bound_in(source.tree_of(self._cell))) if self._cell else set()


def function_of(frame: FrameType) -> str:
    """The function that the frame's line stands in, or ``CELL``."""
    named = [part for part in frame.f_code.co_qualname.split(".") if not part.startswith("<")]
    return named[-1] if named else CELL


def _is_top(frame: FrameType, namespace: Mapping[str, Any] | None) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals is namespace


def _inside(holders: list[NamedValue]) -> Iterator[NamedValue]:
    for variable, value, is_read in holders:
        is_data = type(value) in (list, tuple, dict) and len(value) > _MOST_HELD
        parts = () if is_data else (*keyed(value), *attributed(value))
        for key, item in (part for part in parts if type(part[1]) not in _DATA):
            yield NamedValue(
                Variable(variable.path + key, variable.made_in), item, is_read and type(value) is not tuple
            )
