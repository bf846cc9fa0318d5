"""``generate()`` against the oracle's count of each prompt generated alone."""

import gc
import weakref

import pytest
import torch
import transformers as hf

import jupyter_rnnprof as rp
from jupyter_rnnprof.rerun import sample
from tests import oracle
from tests.profiling import ids

PROMPTS, EOS, WORDS = (9, 4, 6), 1, 40
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": EOS, "bos_token_id": 2}
DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
T5 = {"d_model": 16, "d_kv": 5, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
SWITCH = {"num_experts": 3, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_decoder_layers": 2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **TOKENS)),
    "eager llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **TOKENS, attn_implementation="eager")),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_head=2, n_layer=1, **TOKENS)),
    "sliding window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, **TOKENS, sliding_window=11)),
    "eager sliding window": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**DECODER, **TOKENS, head_dim=4, sliding_window=7, attn_implementation="eager")
    ),
    "grouped experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, **TOKENS, num_local_experts=4)),
    "expert modules": lambda: hf.SwitchTransformersForConditionalGeneration(
        hf.SwitchTransformersConfig(**T5 | {"num_layers": 2}, **TOKENS, **SWITCH)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, **TOKENS)),
}


def generate(model, prompts, ends, **options):
    """Each row's last token is the one that ``ends`` names, under beam search too."""
    start = 1 if model.config.is_encoder_decoder else prompts.size(1)

    def end_on_time(so_far, scores):
        scores = scores.clone()
        scores[:, :3] = -1e4
        due = torch.tensor(ends).repeat_interleave(len(scores) // len(ends)) <= so_far.size(1) - start + 1
        scores[due] = -1e4
        scores[due, EOS] = 0
        return scores

    mask = (prompts != 0).long()
    return model.generate(prompts, attention_mask=mask, max_new_tokens=8, logits_processor=[end_on_time], **options)


def batch_and_truth(model, ends, **options):
    prompts = ids(PROMPTS, left=not model.config.is_encoder_decoder)
    rows = [(row[row != 0][None], [end]) for row, end in zip(prompts, ends, strict=True)]
    return prompts, oracle.count_alone(model, lambda row: generate(model, *row, **options), rows).forward.total()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("gpt2", {"use_cache": False}),
        ("t5", {"use_cache": False}),
        ("gpt2", {"do_sample": True, "num_return_sequences": 2}),
        ("gpt2", {"num_beams": 2}),
        ("t5", {"num_beams": 3, "early_stopping": True}),
    ],
    ids=str,
)
def test_useful_work_is_that_of_each_prompt_alone(name, options):
    model, ends = MODELS[name]().eval(), (2, 7, 5)
    prompts, useful = batch_and_truth(model, ends, **options)
    with rp.profile(rerun=False) as run:
        generate(model, prompts, ends, **options)
    decoding = run.decoding
    assert run.forward.useful_macs == useful < run.forward.macs
    assert decoding.prefill.macs + decoding.decode.macs == run.forward.macs
    assert decoding.prefill.useful_macs + decoding.decode.useful_macs == useful
    assert len(run._result.steps) == 1
    assert all("experts" in note for note in run.notes)
    if "num_beams" not in options:
        copies = options.get("num_return_sequences", 1)
        assert (decoding.tokens, decoding.finished) == (copies * sum(ends), copies * (3 * 7 - sum(ends)))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("rows", [1, 2])
def test_the_beams_of_a_prompt_count_as_one_row(name, rows):
    with rp.profile(rerun=False) as run:
        MODELS[name]().eval().generate(ids((5,) * rows, 5), num_beams=3, min_new_tokens=4, max_new_tokens=4)
    assert run.decoding.tokens == 4 * rows


def test_each_call_of_generate_is_a_step_and_changes_nothing():
    model, prompts = MODELS["llama"]().eval(), ids(PROMPTS, left=True)

    def sample():
        torch.manual_seed(1)
        return [generate(model, prompts, ends, do_sample=True).tolist() for ends in ((3, 3, 3), (2, 4, 9), (5, 1, 2))]

    bare = sample()
    with rp.profile() as run:
        assert sample() == bare
    decoding = run.decoding
    assert len(run._result.steps) == 3
    assert (decoding.tokens, decoding.finished) == (9 + 14 + 8, 0 + 10 + 7)
    assert decoding.tokens_per_second == decoding.tokens / (decoding.prefill_seconds + decoding.decode_seconds)
    assert [(one.real_positions, one.padded_positions) for one in run.sequences] == [(57, 81), (22, 39)]


