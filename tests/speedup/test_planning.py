"""What runs a call, what a profile counts for it, and what is kept from the compiled loop."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from jupyter_rnnprof.speedup import library, planning
from tests.speedup.batches import (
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


class Elements(TorchDispatchMode):
    """Counts the numbers that operators produce."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 3}), (nn.GRU, {})])
@pytest.mark.parametrize("trained", ["", "_l1", "weight_hh_l0_reverse", "data", "state"])
def test_a_profile_counts_what_it_does_for_stock_packed(kind, options, trained, monkeypatch):
    monkeypatch.setattr(planning, "_SMALLEST_IN_TORCH", 0)
    counts = []
    for layer in twins(kind, 6, 8, 2, bidirectional=True, **options):
        for name, param in layer.named_parameters():
            param.requires_grad_(trained in name)
        packed = ragged(requires_grad=trained == "data")
        hx = initial_states(layer, len(LENGTHS), requires_grad=trained == "state")
        with rp.profile() as run:
            sum(out.sum() for out in results(layer, packed, hx)).backward()
        counts.append((run.forward.macs, run.backward.macs))
    weights = sum(param.numel() for param in layer.parameters() if param.dim() == 2)
    assert counts[0] == counts[1]
    assert counts[1][0] == sum(LENGTHS) * weights


def test_torchs_flop_counter_sees_the_stock_products():
    totals = []
    for layer in twins(nn.GRU, 6, 8):
        with FlopCounterMode(display=False) as counter:
            results(layer, ragged())[0].sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_the_loop_in_torch_has_a_backward_that_is_linear_in_length(monkeypatch):
    monkeypatch.setattr(planning, "_SMALLEST_IN_TORCH", 0)
    counts = []
    for stretch in (1, 4):
        packed = ragged(lengths=[length * stretch for length in LENGTHS], dtype=torch.float64)
        loss = results(twins(nn.LSTM, 6, 8, dtype=torch.float64)[1], packed)[0].sum()
        with Elements() as elements:
            loss.backward()
        counts.append(elements.count)
    assert counts[1] <= 4.1 * counts[0]


@pytest.mark.parametrize(
    ("lengths", "dtype", "trains", "reason"),
    [
        ([2, 1], torch.float64, True, "float64"),
        (LENGTHS * 6, torch.float64, False, "float64"),
        (LENGTHS, torch.bfloat16, True, "bfloat16"),
    ],
)
def test_a_stock_call_says_why_and_is_bit_identical(lengths, dtype, trains, reason):
    (stock, fast), packed = twins(nn.LSTM, 6, 64, dtype=dtype), ragged(lengths=lengths, dtype=dtype)
    with torch.set_grad_enabled(trains):
        planned = plan_of(fast, packed)
        assert all(map(torch.equal, results(fast, packed), results(stock, packed)))
    assert planned.strategy == "stock"
    assert reason in planned.reason


def test_other_devices_keep_their_own_kernel():
    layer, packed = twins(nn.GRU, 6, 8)[1], ragged()
    assert "CPU" in plan_of(layer, packed._replace(data=packed.data.to("meta"))).reason


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("fault", ["width", "dtype", "state", "positions"])
def test_bad_arguments_raise_the_stock_error(kind, fault):
    stock, fast = twins(kind, 6, 8)
    packed = ragged(7 if fault == "width" else 6, dtype=torch.float64 if fault == "dtype" else torch.float32)
    packed = packed._replace(data=packed.data[:-2]) if fault == "positions" else packed
    hx = initial_states(kind(6, 9), len(LENGTHS)) if fault == "state" else None
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(packed, hx)
    with pytest.raises(expected.type) as actual:
        fast(packed, hx)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    "sizes",
    [[2, 3, 1], [3, 3, 0], [4, 3, -1], [3, 2, 2], [3, 2], [[3, 2, 1]], [3.0, 2.0, 1.0], [2**62] * 4 + [6]],
    ids=str,
)
def test_batch_sizes_that_packing_cannot_make_do_not_reach_the_compiled_loop(sizes):
    layer = twins(nn.GRU, 6, 8)[1]
    packed, hx = PackedSequence(torch.randn(6, 6), torch.tensor([3, 2, 1])), initial_states(layer, 3)
    assert plan_of(layer, packed, hx).strategy == "native"
    assert plan_of(layer, packed._replace(batch_sizes=torch.tensor(sizes)), hx).strategy == "stock"


def without_memory(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor[:-1],
        lambda tensor: tensor[None],
        torch.Tensor.double,
        torch.Tensor.to_sparse,
        torch._neg_view,
        lambda tensor: tensor.to("meta"),
        without_memory,
    ],
    ids=["short", "rank", "dtype", "sparse", "lazily negated", "device", "freed"],
)
def test_no_odd_weight_or_state_reaches_the_compiled_loop(spoil):
    layer, packed = twins(nn.LSTM, 6, 8, 2, bidirectional=True)[1], ragged()
    (h, c), weights = initial_states(layer, len(LENGTHS)), layer._flat_weights
    assert {plan_of(layer, packed, hx).strategy for hx in ((spoil(h), c), (h, spoil(c)))} == {"stock"}
    for index, weight in enumerate(weights):
        layer._flat_weights = [*weights[:index], spoil(weight), *weights[index + 1 :]]
        assert plan_of(layer, packed).strategy == "stock"


def test_a_weight_that_shrinks_before_backward_is_an_error():
    layer = twins(nn.GRU, 6, 8)[1]
    loss = results(layer, ragged())[0].sum()
    layer.weight_hh_l0.data = torch.zeros(3, 1)
    with pytest.raises(RuntimeError):
        loss.backward()


def test_backward_is_right_when_what_it_was_given_has_since_changed(monkeypatch):
    (stock, fast), packed = twins(nn.LSTM, 6, 9, bidirectional=True), ragged()
    expected = torch.autograd.grad(results(stock, packed)[0].sum(), list(stock.parameters()))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: torch.stack([saved, saved], -1), lambda two: two[..., 0]
    ):
        loss = results(fast, packed)[0].sum()
    packed.batch_sizes.fill_(1000)
    monkeypatch.setattr(library.LOADED, "instructions", "portable")
    assert_same(torch.autograd.grad(loss, list(fast.parameters())), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_profile_leaves_the_results_as_they_are(kind):
    layer = twins(kind, 6, 8)[1]
    with rp.profile():
        watched = results_and_gradients(layer, ragged())
    assert all(map(torch.equal, watched, results_and_gradients(layer, ragged())))
