"""Profiles the ``train.py`` of each folder here, and sends it that folder's ``signal``.

Each runs in a fork of this process, so that torch is imported once. It leaves ``output`` and ``status`` in its folder.
"""

import os
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

from jupyter_rnnprof.cli.main import main

PATIENCE_SECONDS = 120


def profile(folder):
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    signal.alarm(PATIENCE_SECONDS)
    sys.exit(main(["run", "-o", "run.json", "train.py"]))


def stop(child, folder):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (folder / "ready").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.2)
    os.kill(child, signal.Signals[(folder / "signal").read_text()])
    (folder / "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    for slow in ("torch._dynamo", "jupyter_rnnprof.capture.watcher"):
        import_module(slow)
    for folder in Path.cwd().iterdir():
        if child := os.fork():
            stop(child, folder)
        else:
            profile(folder)
