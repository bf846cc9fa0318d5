"""``rnnprof run --fail-on-leak``."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from jupyter_rnnprof.cli.leak_gate import LeakGate
from tests.cli.processes import ENVIRONMENT
from tests.results.leaks import CLEAN, LOSS, REVERSE, UNCHECKED, leaking
from tests.views.handmade import EMPTY, tagger


@pytest.mark.parametrize(
    ("result", "status", "said"),
    [
        (tagger(leak_check=CLEAN), 0, "ok    No leak"),
        (tagger(leak_check=leaking(REVERSE)), 3, REVERSE.sentence),
        (tagger(leak_check=replace(UNCHECKED, leaks=(LOSS,))), 3, LOSS.sentence),
        (tagger(leak_check=UNCHECKED), 4, "re-runs are off"),
        (tagger(leak_check=replace(CLEAN, unchecked={"head": "it raised"})), 4, "it raised"),
        (tagger(leak_check=CLEAN, failure="KeyError"), 4, "the profiler failed"),
        (tagger(), 4, "no check"),
        (EMPTY, 4, "no model"),
        (None, 4, "the profiler failed"),
    ],
)
def test_only_a_run_that_was_checked_and_is_clean_passes(result, status, said):
    gate = LeakGate()
    (line,) = gate.rule(result)
    assert gate.status == status
    assert said in line


def test_under_torchrun_a_rank_that_fails_waits_for_the_others(tmp_path):
    def rank(number, code):
        (tmp_path / str(number)).mkdir()
        given = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / str(number) / "error.json"), "LOCAL_WORLD_SIZE": "2"}
        start = "from jupyter_rnnprof.cli.leak_gate import LeakGate; gate = LeakGate()"
        return subprocess.Popen([sys.executable, "-c", f"{start}; {code}"], env=ENVIRONMENT | given)

    with rank(1, "gate.rule(None); raise SystemExit(gate.status)") as failing:
        while failing.poll() is None and not any((tmp_path / "1").iterdir()):
            time.sleep(0.02)
        with pytest.raises(subprocess.TimeoutExpired):
            failing.wait(0.3)
        assert (rank(0, "pass").wait(60), failing.wait(60)) == (0, 4)
