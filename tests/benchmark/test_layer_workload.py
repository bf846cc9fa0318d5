import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from jupyter_rnnprof.benchmark import budget, packed_backward
from jupyter_rnnprof.benchmark.difference import difference
from jupyter_rnnprof.benchmark.layer_workload import LayerCopy
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.variant import LAYER_VARIANTS
from tests.benchmark.machine import call_of, layer_of

LENGTHS = [3, 9, 1, 6]
MODULES = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 5, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True).double(),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def states_of(state):
    return state if isinstance(state, tuple) else (state,)


@pytest.mark.parametrize(("name", "variant"), [*itertools.product(MODULES, LAYER_VARIANTS)])
def test_each_variant_computes_what_the_users_layer_does(name, variant):
    module = MODULES[name]()
    copy, axis = LayerCopy(layer_of(module, LENGTHS, backward=True)), 0 if module.batch_first else 1
    inputs = copy.inputs(Batch(tuple(LENGTHS), 11))
    outputs, state = copy.run(variant, inputs, torch.tensor(LENGTHS))
    assert outputs.shape[:2] == inputs.shape[:2]
    for row, length in enumerate([11] * 4 if variant == "dense" else LENGTHS):
        alone, final = module(inputs.select(axis, row)[:length])
        torch.testing.assert_close(outputs.select(axis, row)[:length], alone)
        torch.testing.assert_close(tuple(part[:, row] for part in states_of(state)), states_of(final))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_difference_is_that_from_each_row_run_alone_without_dropout(side, bidirectional):
    torch.manual_seed(0)
    module = nn.LSTM(3, 5, 2, dropout=0.5, bidirectional=bidirectional)
    values, state = torch.randn(9, 4, 3), tuple(torch.randn(2, 2 + 2 * bidirectional, 4, 5))
    call = call_of(LENGTHS, values=values, state=state, side=side)
    found = difference(LayerCopy(layer_of(module, call)), call)

    dense, dense_state = module.eval()(values, state)
    pairs = [[], [], []]
    for row, length in enumerate(LENGTHS):
        real = slice(length) if side == "right" else slice(9 - length, 9)
        alone, final = module(values[real, row], tuple(part[:, row] for part in state))
        padded = (dense[real, row], *(part[:, row] for part in dense_state))
        for pair, mine, theirs in zip(pairs, (alone, *final), padded, strict=True):
            pair.append(((mine - theirs).abs().max().item(), mine.abs().max().item()))
    outputs, *states = (max(gap for gap, _ in pair) / max(size for _, size in pair) for pair in pairs)
    assert found.outputs == pytest.approx(outputs, abs=1e-5)
    assert found.states == pytest.approx(max(states), abs=1e-5)
    assert (found.outputs == 0) == (side == "right" and not bidirectional)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_window_at_the_edge_of_the_padding_shows_the_same_difference(side):
    torch.manual_seed(0)
    call = call_of([200, 50, 120, 90], values=torch.randn(200, 4, 3).sign(), side=side)
    copy = LayerCopy(layer_of(nn.GRU(3, 8, bidirectional=True), call))
    assert difference(copy, call, 0.2).outputs == pytest.approx(difference(copy, call).outputs, rel=0.2)


def test_padding_of_nan_makes_the_difference_unknown():
    values = torch.ones(3, 2, 3)
    values[1:, 1] = torch.nan
    call = call_of([3, 1], values=values)
    found = difference(LayerCopy(layer_of(nn.GRU(3, 4), call)), call)
    assert (found.outputs, found.states) == (0.0, None)


def test_full_size_gradients_are_counted_from_the_graph():
    def sliced(module, backward=True):
        return LayerCopy(layer_of(module, LENGTHS, backward=backward)).sliced

    assert sliced(nn.GRU(3, 4, 3, bidirectional=True)) == {False: 6, True: 6}
    assert sliced(nn.LSTM(3, 4))[True] == 1
    assert sliced(nn.LSTM(3, 4), backward=False) == {False: 0, True: 0}
    only_recurrent_weights = nn.GRU(3, 4, bias=False)
    only_recurrent_weights.weight_ih_l0.requires_grad_(False)
    assert sliced(only_recurrent_weights) == {False: 0, True: 0}


def test_only_an_lstm_that_onednn_covers_loses_it():
    def loses(module):
        return LayerCopy(layer_of(module, LENGTHS)).loses_fused_kernel

    assert loses(nn.LSTM(3, 4)) == torch.backends.mkldnn.is_available()
    assert not any(map(loses, [nn.GRU(3, 4), nn.LSTM(3, 4).double(), nn.LSTM(3, 4, proj_size=2)]))


@pytest.mark.parametrize(("deadline", "finished"), [(30, False), (1000, True)])
def test_a_backward_is_stopped_at_the_deadline_and_the_rest_projected(monkeypatch, deadline, finished):
    packed = pack_padded_sequence(torch.ones(100, 2, 3), torch.tensor([100, 70]))
    loss = nn.GRU(3, 4, bidirectional=True)(packed)[0].data.sum()
    positions = []
    for node in packed_backward.position_slices(loss, 100):
        node.register_hook(lambda *_: positions.append(1))
    monkeypatch.setattr(budget, "perf_counter", lambda: float(len(positions)))
    assert packed_backward.backward_until(loss, 100, budget.BudgetTimer(1), deadline) == (200, finished)
    assert len(positions) == (200 if finished else 31)
