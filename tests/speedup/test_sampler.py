import json
import pickle
import random
from itertools import chain, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from jupyter_rnnprof import BucketBatchSampler
from jupyter_rnnprof.lengths.presets import PRESETS, preset
from jupyter_rnnprof.support.errors import InputError

ROWS = preset("ud-ewt").sample(500).tolist()


@pytest.mark.parametrize("name", PRESETS)
def test_padding_is_under_five_percent_on_real_sets(name):
    rows = preset(name).sample(min(preset(name).count, 100_000))
    sampler = BucketBatchSampler(rows, batch_size=32, seed=3)
    sampler.set_epoch(2)
    assert 1 - rows.sum() / sum(len(batch) * rows[batch].max() for batch in sampler) < 0.05


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=50),
    st.fixed_dictionaries({"batch_size": st.integers(1, 9)})
    | st.fixed_dictionaries({"max_tokens": st.integers(30, 99)}),
    st.integers(1, 7),
)
def test_ranks_share_every_row_in_equally_many_batches(rows, option, world_size):
    samplers = [BucketBatchSampler(rows, rank=rank, world_size=world_size, **option) for rank in range(world_size)]
    ranks = [list(sampler) for sampler in samplers]
    assert len({*map(len, ranks), *map(len, samplers)}) == 1
    batches = list(chain(*ranks))
    drawn = list(chain(*batches))
    assert set(drawn) == set(range(len(rows)))
    assert len(drawn) == max(len(rows), len(batches))  # A row comes twice only if a batch would be empty.
    for batch in batches:
        assert 1 <= len(batch) <= option.get("batch_size", 99)
        assert len(batch) * max(rows[index] for index in batch) <= option.get("max_tokens", 999)


@pytest.mark.parametrize("rows", [ROWS, [7] * 64, list(range(1, 257))], ids=["real", "equal", "distinct"])
def test_each_epoch_and_seed_has_its_own_batches(rows):
    def batches(seed, epoch):
        sampler = BucketBatchSampler(rows, 8, seed)
        sampler.set_epoch(epoch)
        return [frozenset(batch) for batch in sampler]

    assert batches(0, 1) == batches(0, 1)
    for other in (batches(0, 0), batches(1, 0), batches(1, 1)):
        assert len(set(other) & set(batches(0, 1))) < len(other) / 2


def test_batches_do_not_come_in_order_of_length():
    widths = [max(ROWS[index] for index in batch) for batch in BucketBatchSampler(ROWS, 4)]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3


@pytest.mark.parametrize("option", [{"batch_size": 16}, {"max_tokens": 400, "rank": 1, "world_size": 2}])
def test_a_saved_state_resumes_once_where_it_stopped(option):
    sampler = BucketBatchSampler(ROWS, seed=5, **option)
    sampler.set_epoch(3)
    whole = list(sampler)
    first = list(islice(sampler, 4))
    resumed = BucketBatchSampler(ROWS, **option)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    resumed.set_epoch(3)
    assert first + list(resumed) == whole
    assert list(resumed) == whole
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(4)
    sampler.set_epoch(4)
    assert list(resumed) == list(sampler)


def test_a_finished_state_gives_way_only_to_a_later_epoch_that_was_just_chosen():
    sampler = BucketBatchSampler(ROWS)
    sampler.set_epoch(1)
    first, state = list(sampler), sampler.state_dict()
    sampler.set_epoch(2)
    second = list(sampler)
    sampler.load_state_dict(state)  # Rolling back.
    assert [list(sampler), list(sampler)] == [[], first]
    for epoch, batches in ((None, second), (1, [])):
        sampler.set_epoch(2)
        sampler.load_state_dict(state)
        if epoch:
            sampler.set_epoch(epoch)
        assert list(sampler) == batches


def test_a_pickled_sampler_follows_a_framework_and_leaves_the_original_alone():
    original = BucketBatchSampler(ROWS)
    original.sampler.set_epoch(1)
    twin = pickle.loads(pickle.dumps(original))
    twin.sampler.set_epoch(2)
    assert [each.state_dict()["epoch"] for each in (original, twin)] == [1, 2]
    twin.sampler = twin  # What users wrote to reach set_epoch before there was such an attribute.


