"""Joins the calls of RNN cells into loops, times each loop, and has the first turns of a few of them traced.

That each turn is given the last one's state untouched is checked at every turn. That no turn's input depends on an
earlier output is checked only in the traced turns, so feedback that begins later is missed. So is an LSTM's cell state
that is only put in a list, which is no call of torch's.
"""

import weakref
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ...support import torch_internals
from ...support.nesting import tensors_in
from ..hooks.installation import Hooks
from ..hooks.state import Args
from ..ledger.cell_loops import CellLoops, LoopSize
from ..ledger.ledger import Ledger
from ..ledger.steps import StepLog
from ..ledger.timeline import PROFILER
from ..ledger.window import StepWindow
from ..naming.layers import LayerId
from .tracer import CELL_FUNCTIONS, TurnTracer

_LEAST_TURNS = 4
_TRACED_TURNS = 5


class _StateChain:
    """The calls of one cell, each of which was given the last one's state."""

    __slots__ = ("_hidden", "_memory", "_version", "turns")

    def __init__(self) -> None:
        self.turns = 0

    def add(self, output: Any) -> Tensor:
        """Gives the hidden state."""
        hidden: Tensor = output
        if type(output) is tuple:
            hidden, self._memory = output[0], weakref.ref(output[1])
        self._hidden, self._version = weakref.ref(hidden), torch_internals.version_of(hidden)
        self.turns += 1
        return hidden

    def goes_on(self, state: Any) -> bool:
        if not isinstance(state, Tensor):
            state, memory = state
            if (last := self._memory()) is not memory and not _is_view(memory, last):
                return False
        last = self._hidden()
        return (last is state or _is_view(state, last)) and torch_internals.version_of(state) == self._version


def _is_view(tensor: Tensor, whole: Tensor | None) -> bool:
    """A cell takes the batch axis off a lone row's state, and puts it back."""
    return whole is not None and torch_internals.base_of(tensor) is whole and tensor.shape == whole.shape


class _OpenLoop:
    """The cells whose calls take turns. The first of them sets the time, which leaves out the profiler's own."""

    def __init__(self, ledger: Ledger, step: StepLog | None, first: LayerId, rows: int) -> None:
        self.ledger, self.first, self.rows, self.grad = ledger, first, rows, torch.is_grad_enabled()
        self.chains: dict[LayerId, _StateChain] = {}
        # A loop ends with its step, unless each turn begins one, as the call of a layer in the notebook may.
        self.step, self.step_a_turn = step, False
        self.activities = ledger.timeline.activities
        self.began = self.ended = perf_counter() - self.activities[PROFILER]
        self.tracer: TurnTracer | None = None


class _BackwardSpan:
    """Autograd runs the nodes that a loop made one after another, the latest first."""

    def __init__(self) -> None:
        self.loops: CellLoops | None = None
        self.size = LoopSize(0, 0, False)
        self._latest: tuple[int, float] | None = None  # The last turn that backward reached, and when.

    def reached(self, turn: int, gradients: Any) -> None:
        loops, size, now = self.loops, self.size, perf_counter()
        if loops is None:
            return
        if self._latest is None:
            self._latest = turn, now
        if turn == 1:
            (last, began), self._latest = self._latest, None
            loops.seconds += (now - began) * last / max(1, last - 1)
            self.size = size._replace(trained=True)
            loops.sizes.update({size: -1})
            loops.sizes.update({self.size: 1})


