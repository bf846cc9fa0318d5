"""Puts the hooks and modes in place, and takes every one of them away again."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ...support import torch_internals
from ...support.patches import patched
from ..naming.layers import LayerNames
from . import fastpath
from .compiled import compiled_code_runs_eagerly
from .counter import MacCounter
from .familiar import FamiliarLayers
from .module_hooks import ModuleHooks, stand_in_lifted
from .observer import Observer
from .state import CallStack, HookState
from .unseen import unseen_work_reported

_RUNNING: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


class Hooks:
    """One installation. It is made in the thread that it watches."""

    def __init__(self, names: LayerNames) -> None:
        self.state, self.stack, self.cleanup = HookState(), CallStack(), ExitStack()
        self.familiar = FamiliarLayers()
        self._names = names
        self._rested_from: int | None = None  # The number of the first autograd node that it can have made.
        self._straggler: RemovableHandle | None = None
        self._modes: tuple[Any, ...] = ()

    def install(self, observer: Observer) -> None:
        """Call ``uninstall`` afterwards even if this raises."""
        self.observer = observer
        self.counter = MacCounter(self.state, self.stack, self._names, observer)
        self._modes = (self.counter.mode.operators, self.counter.mode)
        cleanup = self.cleanup
        cleanup.enter_context(compiled_code_runs_eagerly(self))
        cleanup.enter_context(unseen_work_reported())
        cleanup.enter_context(patched(torch.inference_mode, "__exit__", _dropping_stale_keys))
        cleanup.callback(fastpath.restore)
        self._modules = ModuleHooks(self.state, self.stack, self.counter, observer, self.familiar)
        self._modules.install(cleanup)
        self.push_modes()
        _RUNNING.add(self)
        self.state.active = True

    def uninstall(self) -> None:
        """A call from inside one of the modes cannot remove that one, so call it again later."""
        self.state.active = False
        _RUNNING.discard(self)
        for mode in self._modes[::-1]:
            torch_internals.remove_mode(mode)
        self.cleanup.close()
        self.familiar.clear()
        if self._straggler is not None:
            self._straggler.remove()
            self._straggler = None

    def uninstall_soon(self) -> None:
        """After ``uninstall`` from inside a mode, which torch then puts back: again at the next call of a module."""

        def remove(module: Any, args: Any) -> None:
            if not torch.compiler.is_dynamo_compiling() and self.stack.is_ours():
                self.uninstall()

        self._straggler = register_module_forward_pre_hook(remove)

    def lift_modes(self) -> bool:
        """Take both modes off until ``push_modes``, unless others lie on top of them; and say whether it did."""
        operators, functions = self._modes
        on_top = torch_internals.function_modes()[-1:] == [functions]
        return (
            on_top and torch_internals.is_top_dispatch(operators) and all(map(torch_internals.remove_mode, self._modes))
        )

    def has_function_mode(self) -> bool:
        """Not while that mode is handling a call."""
        return self._modes[1] in torch_internals.function_modes()

    def push_modes(self) -> None:
        torch_internals.push_dispatch(self._modes[0])
        torch_internals.push_function(self._modes[1])

    def rest(self) -> None:
        """Watch nothing inside the outermost call that is beginning, if that is safe. ``wake`` follows at its end."""
        # A checkpoint around the call may hold watched work too, and all of it would be recomputed under the modes.
        if not torch_internals.saved_tensors_hooked() and self.lift_modes():
            self.state.resting, self._rested_from = True, torch_internals.next_node_number()

    def wake(self) -> None:
        if self._rested_from is not None:
            first, self._rested_from, self.state.resting = self._rested_from, None, False
            if self.state.active:
                self.push_modes()
                self.counter.backward.unwatched.add(first, self.stack.call_log)

    @property
    def is_probe(self) -> bool:
        return self.observer.is_probe

    def ran_eagerly(self) -> None:
        if self.state.active:
            with self.state.guard:
                self.observer.ran_eagerly()

    def counter_here(self) -> MacCounter | None:
        """None where a call's shapes are not those of work that this run does."""
        counting = self.state.active and self.stack.is_ours()
        return (
            self.counter if counting and not torch_internals.tracing() and not torch_internals.in_functorch() else None
        )

    def stepped_aside(self, operator: str | None) -> AbstractContextManager[object]:
        """A block that runs as if nothing were watching. ``operator`` is what to list its work as, if it does any."""
        state, ours = self.state, self.stack.is_ours()
        if state.active and operator is not None and not torch_internals.tracing():
            self.counter.unseen(operator if ours else f"{operator} in another thread")
        if not ours:
            return nullcontext()
        if state.provenance is not None:
            state.provenance.complete = False
        return self._taken_away()

    @contextmanager
    def _taken_away(self) -> Iterator[None]:
        with stand_in_lifted(), torch_internals.taken_away(self._modes, self._modules.handles):
            yield


def hooks_here() -> list[Hooks]:
    """Those that are counting in this thread."""
    return [hooks for hooks in _RUNNING if hooks.state.active and hooks.stack.is_ours()]


def _dropping_stale_keys(leave: Callable[..., None]) -> Callable[..., None]:
    """The last step may end inside ``inference_mode``. The ``with`` block then still holds this stand-in."""

    def stand_in(*args: Any) -> None:
        leave(*args)
        torch_internals.drop_stale_dispatch_keys()

    return stand_in


def _leave_child_alone() -> None:
    """A forked DataLoader worker inherits the hooks and modes, and nothing there would ever read its counts."""
    for hooks in list(_RUNNING):
        hooks.uninstall()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_child_alone)
