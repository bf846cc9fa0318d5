"""Takes a task, with the user's model in it, to a fresh process. Tensors go by a file, one at a time.

Modules are imported anew there, so their top-level code runs, and what the user has changed in them is lost. An open
file arrives as the null device. A generator, a lock, a socket, an object of ``multiprocessing``, an operator that the
notebook defined, and two tensors that view one memory as different types cannot be carried.
"""

import functools
import importlib.util
import io
import marshal
import os
import pickle
import sys
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from ..rules.catalog import COSTS
from ..rules.registry import Rule, is_built_in
from ..support import formatting, torch_internals
from ..support.guards import UserCodeError, user_code
from . import memory
from .errors import ChildProblem
from .imports import files_protected
from .replica import ModuleNames, is_plain_class
from .serving import Task, require_backward, still_alive

_CACHED = type(functools.cache(len))
_immortal: list[object] = []


@contextmanager
def carried(task: Task, names: ModuleNames) -> Iterator[Task]:
    """A small task that loads this one and does it, and holds for as long as the block lasts."""
    cargo = _Cargo(names)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, one: Any) -> Any:
            if isinstance(one, CodeType):  # cloudpickle drops the file's name, by which a leak's line is found.
                return marshal.loads, (marshal.dumps(one),)
            reduced = cargo.reduce(one)
            return super().reducer_override(one) if reduced is NotImplemented else reduced

    path = None
    try:
        with _refusing(), torch_internals.functions_off():
            descriptor, path = tempfile.mkstemp(prefix="rnnprof-")
            with open(descriptor, "wb") as file:
                module = SimpleNamespace(__name__="pickle", Pickler=Pickler)
                torch.save((task, cargo), file, module, pickle.HIGHEST_PROTOCOL)
        yield functools.partial(_run, path, _sources(), sys.argv.copy())
    finally:
        if path is not None:
            Path(path).unlink(missing_ok=True)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        with user_code():  # Pickling asks objects for their state, and unpickling imports their modules.
            yield
    except ChildProblem:
        raise
    except UserCodeError as error:
        raise ChildProblem(f"it cannot be carried to another process ({error})") from None


class _Cargo:
    """Sees each object on its way out. It is pickled last itself, as what has to be set up around those objects."""

    def __init__(self, names: ModuleNames) -> None:
        self._names = names
        self._modules: list[nn.Module] = []
        self._finalised: list[object] = []
        self._storages: set[int | None] = set()
        self._bytes = Counter[torch.device]()
        self._room = functools.cache(memory.room_on)

    def reduce(self, one: Any) -> Any:
        cls: Any = type(one)
        if one is self:
            return self._setting_up()
        if issubclass(cls, nn.Module):
            self._modules.append(one)
        if issubclass(cls, Tensor | np.ndarray):
            self._weigh(one)
        elif issubclass(cls, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return _load_script, (one.save_to_buffer(), issubclass(cls, nn.Module))
        elif issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO):
            return open, (os.devnull, "w+" if issubclass(cls, io.TextIOBase) else "w+b")
        elif cls is _CACHED and not _can_be_imported(one):
            return _cached, (one.__wrapped__, one.cache_parameters())
        elif cls is weakref.ref and one() is not None:
            return _weak, (one(),)
        elif issubclass(cls, ModuleType) and sys.modules.get(name := one.__name__) is one:
            return importlib.import_module, (name,)  # cloudpickle knows only the plain class.
        elif cls.__module__.startswith("multiprocessing."):  # It would connect to the user's own again.
            raise TypeError(f"it can reach a {cls.__name__}, which is shared with other processes")
        elif hasattr(cls, "__del__"):
            self._finalised.append(one)
        elif is_plain_class(cls) and cls.__getstate__ is not object.__getstate__:
            return _reduced_by_proxy(one)
        return NotImplemented

    def _weigh(self, one: Any) -> None:
        """Nothing has been copied yet, so a model that would not fit costs no memory or disk to refuse."""
        if isinstance(one, np.ndarray):
            device, size = torch.device("cpu"), one.nbytes
        elif (key := torch_internals.storage_of(one)) is None or key in self._storages or one.is_meta:
            return
        else:
            self._storages.add(key)
            device, size = one.device, one.untyped_storage().nbytes()
        self._bytes[device] += size
        if self._bytes[device] > self._room(device):
            room = formatting.size(max(0, round(self._room(device))))
            raise ChildProblem(f"a copy of it does not fit in the {room} that {device} has to spare")

    def _setting_up(self) -> Any:
        parts = [(module, path, part) for module in self._modules for path, part in _parts(module).items()]
        labels = [(module, path, label) for module, path, part in parts if (label := self._names.known(part))]
        classes = {base for _, _, part in parts for base in type(part).__mro__}
        rules = {
            key if isinstance(key, type) else torch_internals.operator_name(key): rule
            for key, rule in COSTS.rules.items()
            if not is_built_in(rule) and (key in classes or not isinstance(key, type))
        }
        return _set_up, (self._names, labels, rules, self._finalised.copy())


