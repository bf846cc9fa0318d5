"""Generating loops as people write them, against closed forms."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import WORDS, ids

H, EOS, MOST = 10, 1, 9
SOURCES, ENDS = (6, 3, 5), (2, 7, 4)
GRU = 3 * H * 2 * H
ENCODING = sum(SOURCES) * GRU
# Each turn attends over the row's own source twice.
DECODING = sum(end * (GRU + H * WORDS + 2 * H * source) for source, end in zip(SOURCES, ENDS, strict=True))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(WORDS, H, padding_idx=0), nn.GRU(H, H, batch_first=True)

    def forward(self, source):
        return self.rnn(self.embed(source))[0]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(WORDS, H, padding_idx=0), nn.GRUCell(H, H), nn.Linear(H, WORDS)

    def forward(self, token, state, memory):
        state = self.cell(self.embed(token), state)
        weights = torch.bmm(memory, state[:, :, None]).softmax(1)
        return self.out(torch.bmm(weights.transpose(1, 2), memory)[:, 0]), state


def choose(scores, turn, ends=ENDS):
    return torch.where(torch.tensor(ends) == turn + 1, EOS, scores[:, 3:].argmax(1) + 3)


def start(memory):
    rows = len(memory)
    return torch.full((rows,), 2), torch.zeros(rows, H), torch.zeros(rows, dtype=torch.bool)


def with_all(step, memory):
    token, state, done = start(memory)
    for turn in range(MOST):
        scores, state = step(token, state, memory)
        token = choose(scores, turn).masked_fill(done, 0)
        done |= token == EOS
        if done.all():
            break


def with_a_count(step, memory):
    (token, state, done), turn = start(memory), 0
    while done.sum() < len(done):
        scores, state = step(token, state, memory)
        token, turn = choose(scores, turn), turn + 1
        done = done | (token == EOS)


def with_flags_alone(step, memory):
    token, state, done = start(memory)
    for turn in range(MOST):
        scores, state = step(token, state, memory)
        token = choose(scores, turn)
        done[token == EOS] = True


def with_pythons_all(step, memory):
    token, state, done = start(memory)
    alive = ~done
    for turn in range(MOST):
        scores, state = step(token, state, memory)
        token = choose(scores, turn)
        alive = alive & (token != EOS)
        if not any(alive):
            break


def with_a_set(step, memory):
    (token, state, _), done = start(memory), set()
    for turn in range(MOST):
        scores, state = step(token, state, memory)
        token = choose(scores, turn)
        done |= {row for row, value in enumerate(token.tolist()) if value == EOS}


@pytest.mark.parametrize("whole_module", [True, False])
@pytest.mark.parametrize(
    ("loop", "turns"), [(with_all, 7), (with_a_count, 7), (with_flags_alone, MOST), (with_pythons_all, 7)]
)
def test_a_row_is_useful_until_its_own_end(loop, turns, whole_module):
    encoder, decoder = Encoder(), Decoder()
    with torch.no_grad(), rp.profile(rerun=False) as run:
        for _ in range(2):
            loop(decoder if whole_module else decoder.forward, encoder(ids(SOURCES, 6)))
    decoding = run.decoding
    assert run.forward.useful_macs == 2 * (ENCODING + DECODING)
    assert (decoding.tokens, decoding.finished) == (2 * sum(ENDS), 2 * (3 * turns - sum(ENDS)))
    assert decoding.finished_macs == decoding.finished * (GRU + H * WORDS + 2 * H * 6)
    assert decoding.prefill.macs + decoding.decode.macs == run.forward.macs
    assert len(run._result.steps) == 2


@pytest.mark.parametrize("loop", [with_all, with_a_count])
def test_a_loop_inside_the_model_is_cut_at_its_stop_test(loop):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = Encoder(), Decoder()

        def forward(self, source):
            loop(self.decoder, self.encoder(source))
            return source

    model = Translator()
    with torch.no_grad(), rp.profile() as run:
        model(ids(SOURCES, 6))
    assert run.forward.useful_macs == ENCODING + DECODING
    assert (run.decoding.tokens, run._result.decoding.finished) == (sum(ENDS), 3 * 7 - sum(ENDS))


def test_ends_that_are_kept_in_python_are_unknown():
    encoder, decoder = Encoder(), Decoder()
    with torch.no_grad(), rp.profile() as run:
        with_a_set(decoder, encoder(ids(SOURCES, 6)))
    assert (run.forward.useful_macs, run.decoding.tokens) == (None, None)
    assert any("decides in Python" in note for note in run.notes)


def test_one_row_whose_token_goes_through_python_is_generation():
    encoder, decoder = Encoder(), Decoder()
    with torch.no_grad(), rp.profile() as run:
        memory = encoder(ids((6,), 6))
        (token, state, _), turn = start(memory), 0
        while token != EOS:
            scores, state = decoder(token, state, memory)
            token, turn = torch.tensor([choose(scores, turn, (5,)).item()]), turn + 1
    assert (run.forward.waste, run.decoding.tokens, run._result.decoding.finished) == (0, 5, 0)


def test_a_loop_that_crops_its_growing_prefix():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.out = nn.Embedding(WORDS, H, padding_idx=0), nn.Linear(H, WORDS)

        def forward(self, tokens):
            x = self.embed(tokens)
            return self.out(nn.functional.scaled_dot_product_attention(x, x, x))[:, -1]

    model, tokens = Model(), ids(SOURCES, 6, left=True)
    with torch.no_grad(), rp.profile() as run:
        for _ in range(7):
            tokens = torch.cat([tokens, model(tokens[:, -9:])[:, 3:].argmax(1, keepdim=True) + 3], 1)
    sizes = [min(source + turn, 9) for source in SOURCES for turn in range(7)]
    assert run.forward.useful_macs == sum(size * H * WORDS + 2 * H * size**2 for size in sizes)
    assert run.decoding.tokens == 21


def test_frames_are_generated_under_a_stop_test_and_a_later_layer_gets_their_lengths():
    prenet, cell, postnet = nn.Linear(H, H), nn.GRUCell(H, H), nn.Conv1d(H, H, 3, padding=1)
    with torch.no_grad(), rp.profile() as run:
        frames, done = [torch.zeros(3, H)], torch.zeros(3, dtype=torch.bool)
        while not done.all():
            frames.append(cell(prenet(frames[-1]), frames[-1]))
            done |= frames[-1][:, 0] * 0 + torch.tensor(ENDS) < len(frames)
        postnet(torch.stack(frames[1:], 2))
    assert run.forward.useful_macs == sum(ENDS) * (H * H + GRU + 3 * H * H)


def test_a_state_that_is_carried_over_is_no_generation():
    model, state = nn.GRU(H, H, batch_first=True), None
    with torch.no_grad(), rp.profile() as run:
        for _ in range(4):
            output, state = model(torch.randn(3, 1, H), state)
            assert not output.isnan().any()
    assert run.decoding is None
    assert len(run._result.steps) == 4


def test_a_loop_that_trains_on_its_own_tokens_has_no_known_ends():
    encoder, decoder = Encoder(), Decoder()
    with rp.profile() as run:
        memory = encoder(ids(SOURCES, 6))
        (token, state, _), loss = start(memory), 0
        for target in ids(ENDS, 7).T:
            scores, state = decoder(token, state, memory)
            token, loss = scores.argmax(1), loss + nn.functional.cross_entropy(scores, target, ignore_index=0)
        loss.backward()
    assert run.forward.useful_macs is None
    assert any("target ends" in note for note in run.notes)
