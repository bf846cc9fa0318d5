"""Each family of operators, against closed forms."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.rules.catalog import COSTS
from tests.profiling import profiled

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def r(*shape):
    return torch.randn(shape)


PRODUCTS = {
    "mm": (lambda: torch.mm(r(2, 3), mat2=r(3, 5)), 30),
    "bmm": (lambda: r(7, 2, 3).bmm(r(7, 3, 5)), 210),
    "broadcast": (lambda: torch.matmul(input=r(4, 1, 2, 3), other=r(7, 3, 5)), 840),
    "reflected": (lambda: r(3, 5).__rmatmul__(r(2, 3)), 30),
    "vector": (lambda: r(3) @ r(7, 3, 5), 105),
    "dot": (lambda: torch.dot(r(3), r(3)) + torch.vdot(r(4), r(4)) + torch.inner(r(5), r(5)), 12),
    "addmm": (lambda: r(2, 5).addmm_(r(2, 3), r(3, 5), alpha=2), 30),
    "addmv": (lambda: torch.addmv(r(2), r(2, 3), r(3)), 6),
    "addbmm": (lambda: torch.addbmm(r(2, 5), r(7, 2, 3), r(7, 3, 5)), 210),
    "baddbmm": (lambda: torch.baddbmm(r(2, 5), r(7, 2, 3), r(7, 3, 5)), 210),
    "addr": (lambda: torch.addr(r(2, 5), r(2), r(5)), 10),
    "out": (lambda: torch.mm(r(2, 3), r(3, 5), out=r(2, 5)), 30),
    "einsum": (lambda: torch.einsum("bij,bjk->bik", r(7, 2, 3), r(7, 3, 5)), 210),
    "tensordot": (lambda: torch.tensordot(r(2, 3, 4), r(3, 4, 5)), 120),
    "multi_dot": (lambda: torch.linalg.multi_dot([r(1, 3), r(3, 5), r(5, 7)]), 50),
    "power": (lambda: torch.matrix_power(r(3, 3), 2), 27),
    "bilinear": (lambda: functional.bilinear(r(2, 3), r(2, 5), r(7, 3, 5)), 2 * 7 * (15 + 5)),
    "int": (lambda: torch._int_mm(r(2, 3).to(torch.int8), r(3, 5).to(torch.int8)), 30),
    "operator": (lambda: aten.mm.default(r(2, 3), r(3, 5)), 30),
    "empty": (lambda: functional.linear(r(2, 0), r(5, 0)), 0),
    "conv1d": (lambda: functional.conv1d(r(2, 4, 9), r(6, 2, 3), dilation=2, groups=2), 2 * 6 * 5 * 2 * 3),
    "same": (lambda: functional.conv1d(r(4, 9), r(6, 4, 3), padding="same"), 6 * 9 * 4 * 3),
    "conv2d": (lambda: functional.conv2d(r(2, 3, 8, 6), r(5, 3, 2, 3), stride=2), 2 * 5 * 4 * 2 * 18),
    "conv3d": (lambda: functional.conv3d(r(1, 2, 3, 4, 5), r(7, 2, 3, 3, 3)), 7 * 2 * 3 * 54),
    "transposed": (lambda: functional.conv_transpose1d(r(2, 4, 9), r(4, 3, 5), stride=2, groups=2), 2 * 4 * 9 * 15),
    "transposed3d": (lambda: functional.conv_transpose3d(r(1, 2, 2, 2, 2), r(2, 3, 2, 2, 2)), 16 * 24),
    "tbc": (lambda: torch.conv_tbc(r(9, 2, 4), r(3, 4, 6), r(6)), 7 * 2 * 6 * 12),
    "attention": (lambda: functional.scaled_dot_product_attention(r(2, 3, 5, 4), r(2, 3, 7, 4), r(2, 3, 7, 6)), 2100),
    "grouped queries": (
        lambda: functional.scaled_dot_product_attention(r(2, 4, 5, 8), r(2, 2, 7, 8), r(2, 2, 7, 8), enable_gqa=True),
        2 * 4 * 35 * 16,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products_and_convolutions(name, mode):
    call, macs = PRODUCTS[name]
    with mode():
        run = profiled(call)
    assert (run.forward.macs, run.uncounted) == (macs, {})


@pytest.mark.parametrize("name", ["broadcast", "bilinear", "conv1d", "transposed", "attention", "einsum"])
def test_torchscript_gives_the_same_count(name):
    call, macs = PRODUCTS[name]
    assert profiled(torch.jit.trace(call, (), check_trace=False)).forward.macs == macs


def test_a_scripted_function_that_packs_and_unpacks():
    @torch.jit.script
    def encode(x: torch.Tensor, lengths: torch.Tensor, weights: list[torch.Tensor]):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        state = x.new_zeros(1, x.size(1), 7)
        return torch.gru(packed.data, packed.batch_sizes, state, weights, True, 1, 0.0, False, False)[0]

    run = profiled(encode, r(6, 3, 5), torch.tensor([2, 6, 3]), list(nn.GRU(5, 7).parameters()))
    assert run.forward.macs == run.forward.useful_macs == 11 * 3 * 7 * 12


def test_quantised_convolutions_and_cells():
    cell = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRUCell(3, 5)), {nn.GRUCell})
    assert profiled(cell, r(2, 3)).forward.macs == 2 * 15 * 8
    x = torch.quantize_per_tensor(r(2, 4, 9), 0.1, 0, torch.quint8)
    assert profiled(torch.ao.nn.quantized.Conv1d(4, 6, 3, groups=2), x).forward.macs == 2 * 6 * 7 * 2 * 3


@pytest.mark.parametrize("packed", [False, True])
def test_the_fused_recurrent_kernels_of_other_devices(packed):
    weights, state = list(nn.LSTM(3, 5, 2, bidirectional=True).parameters()), r(4, 2, 5)
    x, sizes, positions = (r(9, 3), [2, 2, 2, 1, 1, 1], 9) if packed else (r(2, 6, 3), [], 12)
    expected = positions * 2 * 4 * 5 * (3 + 5 + 10 + 5)
    calls = {
        aten._cudnn_rnn: (x, weights, 4, None, state, state, 2, 5, 0, 2, True, 0.0, True, True, sizes, None),
        aten.miopen_rnn: (x, weights, 4, state, state, 2, 5, 2, True, 0.0, True, True, sizes, None),
    }
    if not packed:
        calls[aten._lstm_mps] = (x, [state, state], weights, True, 2, 0.0, True, True, True)
    for operator, inputs in calls.items():
        assert len(inputs) == len(operator.default._schema.arguments)
        work = COSTS.rules[operator](operator, inputs, None)
        assert (work.macs, work.rows, work.widths) == (expected, 2, (6,))


def test_the_fused_attention_kernels_of_other_devices():
    query, key = (torch.empty(2, 3, n, 8, device="meta", dtype=torch.float16) for n in (5, 7))
    by_time = (query.transpose(1, 2), key.transpose(1, 2), key.transpose(1, 2))
    with rp.profile() as run:
        aten._scaled_dot_product_flash_attention(query, key, key)
        aten._scaled_dot_product_efficient_attention(query, key, key, None, False)
        aten._scaled_dot_product_cudnn_attention(query, key, key, None, False)
        aten._flash_attention_forward(*by_time, None, None, 5, 7, 0.0, False, False)
        aten._efficient_attention_forward(*by_time, None, None, None, None, None, 0.0, 0)
    assert [layer.forward.macs for layer in run.layers] == [2 * 3 * 5 * 7 * 16] * 5


@pytest.mark.parametrize(
    "embedding",
    [
        nn.Embedding(10, 4, max_norm=1.0),
        nn.Embedding(10, 4, sparse=True, padding_idx=-1),
        nn.Embedding.from_pretrained(r(10, 4)),
        nn.Embedding(10, 0),
        nn.Embedding(0, 0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 5), (2, 0)])
def test_an_embedding_counts_nothing_for_any_indices(embedding, shape):
    shape = shape if embedding.num_embeddings else (*shape, 0)
    (layer,) = profiled(embedding, torch.randint(10, shape)).layers
    assert (layer.forward.macs, layer.formula, layer.parameters) == (0, "0", embedding.weight.numel())
    assert layer.output_shape == (*shape, embedding.embedding_dim)
    if shape == (2, 3):
        assert layer.shape == f"(B, T, {embedding.embedding_dim})"


def test_the_deepspeed_convention():
    lstm, x = nn.LSTM(8, 16, 2, batch_first=True), r(4, 5, 8)
    inputs = [x, *(pack_padded_sequence(x, n, batch_first=True) for n in ([5] * 4, [5, 3, 2, 1]))]
    assert [profiled(lstm, one).flops(convention="deepspeed") for one in inputs] == [149_760, 149_760, 82_368]
    assert profiled(torch.jit.trace(lstm, x), x).flops("deepspeed") == 149_760
    assert profiled(nn.GRUCell(8, 16), r(4, 8)).flops("deepspeed") == 4 * (2 * 3 * 16 * 24 + 7 * 16)
    with pytest.raises(ValueError, match="deepspeed"):
        profiled(lstm, x).flops("other")


def test_heavy_operators_without_a_rule_are_listed_and_light_ones_are_not():
    with rp.profile() as run:
        for _ in range(2):
            torch.fft.rfft(r(8))
        torch.linalg.inv(r(3, 3))
        torch.sparse.mm(r(3, 3).to_sparse(), r(3, 3))
        functional.layer_norm(r(3, 4).softmax(1).cumsum(0), (4,)).norm()
    assert run.uncounted == {"aten._fft_r2c": 2, "aten.linalg_inv_ex": 1, "aten._sparse_addmm": 1}
