"""Padding as real code has it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

import jupyter_rnnprof as rp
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
    by_name,
    floats,
    ids,
    is_real,
    profiled,
)

USEFUL = POSITIONS * LSTM_MACS
TAGGER_MACS = LSTM_MACS + HEAD_MACS


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("fill", [0.0, -23.03, float("nan")])
def test_a_constant_tail_is_found_on_either_side_and_axis(left, batch_first, fill):
    x = floats(fill=fill, left=left)
    run = profiled(Dense(batch_first), x if batch_first else x.transpose(0, 1))
    assert run.forward.useful_macs == USEFUL
    assert run._result.picture.side == ("left" if left else "right")
    assert "constant tail" in run.evidence[0].source


def test_a_repeated_vector_is_a_tail_too():
    table = torch.randn(WORDS, FEATURES)
    assert profiled(Dense(), table[ids()]).forward.useful_macs == USEFUL


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(4, 9, FEATURES),
        torch.zeros(4, 9, FEATURES),
        torch.ones(4, 9, FEATURES),
        floats() * floats(left=True),
    ],
    ids=["noise", "zeros", "ones", "borders"],
)
def test_without_evidence_the_waste_is_unknown(x):
    run = profiled(Dense(), x)
    assert (run.forward.useful_macs, run.forward.waste, run.padding_share) == (None, None, None)


@pytest.mark.parametrize("seed", range(10))
def test_random_ids_and_labels_are_no_evidence(seed):
    class Classifier(Tagger):
        def forward(self, tokens, labels):
            return super().forward(tokens)

    torch.manual_seed(seed)
    run = profiled(Classifier(None), torch.randint(WORDS, (ROWS, WIDTH)), torch.randint(WIDTH + 1, (ROWS,)))
    assert run.forward.useful_macs is None


def test_zero_initial_states_are_not_padding():
    state = (torch.zeros(1, ROWS, HIDDEN), torch.zeros(1, ROWS, HIDDEN))
    lstm = nn.LSTM(FEATURES, HIDDEN, batch_first=True)
    assert profiled(lstm, floats(fill=None), state).forward.useful_macs is None
    assert profiled(lstm, floats(), state).forward.useful_macs == USEFUL


@pytest.mark.parametrize(
    "lengths",
    [
        torch.tensor(LENGTHS),
        list(LENGTHS),
        np.array(LENGTHS),
        torch.tensor(LENGTHS) / WIDTH,
        torch.tensor(LENGTHS) * 1.0,
    ],
    ids=["tensor", "list", "array", "fractions", "floats"],
)
def test_lengths_in_any_form(lengths):
    assert profiled(Dense(), floats(), lengths).forward.useful_macs == USEFUL
    assert profiled(Dense(), floats(fill=None), lengths=lengths).forward.useful_macs == USEFUL


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda real: real,
        lambda real: ~real,
        lambda real: real.long(),
        lambda real: real.float(),
        lambda real: real[:, None, None, :],
        lambda real: real[..., None].float(),
        lambda real: torch.zeros(real.shape).masked_fill(~real, -torch.inf),
        lambda real: real[:, None, None, :] & torch.ones(WIDTH, WIDTH, dtype=torch.bool).tril(),
    ],
)
def test_masks_of_either_polarity_and_any_form(form, left):
    assert profiled(Dense(), floats(fill=None), mask=form(is_real(left=left))).forward.useful_macs == USEFUL


def test_a_mask_with_no_full_row_is_read_by_its_name_or_the_data():
    real = is_real(width=12)
    assert profiled(Dense(), floats(width=12, fill=None), key_padding_mask=~real).forward.useful_macs == USEFUL
    assert profiled(Dense(), floats(width=12), mask=~real).forward.useful_macs == USEFUL
    undecided = profiled(Dense(), floats(width=12, fill=None), mask=~real)
    assert undecided.forward.useful_macs is None
    assert "real or padding" in undecided.notes[0]


def test_a_causal_mask_and_token_types_are_not_padding_masks():
    x = torch.randn(WIDTH, WIDTH, FEATURES)
    assert profiled(Dense(), x, attn_mask=torch.ones(WIDTH, WIDTH).tril().bool()).forward.useful_macs is None
    assert profiled(Dense(), floats(fill=None), token_type_ids=(~is_real()).long()).forward.useful_macs is None


def test_conflicting_evidence_is_reported_not_guessed():
    run = profiled(Dense(), floats(fill=None), lengths=torch.tensor(LENGTHS), mask=is_real((9, 9, 1, 1)))
    assert run.forward.useful_macs is None
    assert 'the mask "mask" (9, 9, 1, 1) and the argument "lengths" (9, 4, 7, 2) disagree' in run.notes[0]


@dataclass(frozen=True, slots=True)
class Example:
    labels: torch.Tensor
    frames: torch.Tensor
    sizes: torch.Tensor


@pytest.mark.parametrize("wrap", [Example, lambda *parts: dict(zip(("labels", "frames", "sizes"), parts, strict=True))])
def test_batches_in_dicts_and_dataclasses(wrap):
    class Unpacks(Dense):
        def forward(self, batch):
            return self.rnn(batch.pop("frames") if isinstance(batch, dict) else batch.frames)[0]

    run = profiled(Unpacks(), wrap(torch.tensor([1, 2, 9, 3]), floats(fill=None), torch.tensor(LENGTHS)))
    assert run.forward.useful_macs == USEFUL
    assert by_name(run)["model.rnn"].formula == f"{LSTM_MACS}*B*T"


@pytest.mark.parametrize("batch_first", [False, True])
def test_equal_sized_axes(batch_first):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=batch_first)

        def forward(self, x, lengths):
            return self.attention(x, x, x)[0]

    lengths = (4, 1, 1, 3)
    run = profiled(Attends(), torch.randn(4, 4, 4), torch.tensor(lengths))
    assert run.forward.useful_macs == sum(4 * n * 16 + 2 * n * n * 4 for n in lengths)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(("padding_idx", "pad"), [(0, 0), (1, 1), (None, 0), (None, 2), (0, 2)])
def test_token_ids(padding_idx, pad, left):
    assert profiled(Tagger(padding_idx), ids(pad=pad, left=left)).forward.useful_macs == POSITIONS * TAGGER_MACS


def test_a_pad_id_among_the_real_tokens_is_not_padding():
    tokens = ids()
    tokens[0, 3] = tokens[2, 0] = 0
    assert profiled(Tagger(), tokens).forward.useful_macs == POSITIONS * TAGGER_MACS


def test_what_the_user_passes_settles_it():
    tokens = ids((9, 8, 9, 9), pad=1)
    assert profiled(Tagger(None), tokens).forward.useful_macs is None
    assert profiled(Tagger(None), tokens, options={"pad_id": 1}).forward.useful_macs == 35 * TAGGER_MACS
    assert profiled(Tagger(), tokens, options={"lengths": LENGTHS}).forward.useful_macs == POSITIONS * TAGGER_MACS


def test_given_lengths_may_differ_from_batch_to_batch():
    model, batches = Dense(), [LENGTHS, (3, 1), (5, 5, 2)]
    with rp.profile(lengths=batches) as listed:
        for lengths in batches:
            model(floats(lengths, fill=None))
    with rp.profile(lengths=lambda: lengths) as asked:
        for lengths in batches:
            model(floats(lengths, fill=None))
    assert listed.forward.useful_macs == asked.forward.useful_macs == sum(map(sum, batches)) * LSTM_MACS


@pytest.mark.parametrize("lengths", [(1, 2, 3), (50, 1, 1, 1)])
def test_given_lengths_that_fit_nothing_are_reported(lengths):
    run = profiled(Dense(), floats(fill=None), options={"lengths": lengths})
    assert run.forward.useful_macs is None
    assert "fit none of the batches" in run.notes[0]


@pytest.mark.parametrize(
    "options", [{"lengths": [3, -1]}, {"lengths": [1.5]}, {"lengths": "x"}, {"lengths": []}, {"pad_id": "0"}]
)
def test_bad_options_are_refused_before_anything_runs(options):
    with pytest.raises(ValueError, match="Pass "):
        rp.profile(**options)


@pytest.mark.parametrize("tokens", [False, True])
def test_batches_that_happen_to_have_no_padding_do_not_spoil_a_loop(tokens):
    model, batches = Tagger(None) if tokens else Dense(), [(3, 3), LENGTHS, (6, 6, 6), (5, 4)]
    with rp.profile() as run:
        for lengths in batches:
            model((ids if tokens else floats)(lengths, max(lengths)))
    assert run.forward.useful_macs == sum(map(sum, batches)) * (TAGGER_MACS if tokens else LSTM_MACS)


def test_one_call_of_unknown_lengths_makes_the_total_unknown():
    model = Dense()
    with rp.profile() as run:
        model(floats(fill=None), lengths=LENGTHS)
        model(floats(fill=None))
    assert run.forward.useful_macs is None
    assert {(one.source, one.calls) for one in run.evidence} == {('the argument "lengths"', 1), (None, 1)}


def test_a_second_sequence_of_unknown_lengths_leaves_only_its_own_layers_unknown():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Dense(), Dense()

        def forward(self, src, tgt):
            return self.first(src), self.second(tgt)

    layers = by_name(profiled(Pair(), floats(), floats(width=5, fill=None)))
    assert layers["model.first.rnn"].forward.useful_macs == USEFUL
    assert layers["model.second.rnn"].forward.useful_macs is None


@pytest.mark.parametrize("target_width", [WIDTH, 11])
def test_two_lengths_go_to_the_tensors_that_they_are_named_for(target_width):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Dense(), Dense()

        def forward(self, src, tgt, tgt_len, src_len):
            return self.first(src), self.second(tgt)

    target = floats(width=target_width, fill=None)
    layers = by_name(profiled(Pair(), floats(fill=None), target, torch.tensor([1, 2, 3, 4]), torch.tensor(LENGTHS)))
    assert layers["model.first.rnn"].forward.useful_macs == USEFUL
    assert layers["model.second.rnn"].forward.useful_macs == 10 * LSTM_MACS


def test_layers_called_one_by_one_share_the_batch():
    lstm, head, last = nn.LSTM(FEATURES, HIDDEN, batch_first=True), nn.Linear(HIDDEN, CLASSES), nn.Linear(HIDDEN, 2)
    flat = nn.Linear(HIDDEN, 3)
    with rp.profile() as run:
        for _ in range(2):
            packed = pack_padded_sequence(floats(fill=None), LENGTHS, batch_first=True, enforce_sorted=False)
            output, (state, _) = lstm(packed)
            unpacked = torch.relu(pad_packed_sequence(output, batch_first=True, total_length=12)[0])
            (head(unpacked).sum() + last(state[-1]).sum() + flat(unpacked.reshape(-1, HIDDEN)).sum()).backward()
    layers = by_name(run)
    assert (layers["lstm"].forward.useful_macs, layers["lstm"].saved_macs) == (
        2 * USEFUL,
        2 * (36 - POSITIONS) * LSTM_MACS,
    )
    assert layers["head"].forward == type(run.forward)(2 * ROWS * 12 * HEAD_MACS, 2 * POSITIONS * HEAD_MACS)
    assert layers["last"].forward.useful_macs == 2 * ROWS * HIDDEN * 2
    assert layers["flat"].forward.useful_macs == 2 * POSITIONS * HIDDEN * 3
    assert layers["flat"].backward.useful_macs == 4 * POSITIONS * HIDDEN * 3
    assert len(run._result.batches) == len(run._result.steps) == 2
    assert run.what_if([5, 5], 2, "sorted").macs == 10 * (LSTM_MACS + HEAD_MACS + 3 * HIDDEN) + 2 * HIDDEN * 2


@pytest.mark.parametrize("given", [False, True])
def test_a_loop_over_a_cell_outside_any_model(given):
    cell, rows = nn.LSTMCell(FEATURES, HIDDEN), [torch.randn(n, FEATURES) for n in LENGTHS]
    x = floats(fill=None)
    with rp.profile(lengths=LENGTHS if given else None) as run:
        x, state = x if given else pad_sequence(rows, batch_first=True), None
        for t in range(WIDTH):
            state = cell(x[:, t], state)
    assert run.forward == type(run.forward)(ROWS * WIDTH * LSTM_MACS, USEFUL)


def test_a_model_that_pads_its_own_list_of_rows():
    class Pads(Dense):
        def forward(self, rows):
            return self.rnn(pad_sequence(rows, batch_first=True))[0]

    assert profiled(Pads(), [torch.randn(n, FEATURES) for n in LENGTHS]).forward.useful_macs == USEFUL


def test_packed_input_wastes_nothing():
    packed = pack_sequence([torch.randn(n, FEATURES) for n in LENGTHS], enforce_sorted=False)
    (layer,) = profiled(nn.LSTM(FEATURES, HIDDEN), packed).layers
    assert (layer.forward.waste, layer.saved_macs) == (0, (ROWS * WIDTH - POSITIONS) * LSTM_MACS)


def test_an_empty_row_costs_nothing():
    run = profiled(Dense(), floats(fill=None), lengths=[9, 0, 7, 2])
    assert run.forward.useful_macs == 18 * LSTM_MACS
