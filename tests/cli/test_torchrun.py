"""Real DDP over gloo on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from tests.cli import ddp_job

MACS_PER_POSITION = 3 * 3 * (2 + 3)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "ranks"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    profiler = "--local-addr 127.0.0.1 -m jupyter_rnnprof run --budget 0.3 -o"
    done = subprocess.run(
        [sys.executable, *torchrun.split(), *profiler.split(), folder, "--record", folder, ddp_job.__file__],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return folder, done


def test_the_profiler_makes_no_collective_call_even_in_its_reruns(job):
    folder, done = job
    (during, after), other = re.findall(r"^\d: (\d+) then (\d+)$", done.stdout, re.MULTILINE)
    assert int(during) > 0
    assert (during, after) == other == (during, "0")
    result = rp.load(folder)._result
    assert result.comparison.seconds
    assert result.calibration is not None


def test_the_ranks_files_merge_into_the_jobs_totals(job):
    folder, done = job
    assert sorted(path.name for path in folder.glob("*.json")) == ["rank-00000.json", "rank-00001.json"]
    run, steps = rp.load(folder), sum(map(sum, ddp_job.WIDTHS)) + 2 * ddp_job.ACCUMULATED_WIDTH
    assert (run.forward.macs, run.forward.useful_macs) == (
        2 * steps * MACS_PER_POSITION,
        1.5 * steps * MACS_PER_POSITION,
    )
    assert [(member.steps, member.padding_share) for member in run._result.ranks.members] == [(7, 0.25), (9, 0.25)]
    assert "The ranks ran from 7 to 9 steps" in str(run)
    assert done.stderr.count("Load the job's folder") == 1


def test_waiting_follows_the_rank_with_the_longest_batch(job):
    waiting = rp.load(job[0])._result.ranks.waiting
    assert waiting.slowest == (0, 1, 0, 1, 0, 0)
    assert 0 < waiting.recovered_seconds <= waiting.seconds < waiting.model_seconds


def test_the_rank_with_the_slow_loader_is_named_and_not_the_one_that_waits_for_its_buffers(job):
    ranks = rp.load(job[0])._result.ranks
    assert [(member.rank, member.delays[0].cause) for member in ranks.slow] == [(1, "loading")]
    assert ranks.slow[0].delays[0].own_seconds >= ranks.pace.steps * ddp_job.LOADING_SECONDS
    assert ranks.slow[0].other_seconds > 0  # Its first batch's loading is not taken for the script's set-up.
    assert "All 2 ranks:\nRank 1 holds up the job, with a slow data loader" in job[1].stderr


def test_a_step_under_no_sync_is_marked(job):
    assert rp.load(job[0] / "rank-00001.json")._result.ranks.origin.unsynced == (0,)


def test_a_ranks_recording_holds_its_own_gradients_not_the_averaged_ones(job):
    assert main(["replay", str(job[0] / "rank-00001.safetensors"), "--no-compare"]) == 0
