"""``rnnprof run`` when its script is stopped."""

import signal
import sys

import pytest

from jupyter_rnnprof.results import storage
from tests.cli import signaller
from tests.cli.processes import MODEL, MODEL_MACS, execute

BUSY = "while True: idle(torch.ones(1, 1)).sum().backward()"
# Like a collective whose peer has died, this waits in C, where Python runs no signal handler.
STUCK = "torch.futures.Future().wait()"
OWN_HANDLER = """
import signal, sys
def handler(number, frame):
    if callable(previous):
        previous(number, frame)
    sys.exit(7)
previous = signal.signal(signal.SIGTERM, handler)
"""
# A scheduler signals a DataLoader's workers too, and torch's SIGCHLD handler then raises in the main thread.
OTHER_HANDLER = """
import os, signal, sys, threading, time
def handler(number, frame):
    raise RuntimeError("a worker was killed")
def kill_worker(main):
    while not os.path.exists("ready") or sys._current_frames()[main].f_code.co_name != "wait":
        time.sleep(0.001)
    signal.pthread_kill(main, signal.SIGCHLD)
signal.signal(signal.SIGCHLD, handler)
threading.Thread(target=kill_worker, args=[threading.get_ident()], daemon=True).start()
"""
WAIT = """
idle = torch.nn.Linear(1, 1)
try:
    open("ready", "w").close()
    {}
finally:
    print("cleaned up")
"""
# The script, the signal, the exit status, the cause in the profile, and whether ``finally`` blocks run.
CASES = {
    "interrupt": (MODEL + WAIT.format(BUSY), signal.SIGINT, -signal.SIGINT, "KeyboardInterrupt", True),
    "terminate": (MODEL + WAIT.format(BUSY), signal.SIGTERM, -signal.SIGTERM, "SIGTERM", False),
    "terminate while stuck": (MODEL + WAIT.format(STUCK), signal.SIGTERM, -signal.SIGTERM, "SIGTERM", False),
    "terminate while another handler raises": (
        MODEL + OTHER_HANDLER + WAIT.format(BUSY),
        signal.SIGTERM,
        -signal.SIGTERM,
        "SIGTERM",
        False,
    ),
    "own handler": (MODEL + OWN_HANDLER + WAIT.format(BUSY), signal.SIGTERM, 7, "SystemExit", True),
}
NO_MODEL = "import torch" + WAIT.format("__import__('time').sleep(600)")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    for name, (source, sent, *_) in {**CASES, "no model": (NO_MODEL, signal.SIGINT)}.items():
        (root / name).mkdir()
        for file, text in {"train.py": source, "signal": sent.name, "run.json": "earlier"}.items():
            (root / name / file).write_text(text)
    done = execute(root, sys.executable, signaller.__file__)
    assert done.returncode == 0, done.stderr
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_signal_saves_the_profile_and_then_has_its_usual_effect(jobs, name):
    _, sent, status, cause, cleans_up = CASES[name]
    ended, output = ((jobs / name / file).read_text() for file in ("status", "output"))
    assert (int(ended), "cleaned up" in output) == (status, cleans_up), output
    assert output.count("Traceback") == (sent == signal.SIGINT)
    result = storage.read(jobs / name / "run.json")
    assert (result.layers[0].forward.macs, result.stopped_by, result.failure) == (MODEL_MACS, cause, None)


def test_a_script_stopped_before_any_model_keeps_the_earlier_profile_and_gets_no_summary(jobs):
    assert (jobs / "no model" / "run.json").read_text() == "earlier"
    assert (jobs / "no model" / "output").read_text().endswith("run.json was kept.\n")