class CellLoopFinder:
    def __init__(self, hooks: Hooks, window: StepWindow) -> None:
        self._state, self._stack, self._window = hooks.state, hooks.stack, window
        self._loop: _OpenLoop | None = None
        self._span = _BackwardSpan()
        self._begun: dict[tuple[LayerId, bool], int] = {}

    def cell_ran(self, layer: LayerId, operator: Any, inputs: Args, output: Any) -> None:
        """It runs at every turn, so a turn that goes on from the last does as little as it can."""
        loop, step = self._loop, self._window.steps.current
        chain = None if loop is None else loop.chains.get(layer)
        if (
            loop is None
            or chain is None
            or not chain.goes_on(inputs[1])
            or (step is not loop.step and chain.turns > 1 and not loop.step_a_turn)
        ):
            if (loop := self._loop_for(layer, operator, inputs)) is None:
                return
            chain = loop.chains[layer] = _StateChain()
        hidden = chain.add(output)
        if layer is loop.first:
            if step is not loop.step:
                loop.step, loop.step_a_turn = step, True
            loop.ended = perf_counter() - loop.activities[PROFILER]
            if loop.grad and (node := hidden.grad_fn) is not None:
                node.register_prehook(partial(self._span.reached, chain.turns))
        if (tracer := loop.tracer) is not None and tracer.turns < _TRACED_TURNS:
            tracer.see_cell(layer, operator, inputs, output)
            if tracer.turns == _TRACED_TURNS:
                self._stop_tracing()

    def close(self) -> None:
        """No later call can be a turn of the loop that is open."""
        self._stop_tracing()
        loop, self._loop = self._loop, None
        if loop is None:
            return
        log, cells, turns = loop.ledger.cell_loops, tuple(loop.chains), loop.chains[loop.first].turns
        if any(chain.turns != turns for chain in loop.chains.values()):
            log.refused.update(cells)
        loops = log.loops.setdefault((cells, loop.grad), CellLoops(cells, loop.grad))
        if loop.tracer is not None and turns >= _LEAST_TURNS:
            if (turn := loop.tracer.turn()) is None:
                log.refused.update(cells)
            else:
                loops.turns[loop.rows] = turn
        self._span.loops, self._span.size = loops, LoopSize(loop.rows, turns, False)
        loops.sizes[self._span.size] += 1
        loops.seconds += (loop.ended - loop.began) * turns / max(1, turns - 1)

    def _loop_for(self, layer: LayerId, operator: Any, inputs: Args) -> _OpenLoop | None:
        """For a call that does not go on from its cell's last one. A stacked cell joins a loop in its first turn."""
        ledger, last = self._window.ledger, self._loop
        if layer in ledger.cell_loops.refused or operator not in CELL_FUNCTIONS or self._window.is_warming_up:
            if isinstance(self._state.provenance, TurnTracer):
                self._state.provenance.accept(None)
            return None
        if last is not None and layer not in last.chains and last.chains[last.first].turns == 1:
            return last
        step = self._window.steps.current
        again = last is not None and layer in last.chains and (last.step is step or last.step_a_turn)
        x, states = inputs[0], list(tensors_in(inputs[1]))
        self.close()
        with torch_internals.unobserved():
            plain = all(
                type(one) in (Tensor, nn.Parameter) and torch_internals.is_readable(one) for one in (x, *states)
            )
            # A loop that starts again in one step, and not from zeros, is one whose state was changed on the way.
            changed = plain and again and any(not one.is_cpu or bool(one.count_nonzero()) for one in states)
        if not plain or changed or torch.is_autocast_enabled(x.device.type) or self._state.provenance is not None:
            ledger.cell_loops.refused.update((layer, *(last.chains if last and again else ())))
            return None
        loop = self._loop = _OpenLoop(ledger, step, layer, len(x))
        self._span = _BackwardSpan()
        number = self._begun[layer, loop.grad] = self._begun.get((layer, loop.grad), 0) + 1
        if number.bit_count() == 1:  # The 1st, 2nd, 4th and so on, as a batch may choose how to feed the cell.
            self._state.provenance = loop.tracer = TurnTracer(layer, self._is_in_cell, self._stop_tracing)
        return loop

    def _is_in_cell(self) -> bool:
        return self._stack.layer is not None and self._stack.layer.cell

    def _stop_tracing(self) -> None:
        if isinstance(self._state.provenance, TurnTracer):
            self._state.provenance = None
