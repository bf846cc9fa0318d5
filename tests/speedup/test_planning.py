"""Which strategy a call gets, and what its plan says that it costs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from jupyter_rnnprof.speedup import planning
from jupyter_rnnprof.speedup.layout import PackedLayout
from jupyter_rnnprof.speedup.rectangles import cover
from tests.speedup.batches import LENGTHS, assert_same, initial_states, plan_of, ragged, results, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Products(TorchDispatchMode):
    """Counts the multiply-accumulates of the primitives that run, from their operands' shapes."""

    macs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            self.macs += args[-2].numel() * args[-1].shape[1]
        elif name == "_linear_pointwise":
            self.macs += args[0].numel() * result.shape[1]
        elif name.startswith("mkldnn_rnn_layer"):
            products = args[0].shape[0] * args[0].shape[1] * (args[1].numel() + args[2].numel())
            self.macs += products * (2 if name.endswith("backward") else 1)
        return result


@pytest.mark.parametrize(
    ("kind", "hidden", "options"),
    [
        (nn.LSTM, 8, {}),
        (nn.LSTM, 8, {"proj_size": 3}),
        (nn.LSTM, 8, {"dtype": torch.float64}),
        (nn.GRU, 320, {}),
        (nn.RNN, 8, {}),
    ],
)
@pytest.mark.parametrize("trained", ["", "_l1", "weight_hh_l0_reverse", "bias", "data", "state"])
def test_a_plan_counts_the_products_that_run(kind, hidden, options, trained):
    _, layer = twins(kind, 6, hidden, 2, bidirectional=True, **options)
    for name, param in layer.named_parameters():
        param.requires_grad_(trained in name)
    packed = ragged(dtype=layer.weight_ih_l0.dtype, requires_grad=trained == "data")
    hx = initial_states(layer, len(LENGTHS), requires_grad=trained == "state")
    with Products() as forward:
        loss = sum(out.sum() for out in results(layer, packed, hx))
    with Products() as backward:
        if loss.requires_grad:
            loss.backward()
    planned = plan_of(layer, packed, hx)
    assert (planned.forward_macs, planned.backward_macs) == (forward.macs, backward.macs)


def test_stepping_costs_what_packing_costs():
    planned = plan_of(twins(nn.GRU, 6, 8)[1], ragged())
    forward = sum(LENGTHS) * 3 * 8 * (6 + 8)
    assert planned == planning.Plan("stepped", "", forward, 2 * forward - len(LENGTHS) * 3 * 8 * 8)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("longest", [2, 9, 14, 40])
def test_a_reentrant_checkpoint_gets_the_same_strategy_twice(kind, longest):
    layer, packed, seen = twins(kind, 6, 8)[1], ragged(lengths=[longest, 1]), []

    def run(data):
        seen.append(plan_of(layer, packed._replace(data=data * 2)).strategy)
        return data * 2

    checkpoint(run, packed.data, use_reentrant=True).sum().backward()
    assert seen == [plan_of(layer, packed).strategy] * 2


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_inference_leaves_the_stock_kernel_only_for_longer_sequences(no_gradients):
    layer, short, long = twins(nn.LSTM, 6, 8)[1], ragged(), ragged(lengths=[200, 9])
    with no_gradients():
        assert plan_of(layer, short).strategy == "stock"
        assert (plan_of(layer, long).strategy, plan_of(layer, long).backward_macs) == ("fused", 0)


@pytest.mark.parametrize(
    ("lengths", "dtype", "reason"),
    [([2, 1], torch.float32, "this size"), ([40, 40], torch.float32, "equal"), (LENGTHS, torch.bfloat16, "bfloat16")],
)
def test_a_stock_call_says_why_and_is_bit_identical(lengths, dtype, reason):
    (stock, fast), packed = twins(nn.LSTM, 6, 8, dtype=dtype), ragged(lengths=lengths, dtype=dtype)
    planned = plan_of(fast, packed)
    assert (planned.strategy, planned.forward_macs, planned.backward_macs) == ("stock", None, None)
    assert reason in planned.reason
    assert all(map(torch.equal, results(fast, packed), results(stock, packed)))


def test_other_devices_keep_their_own_kernel():
    layer, packed = twins(nn.GRU, 6, 8)[1], ragged()
    assert "CPU" in plan_of(layer, packed._replace(data=packed.data.to("meta"))).reason


def test_switching_onednn_off_is_respected(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    (stock, fast), packed = twins(nn.LSTM, 6, 8), ragged()
    assert plan_of(fast, packed).strategy == "stepped"
    assert_same(results(fast, packed), results(stock, packed))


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


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=70))
def test_rectangles_follow_each_other_and_hold_every_position(lengths):
    sizes = [sum(length > step for length in lengths) for step in range(max(lengths))]
    step, rows = 0, len(lengths)
    for rectangle in cover(PackedLayout(torch.tensor(sizes)), 256):
        assert rectangle.first == step
        assert sizes[step] <= rectangle.rows <= rows
        step, rows = step + rectangle.steps, rectangle.rows
    assert step >= len(sizes)
