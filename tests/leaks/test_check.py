"""What the check covers, what it says when it cannot tell, and what it costs."""

import itertools
import linecache
import os

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import jupyter_rnnprof as rp
from jupyter_rnnprof.rerun import child, sample
from jupyter_rnnprof.results.leak import Cause
from jupyter_rnnprof.results.variant import Variant
from tests.leaks import models
from tests.leaks.models import CLEAN, LEAKING, LENGTHS, SIZE, Net, batch

BODIES = {name: case.body for name, case in (LEAKING | CLEAN).items()}


def checked(body, ids=None, lengths=LENGTHS, **options):
    model = Net(BODIES.get(body, body))
    with rp.profile(**options) as run:
        model(batch() if ids is None else ids, lengths)
    found = run.leaks()
    return found, run._result.leak_check


def test_without_re_runs_nothing_is_called_clean():
    found, check = checked("packed_final_state", rerun=False)
    assert (found, check.unchecked) == (None, {"model": "re-runs were turned off"})


def test_a_run_without_padding_is_not_called_clean():
    lengths = torch.tensor([6, 6, 6])
    found, check = checked("last_column", batch(lengths=lengths), lengths)
    assert (found, check.unchecked) == (None, {"model": "none of its batches had padding"})


def test_unknown_lengths_are_not_called_clean():
    model = nn.LSTM(SIZE, SIZE, batch_first=True)
    with rp.profile() as run:
        model(torch.randn(3, 7, SIZE))
    assert run.leaks() is None


def test_a_model_of_one_width_cannot_be_checked():
    found, check = checked(lambda m, x, n, real: m.linear(x) + m.places.weight[:14])
    assert found is None
    assert "one width" in check.unchecked["model"]


def test_noise_that_no_seed_settles_is_no_leak_and_not_clean():
    generator = torch.Generator().manual_seed(0)
    found, check = checked(lambda m, x, n, real: m.linear(x) + torch.poisson(torch.ones_like(x), generator))
    assert found is None
    assert "from one call to the next" in check.unchecked["model"]


def test_one_row_padded_to_a_fixed_width_is_checked():
    lengths = torch.tensor([5])
    assert checked("last_column", batch(lengths=lengths, width=9), lengths)[0][0].cause is Cause.LAST_COLUMN
    assert checked("last_real_position", batch(lengths=lengths, width=9), lengths)[0] == ()


