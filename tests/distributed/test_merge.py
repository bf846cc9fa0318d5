from dataclasses import replace

import numpy as np
import pytest

from jupyter_rnnprof.distributed.folder import read_folder
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.layer import Scaling
from jupyter_rnnprof.results.ranks import Origin, Ranks, name_ranks
from jupyter_rnnprof.results.timing import Step
from jupyter_rnnprof.speedup.sampler import BucketBatchSampler
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.views.document.blocks import Chart, Document, Findings, Table
from jupyter_rnnprof.views.document.stored import to_json
from jupyter_rnnprof.views.panel import ranks as view
from tests.results.leaks import CLEAN, LOSS, REVERSE, UNCHECKED, leaking, with_effect
from tests.results.simulated import MACS_PER_POSITION, SECONDS_PER_POSITION, forward_seconds, job, run

UNEVEN = [[[10, 5], [4, 4], [6, 1]], [[2, 2], [9, 3], [6, 6]]]


def write(folder, results):
    for result in results:
        storage.save(result, folder / f"rank-{result.ranks.origin.rank:05d}.json")
    return folder


def random_batches(ranks, steps, rows=8):
    return np.random.default_rng(0).lognormal(3, 0.6, (ranks, steps, rows)).astype(int).clip(1).tolist()


def true_times(batches_by_rank):
    """The mean waiting of a rank, and the job's time."""
    seconds = np.array([[3 * forward_seconds(lengths) for lengths in batches] for batches in batches_by_rank])
    return (seconds.max(axis=0) - seconds).mean(axis=0).sum(), seconds.max(axis=0).sum()


def test_work_is_summed_and_time_is_the_mean(tmp_path):
    results = job(UNEVEN)
    merged = read_folder(write(tmp_path, results))
    assert merged.forward == Cost(MACS_PER_POSITION * (40 + 34), MACS_PER_POSITION * (30 + 28))
    assert merged.layers[0].calls == merged.evidence[0].calls == 6
    assert merged.layers[0].parameters == 500
    assert merged.layers[0].seconds == pytest.approx((results[0].timing.forward + results[1].timing.forward) / 2)
    assert merged.timing.forward == pytest.approx(merged.layers[0].seconds)
    assert [member.padding_share for member in merged.ranks.members] == pytest.approx([10 / 40, 6 / 34])
    assert merged.spans == results[0].spans


@pytest.mark.parametrize(("seconds", "mean"), [((1.0, 3.0), 2.0), ((1.0, None), None)])
def test_a_layer_s_backward_time_is_the_mean_if_every_rank_has_one(seconds, mean):
    pairs = zip(job(UNEVEN), seconds, strict=True)
    results = [replace(one, layers=(replace(one.layers[0], backward_seconds=time),)) for one, time in pairs]
    assert merge(results).layers[0].backward_seconds == mean


def test_one_rank_with_unknown_lengths_makes_the_total_waste_unknown():
    first, second = job(UNEVEN)
    blind = replace(second, batches=(), layers=(replace(second.layers[0], forward=Cost(34_000, None)),))
    merged = merge([first, blind])
    assert merged.forward.useful_macs is None
    assert merged.ranks.members[1].padding_share is None
    assert (merged.ranks.waiting.driver, merged.ranks.waiting.bucketed_seconds) == ("MACs", None)


def test_waiting_is_the_time_of_the_steps_that_a_rank_is_short_of_the_longest_batch():
    ranks = merge(job(UNEVEN)).ranks
    each = 3 * SECONDS_PER_POSITION
    assert ranks.waiting.step_seconds == pytest.approx([each * 16 / 2, each * 10 / 2, 0])
    assert ranks.waiting.slowest == (0, 1, None)
    assert [member.waiting_seconds for member in ranks.members] == pytest.approx([each * 10, each * 16])
    assert [member.slowest_steps for member in ranks.members] == [1, 1]


