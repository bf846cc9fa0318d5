"""Tensors that are not one dense array are counted from their shapes, or listed, and their values are left alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, LENGTHS, LSTM_MACS, POSITIONS, ROWS, WIDTH, Dense, floats, ids, is_real, profiled

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 8
SQUARES = sum(length**2 for length in LENGTHS)


def nested(layout):
    return torch.nested.nested_tensor([torch.randn(length, SIZE) for length in LENGTHS], layout=layout)


def total(tensor):
    return sum(row.pow(2).sum() for row in tensor.unbind())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(SIZE, SIZE) for _ in range(3))

    def forward(self, x):
        heads = (part(x).reshape(ROWS, -1, 2, SIZE // 2).transpose(1, 2) for part in self.maps)
        return functional.scaled_dot_product_attention(
            *(h if x.layout == torch.jagged else h.contiguous() for h in heads)
        )


class Wrapper(torch.Tensor):
    """It has no memory of its own, like a quantised or a distributed tensor."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_attention_over_nested_rows_is_counted_forward_and_backward(layout):
    model, x = Attention(), nested(layout)
    expected = torch.autograd.grad(total(model(x)), list(model.parameters()))
    with rp.profile() as run:
        got = torch.autograd.grad(total(model(x)), list(model.parameters()))
    assert all(map(torch.equal, got, expected))
    linear, scores = 3 * POSITIONS * SIZE**2, 2 * SQUARES * SIZE
    assert (run.forward.macs, run.backward.macs, run.uncounted) == (linear + scores, linear + 2 * scores, {})


@pytest.mark.parametrize(
    ("layout", "product", "macs"),
    [
        (torch.jagged, lambda x: x @ torch.ones(SIZE, 3), POSITIONS * SIZE * 3),
        (torch.jagged, lambda x: torch.bmm(x, torch.ones(ROWS, SIZE, 3)), POSITIONS * SIZE * 3),
        (torch.jagged, lambda x: torch.ones(ROWS, 3, SIZE) @ x.transpose(1, 2), POSITIONS * SIZE * 3),
        (torch.jagged, lambda x: x.transpose(1, 2) @ x, POSITIONS * SIZE**2),
        (torch.strided, lambda x: torch.bmm(x, x.transpose(1, 2)), SQUARES * SIZE),
        (torch.strided, lambda x: x @ x.transpose(1, 2), SQUARES * SIZE),
    ],
)
def test_a_product_of_nested_rows_counts_each_at_its_own_length(layout, product, macs):
    x = nested(layout)
    run = profiled(product, x)
    assert (run.forward.macs, run.uncounted) == (macs, {})


@pytest.mark.usefixtures("own_rules")
def test_a_users_rule_may_read_a_jagged_tensor():
    rp.register_rule(Attention)(lambda layer, inputs, output: sum(len(row) ** 2 for row in inputs[0].unbind()))
    assert profiled(Attention(), nested(torch.jagged)).forward.macs == SQUARES


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_product_is_listed(layout):
    sparse = torch.eye(3).to_sparse(layout=layout)
    run = profiled(lambda x: (functional.linear(x, sparse), torch.mm(sparse, x)), torch.ones(3, 3))
    assert (run.forward.macs, run.uncounted) == (0, {"aten.linear": 1, "aten.mm": 1})


def test_a_subclass_is_counted_and_its_values_are_not_taken_for_lengths():
    layer, x = nn.Linear(FEATURES, 3), Wrapper(floats())
    with rp.profile() as run:
        output = layer(x)
    assert torch.equal(output.inner, layer(x).inner)
    assert (run.forward.macs, run.forward.useful_macs) == (ROWS * WIDTH * FEATURES * 3, None)


@pytest.mark.parametrize(
    "other",
    [
        lambda: Wrapper(is_real()),
        lambda: Wrapper(ids()),
        lambda: Wrapper(torch.tensor(LENGTHS)),
        lambda: nested(torch.jagged),
        lambda: nested(torch.strided),
        lambda: is_real().to_sparse(),
        lambda: is_real().to("meta"),
        lambda: is_real().to(torch.float8_e4m3fn),
        lambda: torch.randn(ROWS, WIDTH, dtype=torch.complex64).conj(),
        lambda: torch.randn(ROWS, WIDTH, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(ROWS, WIDTH).to_mkldnn(),
    ],
)
def test_a_mask_that_cannot_be_read_does_not_stop_the_counting(other):
    assert profiled(Dense(), floats(), mask=other()).forward.macs == ROWS * WIDTH * LSTM_MACS


def test_a_model_under_vmap_is_counted():
    layer = nn.Linear(FEATURES, 3)
    assert profiled(torch.vmap(layer), torch.stack([floats()] * 2)).forward.macs == 2 * ROWS * WIDTH * FEATURES * 3
