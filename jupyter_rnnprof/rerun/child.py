"""The child process that serves one profile's re-runs: which kind it is, and how long it is kept."""

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import psutil
import torch

from . import memory
from .conditions import Conditions
from .errors import CannotRerun, ChildLost, NeedsFreshProcess
from .process import ChildProcess
from .replica import ModuleNames
from .serving import Task

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

PATIENCE_SECONDS = 20.0  # Of silence, before a child is taken to have hung; more for a slow model.

# The one child that is waiting for more work. An idle child keeps old pages or a copy of the model in memory.
_idle: list[tuple["weakref.ref[Child]", ChildProcess]] = []
_blocks: set[object] = set()  # One for each ``one_child`` block that is open.


class ChildTask(Protocol[T_co]):
    """Something that pickles, such as a ``partial`` of a module's function. So must its result, without any tensor."""

    def __call__(self, *, progress: Callable[[float], None]) -> T_co: ...


def can_fork() -> bool:
    """System libraries do not survive a fork on macOS, nor does CUDA anywhere. Isolation reads ``/proc``."""
    linux = sys.platform == "linux" and hasattr(os, "fork") and os.path.exists("/proc/self/maps")
    return linux and not torch.cuda.is_initialized()


@contextmanager
def one_child() -> Iterator[None]:
    """One process serves the block. Afterwards it stays for a while only if the user cannot miss its memory."""
    block = object()
    try:
        _blocks.add(block)
        yield
    finally:
        _blocks.discard(block)
        if not _blocks and (process := _take_idle(lambda owner: owner is None or owner.is_costly())):
            process.end()


def end_idle_child(owner: "Child | None" = None) -> None:
    """Whoever's it is, or only if it is the ``owner``'s."""
    if process := _take_idle(lambda its_owner: owner is None or its_owner in (owner, None)):
        process.end()


def _take_idle(wanted: "Callable[[Child | None], bool]") -> ChildProcess | None:
    """Another thread, or a finaliser, may take it at any point."""
    for entry in _idle.copy():
        if wanted(entry[0]()):
            with suppress(ValueError):
                _idle.remove(entry)
                return entry[1]
    return None


class Child:
    """A process is started when one is needed, and holds nothing that a later one could not be given again.

    ``held`` gives the objects that tasks mention and that a forked child already has, such as samples and tensors.
    ``devices`` are those of the run, and ``slowest`` is the seconds of its slowest call.
    """

    def __init__(
        self, names: ModuleNames, held: Callable[[], Iterable[object]], devices: Iterable[torch.device], slowest: float
    ) -> None:
        self._names, self._held, self._slowest = names, held, slowest
        self._devices = tuple(device for device in devices if device.type not in ("cpu", "meta"))

    def run(self, task: ChildTask[T], progress: Callable[[float], None] | None = None, seconds: float = 0.0) -> T:
        """What the task returns there, or ``CannotRerun``. ``seconds`` is how long it may mean to be silent."""
        with one_child():
            process = self._waiting()
            if process.forked if process else can_fork() and not self._devices:
                try:
                    return self._ask(process or self._forked(), task, progress, seconds)  # type: ignore[no-any-return]
                except NeedsFreshProcess:
                    process = None
            return self._ask(process or ChildProcess(), task, progress, seconds)  # type: ignore[no-any-return]

    def is_costly(self) -> bool:
        """A forked child comes to hold every page that the parent rewrites or frees."""
        return bool(self._devices) or psutil.Process().memory_info().rss > memory.free_bytes() / 4

    def _waiting(self) -> ChildProcess | None:
        process = _take_idle(lambda owner: owner is self)
        if process is not None and not process.usable:
            process.end()
            return None
        return process

    def _forked(self) -> ChildProcess:
        held = self._held  # It is called in the child, where every address is as it was at the fork.
        return ChildProcess(lambda request: _InheritedUnpickler(request, {id(one): one for one in held()}).load())

    def _ask(self, process: ChildProcess, task: Task, progress: Callable[[float], None] | None, seconds: float) -> Any:
        free, reusable = memory.free_bytes(), False
        conditions = Conditions.now(self._devices, int(memory.HOST_SHARE * free))
        try:
            with ExitStack() as files:
                if process.forked:
                    request = self._inheriting(partial(conditions.run, task))
                else:
                    request = pickle.dumps(partial(conditions.run, self._carrying(task, files)))
                end_idle_child()
                patience = PATIENCE_SECONDS + 10 * self._slowest + seconds
                answer = process.ask(request, progress, patience, (1 - memory.HOST_SHARE) * free / 2)
            reusable = True
            return answer
        except (CannotRerun, NeedsFreshProcess) as error:
            reusable = not isinstance(error, ChildLost)
            raise
        finally:
            if reusable and process.usable:
                end_idle_child()
                _idle.append((weakref.ref(self), process))
            else:
                process.end()

    def _inheriting(self, task: Task) -> bytes:
        _InheritedPickler(request := io.BytesIO(), {id(one) for one in self._held()}).dump(task)
        return request.getvalue()

    def _carrying(self, task: Task, files: ExitStack) -> Task:
        from .carrying import carried  # A machine that can fork has no need of cloudpickle.

        return files.enter_context(carried(task, self._names))


class NoChild(Child):
    """For ``rerun=False``."""

    def run(self, task: ChildTask[T], progress: Callable[[float], None] | None = None, seconds: float = 0.0) -> T:
        raise CannotRerun("re-runs were turned off")


class _InheritedPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, addresses: set[int]) -> None:
        super().__init__(file)
        self._addresses = addresses

    def persistent_id(self, one: object) -> int | None:
        return id(one) if id(one) in self._addresses else None


class _InheritedUnpickler(pickle.Unpickler):
    def __init__(self, request: bytes, inherited: dict[int, object]) -> None:
        super().__init__(io.BytesIO(request))
        self._inherited = inherited

    def persistent_load(self, address: int) -> object:
        return self._inherited[address]
