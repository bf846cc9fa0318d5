"""``generate()`` against the oracle's count of each prompt generated alone."""

import pytest
import torch
import transformers as hf

import jupyter_rnnprof as rp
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
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **TOKENS)),
    "eager llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, **TOKENS, attn_implementation="eager")),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_head=2, n_layer=1, **TOKENS)),
    "sliding window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, **TOKENS, sliding_window=11)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=16, d_kv=5, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0, **TOKENS)
    ),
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
    assert not run.notes
    if "num_beams" not in options:
        copies = options.get("num_return_sequences", 1)
        assert (decoding.tokens, decoding.finished) == (copies * sum(ends), copies * (3 * 7 - sum(ends)))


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
