"""What looks like padding and is not, and padding that is easy to miss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import (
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

TAGGER_MACS = LSTM_MACS + HEAD_MACS
ROW_NUMBERS, PLACES = torch.arange(ROWS), torch.arange(WIDTH)


def counted(model, *args, options=(), **kwargs):
    return profiled(model, *args, options={"rerun": False, **dict(options)}, **kwargs)


class Uses(Dense):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x, extra):
        return self.use(self.rnn(x)[0], extra)


@pytest.mark.parametrize(
    "use",
    [
        lambda out, n: out * PLACES.lt(n[:, None])[..., None],
        lambda out, n: out[ROW_NUMBERS, n - 1],
        lambda out, n: out.gather(1, (n - 1).view(-1, 1, 1).expand(-1, 1, out.size(2))),
        lambda out, n: out.sum(1) / n.float().unsqueeze(1),
        lambda out, n: [out[:, t] * (t < n)[:, None] for t in range(WIDTH)],
        lambda out, n: [out[row, :length] for row, length in enumerate(n)],
        lambda out, n: [out[row, :length] for row, length in enumerate(n.tolist())],
        lambda out, n: [out[row, length - 1] for row, length in enumerate(n.tolist())],
    ],
)
def test_numbers_that_the_model_uses_as_lengths_are_lengths(use):
    run = counted(Uses(use), floats(fill=None), torch.tensor(LENGTHS))
    assert run.forward.useful_macs == POSITIONS * LSTM_MACS


@pytest.mark.parametrize(
    "use",
    [
        lambda out, day: out,
        lambda out, day: out * torch.rand(WIDTH)[day - 1, None, None],
        lambda out, day: out * (day >= 6)[:, None, None],
        lambda out, day: out * (torch.rand(ROWS, WIDTH) < day[:, None] / WIDTH)[..., None],
        lambda out, day: out[ROW_NUMBERS, day % WIDTH],
    ],
)
def test_a_covariate_that_fits_the_width_is_not_lengths(use):
    run = counted(Uses(use), floats(fill=None), torch.tensor(LENGTHS))
    assert run.padding_share is None
    assert '"extra" would fit' in run.notes[0]
    assert "Pass lengths=" in run.notes[0]


@pytest.mark.parametrize(
    "side",
    [
        {"dones": (PLACES == WIDTH - 1).repeat(ROWS, 1)},
        {"masks": (PLACES < WIDTH - 1).repeat(ROWS, 1).float()},
        {"on_sale": is_real((9, 1, 3, 3))},
        {"completion_mask": is_real((5, 1, 3, 2), left=True)},
        {"pollen": torch.tensor([3, 1, 4, 1])},
        {"discount": floats((3, 2, 3, 1), features=2)},
    ],
    ids=lambda side: next(iter(side)),
)
def test_flags_and_covariates_neither_are_padding_nor_hide_it(side):
    assert counted(Dense(), floats(fill=None), **side).padding_share is None
    if "discount" not in side:
        assert counted(Dense(), floats(), **side).forward.useful_macs == POSITIONS * LSTM_MACS


def test_a_flag_that_hides_positions_from_a_softmax_is_a_mask():
    model = Uses(lambda out, extra: out[..., 0].masked_fill(~extra, -torch.inf).softmax(1))
    assert counted(model, floats(fill=None), is_real()).forward.useful_macs == POSITIONS * LSTM_MACS


def test_another_sequences_lengths_do_not_replace_the_tail():
    run = counted(Dense(), floats(), target_lengths=torch.tensor([3, 1, 2, 1]))
    assert run.forward.useful_macs == POSITIONS * LSTM_MACS


def test_lengths_that_the_data_goes_on_past_are_shown_beside_it():
    run = counted(Dense(), floats(), lengths=torch.tensor([3, 1, 2, 1]))
    assert run.forward.useful_macs is None
    assert '"lengths" (3, 1, 2, 1) and a constant tail in "x" (9, 4, 7, 2) disagree' in run.notes[0]


@pytest.mark.parametrize("options", [{}, {"pad_id": 0}])
@pytest.mark.parametrize(
    ("whole", "added"),
    [
        (lambda tokens: F.pad(tokens, (0, 1), value=1), 1),
        (lambda tokens: F.pad(tokens.flip(1), (1, 0), value=1), 1),
        (lambda tokens: torch.cat([tokens, torch.randint(3, WORDS, (ROWS, 3))], 1), 3),
    ],
    ids=["end token", "start token", "answer"],
)
def test_tokens_beyond_the_padding_do_not_hide_it(whole, added, options):
    run = counted(Tagger(), whole(ids()), options=options)
    assert run.forward.useful_macs == (POSITIONS + added * ROWS) * TAGGER_MACS


def test_a_mask_may_have_padding_at_both_ends():
    mask = torch.cat([is_real(left=True), is_real()], 1)
    run = counted(Dense(), floats(width=2 * WIDTH, fill=None), attention_mask=mask)
    assert run.forward.useful_macs == 2 * POSITIONS * LSTM_MACS


@pytest.mark.parametrize("letters", [2, 4, 20])
def test_chance_repeats_in_a_small_alphabet_are_not_padding(letters):
    model = Tagger(None)
    with rp.profile(rerun=False) as run:
        for _ in range(30):
            model(torch.randint(letters, (8, 30)))
    assert [one.source for one in run.evidence] == [None]


def test_a_long_tail_is_padding_in_a_single_row():
    assert counted(Dense(), floats((12,), 40, fill=-1.5)).forward.useful_macs == 12 * LSTM_MACS


def test_each_row_may_have_a_constant_of_its_own():
    x = floats((40, 12, 25), 40)
    x = (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True)
    assert counted(Dense(), x).forward.useful_macs == 77 * LSTM_MACS


class Tagged(Tagger):
    def __init__(self, padding_idx):
        super().__init__()
        self.tags = nn.Embedding(WORDS, FEATURES, padding_idx=padding_idx)

    def forward(self, extra, tokens):
        return self.head(self.rnn(self.embed(tokens) + self.tags(extra))[0])


@pytest.mark.parametrize("options", [{}, {"pad_id": 0}])
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(
    "extra", [lambda: ids() * 0, lambda: is_real((4, 2, 3, 1)).long(), lambda: ids() * (PLACES % 3 == 0)]
)
def test_types_and_tags_share_the_lengths_of_their_tokens(extra, padding_idx, options):
    assert counted(Tagged(padding_idx), extra(), ids(), options=options).forward.useful_macs == POSITIONS * TAGGER_MACS


def test_an_unpadded_batch_of_a_second_sequence_is_told_by_the_others():
    class Pair(Dense):
        def forward(self, src, tgt):
            return self.rnn(tgt, self.rnn(src)[1])[0]

    model = Pair()
    with rp.profile(rerun=False) as run:
        for targets in ((5, 5, 5, 5), (5, 2, 3, 1)):
            model(floats(), floats(targets, 5))
    assert run.forward.useful_macs == (2 * POSITIONS + 31) * LSTM_MACS


@pytest.mark.parametrize("layers", [1, 2])
def test_an_initial_state_that_comes_first_is_no_sequence(layers):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(WORDS, 5), nn.GRU(5, 5, layers, batch_first=True)

        def forward(self, state, target):
            for token in target.split(1, dim=1):
                state = self.rnn(self.embed(token), state)[1]
            return state

    run = profiled(Decoder(), torch.randn(layers, ROWS, 5), ids())
    assert run.forward.useful_macs == POSITIONS * layers * 3 * 5 * 10


@pytest.mark.parametrize("options", [{}, {"pad_id": 0}])
@pytest.mark.parametrize(("padding_idx", "start", "targets"), [(None, 0, (3, 5, 2, 4)), (0, 2, (3, 9, 2, 8))])
def test_labels_shifted_into_a_decoders_input_give_its_lengths(padding_idx, start, targets, options):
    class Translator(Tagger):
        def forward(self, src, labels, decoder_input_ids):
            output = self.rnn(self.embed(decoder_input_ids), self.rnn(self.embed(src))[1])[0]
            return F.cross_entropy(output.flatten(0, 1), labels.flatten().clamp(max=1))

    labels = ids(targets, max(targets), pad=-100)
    run = profiled(
        Translator(padding_idx), ids(), labels, F.pad(labels.clamp(0), (1, -1), value=start), options=options
    )
    assert run.forward.useful_macs == (POSITIONS + sum(targets)) * LSTM_MACS


@pytest.mark.parametrize("targets", [(3, 9, 2, 8), (3, 2, 4, 1)])
def test_a_target_that_is_copied_and_read_turn_by_turn_keeps_its_own_lengths(targets):
    class Translator(Tagger):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(FEATURES, HIDDEN)

        def forward(self, source, lengths, labels):
            state = self.rnn(self.embed(source))[1][0][0]
            for token in F.pad(labels, (1, -1), value=1).unbind(1):
                state = self.cell(self.embed(token), state)
            return state

    run = profiled(Translator(), ids(), torch.tensor(LENGTHS), ids(targets))
    assert run.forward.useful_macs == POSITIONS * LSTM_MACS + sum(targets) * 3 * HIDDEN * (FEATURES + HIDDEN)


def picture():
    return F.pad(torch.rand(4, 20, FEATURES), (0, 0, 2, 6))


@pytest.mark.parametrize(
    ("features", "make"),
    [
        (1, lambda: (torch.randn(8, 40, 1).cumsum(1) / 4).round()),
        (3, lambda: torch.randn(2, 6, 3).relu()),
        (FEATURES, picture),
        (1, lambda: torch.poisson(torch.full((16, 14, 1), 0.05))),
        (1, lambda: ((torch.randint(24, (16, 1, 1)) + torch.arange(12)[:, None]) % 24 < 11) * torch.rand(16, 12, 1)),
    ],
    ids=["rounded", "rectified", "border", "sparse", "nights"],
)
def test_runs_that_the_rest_of_the_data_explains_are_not_padding(features, make):
    model = Dense(features=features)
    with rp.profile(rerun=False) as run:
        for _ in range(20):
            model(make())
    assert [one.source for one in run.evidence] == [None]


def test_a_forecast_that_settles_is_not_padding():
    model, x = Dense(features=1), torch.randn(4, 12, 1)
    with rp.profile(rerun=False) as run, torch.no_grad():
        for _ in range(10):
            x = torch.cat([x[:, 1:], 0 * model(x)[:, -1:, :1] + 0.5], 1)
    assert [one.source for one in run.evidence] == [None]


@pytest.mark.parametrize("normalised", [False, True])
def test_quiet_audio_may_repeat_its_last_sample(normalised):
    lengths = (900, 400, 650)
    audio = (torch.randn(3, 900) * 8).round().where(is_real(lengths, 900), 0.0)
    audio[0, -3:], audio[1, 399], audio[2, 649] = torch.tensor([1.0, 3, 3]), 1, 1
    audio = F.layer_norm(audio, (900,)) if normalised else audio
    assert counted(nn.Conv1d(1, 2, 1), audio[:, None]).forward.useful_macs == 2 * sum(lengths)


def test_two_zeros_at_the_end_of_a_row_are_no_padding_where_zero_is_an_ordinary_id():
    model, head = nn.Sequential(nn.Embedding(9, 3), nn.GRU(3, 3, batch_first=True)), nn.Linear(3, 9)
    ordinary = torch.tensor([[1, 2, 0, 4, 5, 6], [7, 8, 1, 2, 3, 4]])
    by_chance = torch.tensor([[1, 2, 3, 4, 0, 0], [7, 8, 1, 2, 3, 4]])

    def padding_share(*batches):
        with rp.profile(rerun=False) as run:
            for batch in batches:
                model(batch)
        return run.padding_share

    with rp.profile() as run:
        for batch in (ordinary, by_chance):
            F.cross_entropy(head(model(batch)[0]).flatten(0, 1), batch.flatten()).backward()
    assert not run.leaks()
    assert (padding_share(ordinary, by_chance), padding_share(by_chance)) == (None, pytest.approx(2 / 12))
