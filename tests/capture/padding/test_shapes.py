"""Batches that are not one padded sequence to a row."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.profiling import FEATURES, HIDDEN, LENGTHS, LSTM_MACS, POSITIONS, WORDS, Dense, Tagger, ids, profiled

PROJECTION, PAIR = FEATURES * FEATURES, 2 * FEATURES
ALONE = sum(PROJECTION * n + PAIR * n * n for n in LENGTHS)
OFFSETS = torch.tensor((0, *LENGTHS)).cumsum(0).int()
DOCUMENT = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
PLACES = torch.cat([torch.arange(n) for n in LENGTHS])
BLOCKS = DOCUMENT[:, None] == DOCUMENT


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(WORDS, FEATURES, padding_idx=0), nn.Linear(FEATURES, FEATURES)

    def forward(self, tokens, **others):
        x = self.project(self.embed(tokens))[:, None]
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": PLACES[None]},
        {"position_ids": PLACES + 2},
        {"document_ids": DOCUMENT[None]},
        {"attention_mask": DOCUMENT[None] + 1},
        {"attention_mask": BLOCKS.tril()[None, None]},
        {"mask": ~BLOCKS},
        {"mask": torch.zeros(BLOCKS.shape).masked_fill(~BLOCKS.tril(), -torch.inf)[None]},
        {"cu_seqlens": OFFSETS},
    ],
)
def test_attention_between_the_documents_of_a_row_is_waste(marks):
    run = profiled(Attends(), ids((POSITIONS,), POSITIONS), **marks)
    assert (run.forward.useful_macs, run.padding_share) == (ALONE, 0)


def test_rows_of_documents_may_be_padded_too():
    places = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1], [0, 1, 0, 1, 2, 3, 0, 0, 0]])
    run = profiled(Attends(), ids((9, 6)), position_ids=places)
    assert run.forward.useful_macs == sum(PROJECTION * n + PAIR * n * n for n in (4, 3, 2, 2, 4))


@pytest.mark.parametrize("window", [2, POSITIONS])
def test_a_causal_or_sliding_mask_holds_no_documents(window):
    mask = torch.ones_like(BLOCKS).tril().triu(1 - window)
    assert profiled(Attends(), ids((POSITIONS,), POSITIONS), mask=mask).forward.waste == 0


def test_rows_that_are_attended_one_by_one_waste_nothing():
    class Splits(Attends):
        def forward(self, tokens, cu_seqlens):
            rows = self.project(self.embed(tokens)).split(cu_seqlens.diff().tolist())
            return [F.scaled_dot_product_attention(*[row[None, None]] * 3) for row in rows]

    run = profiled(Splits(), torch.randint(1, WORDS, (POSITIONS,)), OFFSETS)
    assert (run.forward.macs, run.forward.useful_macs, run.padding_share) == (ALONE, ALONE, 0)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_wastes_nothing_unless_the_model_pads_it(layout):
    class Pads(Dense):
        def forward(self, x):
            return self.rnn(x.to_padded_tensor(0.0))[0]

    x = torch.nested.nested_tensor([torch.randn(n, FEATURES) for n in LENGTHS], layout=layout)
    run = profiled(nn.Linear(FEATURES, FEATURES), x)
    assert (run.forward.useful_macs, run.padding_share) == (POSITIONS * PROJECTION, 0)
    assert profiled(Pads(), x).forward.useful_macs == POSITIONS * LSTM_MACS


class Speller(nn.Module):
    def __init__(self, padding_idx, real_words_only):
        super().__init__()
        self.letters, self.real_words_only = nn.Embedding(WORDS, FEATURES, padding_idx=padding_idx), real_words_only
        self.spell, self.rnn = nn.LSTM(FEATURES, HIDDEN, batch_first=True), nn.GRU(HIDDEN, 1, batch_first=True)

    def forward(self, letters):
        chosen = letters[..., 0] >= int(self.real_words_only)
        words = torch.zeros(*chosen.shape, HIDDEN)
        words[chosen] = self.spell(self.letters(letters[chosen]))[1][0][0]
        return self.rnn(words)[0]


@pytest.mark.parametrize("rerun", [False, True])
@pytest.mark.parametrize(("padding_idx", "real_words_only"), [(0, False), (None, False), (0, True)])
def test_each_word_alone_has_only_its_own_letters(padding_idx, real_words_only, rerun):
    sizes = torch.randint(1, 13, ids().shape) * (ids() != 0)
    letters = ids(sizes.flatten().tolist(), 12).view(*sizes.shape, 12)
    run = profiled(Speller(padding_idx, real_words_only), letters, options={"rerun": rerun})
    assert run.forward.useful_macs == int(sizes.sum()) * LSTM_MACS + POSITIONS * 3 * (HIDDEN + 1)


def test_a_picture_beside_its_caption_costs_the_same_alone():
    class Captioner(Tagger):
        def __init__(self):
            super().__init__()
            self.look = nn.Conv2d(3, FEATURES, 4, stride=4)

        def forward(self, image, tokens):
            return self.rnn(self.embed(tokens) + self.look(image).mean((2, 3))[:, None])[0]

    run = profiled(Captioner(), torch.rand(len(LENGTHS), 3, 8, 8), ids())
    assert run.forward.useful_macs == len(LENGTHS) * 3 * 64 * FEATURES + POSITIONS * LSTM_MACS
