from dataclasses import replace

import numpy as np
import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.cli.other_ranks import job_summary
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results.ranks import StepActivities
from jupyter_rnnprof.results.timing import Timing
from jupyter_rnnprof.views.document.blocks import Tiles
from jupyter_rnnprof.views.panel import ranks as view
from tests.distributed.test_merge import random_batches, true_times, write
from tests.formats.samples import FOLDER
from tests.results.simulated import forward_seconds, job

RANKS, STEPS, DELAY = 4, 21, 0.2
BATCHES = random_batches(RANKS, STEPS)


def on(rank, seconds=DELAY, steps=slice(None)):
    grid = np.zeros((RANKS, STEPS))
    grid[rank, steps] = seconds
    return grid


def timed_job(*, barrier=None, seed=0, queued=0.0, **extra):
    """Each step has a forward, a backward that all end together, and then the optimiser, other code and loading.

    With a ``barrier``, "seen" or "unseen", the ranks also wait for each other before the next forward.
    """
    random, shape = np.random.default_rng(seed), (RANKS, STEPS)
    work = np.array([list(map(forward_seconds, batches)) for batches in BATCHES])
    usual = {"forward": work, "loading": 0.005, "optimizer": 0.005, "other": 0.005}
    own = {name: each * random.lognormal(0, 0.2, shape) + extra.get(name, 0) for name, each in usual.items()}
    outside = own["loading"] + own["optimizer"] + own["other"]
    waits = (outside.max(axis=0) - outside) * bool(barrier)
    starts = np.roll(outside + waits, 1, axis=1) * (np.arange(STEPS) > 0)
    ends = (starts + own["forward"] + 2 * work).max(axis=0)
    backward, seen = ends - starts - own["forward"], waits * (barrier == "seen")
    starts += np.cumsum(ends) - ends
    results = []
    for rank, result in enumerate(job(BATCHES)):
        forward, back, start, *named = (
            each[rank].tolist() for each in (own["forward"], backward, starts, own["loading"], own["optimizer"], seen)
        )
        steps = [
            replace(step, start=at, forward_seconds=ahead, backward_seconds=behind)
            for step, at, ahead, behind in zip(result.steps, start, forward, back, strict=True)
        ]
        wall = ends.sum() + outside[rank, -1] + waits[rank, -1]
        timing = Timing("host", wall, sum(forward), sum(back), *map(sum, named[:2]), collectives=sum(named[2]))
        waited = tuple(np.broadcast_to(queued, shape)[rank, :-1].tolist())
        ranks = result.ranks.ended(activities=StepActivities(*map(tuple, named), (0.0,) * STEPS, waited))
        results.append(replace(result, steps=tuple(steps), timing=timing, ranks=ranks))
    return results


def blamed(results):
    return {member.rank: [delay.cause for delay in member.delays] for member in merge(results).ranks.slow}


@pytest.mark.parametrize("barrier", [None, "seen"])
@pytest.mark.parametrize("cause", ["loading", "optimizer", "other", "forward"])
def test_the_slow_rank_and_its_cause_are_named_with_the_time_lost(cause, barrier):
    (slow,) = merge(timed_job(barrier=barrier, **{cause: on(2)})).ranks.slow
    assert (slow.rank, [delay.cause for delay in slow.delays]) == (2, [cause])
    assert slow.delay_seconds == pytest.approx(DELAY * (STEPS - 1), rel=0.1)


def test_a_wait_in_a_collective_that_was_not_seen_blames_nobody_else():
    assert blamed(timed_job(barrier="unseen", loading=on(1))) == {1: ["loading"]}


def test_half_of_a_job_can_be_slow():
    assert blamed(timed_job(loading=on([2, 3]))) == {2: ["loading"], 3: ["loading"]}


def test_stalls_that_recur_name_a_rank_and_one_stall_does_not():
    assert blamed(timed_job(loading=on(0, 1.0, slice(None, None, 4)))) == {0: ["loading"]}
    assert blamed(timed_job(loading=on(0, 30.0, 7))) == {}


def test_noise_and_longer_batches_name_nobody():
    assert [seed for seed in range(40) if blamed(timed_job(seed=seed))] == []


def test_a_slow_forward_is_put_down_to_a_busy_core_if_the_rank_waited_for_one():
    assert blamed(timed_job(forward=on(3), queued=on(3))) == {3: ["core"]}


def test_a_machine_that_starves_every_rank_names_one_only_for_a_large_excess():
    assert blamed(timed_job(forward=0.1 + on(3, 0.1), queued=0.1 + on(3, 0.1))) == {}
    assert blamed(timed_job(forward=0.1 + on(3, 1.0), queued=0.6)) == {3: ["forward"]}


@pytest.mark.parametrize("cause", ["loading", "forward"])
def test_a_slow_rank_does_not_swell_the_predicted_wait_for_the_longest_batch(cause):
    assert merge(timed_job(**{cause: on(1)})).ranks.waiting.seconds < 1.25 * true_times(BATCHES)[0]


def test_the_loaders_bound_is_that_of_the_slow_rank_and_not_of_the_mean():
    (option,) = (each for each in verdict(merge(timed_job(loading=on(1)))).options if each.name == "loader")
    assert option.gain >= merge(timed_job(loading=on(1))).timing.wall / merge(timed_job()).timing.wall


def test_the_tab_and_every_command_name_the_slow_rank_and_the_missing_one(tmp_path, capsys):
    folder = write(tmp_path, timed_job(loading=on(1))[:3])
    assert main(["report", str(folder), "-o", str(tmp_path / "report.html")]) == 0
    tab = view.section(rp.load(folder)._result)
    for shown in (capsys.readouterr().out, str(rp.load(folder)), job_summary(folder, RANKS, 0, wait=False)):
        assert "Warning: Missing: rank 3." in shown
        assert "Rank 1 holds up the job, with a slow data loader." in " ".join(shown.split())
    assert tab.blocks[0].text.startswith("Rank 1 holds up the job")
    (tiles,) = (block for block in tab.blocks if isinstance(block, Tiles))
    assert ("Waiting for rank 1", "measured") in [(figure.label, figure.basis) for figure in tiles.figures]


@pytest.mark.parametrize("name", ["ranks-v1", "merged-v1.json"])
def test_an_earlier_versions_profile_does_not_say_that_no_rank_is_slow(name):
    assert "slower than the others is unknown" in " ".join(str(rp.load(FOLDER / name)).split())