def test_consumed_makes_resuming_exact_although_workers_draw_ahead():
    whole, seen, state = list(BucketBatchSampler(ROWS, 64)), [], None
    for _ in range(3):
        sampler = BucketBatchSampler(ROWS, 64)
        if state:
            sampler.load_state_dict(state)
        part = [batch.tolist() for batch in islice(DataLoader(range(500), batch_sampler=sampler, num_workers=1), 3)]
        seen, state = seen + part, sampler.state_dict(consumed=len(part))
    assert seen == whole


def test_global_generators_are_untouched():
    def states():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        )

    before = states()
    list(BucketBatchSampler(ROWS))
    assert states() == before


def test_a_state_from_other_data_or_settings_is_refused():
    state = BucketBatchSampler(ROWS).state_dict()
    for other, cause in ((BucketBatchSampler(ROWS[::-1]), "lengths"), (BucketBatchSampler(ROWS, 8), "batch_size")):
        with pytest.raises(InputError, match=cause):
            other.load_state_dict(state)
    with pytest.raises(InputError, match="format 2"):
        BucketBatchSampler(ROWS).load_state_dict(state | {"version": 2})


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([3, 90], {"max_tokens": 50}, "Row 1 has length 90.*max_tokens=50"),
        ([3], {"max_tokens": 50, "batch_size": 2}, "Give one"),
        ([3], {"batch_size": 0}, "batch_size"),
        ([3], {"rank": 2, "world_size": 2}, "rank"),
        ([], {}, "no lengths"),
        ("squad", {}, "histogram"),
    ],
)
def test_bad_arguments_are_named(lengths, options, cause):
    with pytest.raises(InputError, match=cause):
        BucketBatchSampler(lengths, **options)


def test_with_reshuffle_each_pass_is_the_next_epoch_unless_one_is_chosen():
    lengths = list(range(1, 41))
    plain, sampler = BucketBatchSampler(lengths, 4), BucketBatchSampler(lengths, 4, reshuffle=True)

    def epoch(number):
        plain.set_epoch(number)
        return list(plain)

    iter(sampler)  # As a loader with workers makes one, and drops it.
    assert [list(sampler), next(iter(sampler)), list(sampler)] == [epoch(0), epoch(1)[0], epoch(2)]
    sampler.set_epoch(7)
    assert [list(sampler), list(sampler)] == [epoch(7), epoch(8)]
    next(iter(sampler))
    resumed = BucketBatchSampler(lengths, 4, reshuffle=True)
    resumed.load_state_dict(sampler.state_dict())
    assert [list(resumed), list(resumed)] == [epoch(9)[1:], epoch(10)]


@pytest.mark.parametrize(("rows", "world_size", "batches"), [(43, 1, 10), (43, 3, 3), (3, 1, 0)])
def test_drop_last_gives_only_full_batches_and_leaves_out_other_rows_each_epoch(rows, world_size, batches):
    ranks = [
        BucketBatchSampler(range(1, rows + 1), 4, 0, rank, world_size, drop_last=True) for rank in range(world_size)
    ]
    drawn = []
    for epoch in range(2):
        for sampler in ranks:
            sampler.set_epoch(epoch)
            assert list(map(len, sampler)) == [4] * batches == [4] * len(sampler)
        drawn.append({row for sampler in ranks for batch in sampler for row in batch})
    assert len(drawn[0]) == 4 * batches * world_size
    assert drawn[0] != drawn[1] or not batches
    with pytest.raises(InputError, match="drop_last"):
        BucketBatchSampler([1], max_tokens=9, drop_last=True)


def test_a_large_seed_survives_a_json_tool_that_holds_numbers_as_floats():
    saved, resumed = BucketBatchSampler(ROWS, seed=2**63 + 1), BucketBatchSampler(ROWS)
    resumed.load_state_dict(json.loads(json.dumps(saved.state_dict()), parse_int=float))
    assert list(resumed) == list(saved)
    with pytest.raises(InputError, match="rounded"):
        resumed.load_state_dict(saved.state_dict() | {"seed": float(2**63 + 1)})
