import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths import batching
from jupyter_rnnprof.lengths.batching import POLICIES, example_batches, plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.support.errors import InputError

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
some_rows = st.lists(st.integers(0, 40), min_size=1, max_size=60)


def chunks(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def assert_same_shapes(epoch, batches, passes=1):
    positions = defaultdict(list)
    for batch in batches:
        positions[len(batch), max(batch)].append(sum(batch))
    shapes = list(zip(epoch.rows.tolist(), epoch.widths.tolist(), strict=True))
    assert sorted(shapes) == sorted(positions)
    assert epoch.batches.tolist() == pytest.approx([len(positions[shape]) / passes for shape in shapes], rel=1e-9)
    assert epoch.mean_real_positions.tolist() == pytest.approx(
        [np.mean(positions[shape]) for shape in shapes], rel=1e-9
    )


@pytest.mark.parametrize(
    ("name", "fixed", "random", "pooled", "in_order"),
    [
        ("wikipedia", 50.03, 50.0, 1.8, 0.00),
        ("squad", 55.20, 49.5, 1.8, 0.04),
        ("ud-ewt", 89.74, 68.4, 8.0, 1.69),
        ("librispeech", 48.26, 22.9, 1.3, 0.12),
        ("ljspeech", 46.56, 37.3, 1.7, 0.22),
    ],
)
def test_the_real_sets_give_their_simulated_padding(name, fixed, random, pooled, in_order):
    percent = {policy: 100 * plan_epoch(preset(name), policy).padding_share for policy in (*POLICIES, "pooled")}
    assert (percent["fixed"], percent["sorted"]) == pytest.approx((fixed, in_order), abs=0.005)
    assert (percent["random"], percent["pooled"]) == pytest.approx((random, pooled), abs=0.3)
    assert max(percent["bucketed"], percent["token-budget"]) < 2.5


@quick
@given(some_rows, st.integers(1, 70), st.none() | st.integers(1, 50))
def test_fixed_and_sorted_equal_really_batching(rows, size, cut):
    kept = sorted(min(row, cut or row) for row in rows)
    epoch = plan_epoch(Lengths.from_rows(rows), "sorted", size, cut)
    assert_same_shapes(epoch, chunks(kept, size))
    assert epoch.padded_positions == sum(len(batch) * max(batch) for batch in chunks(kept, size))
    assert (epoch.real_positions, epoch.lost_positions) == (sum(kept), sum(rows) - sum(kept))
    assert epoch.truncated_rows == sum(row > (cut or row) for row in rows)
    fixed = plan_epoch(Lengths.from_rows(rows), "fixed", size, cut)
    assert fixed.padded_positions == len(rows) * (cut or max(rows))
    assert dict(zip(fixed.rows, fixed.batches, strict=True)) == Counter(map(len, chunks(rows, size)))


@pytest.mark.parametrize("size", [1, 2, 4, 6, 9])
def test_random_is_the_mean_over_every_shuffle(size):
    rows = [0, 3, 3, 4, 9, 20]
    every = [batch for order in itertools.permutations(rows) for batch in chunks(order, size)]
    assert_same_shapes(plan_epoch(Lengths.from_rows(rows), "random", size), every, math.factorial(len(rows)))


@pytest.mark.parametrize("count", [128, 64_000, 64 * 10**9])
def test_random_stays_accurate_for_any_number_of_rows(count):
    epoch = plan_epoch(Lengths.from_histogram([1, 2], [count - count // 64, count // 64]), "random", 64)
    chance = math.comb(count - count // 64, 64) / math.comb(count, 64)
    assert epoch.batches[0] == pytest.approx(chance * count / 64, rel=1e-10)


@quick
@given(some_rows, st.integers(1, 20), st.integers(40, 300))
def test_bucketed_figures_are_the_samplers_first_epoch(rows, size, budget):
    for policy, option in (("bucketed", {"batch_size": size}), ("token-budget", {"max_tokens": budget})):
        batches = [[rows[index] for index in batch] for batch in rp.BucketBatchSampler(rows, **option)]
        assert_same_shapes(plan_epoch(Lengths.from_rows(rows), policy, **option), batches)


@pytest.mark.parametrize("policy", ["bucketed", "token-budget"])
def test_a_stand_in_for_many_rows_is_close_and_says_so(policy):
    lengths = preset("wikipedia").scaled(5 * batching.SIMULATED_ROWS)
    epoch, rows = plan_epoch(lengths, policy), lengths.rows()
    sampler = rp.BucketBatchSampler(rows, max_tokens=epoch.max_tokens)
    assert epoch.padded_positions == pytest.approx(sum(len(batch) * rows[batch].max() for batch in sampler), rel=2e-3)
    assert epoch.basis == "estimated"
    assert "100,000" in epoch.method


def test_exact_positions_do_not_overflow():
    epoch = plan_epoch(Lengths.from_histogram([1, 2 * 10**9], [1, 10**11]), "fixed")
    assert (epoch.padded_positions, epoch.real_positions) == (2 * 10**9 * (10**11 + 1), 2 * 10**20 + 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_example_batches_stand_for_the_pass(policy):
    epoch = plan_epoch(preset("ljspeech"), policy, max_length=150)
    batches = example_batches(epoch, 9)
    padded = [len(batch) * (150 if policy == "fixed" else max(batch)) for batch in batches]
    assert len(batches) == 9
    assert np.mean(padded) == pytest.approx(epoch.padded_positions / epoch.batch_count, rel=0.03)
    assert np.mean([sum(batch) for batch in batches]) == pytest.approx(
        epoch.real_positions / epoch.batch_count, rel=0.03
    )
    assert sorted(example_batches(plan_epoch(Lengths.from_rows([2, 2, 3]), policy))[0]) == [2, 2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": "smart"}, "not a batching policy"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": float("inf")}, "batch_size"),
        ({"max_length": 2.5}, "max_length"),
        ({"policy": "token_budget", "max_tokens": 8}, "length 9"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        plan_epoch(Lengths.from_rows([3, 9]), **options)


def test_rows_alone_have_exactly_no_padding():
    assert plan_epoch(Lengths.from_rows([10, 6, 3, 1, 8, 8, 2, 2]), "random", 1).padding_share == 0