def _parts(module: nn.Module) -> dict[str, nn.Module]:
    """Itself, and what travels inside it unseen by the pickler."""
    return dict(module.named_modules()) if isinstance(module, torch.jit.ScriptModule) else {"": module}


def _can_be_imported(function: Any) -> bool:
    home = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    try:
        return home is not None and attrgetter(function.__qualname__)(home) is function
    except AttributeError:
        return False


def _reduced_by_proxy(one: Any) -> Any:
    """Its ``__getstate__`` is called on a shallow copy, since many edit the object's own ``__dict__``."""
    twin = object.__new__(type(one))
    _set_fields(twin, vars(one))
    try:
        with user_code():
            return twin.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except UserCodeError:
        # Parametrised layers and accelerate's autocast wrapper refuse, only to keep from being saved.
        return object.__new__, (type(one),), vars(one), None, None, _set_fields


def _sources() -> dict[str, str]:
    """The file of each top-level module, which ``sys.path`` may no longer lead to, or never did."""
    modules = {name: module for name, module in sys.modules.copy().items() if type(module) is ModuleType}
    files = {name: vars(module).get("__file__") for name, module in modules.items() if "." not in name}
    return {name: file for name, file in files.items() if isinstance(file, str)}


# The rest runs in the child.


def _run(path: str, sources: dict[str, str], arguments: list[str], *, progress: Callable[[float], None]) -> Any:
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, sources[name]) if name in sources else None

    sys.meta_path.append(SimpleNamespace(find_spec=find_spec))
    sys.argv[:] = arguments  # A module may read its settings from them as it is imported.
    with open(path, "rb") as file:
        with suppress(OSError):  # It is then gone even if the parent is killed. Windows refuses.
            os.unlink(path)
        require_backward()  # The first one imports much of torch, which no budget should pay for.
        with _refusing(), files_protected():
            task: Task = torch.load(file, weights_only=False)[0]
    still_alive(at_once=True)
    return task(progress=progress)


def _set_up(
    names: ModuleNames, labels: list[tuple[nn.Module, str, Any]], rules: dict[type | str, Rule], finalised: list[object]
) -> None:
    for module, path, label in labels:
        names.label(_parts(module)[path], label)
    for key, rule in rules.items():
        with suppress(AttributeError):  # An operator that was defined in the notebook does not exist here.
            COSTS.rules[key if isinstance(key, type) else attrgetter(key)(torch.ops)] = rule
    COSTS.derived.clear()
    _immortal.extend(finalised)  # A copy's __del__ could delete what the user's object still needs.


def _load_script(saved: bytes, is_module: bool) -> Any:
    loaded = torch.jit.load(io.BytesIO(saved))
    return loaded if is_module else loaded.forward


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _weak(target: object) -> "weakref.ref[object]":
    _immortal.append(target)
    return weakref.ref(target)


def _set_fields(one: object, fields: dict[str, Any]) -> None:
    vars(one).update(fields)