def test_what_bucketing_recovers_is_what_the_sampler_would_give():
    batches = random_batches(8, 50)
    lengths = np.ravel(batches)
    dealt = [[lengths[rows] for rows in BucketBatchSampler(lengths, 8, rank=rank, world_size=8)] for rank in range(8)]
    (waited, took), (would_wait, would_take) = true_times(batches), true_times(dealt)
    waiting = merge(job(batches)).ranks.waiting
    assert waiting.seconds == pytest.approx(waited)
    assert waiting.recovered_seconds == pytest.approx(waited - would_wait, rel=0.02)
    assert waiting.bucketed_saving == pytest.approx(took - would_take, rel=0.02)


def test_noise_and_stalls_in_the_times_are_not_taken_for_waiting():
    batches, random = random_batches(16, 40), np.random.default_rng(1)

    def shaken(step):
        factor = random.lognormal(0, 0.1) * (20 if random.random() < 0.02 else 1)
        return replace(step, forward_seconds=step.forward_seconds * factor)

    results = [replace(result, steps=tuple(map(shaken, result.steps))) for result in job(batches)]
    assert merge(results).ranks.waiting.seconds == pytest.approx(true_times(batches)[0], rel=0.1)


def test_the_time_to_communicate_is_not_taken_for_waiting():
    batches = random_batches(4, 30)
    results = [
        replace(each, steps=tuple(replace(step, backward_seconds=step.backward_seconds + 0.5) for step in each.steps))
        for each in job(batches)
    ]
    assert merge(results).ranks.waiting.seconds == pytest.approx(true_times(batches)[0])


def test_ranks_that_accumulate_gradients_wait_only_for_the_sum_of_their_batches():
    batches = random_batches(4, 13)
    seconds = np.array([[3 * forward_seconds(lengths) for lengths in own] for own in batches])
    groups = seconds[:, :12].reshape(4, 4, 3).sum(axis=2)  # The thirteenth step never reaches a meeting.
    waits = np.zeros((4, 13))
    waits[:, 2::3] = groups.max(axis=0) - groups
    unsynced = [step for step in range(13) if step % 3 != 2]
    results = [
        run(own, (2 / 3 * seconds[rank] + waits[rank]).tolist(), Ranks(4, Origin(rank)).ended(unsynced))
        for rank, own in enumerate(batches)
    ]
    waiting = merge(results).ranks.waiting
    assert waiting.step_seconds == pytest.approx(waits[:, 2::3].mean(axis=0))
    assert waiting.slowest == tuple(groups.argmax(axis=0))


def test_a_pipelines_later_stages_keep_their_formulas(tmp_path):
    results = [
        replace(result, layers=(replace(result.layers[0], name=name),), scaling=(Scaling(name, None, None),))
        for result, name in zip(job(random_batches(3, 2)), ["first", "first", "second"], strict=True)
    ]
    assert [each.layer for each in read_folder(write(tmp_path, results)).scaling] == ["first", "second"]


def test_an_evaluation_on_one_rank_does_not_shift_its_steps():
    first, second = job(UNEVEN)
    steps = (Step(0.0, 1.0, 0.0, 10**6), *first.steps)
    shifted = replace(first, steps=steps, batches=tuple(replace(each, step=each.step + 1) for each in first.batches))
    assert merge([shifted, second]).ranks.waiting == merge([first, second]).ranks.waiting


def test_equal_work_waits_for_nothing_and_no_backward_is_unknown():
    results = job([[[5, 3], [5, 1]], [[5, 5], [2, 5]]])
    assert merge(results).ranks.waiting.seconds == 0
    assert "equal work" in view.text(merge(results))
    served = [
        replace(each, steps=tuple(replace(step, backward_seconds=0.0) for step in each.steps)) for each in results
    ]
    assert merge(served).ranks.waiting is None
    assert "unknown" in view.text(merge(served)).splitlines()[0]


def test_missing_ranks_are_named(tmp_path):
    results = job(random_batches(8, 3))
    merged = read_folder(write(tmp_path, [results[rank] for rank in (1, 2, 6, 7)]))
    assert merged.ranks.missing == (0, 3, 4, 5)
    assert "Missing: ranks 0, 3-5." in view.text(merged)
    assert set(merged.ranks.waiting.slowest) <= {1, 2, 6, 7}
    assert name_ranks(range(0, 100, 2)).endswith("44, 46 and 26 more")