def test_a_cache_of_fixed_size_is_exact_only_for_prompts_of_one_length():
    model, ends, options = MODELS["llama"]().eval(), (2, 7, 5), {"cache_implementation": "static"}
    prompts = ids((5, 5, 5), 5)
    rows = [(row[None], [end]) for row, end in zip(prompts, ends, strict=True)]
    useful = oracle.count_alone(model, lambda row: generate(model, *row, **options), rows).forward.total()
    for batch, expected in ((prompts, useful), (ids(PROMPTS, left=True), None)):
        with rp.profile(rerun=False) as run:
            generate(model, batch, ends, **options)
        assert run.forward.useful_macs == expected


def test_layers_that_work_on_more_positions_than_there_are_are_not_experts():
    model = hf.RwkvForCausalLM(hf.RwkvConfig(hidden_size=16, num_hidden_layers=2, **TOKENS)).eval()
    prompts, useful = batch_and_truth(model, (2, 7, 5))  # A batch's state is broadcast over its rows once more.
    with rp.profile(rerun=False) as run:
        generate(model, prompts, (2, 7, 5))
    assert run.forward.useful_macs in (None, useful)


def test_prompts_may_be_given_as_embeddings():
    model, prompts = MODELS["llama"]().eval(), ids(PROMPTS, left=True)

    def from_embeddings(batch):
        embedded = model.model.embed_tokens(batch)
        model.generate(inputs_embeds=embedded, attention_mask=(batch != 0).long(), min_new_tokens=4, max_new_tokens=4)

    useful = oracle.count_alone(model, from_embeddings, [row[row != 0][None] for row in prompts]).forward.total()
    with rp.profile(rerun=False) as run:
        from_embeddings(prompts)
    assert (run.forward.useful_macs, run.decoding.tokens) == (useful, 12)
    assert run.padding_share == pytest.approx(8 / (27 + 9))


@pytest.mark.parametrize("options", [{"prefill_chunk_size": 4}, {"guidance_scale": 1.5}], ids=str)
def test_a_cache_from_earlier_calls_is_prefill_and_its_padding_is_unknown(options):
    with rp.profile(rerun=False) as run:
        generate(MODELS["llama"]().eval(), ids(PROMPTS, left=True), (2, 3, 3), **options)
    assert run.forward.useful_macs is None
    assert any("cache that was filled earlier" in note for note in run.notes)
    assert run.decoding.prefill.macs + run.decoding.decode.macs == run.forward.macs


@pytest.mark.parametrize("drafts", ["assistant_model", "prompt_lookup_num_tokens"])
def test_tokens_are_unknown_where_drafts_are_checked_several_at_a_time(drafts):
    model, prompt = MODELS["llama"]().eval(), torch.tensor([[5, 6, 7] * 3])
    options = {drafts: MODELS["gpt2"]().eval() if drafts == "assistant_model" else 3}
    with rp.profile(rerun=False) as run:
        model.generate(prompt, max_new_tokens=30, suppress_tokens=[*range(5), *range(7, WORDS)], **options)
    assert run.decoding is None
    assert any("speculative decoding" in note for note in run.notes)


def test_generate_inside_a_module_is_cut_into_turns():
    class Chat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = MODELS["gpt2"]().eval()

        def forward(self, prompts, mask):
            return generate(self.model, prompts, ends)

    chat, ends = Chat(), (2, 7, 5)
    prompts, useful = batch_and_truth(chat.model, ends)
    with rp.profile() as run:
        chat(prompts, prompts != 0)
    assert (run.forward.useful_macs, run.decoding.tokens) == (useful, sum(ends))


def test_a_model_is_copied_once_for_many_loops_and_goes_with_its_profile(monkeypatch):
    copies = []

    def replicate(*args, original=sample.replicate):
        copies.append(weakref.ref(copy := original(*args)))
        return copy

    monkeypatch.setattr(sample, "replicate", replicate)
    model, prompts = MODELS["gpt2"]().eval(), ids(PROMPTS, left=True)
    with rp.profile() as run:
        for _ in range(3):
            generate(model, prompts, (2, 3, 2))
    assert run.decoding.tokens == 3 * (2 + 3 + 2)
    del run
    gc.collect()
    assert [copy() for copy in copies] == [None]
