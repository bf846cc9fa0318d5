"""The compiled loop and the loop in torch, against the stock kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from jupyter_rnnprof.speedup import kernel, library, planning
from tests.speedup.batches import (
    LAYERS,
    LENGTHS,
    assert_same,
    initial_states,
    plan_of,
    ragged,
    results,
    results_and_gradients,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {**LAYERS, "projected": (nn.LSTM, {"proj_size": 5})}
CASES = [*((name, "native") for name in LAYERS), *((name, "torch") for name in KINDS)]


def force(patch, strategy):
    if strategy == "torch":
        patch.setattr(library, "LOADED", "it has not been compiled")
        patch.setattr(planning, "_SMALLEST_IN_TORCH", 0)


@pytest.fixture(params=CASES, ids="-".join)
def make(request, monkeypatch):
    """Makes a stock layer and its twin, for each cell under each strategy."""
    name, strategy = request.param
    force(monkeypatch, strategy)
    kind, fixed = KINDS[name]

    def make_twins(**options):
        stock, fast = twins(kind, 6, 8, **fixed, **options)
        assert plan_of(fast, ragged()).strategy == strategy
        return stock, fast

    return make_twins


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    case=st.sampled_from(CASES),
    lengths=st.lists(st.integers(1, 24), min_size=1, max_size=20),
    layers=st.integers(1, 3),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_results_and_gradients_are_the_stock_ones(case, lengths, layers, flags):
    (kind, fixed), (bias, bidirectional, has_state) = KINDS[case[0]], flags
    stock, fast = twins(kind, 6, 8, layers, bias=bias, bidirectional=bidirectional, **fixed)
    packed, hx = ragged(lengths=lengths), initial_states(stock, len(lengths)) if has_state else None
    with pytest.MonkeyPatch.context() as patch:
        force(patch, case[1])
        assert_same(results_and_gradients(fast, packed, hx), results_and_gradients(stock, packed, hx))
        with torch.inference_mode():
            assert_same(results(fast, packed, hx), results(stock, packed, hx))


@pytest.mark.parametrize(("kind", "width", "hidden"), [(nn.GRU, 1, 700), (nn.LSTM, 1, 1), (nn.RNN, 2100, 1)])
def test_a_single_channel_is_handled_at_any_size(kind, width, hidden):
    stock, fast = twins(kind, width, hidden)
    packed = ragged(width, [33] * 31 + [1])
    packed = packed._replace(data=packed.data / width**0.5)
    assert plan_of(fast, packed).strategy == "native"
    assert_same(results_and_gradients(fast, packed), results_and_gradients(stock, packed))


def test_no_uninitialised_memory_is_read(make):
    stock, fast = make(num_layers=2, bidirectional=True)
    torch.use_deterministic_algorithms(True)  # fills each new empty tensor with NaN
    try:
        assert_same(results_and_gradients(fast, ragged()), results_and_gradients(stock, ragged()))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", KINDS)
def test_gradcheck_passes_to_the_second_order(name, monkeypatch):
    force(monkeypatch, "torch")
    kind, fixed = KINDS[name]
    _, fast = twins(kind, 3, 6, 2, bidirectional=True, dtype=torch.float64, **fixed)
    packed, hx = ragged(3, [4, 1, 3], torch.float64), initial_states(fast, 3)
    states = hx if kind is nn.LSTM else (hx,)

    def run(data, *rest):
        given_hx = rest[:2] if kind is nn.LSTM else rest[0]
        return kernel.packed_rnn(fast.mode, data, packed.batch_sizes, given_hx, rest[len(states) :], True, 2, 0, 1, 1)

    inputs = (packed.data, *states, *fast.parameters())
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("dropout", [0.4, 1.0])
def test_dropout_draws_the_same_random_numbers(make, dropout):
    seen = []
    for layer in make(num_layers=3, dropout=dropout, bidirectional=True):
        torch.manual_seed(5)
        seen.append([*results_and_gradients(layer, ragged()), torch.rand(4)])
    assert_same(seen[1], seen[0])


def test_a_gradient_penalty_matches_when_a_layer_feeds_itself(make):
    seen = []
    for layer in make():
        packed = ragged()
        again = packed._replace(data=nn.functional.pad(layer(packed)[0].data, (0, 1))[:, :6])
        grads = torch.autograd.grad(layer(again)[0].data.square().sum(), list(layer.parameters()), create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        seen.append([*grads, *torch.autograd.grad(penalty, [packed.data, *layer.parameters()])])
    assert_same(seen[1], seen[0])


def test_backward_can_run_twice_and_leaves_its_arguments_alone(make):
    seen = []
    for layer in make(bidirectional=True):
        packed = ragged()
        outputs = results(layer, packed)
        grads = [torch.full_like(out, 0.5) for out in outputs]
        torch.autograd.backward(outputs, [grad.cos() for grad in grads], retain_graph=True)
        torch.autograd.backward(outputs, grads)
        seen.append([*grads, packed.data.grad, *(param.grad for param in layer.parameters())])
    assert_same(seen[1], seen[0])


def test_outputs_can_be_edited_in_place(make):
    seen = []
    for layer in make():
        sum(out.mul_(3).relu_().sum() for out in results(layer, ragged())).backward()
        seen.append([param.grad for param in layer.parameters()])
    assert_same(seen[1], seen[0])


def test_the_input_of_a_frozen_layer_can_be_overwritten_before_backward(make):
    seen = []
    for layer in make():
        packed = ragged()
        data = packed.data * 2
        out = layer.requires_grad_(False)(packed._replace(data=data))[0].data
        seen.append(torch.autograd.grad(data.add_(out[:, :1]).square().sum(), packed.data))
    assert_same(seen[1], seen[0])


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(-1, None)], ids=["output", "h_n", "last state"])
def test_outputs_can_go_unused(make, used):
    stock, fast = make(num_layers=2, bidirectional=True)
    assert_same(results_and_gradients(fast, ragged(), used=used), results_and_gradients(stock, ragged(), used=used))


@pytest.mark.parametrize("frozen", ["weight", "bias", "_ih", "_hh", "_l0", "_l1", "reverse"])
def test_any_weights_can_be_frozen(make, frozen):
    seen = []
    for layer in make(num_layers=2, bidirectional=True):
        for name, param in layer.named_parameters():
            param.requires_grad_(frozen not in name)
        seen.append(results_and_gradients(layer, ragged(requires_grad=False)))
    assert_same(seen[1], seen[0])


def test_strided_arguments_are_read_correctly(make):
    stock, fast = make(bidirectional=True)
    packed, hx = ragged(), initial_states(stock, 1)
    packed = PackedSequence(packed.data.t().contiguous().t(), packed.batch_sizes)
    hx = torch.utils._pytree.tree_map(lambda state: state.expand(-1, len(LENGTHS), -1), hx)
    fast.weight_hh_l0.data = fast.weight_hh_l0.data.t().contiguous().t()
    assert_same(results_and_gradients(fast, packed, hx), results_and_gradients(stock, packed, hx))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(make, reentrant):
    seen = []
    for layer in make(num_layers=2, dropout=0.3):
        packed = ragged()
        torch.manual_seed(2)

        def run(data, layer=layer, packed=packed):
            return layer(packed._replace(data=data))[0].data

        checkpoint(run, packed.data, use_reentrant=reentrant).square().sum().backward()
        seen.append([packed.data.grad, *(param.grad for param in layer.parameters())])
    assert_same(seen[1], seen[0])


def test_a_function_mode_can_claim_the_whole_call():
    class Claim(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, len(args)))
            return func(*args, **(kwargs or {}))

    seen, (stock, fast), packed = [], twins(nn.GRU, 6, 8), ragged()
    with Claim():
        outputs = results(fast, packed)
    assert seen.count((kernel.packed_rnn, 10)) == 1
    assert not any(func in (torch.gru, torch.lerp) for func, _ in seen)
    assert_same(outputs, results(stock, packed))