def test_a_long_row_is_thinned_unless_an_index_comes_with_it():
    lengths = torch.tensor([300, 200, 250])
    [leak], _ = checked("last_column", batch(lengths=lengths), lengths)
    assert leak.row.width <= 64

    class Early(Net):
        def forward(self, ids, stops):
            return models.mean(self.linear(self.embed(ids)), torch.arange(ids.size(1)) < stops[:, None] * 2)

    model = Early(None)
    with rp.profile() as run:
        model(batch(lengths=lengths), lengths // 2 - 1)
    assert run.leaks() == ()


@pytest.mark.parametrize("reads", [False, True])
def test_a_returned_final_state_leaks_only_if_the_cell_reads_it(reads):
    rnn, x = nn.GRU(SIZE, SIZE, batch_first=True), torch.randn(5, 14, SIZE) * (batch() != 0)[..., None]
    with rp.profile() as run:
        out, state = rnn(x)
        (state if reads else out).tanh()
    assert [(leak.layer, leak.cause) for leak in run.leaks()] == [("rnn", Cause.FINAL_STATE)] * reads


def test_a_pooled_output_beside_another_counts_though_nothing_reads_it():
    [leak], _ = checked(lambda m, x, n, real: (out := m.rnn(x)[0], out.mean(1)))
    assert leak.cause is Cause.MEAN


@pytest.mark.parametrize(("pool", "causes"), [(lambda out: out.sum(1), []), (lambda out: out.mean(1), [Cause.MEAN])])
def test_a_model_that_is_given_packed_rows(pool, causes):
    class Unpacks(Net):
        def forward(self, rows):
            return pool(pad_packed_sequence(self.both(rows)[0], True)[0])

    model = Unpacks(None)
    with rp.profile() as run:
        model(pack_padded_sequence(torch.randn(5, 14, SIZE), LENGTHS, True, False))
    assert [leak.cause for leak in run.leaks()] == causes


@pytest.mark.parametrize(("read", "causes"), [(0, []), (1, [Cause.MEAN])])
def test_once_the_cell_reads_an_output_the_others_do_not_count(read, causes):
    model = Net(lambda m, x, n, real: (out := m.linear(x), m.head(out.mean(1))))
    with rp.profile() as run:
        model(batch(), LENGTHS)[read].tanh()
    assert [leak.cause for leak in run.leaks()] == causes


@pytest.mark.parametrize("lengths", [torch.tensor([30, 21, 26]), torch.tensor([300, 200, 250])])
def test_a_marker_that_thinning_drops_is_no_leak(lengths):
    ids = batch(lengths=lengths).clamp(max=40)
    ids[:, 1] = 49

    def at_the_marker(m, x, n, real):
        return (m.score(x).masked_fill((m.ids != 49)[..., None], -1e9).softmax(1) * m.linear(x)).sum(1)

    assert checked(at_the_marker, ids, lengths)[0] == ()


def test_an_argument_that_holds_for_one_width_only_raises_no_alarm():
    class Told(Net):
        def forward(self, ids, pads):
            return models.mean(self.linear(self.embed(ids)), torch.arange(ids.size(1)) < ids.size(1) - pads[:, None])

    model, lengths = Told(None), torch.tensor([14, 11, 12])
    with rp.profile() as run:
        model(batch(lengths=lengths), 14 - lengths)
    assert run.leaks() is None


def test_features_that_are_by_chance_as_many_as_the_positions_raise_no_alarm():
    class Featured(Net):
        def forward(self, ids, features):
            return models.mean(self.linear(self.embed(ids)), ids != 0) + features.mean(1, keepdim=True)

    model = Featured(None)
    with rp.profile() as run:
        model(batch(), torch.randn(5, 14))
    assert not run.leaks()


def test_a_metric_that_the_cell_ignores_beside_its_loss_is_no_leak():
    def with_confidence(m, x, n, real):
        return nn.functional.cross_entropy(m.head(x).mT, m.ids, ignore_index=0), m.head(x).amax(2).mean()

    model = Net(with_confidence)
    with rp.profile() as run:
        model(batch(), LENGTHS)[0].backward()
    assert run.leaks() == ()


def test_a_causal_mask_of_floats_is_made_at_each_width():
    class Causal(Net):
        def forward(self, ids, ahead):
            return self.encoder(self.embed(ids), ahead)

    model = Causal(None)
    with rp.profile() as run:
        model(batch(), nn.Transformer.generate_square_subsequent_mask(14))
    assert run.leaks() == ()


def test_a_maximum_that_padding_wins_only_in_short_rows_is_found():
    lengths = torch.tensor([120, 90, 101, 64])
    [leak], _ = checked(lambda m, x, n, real: m.conv(x.mT).relu().amax(2), batch(lengths=lengths), lengths)
    assert leak.cause is Cause.MAX
    assert "shortened row" in leak.sentence


def test_a_second_sequence_is_checked_though_no_row_is_padded_in_both():
    class Pair(Net):
        def forward(self, first, second):
            return self.rnn(self.embed(first))[0] + self.rnn(self.embed(second))[0].mean(1, keepdim=True)

    model = Pair(None)
    with rp.profile() as run:
        model(batch(lengths=torch.tensor([5, 9, 6, 9])), batch(lengths=torch.tensor([12, 7, 12, 8])))
    assert [leak.cause for leak in run.leaks()] == [Cause.MEAN]


def test_padded_letters_inside_words_are_not_called_clean():
    class Spells(Net):
        def forward(self, words, c):
            letters = self.rnn(self.embed(c.flatten(0, 1)))[1][0][-1]
            return self.rnn(self.embed(words) + letters.view(*words.shape, -1))[0]

    model, words = Spells(None), batch()
    with rp.profile() as run:
        model(words, words[..., None] * (torch.arange(6) <= words[..., None] % 6))
    assert run.leaks() is None


@pytest.mark.parametrize(
    ("name", "causes"), [("dense_bidirectional", [Cause.REVERSE_DIRECTION]), ("causal_convolutions", None)]
)
def test_a_model_that_returns_lists_can_leak_but_is_not_called_clean(name, causes):
    found, _ = checked(lambda *given: BODIES[name](*given).argmax(-1).tolist())
    assert (found and [leak.cause for leak in found]) == causes


def test_running_dense_is_not_called_harmless_if_the_cell_relies_on_unpacked_zeros():
    model = Net(lambda m, x, n, real: models.packed(m.rnn, x, n)[0])
    with rp.profile() as run:
        model(batch(), LENGTHS).sum(1) / LENGTHS[:, None]
    assert run.leaks() == ()
    assert run._result.leak_check.effect is None


def test_a_leak_in_a_scripted_layer_gets_its_layer_and_size():
    class Centre(nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    model = nn.Sequential(nn.Embedding(50, SIZE, 0), nn.Linear(SIZE, SIZE), torch.jit.script(Centre()))
    with rp.profile() as run:
        model(batch())
    assert [(leak.layer, leak.cause) for leak in run.leaks()] == [("model.2", Cause.OTHER)]


def test_a_mask_that_only_validation_forgets_is_found_in_ten_re_runs_of_a_few_rows(tmp_path):
    parent, log = os.getpid(), tmp_path / "calls"

    def body(m, x, n, real):
        with log.open("a") as file:
            print(os.getpid() != parent, len(x), file=file)
        return m.attention(x, x, x, ~real if m.training else None)[0]

    model = Net(body)
    with rp.profile() as run:
        for training in (True, False):
            model.train(training)(batch(), LENGTHS)
    assert run.forward.waste
    log.write_text("")
    assert [leak.cause for leak in run.leaks()] == [Cause.MISSING_MASK]
    calls = log.read_text().splitlines()
    assert set(calls) == {"True 2", "True 3"}
    assert len(calls) == run._result.leak_check.reruns <= 10


@pytest.mark.parametrize("held", [False, True])
def test_a_large_models_waste_waits_for_the_check_only_if_it_is_the_last_chance(held, monkeypatch):
    monkeypatch.setattr(sample, "SMALL_MODEL_BYTES", 0)
    kept = [nn.Sequential(nn.Embedding(50, SIZE, 0), nn.Linear(SIZE, SIZE), nn.Softmax(1))]
    with rp.profile() as run:
        (kept[0] if held else kept.pop())(batch())
    assert (run._result.leak_check is None) == held
    assert [leak.cause for leak in run.leaks()] == [Cause.SOFTMAX]


def test_a_fresh_process_finds_the_leak_and_its_line_is_quoted_from_the_users_cell(monkeypatch):
    source = "def body(m, x, n, real):\n    return m.linear(x).mean(1)\n"
    monkeypatch.setitem(linecache.cache, "a-cell.py", (len(source), None, source.splitlines(True), "a-cell.py"))
    monkeypatch.setattr(child, "can_fork", lambda: False)
    exec(compile(source, "a-cell.py", "exec"), names := {})
    [leak], _ = checked(names["body"])
    assert "(a-cell.py:2: return m.linear(x).mean(1))" in leak.sentence


def test_the_check_leaves_the_model_and_the_random_numbers_alone():
    model = Net(BODIES["batch_norm_over_positions"]).bfloat16()
    with rp.profile() as run:
        model(batch(), LENGTHS)
    before = [one.clone() for one in (torch.get_rng_state(), *model.state_dict().values())]
    assert run.leaks()
    after = (torch.get_rng_state(), *model.state_dict().values())
    assert all(itertools.starmap(torch.equal, zip(before, after, strict=True)))
    assert model.drop.training
    assert model.head.weight.dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("body", "variant", "changes", "mends"),
    [
        (lambda m, x, n, real: m.head(models.packed(m.rnn, x, n)[0]), Variant.DENSE, False, False),
        ("sum_of_unpacked_outputs", Variant.DENSE, True, False),
        ("packed_final_state", Variant.DENSE, True, False),
        ("packed_bidirectional_tagger", Variant.DENSE, True, False),
        ("last_real_position", Variant.PACKED, False, False),
        ("time_major_inside", Variant.PACKED, False, False),
        ("dense_bidirectional", Variant.PACKED, True, True),
        ("dense_final_state", Variant.PACKED, True, True),
        (lambda m, x, n, real: m.both(x)[0][:, -1], Variant.PACKED, True, False),
        ("last_column", Variant.PACKED, True, False),
    ],
)
def test_the_other_variant_is_judged_on_the_whole_models_results(body, variant, changes, mends):
    effect = checked(body)[1].effect
    assert (effect.variant, effect.difference > 0, effect.mends) == (variant, changes, mends)
