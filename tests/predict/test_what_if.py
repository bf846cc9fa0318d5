"""``what_if`` against batches that the tests form themselves."""

from dataclasses import replace
from fractions import Fraction
from itertools import permutations
from statistics import mean

import pytest

from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.predict.what_if import what_if
from jupyter_rnnprof.results.calibration import Calibration, Fit, Reach
from jupyter_rnnprof.results.formula import Factor, Formula, Term
from jupyter_rnnprof.results.layer import Scaling
from jupyter_rnnprof.speedup.sampler import BucketBatchSampler
from jupyter_rnnprof.support.errors import InputError
from tests.predict.made_up import BYTES, HEAD, RNN, Clock, formula, tagger

ROWS = preset("ud-ewt").sample(203).tolist()
DENSE, PACKED = tagger(), tagger(packed=True)


def chunks(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def steps(batches):
    return sum(len(batch) * max(batch) for batch in batches)


def with_cost(cost, **fields):
    return tagger(scaling=(Scaling("net.head", cost, Formula()),), **fields)


@pytest.mark.parametrize(
    ("name", "fixed", "random", "ordered"),
    [
        ("wikipedia", 50.03, 50.0, 0.00),
        ("squad", 55.20, 49.5, 0.04),
        ("ud-ewt", 89.74, 68.4, 1.69),
        ("librispeech", 48.26, 22.9, 0.12),
        ("ljspeech", 46.56, 37.3, 0.22),
    ],
)
def test_the_published_padding_shares(name, fixed, random, ordered):
    shares = {policy: 100 * what_if(DENSE, name, 32, policy).padding_share for policy in ("fixed", "random", "sorted")}
    assert (round(shares["fixed"], 2), round(shares["sorted"], 2)) == (fixed, ordered)
    assert shares["random"] == pytest.approx(random, abs=0.4)


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({"batching": "sorted"}, chunks(sorted(ROWS), 8)),
        ({"batching": "bucketed"}, [[ROWS[i] for i in batch] for batch in BucketBatchSampler(ROWS, 8)]),
        (
            {"batching": "token-budget", "max_tokens": 300},
            [[ROWS[i] for i in batch] for batch in BucketBatchSampler(ROWS, max_tokens=300)],
        ),
    ],
)
def test_policies_without_chance_are_exact(options, batches):
    found = what_if(DENSE, ROWS, 8, **options)
    assert (found.macs, found.backward_macs) == ((RNN + HEAD) * steps(batches), 2 * (RNN + HEAD) * steps(batches))
    assert (found.useful_macs, found.batches, found.exact) == ((RNN + HEAD) * sum(ROWS), len(batches), True)
    assert found.layers["net.head"].macs == HEAD * steps(batches)
    assert found.activation_bytes == BYTES * max(len(batch) * max(batch) for batch in batches)
    # Real steps that each attend to a padded batch.
    mixed = what_if(with_cost(formula(3, "L", "T")), ROWS, 8, **options)
    assert (mixed.macs, mixed.exact) == (sum(3 * sum(batch) * max(batch) for batch in batches), True)


def test_random_batches_give_the_mean_over_all_shuffles():
    rows = [1, 3, 3, 7, 12]
    shuffles = [chunks(order, 2) for order in permutations(rows)]
    found = what_if(DENSE, rows, 2)
    assert (found.macs, found.exact) == (round((RNN + HEAD) * mean(map(steps, shuffles))), False)
    assert "mean over all shuffles" in found.notes[0]
    expected = mean(sum(1000 * sum(batch) * max(batch) for batch in batches) for batches in shuffles)
    assert what_if(with_cost(formula(1000, "L", "T")), rows, 2).macs == round(expected)


