"""The compiled loop against the stock kernel, in every instruction set that this CPU has."""

import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from jupyter_rnnprof.speedup import library
from tests.speedup.batches import (
    INSTRUCTION_SETS,
    LAYERS,
    LENGTHS,
    assert_same,
    initial_states,
    on_threads,
    plan_of,
    ragged,
    results,
    results_and_gradients,
    twins,
)

each_cell = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(params=INSTRUCTION_SETS, autouse=True, scope="module")
def instructions(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library.LOADED, "instructions", request.param)
        yield


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    # Not relu, whose gradient jumps where rounding moves a sum across zero.
    kind=st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    widths=st.tuples(st.integers(1, 70), st.integers(2, 140)),
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=26),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    threads=st.integers(1, 4),
)
def test_any_shape_gives_the_stock_results_and_gradients(kind, widths, lengths, flags, threads):
    bias, bidirectional, has_state = flags
    stock, fast = twins(kind, *widths, bias=bias, bidirectional=bidirectional)
    packed, hx = ragged(widths[0], lengths), initial_states(stock, len(lengths)) if has_state else None
    assert plan_of(fast, packed, hx).strategy == "native"
    expected = results_and_gradients(stock, packed, hx)
    with on_threads(threads):
        assert_same(results_and_gradients(fast, packed, hx), expected)
        with torch.inference_mode():
            outputs = results(fast, packed, hx)
    assert_same(outputs, expected[: len(outputs)])


@each_cell
@pytest.mark.parametrize(
    ("inputs", "hidden", "lengths"),
    [(300, 270, [9, 4, 7] * 5), (261, 259, [2, 1]), (270, 75, [1] * 19), (5, 19, [3, 2] * 160), (17, 33, [450, 200])],
    ids=["wide", "wide and short", "one step", "more rows than a chunk", "many chunks"],
)
def test_sizes_beyond_each_block_match(name, inputs, hidden, lengths):
    kind, fixed = LAYERS[name]
    stock, fast = twins(kind, inputs, hidden, bidirectional=True, **fixed)
    packed, hx = ragged(inputs, lengths), initial_states(stock, len(lengths))
    assert_same(results_and_gradients(fast, packed, hx), results_and_gradients(stock, packed, hx))


def across_every_scale():
    magnitudes = torch.cat([torch.logspace(-30, 3, 4000), torch.linspace(0, 20, 4000)])
    return torch.cat([magnitudes, -magnitudes, torch.tensor([torch.inf, -torch.inf, torch.nan])])


def one_unit(kind, weights, biases):
    layer = twins(kind, 1, 1)[1].requires_grad_(False)
    for param, values in zip(layer.parameters(), (weights, 0.0, biases, 0.0), strict=True):
        param.view(-1).copy_(torch.tensor(values))
    return layer


def test_tanh_is_right_to_a_few_units_in_the_last_place():
    x = across_every_scale()
    found = one_unit(nn.RNN, 1.0, 0.0)(pack_sequence(list(x.view(-1, 1, 1))))[0].data
    torch.testing.assert_close(found.double().flatten(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)


def test_sigmoid_is_right_to_a_few_units_in_the_last_place():
    """With a candidate of 1 and no earlier state, the cell state is the input gate."""
    x = across_every_scale()[:-3]
    layer = one_unit(nn.LSTM, [1.0, 0, 0, 0], [0, 0, 50.0, 0])
    found = layer(pack_sequence(list(x.view(-1, 1, 1))))[1][1]
    torch.testing.assert_close(found.double().flatten(), x.double().sigmoid(), rtol=4e-7, atol=2e-38)


@each_cell
def test_tiny_activations_keep_their_relative_accuracy(name):
    kind, fixed = LAYERS[name]
    stock, fast = twins(kind, 6, 8, bias=False, **fixed)
    packed = ragged()
    packed = packed._replace(data=packed.data * 1e-6)
    assert_same(results_and_gradients(fast, packed), results_and_gradients(stock, packed))


@each_cell
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, -1e35, 1e9])
@pytest.mark.filterwarnings("error")
def test_extreme_values_have_the_stock_effect(name, value):
    kind, fixed = LAYERS[name]
    for place in ("data", "weight_hh_l0", "bias_ih_l0"):
        stock, fast = twins(kind, 6, 9, bidirectional=True, **fixed)
        packed, hx = ragged(lengths=[5, 9, 2]), initial_states(stock, 3)
        for layer in (stock, fast):
            (packed.data if place == "data" else getattr(layer, place)).detach().view(-1)[-3] = value
        count = len(results(stock, packed, hx))
        ours, theirs = (results_and_gradients(layer, packed, hx) for layer in (fast, stock))
        assert_same(ours[:count], theirs[:count])
        # A huge finite value multiplies the gradients' rounding too, so only their finiteness can be compared.
        for our, their in zip(ours, theirs, strict=True):
            assert torch.equal(our.isfinite(), their.isfinite())


def test_a_row_that_is_nan_leaves_the_others_alone():
    (_, fast), packed = twins(nn.LSTM, 6, 9, bidirectional=True), ragged()
    clean = results(fast, packed)[1]
    packed.data.detach()[len(LENGTHS) - 1] = torch.nan
    spoilt, is_other = results(fast, packed)[1], torch.tensor(LENGTHS) > 1
    assert spoilt[:, ~is_other].isnan().all()
    assert torch.equal(spoilt[:, is_other], clean[:, is_other])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are flushed only on x86")
@pytest.mark.parametrize("flushes", [False, True])
def test_the_callers_treatment_of_denormals_is_restored(flushes):
    layer, smallest = twins(nn.GRU, 6, 8)[1], torch.tensor(torch.finfo().tiny)
    torch.set_flush_denormal(flushes)
    try:
        results_and_gradients(layer, ragged())
        halved = smallest / 2
    finally:
        torch.set_flush_denormal(False)
    assert bool(halved == 0) == flushes
