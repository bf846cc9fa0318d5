"""Stand-ins for the few functions that have no hook, shared by all the profiles that are running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_INHERITED = object()


@dataclass
class _Patch:
    original: Any
    stand_in: Any
    users: int = 0


_PATCHES: dict[tuple[Any, str], _Patch] = {}


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """``owner.name`` is ``wrap(owner.name)`` until the last such block ends, in whatever order they end."""
    patch = _PATCHES.get((owner, name))
    if patch is None:
        patch = _PATCHES[owner, name] = _Patch(vars(owner).get(name, _INHERITED), wrap(getattr(owner, name)))
        setattr(owner, name, patch.stand_in)
    patch.users += 1
    try:
        yield
    finally:
        patch.users -= 1
        if not patch.users:
            del _PATCHES[owner, name]
            if vars(owner).get(name) is patch.stand_in:  # Else someone has put their own there since.
                if patch.original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, patch.original)


@contextmanager
def unpatched(owner: Any, name: str) -> Iterator[None]:
    """Do without the stand-in for a while, if there is one for an attribute of the owner's own."""
    patch = _PATCHES.get((owner, name))
    if patch is None or vars(owner).get(name) is not patch.stand_in:
        yield
        return
    try:
        setattr(owner, name, patch.original)
        yield
    finally:
        if patch.users and vars(owner).get(name) is patch.original:
            setattr(owner, name, patch.stand_in)
