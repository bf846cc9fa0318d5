"""``rnnprof run --fail-on-leak``."""

import subprocess
import sys
import time
from dataclasses import replace

import pytest

from jupyter_rnnprof.cli.leak_gate import LeakGate
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.results import storage
from tests.cli.processes import ENVIRONMENT, execute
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


LEAKING = """
import sys, torch
rnn, lengths = torch.nn.GRU(2, 3, batch_first=True, bidirectional=True), torch.tensor([6, 2, 4])
for _ in range(3):
    rnn(torch.randn(3, 6, 2) * (torch.arange(6) < lengths[:, None])[..., None])[0].sum().backward()
print("ended")
sys.exit(0)
"""


def test_a_leak_fails_a_script_that_ran_to_its_end_and_is_in_its_profile_and_its_recording(tmp_path, capsys):
    (tmp_path / "train.py").write_text(LEAKING)
    flags = "--steps 2 --no-compare --lengths lengths -o run.json --record layers --fail-on-leak train.py"
    done = execute(tmp_path, sys.executable, "-m", "jupyter_rnnprof", "run", *flags.split())
    assert (done.returncode, done.stdout) == (3, "ended\n"), done.stderr
    (leak,) = storage.read(tmp_path / "run.json").leak_check.leaks
    assert done.stderr.endswith(f"FAIL  Leak: {leak.sentence}\n")
    assert main(["inspect", str(tmp_path / "layers")]) == 0
    assert leak.sentence in capsys.readouterr().out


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
