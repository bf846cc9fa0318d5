"""What "sort" promises a generation, against generating from the sorted prompts."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.other_waste import explanation
from jupyter_rnnprof.advice.verdict import verdict
from tests.capture.generation import test_hand_written as by_hand
from tests.capture.generation.test_hugging_face import MODELS, generate
from tests.profiling import ids

# Each is a prompt's length and its answer's. The last batch is short, and 9 is past the limit of 8 new tokens.
ROWS = ((14, 2), (3, 9), (7, 3), (4, 2), (13, 6), (5, 1), (12, 4), (3, 5))
IN_ORDER = tuple(sorted(ROWS, key=lambda row: row[0]))


def generated(model, rows, size=3, passes=1, width=None, **options):
    side = "right" if model.config.is_encoder_decoder else "left"
    with rp.profile(rerun=False) as run:
        for start in [*range(0, len(rows), size)] * passes:
            lengths, ends = zip(*rows[start : start + size], strict=True)
            generate(model, ids(lengths, width or max(lengths), left=side == "left"), ends, **options)
    return run


def sorting(run):
    return next((option for option in verdict(run._result).options if option.name == "sort"), None)


def saved_macs(run):
    return run.decoding.if_sorted.saved_macs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("t5", {}),
        ("gpt2", {"use_cache": False}),
        ("gpt2", {"do_sample": True, "num_return_sequences": 2}),
        ("t5", {"num_beams": 2, "early_stopping": True}),
    ],
    ids=str,
)
def test_the_promise_is_what_sorted_prompts_cost(name, options):
    model = MODELS[name]().eval()
    before, after = (generated(model, rows, **options) for rows in (ROWS, IN_ORDER))
    assert saved_macs(before) == before.forward.macs - after.forward.macs > 0
    assert after.decoding.if_sorted.in_order


def test_rows_that_come_again_are_sorted_within_each_pass_and_trimmed():
    model, rows = MODELS["gpt2"]().eval(), ROWS[:6]
    before = generated(model, rows, passes=2, width=16)
    after = generated(model, sorted(rows), passes=2)
    assert saved_macs(before) == before.forward.macs - after.forward.macs


@pytest.mark.parametrize("loop", [by_hand.with_all, by_hand.with_flags_alone])
def test_a_hand_written_loop_keeps_its_own_rule_for_stopping(loop, monkeypatch):
    encoder, decoder, choose = by_hand.Encoder(), by_hand.Decoder(), by_hand.choose

    def run_on(rows):
        with torch.no_grad(), rp.profile(rerun=False) as run:
            for start in range(0, len(rows), 3):
                lengths, ends = zip(*rows[start : start + 3], strict=True)
                monkeypatch.setattr(by_hand, "choose", lambda scores, turn, ends=ends: choose(scores, turn, ends))
                loop(decoder, encoder(ids(lengths, max(lengths))))
        return run

    before, after = run_on(ROWS), run_on(IN_ORDER)
    assert saved_macs(before) == before.forward.macs - after.forward.macs > 0


def test_a_limit_that_counts_the_padding_leaves_it_unknown():
    model = MODELS["gpt2"]().eval()
    with rp.profile(rerun=False) as run:
        for lengths in ((3, 9), (12, 4), (5, 6)):
            prompts = ids(lengths, max(lengths), left=True)
            model.generate(prompts, attention_mask=(prompts != 0).long(), max_length=16, suppress_tokens=[0, 1])
    assert run.decoding.if_sorted is None


def test_the_option_is_offered_until_it_is_taken():
    model = MODELS["gpt2"]().eval()
    texts = [ids([length], length)[0] for length, _ in ROWS]

    def run_on(prompts, size=3):
        with rp.profile(rerun=False) as run:
            for start in range(0, len(prompts), size):
                batch = pad_sequence(prompts[start : start + size], batch_first=True, padding_side="left")
                model.generate(batch, attention_mask=(batch != 0).long(), max_new_tokens=4, suppress_tokens=[0, 1])
        return run

    before, after, one_batch = run_on(texts), run_on(sorted(texts, key=len)), run_on(texts, size=8)
    option = sorting(before)
    assert option.flop_ceiling == pytest.approx(before.forward.macs / after.forward.macs)
    assert option.waste == pytest.approx(after.forward.waste)
    assert option.interval[0] < option.gain < option.interval[1]
    assert sorting(after) is sorting(one_batch) is None
    assert "in order of length already" in explanation(after._result, None)