def test_costs_that_no_shuffle_changes_are_exact():
    cost = formula(10**9, "L") + formula(10**9) + formula(10**9, rows=0)
    found = what_if(with_cost(cost), "wikipedia")
    wiki = preset("wikipedia")
    assert (found.macs, found.exact) == (10**9 * (wiki.total + wiki.count + wiki.count // 32), True)
    assert what_if(DENSE, [4, 9, 2], 3).exact


def test_fixed_batches_have_the_full_width_but_unpack_to_their_longest_row():
    rows = [1, 3, 3, 7, 12]
    assert what_if(DENSE, rows, 2, "fixed", 20).macs == (RNN + HEAD) * 5 * 20
    unpacked = mean(steps(chunks(order, 2)) for order in permutations(rows))
    assert what_if(PACKED, rows, 2, "fixed", 20).macs == RNN * 26 + round(HEAD * unpacked)
    assert what_if(PACKED, rows, 2, "fixed", 20, way="dense").macs == (RNN + HEAD) * 5 * 20


def test_packing_and_unpacking_give_the_other_models_counts():
    for one, variant, other in ((DENSE, "packed", PACKED), (PACKED, "dense", DENSE), (PACKED, "accelerated", PACKED)):
        assert what_if(one, ROWS, 8, "sorted", way=variant).layers == what_if(other, ROWS, 8, "sorted").layers
    assert what_if(DENSE, ROWS, way="packed").activation_bytes is None


def test_the_largest_packed_batch_is_near_that_of_a_real_shuffle():
    rows = preset("ud-ewt").sample(12_544).tolist()
    fullest = BYTES * max(map(sum, chunks(rows, 32)))
    assert fullest <= what_if(PACKED, rows).activation_bytes <= 1.3 * fullest


def test_truncation():
    found = what_if(DENSE, [2, 5, 9, 30], 2, "sorted", 6)
    assert (found.lost_steps, found.truncated_rows, found.real_steps) == (27, 2, 19)
    assert found.macs == (RNN + HEAD) * (2 * 5 + 2 * 6)


def test_a_second_sequence_is_a_stated_assumption():
    cross = Formula(((Fraction(7), Term(1, (Factor("T"), Factor("T", 1)))),))
    found = what_if(with_cost(cross, sequence_ratios=(1.0, 0.5)), [4, 10], 2, "sorted")
    assert (found.macs, found.useful_macs, found.exact) == (7 * 2 * 10 * 5, 7 * (4 * 2 + 10 * 5), False)
    assert "assumes" in found.notes[0]


@pytest.mark.parametrize("cost", [None, formula(1, "L", "L", "T")])
def test_a_cost_with_no_usable_formula_is_unknown_and_named(cost):
    found = what_if(replace(DENSE, scaling=(DENSE.scaling[0], Scaling("net.head", cost, None))), ROWS, 8, "sorted")
    assert (found.macs, found.useful_macs, found.layers["net.head"], found.exact) == (None, None, None, False)
    assert found.layers["net.rnn"].useful_macs == RNN * sum(ROWS)
    assert "net.head" in found.notes[0]
    assert "unknown" in str(found)


def test_no_model_is_not_zero_work():
    found = what_if(tagger([], layers=(), scaling=()), [2, 4], 2)
    assert (found.padding_share, found.macs, found.seconds, found.activation_bytes) == (0.25, None, None, None)


def test_uncounted_operators_make_a_lower_bound():
    found = what_if(tagger(uncounted={"my::scan": 2}), ROWS, 8, "sorted")
    assert not found.exact
    assert "lower bound: my::scan" in found.notes[0]


def test_time_comes_from_the_calibration():
    result = tagger(calibration=Clock(longest=15))
    found = what_if(result, [4, 10], 2)
    assert (found.seconds, found.extrapolated) == (pytest.approx(20e-5), False)
    assert found.interval == pytest.approx((20e-5 / 1.03, 20e-5 * 1.03))
    assert what_if(result, [4, 10], 2, way="packed").seconds == pytest.approx(14e-5 + 40e-4)
    assert what_if(result, [4, 16], 2).extrapolated
    assert what_if(result, [4, 10], way="accelerated").seconds is None


def test_the_lengths_seen_are_the_default():
    assert what_if(tagger([[1, 5], [2, 6]]), batch_size=2, batching="sorted").macs == (RNN + HEAD) * (4 + 12)


@pytest.mark.parametrize(
    ("result", "arguments", "message"),
    [
        (tagger([]), {}, "revealed no lengths"),
        (DENSE, {"lengths": [0, 0]}, "only rows of length zero"),
        (DENSE, {"batching": "shuffled"}, "not a batching policy"),
        (DENSE, {"batch_size": 0}, "batch_size is 0"),
        (DENSE, {"max_tokens": 500}, "token-budget"),
        (DENSE, {"way": True}, "Choose one of packed"),
        (tagger(layers=()), {"way": "packed"}, "no RNN"),
    ],
)
def test_bad_input_is_named(result, arguments, message):
    with pytest.raises(InputError, match=message):
        what_if(result, **arguments)


def test_the_column_that_was_read_is_named(tmp_path):
    for name in ("n_tokens", "seq_len"):  # The lengths are equal, so a cache could give the first name twice.
        (path := tmp_path / "train.csv").write_text(f"id,{name}\na,5\nb,9\n")
        assert f'train.csv, column "{name}"' in repr(what_if(DENSE, path, batching="bucketed", max_length=7))


def test_an_unpadded_fit_of_tiny_batches_never_beats_having_no_padding():
    def predicted(reach):
        fits = {"written": Fit({"padded": 1e-3}, reach=wide), "unpadded": Fit({"real": 1e-4}, reach=reach)}
        result = replace(DENSE, calibration=Calibration("dense", fits), comparison=None)
        return what_if(result, ROWS, way="unpadded").seconds

    wide, tiny = Reach(1, 64, 1, 512, 32_768), Reach(1, 2, 1, 4, 8)
    assert (predicted(tiny), predicted(wide)) == pytest.approx((1e-3 * sum(ROWS), 1e-4 * sum(ROWS)))
