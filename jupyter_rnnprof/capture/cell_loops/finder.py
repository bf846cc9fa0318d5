"""Joins the calls of RNN cells into loops, times each loop, and has the first turns of a few of them traced."""

import weakref
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ...support import torch_internals
from ..hooks.installation import Hooks
from ..hooks.state import Args
from ..ledger.cell_loops import CellLoops, LoopSize
from ..ledger.ledger import Ledger
from ..ledger.timeline import PROFILER
from ..ledger.window import StepWindow
from ..naming.layers import LayerId
from .tracer import CELL_FUNCTIONS, TurnTracer

_LEAST_TURNS = 4
_TRACED_TURNS = 8
_FIRST_TRACED = 4  # Loops. After those, each whose number is a power of two.

# A cell's outputs, each with its version.
_Outputs = list[tuple["weakref.ref[Tensor]", int]]


class _OpenLoop:
    """The cells whose calls take turns. The first of them sets the time."""

    def __init__(self, ledger: Ledger, first: LayerId, rows: int) -> None:
        self.ledger, self.first, self.rows, self.grad = ledger, first, rows, torch.is_grad_enabled()
        self.outputs: dict[LayerId, _Outputs] = {}
        self.turns: dict[LayerId, int] = {}
        self.step, self.step_a_turn = ledger.steps[-1], False
        self.began = self.ended = self.now()
        self.tracer: TurnTracer | None = None

    def now(self) -> float:
        return perf_counter() - self.ledger.timeline.activities[PROFILER]

    def is_in_its_step(self) -> bool:
        """Where each turn begins a step, as a layer's call in the notebook may, the steps tell nothing."""
        return self.step is self.ledger.steps[-1] or self.step_a_turn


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
        ledger = self._window.ledger
        if layer in ledger.cell_loops.refused or operator not in CELL_FUNCTIONS or self._window.is_warming_up:
            if isinstance(self._state.provenance, TurnTracer):
                self._state.provenance.accept(output)
            return
        states = (inputs[1],) if isinstance(inputs[1], Tensor) else inputs[1]
        outputs = (output,) if isinstance(output, Tensor) else output
        loop = self._loop
        if loop is None or not self._goes_on(loop, layer, states):
            loop = self._begin(layer, inputs[0], states)
        if loop is None:
            return
        turn = loop.turns[layer] = loop.turns.get(layer, 0) + 1
        loop.outputs[layer] = [(weakref.ref(one), torch_internals.version_of(one)) for one in outputs]
        if layer is loop.first:
            loop.step_a_turn |= turn == 2 and loop.step is not ledger.steps[-1]
            loop.step, loop.ended = ledger.steps[-1], loop.now()
            if (node := outputs[0].grad_fn) is not None:
                node.register_prehook(partial(self._span.reached, turn))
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
        log, cells, turns = loop.ledger.cell_loops, tuple(loop.turns), loop.turns[loop.first]
        if any(each != turns for each in loop.turns.values()):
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

    def _goes_on(self, loop: _OpenLoop, layer: LayerId, states: Any) -> bool:
        if (outputs := loop.outputs.get(layer)) is None:
            return loop.turns[loop.first] == 1 and loop.ledger is self._window.ledger
        if layer is loop.first and loop.turns[layer] > 1 and not loop.is_in_its_step():
            return False
        for (reference, version), state in zip(outputs, states, strict=True):
            output = reference()
            if output is not state and (output is not torch_internals.base_of(state) or output.shape != state.shape):
                return False
            if torch_internals.version_of(state) != version:
                return False
        return True

    def _begin(self, layer: LayerId, x: Tensor, states: Any) -> _OpenLoop | None:
        ledger, last = self._window.ledger, self._loop
        again = last is not None and last.ledger is ledger and layer in last.turns and last.is_in_its_step()
        self.close()
        with torch_internals.unobserved():
            plain = all(
                type(one) in (Tensor, nn.Parameter) and torch_internals.is_readable(one) for one in (x, *states)
            )
            # A loop that starts again in one step, and not from zeros, is one whose state was changed on the way.
            changed = plain and again and any(not one.is_cpu or bool(one.count_nonzero()) for one in states)
        if not plain or changed or torch.is_autocast_enabled(x.device.type) or self._state.provenance is not None:
            ledger.cell_loops.refused.update((layer, *(last.turns if last and again else ())))
            return None
        loop = self._loop = _OpenLoop(ledger, layer, len(x))
        self._span = _BackwardSpan()
        number = self._begun[layer, loop.grad] = self._begun.get((layer, loop.grad), 0) + 1
        if number <= _FIRST_TRACED or number.bit_count() == 1:
            self._state.provenance = loop.tracer = TurnTracer(layer, self._is_in_cell, self._stop_tracing)
        return loop

    def _is_in_cell(self) -> bool:
        return self._stack.layer is not None and self._stack.layer.cell

    def _stop_tracing(self) -> None:
        if isinstance(self._state.provenance, TurnTracer):
            self._state.provenance = None
