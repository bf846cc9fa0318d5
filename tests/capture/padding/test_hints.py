"""A true hint never makes an answer worse."""

import random

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, HEAD_MACS, LSTM_MACS, POSITIONS, WORDS, Tagger, ids, is_real, profiled

TAGGER_MACS = LSTM_MACS + HEAD_MACS


class Encoder(Tagger):
    def __init__(self, padding_idx):
        super().__init__(padding_idx)
        self.types, self.places = nn.Embedding(2, FEATURES), nn.Embedding(32, FEATURES, padding_idx=1)

    def forward(self, input_ids, token_type_ids=None, position_ids=None, **others):
        x = self.embed(input_ids)
        for table, extra in ((self.types, token_type_ids), (self.places, position_ids)):
            x = x if extra is None else x + table(extra)
        return self.head(self.rnn(x)[0])


def random_call(chance):
    """A model, its arguments, and the true pad id and lengths."""
    lengths = [chance.randint(2, 14) for _ in range(chance.choice((1, 2, 3, 5)))]
    pad, left, width = chance.choice((0, 1, 2)), chance.random() < 0.3, max(lengths) + chance.choice((0, 0, 3))
    tokens, real = ids(lengths, width, pad, left), is_real(lengths, width, left)
    places = real.cumsum(1) * real
    extras = {
        "attention_mask": real.long(),
        "lengths": torch.tensor(lengths),
        "token_type_ids": (places > torch.tensor(lengths)[:, None] // 2).long() * chance.randint(0, 1),
        "position_ids": chance.choice((places + 1, (places - 1).clamp(0), torch.arange(width).expand_as(real))),
        "labels": chance.choice((torch.randint(3, (len(lengths),)), torch.randint(3, real.shape).where(real, -100))),
        "day": torch.randint(1, width + 1, (len(lengths),)),
    }
    extras = {name: value for name, value in extras.items() if chance.random() < 0.4}
    if extras.keys() & {"attention_mask", "lengths"} and not left and chance.random() < 0.5:
        tokens[range(len(lengths)), [length - 1 for length in lengths]] = pad  # It is the end token too.
    return Encoder(chance.choice((None, pad))), {"input_ids": tokens, **extras}, pad, lengths


def useful(model, arguments, **hint):
    with torch.no_grad(), rp.profile(rerun=False, **hint) as run:
        model(**arguments)
    return run.forward.useful_macs


@pytest.mark.parametrize("seed", range(40))
def test_a_true_hint_gives_the_right_answer_and_no_hint_no_wrong_one(seed):
    torch.manual_seed(seed)
    model, arguments, pad, lengths = random_call(random.Random(seed))
    right = sum(lengths) * TAGGER_MACS
    assert useful(model, arguments) in (right, None)
    assert useful(model, arguments, pad_id=pad) == useful(model, arguments, lengths=lengths) == right


def test_the_pad_id_of_one_vocabulary_leaves_the_others_alone():
    class Translator(Tagger):
        def __init__(self):
            super().__init__()
            self.target = nn.Embedding(WORDS, FEATURES, padding_idx=1)

        def forward(self, src, tgt):
            return self.rnn(self.target(tgt), self.rnn(self.embed(src))[1])[0]

    arguments = {"src": ids(), "tgt": ids((5, 2, 3, 1), 5, pad=1)}
    arguments["tgt"][:, 0] = 0
    assert useful(Translator(), arguments, pad_id=0) == (POSITIONS + 11) * LSTM_MACS


@pytest.mark.parametrize("order", [1, -1])
def test_the_lengths_of_one_tower_leave_the_others_alone(order):
    queries, documents, lengths = Tagger(), Tagger(), (5, 2, 3, 1)
    with rp.profile(lengths=lengths, rerun=False) as run:
        for tower, tokens in [(queries, ids(lengths, 5)), (documents, ids())][::order]:
            tower(tokens)
    assert (run.forward.useful_macs, run.notes) == ((11 + POSITIONS) * TAGGER_MACS, ())


def test_given_lengths_overrule_the_padding_and_a_note_says_so():
    run = profiled(Tagger(), ids(), options={"lengths": (5, 2, 3, 1), "rerun": False})
    assert run.forward.useful_macs == 11 * TAGGER_MACS
    assert "the lengths given and padding_idx=0 disagree" in run.notes[0]
