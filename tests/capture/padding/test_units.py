"""Positions are named as their user would: tokens, frames or audio samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, HIDDEN, LENGTHS, WORDS, Dense, Tagger, floats, ids, is_real


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 2)

    def forward(self, waveform, attention_mask):
        return self.conv(waveform[:, None])


class Reader(Dense):
    def forward(self, inputs_embeds):
        return super().forward(inputs_embeds)


class Transcriber(Dense):
    def __init__(self):
        super().__init__()
        self.text = Tagger()

    def forward(self, features, targets):
        return super().forward(features), self.text(targets)


def _packed(x):
    return pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)


def _trained_in_turn():
    Tagger()(ids()).sum().backward()
    Dense()(floats()).sum().backward()


CELLS = {
    "ids": ("tokens", lambda: Tagger()(ids())),
    "ids whose lengths are unknown": ("tokens", lambda: Tagger(None)(torch.randint(WORDS, (4, 9)))),
    "features": ("frames", lambda: Dense()(floats())),
    "packed features": ("frames", lambda: nn.GRU(FEATURES, HIDDEN)(_packed(floats()))),
    "an embedding and then an RNN": ("tokens", lambda: Dense()(nn.Embedding(WORDS, FEATURES, 0)(ids()))),
    "a frozen embedding, packed": (
        "tokens",
        lambda: nn.GRU(FEATURES, HIDDEN)(_packed(nn.Embedding.from_pretrained(torch.randn(WORDS, FEATURES))(ids()))),
    ),
    "embeddings by name": ("tokens", lambda: Reader()(floats())),
    "a look-up outside any layer": (
        "positions",
        lambda: Dense()(functional.embedding(ids(), torch.randn(WORDS, FEATURES, requires_grad=True))),
    ),
    "a speaker, then features": ("frames", lambda: (nn.Embedding(9, 3)(torch.arange(4)), Dense()(floats()))),
    "speech with its text": ("frames", lambda: Transcriber()(floats(), ids((5, 3, 4, 2), 5))),
    "raw audio": ("audio samples", lambda: Listener()(floats(features=1)[..., 0], is_real())),
    "no sequence": ("positions", lambda: nn.Linear(5, 3)(torch.randn(4, 5))),
    "steps of both kinds": ("positions", _trained_in_turn),
}


@pytest.mark.parametrize("name", CELLS)
def test_the_unit_follows_what_the_model_was_given(name):
    unit, cell = CELLS[name]
    with rp.profile(rerun=False) as run:
        cell()
    assert run._result.failure is None
    assert run._result.unit == unit
