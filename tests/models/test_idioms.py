"""Ways in which real code passes its lengths around, against the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from tests import oracle
from tests.models.agreement import assert_agrees, cut, profile_unchanged
from tests.profiling import (
    CLASSES,
    FEATURES,
    HEAD_MACS,
    HIDDEN,
    LENGTHS,
    LSTM_MACS,
    POSITIONS,
    ROWS,
    WIDTH,
    WORDS,
    Dense,
    Tagger,
    floats,
    ids,
    is_real,
    profiled,
)


class Strided(nn.Module):
    """Packs by other lengths than those that it was given."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(FEATURES, HIDDEN, 3, stride=2, padding=1)
        self.rnn, self.head = nn.GRU(HIDDEN, HIDDEN, batch_first=True), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x, lengths):
        x = self.conv(x.transpose(1, 2)).transpose(1, 2)
        packed = pack_padded_sequence(x, (lengths + 1) // 2, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


@pytest.mark.parametrize("fill", [0.0, None])
def test_a_pack_after_a_stride_does_not_replace_the_lengths_given(fill):
    model, x = Strided(), floats(fill=fill)
    rows = [(row, torch.tensor([length])) for row, length in zip(cut(x, LENGTHS), LENGTHS, strict=True)]
    assert_agrees(model, lambda *batch: oracle.backward_from(model(*batch)), (x, torch.tensor(LENGTHS)), rows)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 12, dropout=0.0, batch_first=True)

    def forward(self, src, tgt, src_padding_mask, tgt_padding_mask):
        masks = {"tgt_key_padding_mask": tgt_padding_mask, "memory_key_padding_mask": src_padding_mask}
        return self.decoder(self.embed(tgt), self.embed(src), **masks)


def test_two_sequences_of_one_width_keep_their_own_lengths():
    model, targets = Translator(), (3, 9, 5, 6)
    src, tgt, src_mask, tgt_mask = ids(), ids(targets), ~is_real(), ~is_real(targets)
    columns = cut(src, LENGTHS), cut(tgt, targets), cut(src_mask, LENGTHS), cut(tgt_mask, targets)
    batch, rows = (src, tgt, src_mask, tgt_mask), list(zip(*columns, strict=True))
    assert_agrees(model, lambda *batch: oracle.backward_from(model(*batch)), batch, rows, per_layer=False)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
        self.rnn, self.head = nn.GRU(FEATURES, HIDDEN, batch_first=True), nn.Linear(HIDDEN, WORDS)

    def forward(self, tokens):
        scores = self.head(self.rnn(self.embed(tokens[:, :-1]))[0])
        return F.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def test_a_model_that_shifts_its_input_has_a_position_less_in_each_row():
    model, tokens = LanguageModel(), ids()
    with rp.profile(pad_id=0) as run:
        model(tokens)
    step = 3 * HIDDEN * (FEATURES + HIDDEN) + HIDDEN * WORDS
    assert (run.forward.macs, run.forward.useful_macs) == (ROWS * (WIDTH - 1) * step, (POSITIONS - ROWS) * step)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell = nn.GRU(FEATURES, HIDDEN, batch_first=True), nn.GRUCell(HIDDEN, HIDDEN)

    def forward(self, x, lengths, count):
        state = self.rnn(x)[1][0]
        for _ in range(count):
            state = self.cell(state, state)
        return state


@pytest.mark.parametrize("count", [WIDTH, ROWS])
def test_a_number_that_equals_a_size_by_chance_stays_a_constant(count):
    model, x = Generator(), floats()
    rows = [(row, torch.tensor([length]), count) for row, length in zip(cut(x, LENGTHS), LENGTHS, strict=True)]
    assert_agrees(model, lambda *batch: oracle.backward_from(model(*batch)), (x, torch.tensor(LENGTHS), count), rows)


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
        self.rnn = nn.GRU(FEATURES, HIDDEN, batch_first=True)

    def forward(self, token, state):
        return self.rnn(self.embed(token), state)[1]


def test_a_decoder_that_the_loop_calls_once_a_position_wastes_its_finished_rows():
    model, state = Stepper(), torch.zeros(1, ROWS, HIDDEN)
    with rp.profile() as run:
        for token in ids().split(1, dim=1):
            state = model(token, state)
    step = 3 * HIDDEN * (FEATURES + HIDDEN)
    assert (run.forward.macs, run.forward.useful_macs) == (ROWS * WIDTH * step, POSITIONS * step)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_accelerated_model_has_the_stock_counts_and_results(kind):
    lengths = torch.tensor([90, 40, 70, 20])
    rnn = kind(FEATURES, HIDDEN, batch_first=True, bidirectional=True)
    packed = pack_padded_sequence(floats(lengths.tolist(), 90), lengths, batch_first=True, enforce_sorted=False)

    def step():
        return oracle.backward_from(rnn(packed)[0].data)

    stock = profile_unchanged(rnn, step)
    rp.accelerate(rnn)
    fast = profile_unchanged(rnn, step)
    assert (stock.layers[0].accelerated, fast.layers[0].accelerated) == (False, True)
    assert (fast.forward, fast.backward) == (stock.forward, stock.backward)


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, FEATURES, padding_idx=0)
        self.encoder, self.decoder = (nn.GRU(FEATURES, HIDDEN, batch_first=True) for _ in range(2))

    def forward(self, src, labels):
        return self.decoder(self.embed(F.pad(labels, (1, 0), value=1)), self.encoder(self.embed(src))[1])[0]


@pytest.mark.parametrize("targets", [(3, 7, 5, 4), (3, 9, 5, 4)])
def test_a_decoder_that_adds_a_start_token_keeps_its_own_lengths(targets):
    model, src, tgt = Seq2Seq(), ids(), ids(targets, max(targets))
    rows = list(zip(cut(src, LENGTHS), cut(tgt, targets), strict=True))
    assert_agrees(model, lambda *batch: oracle.backward_from(model(*batch)), (src, tgt), rows)


class Chooser(Tagger):
    def forward(self, tokens, attention_mask=None):
        return super().forward(tokens.flatten(0, 1))


@pytest.mark.parametrize("by_mask", [False, True])
def test_the_choices_of_an_example_are_rows_of_their_own(by_mask):
    tokens = ids().view(2, 2, WIDTH)
    run = profiled(Chooser(None if by_mask else 0), tokens, tokens != 0 if by_mask else None)
    assert run.forward.useful_macs == POSITIONS * (LSTM_MACS + HEAD_MACS)


@pytest.mark.parametrize("name", ["target", "weights"])
def test_fractions_that_are_named_as_something_else_are_not_lengths(name):
    run = profiled(Dense(), torch.randn(4, 10, FEATURES), **{name: torch.tensor([1.0, 0.2, 0.6, 0.4])})
    assert run.forward.useful_macs is None


def test_rows_may_be_padded_at_different_ends():
    tokens = ids()
    tokens[1] = tokens[1].flip(0)
    assert profiled(Tagger(), tokens).forward.useful_macs == POSITIONS * (LSTM_MACS + HEAD_MACS)
