"""flex_attention and the chunked losses, against the oracle's count of the same arithmetic spelt out."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from tests import oracle
from tests.profiling import LENGTHS, WIDTH, floats, is_real, profiled

pytestmark = pytest.mark.filterwarnings("ignore")
needs_chunked = pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="new in torch 2.13")


def costs(run):
    assert run.uncounted == {}
    return run.forward.macs, run.backward.macs


def truth(model, step):
    count = oracle.count(model, step)
    return count.forward.total(), count.backward.total()


class Attention(nn.Module):
    """Its bias is computed, so backward has to go on through what ``score_mod`` closes over."""

    def __init__(self, flex=None):
        super().__init__()
        self.flex, self.bias = flex, nn.Linear(6, 1)

    def forward(self, x):
        bias = self.bias(x)[..., 0]
        query = x.unflatten(2, (2, 3)).transpose(1, 2)
        key, value = query[:, :1], query[:, 1:, :, :2]
        if self.flex is None:
            return (query @ key.mT + bias[:, None, None]).softmax(-1) @ value
        return self.flex(query, key, value, lambda score, b, h, i, j: score + bias[b, j], enable_gqa=True)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_flex_attention_counts_as_the_attention_that_it_computes(backend):
    torch.compiler.reset()
    plain, x = Attention(), floats()
    model = Attention(flex_attention if backend is None else torch.compile(flex_attention, backend=backend))
    run = profiled(model, x, backward=True, options={"rerun": False})
    assert costs(run) == truth(plain, lambda: plain(x).sum().backward())


def test_flex_attention_has_the_waste_of_its_rows_alone():
    plain, x = Attention(), floats()
    rows = [row[None, :length] for row, length in zip(x, LENGTHS, strict=True)]
    alone = oracle.count_alone(plain, lambda row: plain(row).sum().backward(), rows)
    run = profiled(Attention(flex_attention), x, backward=True, options={"rerun": False})
    assert (run.forward.useful_macs, run.backward.useful_macs) == (alone.forward.total(), alone.backward.total())


def test_a_checkpoint_recomputes_flex_attention():
    plain, model, x = Attention(), Attention(flex_attention), floats()
    with rp.profile(rerun=False) as run:
        checkpoint(model, x, use_reentrant=False).sum().backward()
    assert costs(run) == truth(plain, lambda: plain(x).sum().backward())
    assert sum(layer.recomputed_macs for layer in run.layers) == run.forward.macs


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_mask_counts_in_full_and_a_note_says_so(compiled):
    torch.compiler.reset()
    real, x = is_real(), torch.randn(len(LENGTHS), 2, WIDTH, 5)
    mask = create_block_mask(lambda b, h, i, j: real[b, j], len(LENGTHS), None, WIDTH, WIDTH, "cpu", BLOCK_SIZE=4)
    attend = partial(flex_attention, block_mask=mask)
    attend = torch.compile(attend, backend="eager") if compiled else attend
    with rp.profile(rerun=False) as run:
        attend(x, key=x, value=x)
    assert costs(run) == truth(nn.Module(), lambda: x @ x.mT @ x)
    assert any("skips the blocks" in note for note in run.notes)


def test_a_flex_attention_that_fails_counts_nothing():
    x = torch.randn(1, 1, 3, 4)
    with rp.profile(rerun=False) as run, pytest.raises(RuntimeError):
        flex_attention(x, x, x, lambda score, b, h, i, j: score @ x)
    assert costs(run) == (0, 0)


def test_varlen_attention_counts_each_row_at_its_own_length():
    x, offsets = torch.empty(sum(LENGTHS), 2, 8, device="meta"), torch.tensor((0, *LENGTHS)).cumsum(0).int()
    with rp.profile(rerun=False) as run:
        varlen_attn(x, x, x, offsets, offsets, WIDTH, WIDTH)
    rows = [torch.randn(2, length, 8) for length in LENGTHS]
    assert costs(run) == truth(nn.Module(), lambda: [row @ row.mT @ row for row in rows])


class LanguageModel(nn.Module):
    def __init__(self, fused=True, **options):
        super().__init__()
        self.body, self.head, self.fused, self.options = nn.Linear(6, 7), nn.Linear(7, 11), fused, options

    def forward(self, x):
        hidden = self.body(x).flatten(0, 1)
        target = torch.zeros(len(hidden), dtype=torch.long)
        if not self.fused:
            return functional.cross_entropy(self.head(hidden), target)
        return functional.linear_cross_entropy(
            hidden, self.head.weight, target, linear_bias=self.head.bias, **self.options
        )


@needs_chunked
@pytest.mark.parametrize("frozen", [None, "body", "head"])
@pytest.mark.parametrize(("chunk", "reduction"), [(None, "mean"), (5, "mean"), (5, "none")])
def test_a_chunked_loss_counts_as_its_linear_layer(chunk, reduction, frozen):
    options = chunk and nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    plain, model, x = LanguageModel(False), LanguageModel(options=options, reduction=reduction), floats()
    for each in (plain, model) if frozen else ():
        getattr(each, frozen).requires_grad_(False)
    run = profiled(model, x, backward=True, options={"rerun": frozen is None})
    assert costs(run) == truth(plain, lambda: plain(x).backward())
    assert run.layers[-1].name == "model.head"
    if frozen is None:
        assert run.forward.waste == run.backward.waste == pytest.approx(1 - sum(LENGTHS) / (len(LENGTHS) * WIDTH))


@needs_chunked
def test_the_loss_module_under_a_checkpoint():
    loss = nn.LinearCrossEntropyLoss(6, 11, options=nn.LinearCrossEntropyOptions(batch_chunk_size=2), reduction="none")
    x = torch.randn(5, 6, requires_grad=True)
    with rp.profile(rerun=False) as run:
        checkpoint(loss, x, torch.zeros(5, dtype=torch.long), use_reentrant=False).sum().backward()
    assert costs(run) == (5 * 6 * 11, 2 * 5 * 6 * 11)
    assert sum(layer.recomputed_macs for layer in run.layers) == 5 * 6 * 11
