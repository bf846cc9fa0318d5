"""Third-party architectures, at a small size and with random weights."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

import jupyter_rnnprof as rp
from jupyter_rnnprof.results.leak import Cause
from tests.leaks.models import LENGTHS, WORDS, batch

SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
RIGHT, LEFT = batch(), batch(left=True)


@cache
def made(name):
    torch.manual_seed(0)
    if name == "bert":
        return transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=32, **SIZES))
    if name == "gpt2":
        config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None, **SIZES)
        return transformers.GPT2LMHeadModel(config).eval()
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=32, **SIZES)).bfloat16()


def leaks(model, *args, method="__call__", **kwargs):
    with rp.profile() as run:
        getattr(model, method)(*args, **kwargs)
    return run.leaks()


def offered(leak, **names):
    exec(leak.code, names := {"torch": torch, "lengths": LENGTHS, **names})
    return names


def test_bert_trains_clean_with_its_mask():
    assert leaks(made("bert"), RIGHT, attention_mask=RIGHT != 0, labels=LENGTHS % 2) == ()


@pytest.mark.parametrize(("mask", "cause"), [(None, Cause.MISSING_MASK), (RIGHT == 0, Cause.INVERTED_MASK)])
def test_bert_leaks_in_its_first_attention_without_the_right_mask(mask, cause):
    [leak] = leaks(made("bert"), RIGHT, attention_mask=mask, labels=LENGTHS % 2)
    assert (leak.layer, leak.cause, leak.place) == ("model.bert.encoder.layer.0.attention.self", cause, None)


def test_a_model_that_pools_berts_hidden_states_is_checked():
    class Pools(torch.nn.Sequential):
        def forward(self, ids):
            return self[0](ids, attention_mask=ids != 0, output_hidden_states=True).hidden_states[-2].mean(1)

    [leak] = leaks(Pools(made("bert").bert), RIGHT)
    assert (leak.layer, leak.cause) == ("model", Cause.MEAN)


@pytest.mark.parametrize("columns", [None, torch.arange(14).repeat(len(LEFT), 1)])
def test_gpt2_padded_on_the_left_leaks_until_it_is_given_the_right_positions(columns):
    [leak] = leaks(made("gpt2"), LEFT, attention_mask=LEFT != 0, position_ids=columns)
    assert (leak.layer, leak.cause) == ("model.transformer", Cause.LEFT_POSITIONS)
    positions = offered(leak, x=LEFT)["position_ids"]
    assert leaks(made("gpt2"), LEFT, attention_mask=LEFT != 0, position_ids=positions) == ()


def test_gpt2s_own_loss_leaks_until_padded_labels_are_ignored():
    [leak] = leaks(made("gpt2"), RIGHT, attention_mask=RIGHT != 0, labels=RIGHT)
    assert (leak.kind, leak.layer) == ("loss", None)
    assert leaks(made("gpt2"), RIGHT, attention_mask=RIGHT != 0, labels=offered(leak, x=RIGHT)["labels"]) == ()


def test_generation_leaks_until_the_prompts_are_padded_on_the_left():
    def generated(side):
        ids = {"right": RIGHT, "left": LEFT}[side]
        return leaks(made("gpt2"), ids, attention_mask=(ids != 0).long(), max_new_tokens=3, method="generate")

    [leak] = generated("right")
    assert leak.cause is Cause.RIGHT_PROMPTS
    assert generated(offered(leak, tokenizer=SimpleNamespace())["tokenizer"].padding_side) == ()


def test_rotary_positions_in_half_precision_are_clean_on_the_left_but_need_the_mask():
    assert leaks(made("llama"), LEFT, attention_mask=LEFT != 0) == ()
    [leak] = leaks(made("llama"), LEFT)
    assert (leak.layer, leak.cause) == ("model.model.layers.0.self_attn", Cause.MISSING_MASK)


@pytest.mark.parametrize(
    ("norm", "layers"), [("group", ["model.feature_extractor.conv_layers.0.layer_norm"]), ("layer", [])]
)
def test_wav2vec2_leaks_through_its_group_norm_whatever_the_mask(norm, layers):
    strides = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    config = transformers.Wav2Vec2Config(
        feat_extract_norm=norm, intermediate_size=32, num_conv_pos_embedding_groups=2, **strides, **SIZES
    )
    real = torch.arange(1400) < 100 * LENGTHS[:, None]
    found = leaks(transformers.Wav2Vec2Model(config), torch.randn(real.shape) * real, attention_mask=real.long())
    assert [leak.layer for leak in found] == layers