@pytest.mark.parametrize(("ranks", "name", "started"), [(3, "earlier", 99), (4, "job", 99), (3, "job", 50)])
def test_files_of_an_earlier_job_are_left_out_and_named(tmp_path, ranks, name, started):
    write(tmp_path, job(random_batches(ranks, 3), name, started))
    merged = read_folder(write(tmp_path, job(random_batches(3, 3))[:2]))
    assert merged.ranks.missing == (2,)
    assert "rank-00002.json" in merged.notes[0].text


def test_ranks_started_by_hand_one_after_another_are_merged_with_a_note(tmp_path):
    merged = read_folder(write(tmp_path, [job(UNEVEN, "", 50)[0], job(UNEVEN, "", 100)[1]]))
    assert not merged.ranks.missing
    assert "may be from different jobs: rank 0" in merged.notes[0].text


def test_a_cut_file_is_named_and_other_files_are_ignored(tmp_path):
    (write(tmp_path, job(UNEVEN)) / "config.json").write_text("{")
    assert len(read_folder(tmp_path).ranks.members) == 2
    (path := tmp_path / "rank-00001.json").write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"rank-00001\.json is a damaged profile"):
        read_folder(tmp_path)


def test_profiles_that_are_not_ranks_are_not_merged(tmp_path):
    with pytest.raises(InputError, match="holds no profiles"):
        read_folder(tmp_path)
    for name in ("before.json", "after.json"):
        storage.save(run(UNEVEN[0]), tmp_path / name)
    with pytest.raises(InputError, match="2 profiles that are not ranks"):
        read_folder(tmp_path)


def test_1024_ranks_merge_exactly_and_their_panel_stays_small(tmp_path):
    batches = random_batches(1024, 5)
    merged = read_folder(write(tmp_path, job(batches)))
    assert merged.forward.useful_macs == MACS_PER_POSITION * np.sum(batches)
    assert merged.ranks.waiting.seconds == pytest.approx(true_times(batches)[0])
    document = Document("", Findings(""), [view.section(merged)])
    _, table = (block for block in document.blocks() if isinstance(block, Table))
    charts = [block for block in document.blocks() if isinstance(block, Chart)]
    assert len(table.rows) == 64
    assert int(table.rows[0][0].text) == np.max(batches, axis=2).sum(axis=1).argmax()
    assert len(charts[0].figure["data"][0]["x"]) == 1024
    assert len(to_json(document)["sections"]) < 60_000
    assert len(view.text(merged).splitlines()) < 30


def merged_check(*checks):
    """With one check, the job's second rank is missing."""
    return merge([replace(one, leak_check=check) for one, check in zip(job(UNEVEN), checks, strict=False)]).leak_check


def test_a_leak_on_any_rank_is_the_jobs_once_at_its_largest():
    larger = replace(REVERSE, difference=0.9)
    assert merged_check(leaking(LOSS), leaking(REVERSE)).found == (REVERSE, LOSS)
    assert merged_check(leaking(REVERSE), leaking(larger)).found == (larger,)
    assert merged_check(None, leaking(REVERSE)).found == (REVERSE,)


def test_a_job_is_clean_only_if_every_rank_is():
    assert (merged_check(CLEAN, CLEAN).found, merged_check(None, None)) == ((), None)
    for checks in ([CLEAN, UNCHECKED], [CLEAN, None], [CLEAN]):
        check = merged_check(*checks)
        assert (check.found, check.loss_checked) == (None, False)
        assert "rank 1" in check.unchecked["model"]


def test_a_variant_is_as_harmful_as_on_the_worst_rank():
    same, mends, breaks = (with_effect(CLEAN, "packed", *effect) for effect in [(0.0,), (0.5, True), (0.1,)])
    assert merged_check(same, mends).effect == mends.effect
    assert merged_check(mends, breaks).effect == replace(mends.effect, mends=False)
    assert merged_check(same, CLEAN).effect is None
