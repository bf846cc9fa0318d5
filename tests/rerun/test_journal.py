"""State that a model's forward moves is as the run left it, after the waste has been worked out."""

import io
import itertools
import queue

import pytest

from tests.profiling import HEAD_MACS, LSTM_MACS, POSITIONS, Tagger, ids, profiled


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def add(self):
        self.calls += 1


# How to make the state, how forward moves it, and how many moves it shows.
STATES = {
    "iterator": (lambda: iter(range(100)), next, next),
    "count": (itertools.count, next, next),
    "generator": (lambda: (number for number in range(100)), next, next),
    "queue": (queue.Queue, lambda state: state.put(0), lambda state: state.qsize()),
    "stream": (io.StringIO, lambda state: state.write("x"), lambda state: state.tell()),
    "slots": (Slotted, Slotted.add, lambda state: state.calls),
}


@pytest.mark.parametrize("name", STATES)
def test_state_moves_once_and_the_waste_is_still_known(name):
    make, move, moves = STATES[name]
    state = make()

    class Moving(Tagger):
        def forward(self, tokens):
            move(state)
            return super().forward(tokens)

    run = profiled(Moving(), ids())
    run._session.calibrate(budget=0.05)
    assert run.forward.useful_macs == POSITIONS * (LSTM_MACS + HEAD_MACS)
    assert moves(state) == 1
