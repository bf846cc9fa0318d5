"""The cell's policy is recognised from its batches alone."""

import numpy as np
import pytest

import jupyter_rnnprof.speedup.sampler as sampling
from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.predict.observed import Setting, observed_in, written_variant
from jupyter_rnnprof.results.loop import UserLoop
from tests.predict.made_up import shuffled, tagger


def chunks(rows, size):
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


@pytest.mark.parametrize("name", ["ud-ewt", "librispeech", "squad"])
def test_each_policy_is_recognised(name):
    rows = preset(name).sample(1000)
    longest = int(rows.max())

    def setting(batches, **more):
        return observed_in(tagger([[int(n) for n in batch] for batch in batches], **more)).setting

    assert setting(chunks(rows, 16)) == Setting("random", 16)
    assert setting(chunks(rows, 16), width=longest + 5) == Setting("fixed", 16, longest + 5)
    assert setting(chunks(np.sort(rows), 16)) == Setting("sorted", 16)
    assert setting(chunks(np.sort(rows)[::-1], 16) * 2) == Setting("sorted", 16)
    assert setting([rows[batch] for batch in sampling.BucketBatchSampler(rows, 16)]) == Setting("bucketed", 16)
    found = setting([rows[batch] for batch in sampling.BucketBatchSampler(rows, max_tokens=12 * longest)])
    assert found.batching == "token-budget"
    assert 11 * longest <= found.max_tokens <= 12 * longest


def test_one_batch_run_many_times_is_no_policy():
    seen = observed_in(tagger([[9, 4, 2]] * 10))
    assert (seen.setting, seen.can_reorder) == (Setting("random", 3), False)
    assert (seen.epoch.batch_count, seen.epoch.padded_positions, seen.epoch.real_positions) == (10, 270, 150)


def test_the_seen_epoch_has_the_cells_own_padding():
    result = tagger(shuffled(7))
    assert observed_in(result).epoch.padding_share == pytest.approx(result.padding_share)


def test_nothing_is_seen_without_lengths():
    assert observed_in(tagger([])) is None


def test_the_written_variant():
    assert [written_variant(each) for each in (tagger(), tagger(packed=True), tagger(layers=()))] == [
        "dense",
        "packed",
        None,
    ]


def passes(rows, count, size=8):
    shuffles = (np.random.default_rng(seed).permutation(rows).tolist() for seed in range(count))
    return [order[start : start + size] for order in shuffles for start in range(0, len(rows), size)]


@pytest.mark.parametrize(("count", "left_out"), [(2, 0), (10, 0), (3, 2)])
def test_rows_that_come_round_again_are_counted_once(count, left_out):
    rows = shuffled(1, 43)[0]
    batches = passes(rows, count)
    seen = observed_in(tagger(batches[: len(batches) - left_out]))
    assert sorted(seen.dataset.rows()) == sorted(rows)


@pytest.mark.parametrize("batches", [shuffled(30, 4), [[5] * 4] * 6, [[10] * 4] * 8 + [[99] * 4]])
def test_rows_that_are_only_alike_are_not_taken_for_repeats(batches):
    assert observed_in(tagger(batches)).dataset.count == 4 * len(batches)


def test_the_loader_tells_the_size_of_a_pass_that_dropped_rows_or_was_cut_short():
    dropping = [batch for batch in passes(shuffled(1, 43)[0], 5) if len(batch) == 8]
    assert observed_in(tagger(dropping, loop=UserLoop(dataset_rows=43))).dataset.count == 43
    early = observed_in(tagger(shuffled(2), loop=UserLoop(dataset_rows=6400)))
    assert (early.rows.count, early.dataset.count, early.dataset.mean) == (64, 6400, pytest.approx(early.rows.mean))
