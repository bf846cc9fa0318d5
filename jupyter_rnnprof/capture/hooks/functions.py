"""Lists the user's ``autograd.Function`` if it turns out to run a kernel of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...support import torch_internals
from ...support.nesting import tensors_in
from .provenance import CallTracer, Provenance
from .state import Args, HookState, Kwargs


class FunctionChecker:
    """It keeps ``state.provenance`` that of the innermost function. ``report`` gets the names to list."""

    def __init__(self, state: HookState, report: Callable[[str], None]) -> None:
        self._state, self._report = state, report

    def begin(self, name: str, inputs: Any) -> Callable[[Any], None]:
        """A forward or backward begins. Call the result with its output, or with None if it fails."""
        state, outer, provenance = self._state, self._state.provenance, None
        with state.guard, torch_internals.functions_off():
            state.provenance = provenance = Provenance(inputs)
        return partial(self._end, name, provenance, outer)

    def trace(self, func: Any, args: Args, kwargs: Kwargs, output: Any) -> None:
        state = self._state
        with state.guard, torch_internals.functions_off():
            if state.provenance is not None:
                state.provenance.see(func, args, kwargs, output)

    def _end(self, name: str, provenance: Provenance | None, outer: CallTracer | None, output: Any) -> None:
        state = self._state
        state.provenance = outer
        with state.guard, torch_internals.unobserved():
            if outer is not None:
                outer.accept(output)
            if state.active and provenance is not None and provenance.shows_kernel(tensors_in(output)):
                self._report(name)
