"""A forked child shares memory, files and finalisers with its parent, and must touch none of them."""

import gc
import logging
import logging.handlers
import mmap
import multiprocessing
import os
import signal
import socket
import sys
import tempfile

import numpy as np
import pytest
import torch

from tests.profiling import floats, profiled
from tests.rerun.models import USEFUL, Scores, needs_fork

pytestmark = needs_fork


def rerun(effect):
    run = profiled(Scores(effect), floats(), backward=True)
    assert (run.forward.useful_macs, run.notes) == (USEFUL, ())


def closed_file(path):
    """A mapping that neither a name nor a descriptor leads to."""
    path.write_bytes(bytes(8192))
    tensor = torch.from_file(str(path), shared=True, size=8192, dtype=torch.uint8)
    path.unlink()
    return tensor


SHARED = {
    "tensor": lambda path: torch.zeros(3).share_memory_(),
    "named file": lambda path: np.memmap(path, "int64", "w+", offset=1 << 16, shape=(3,)),
    "unnamed file": lambda path: np.memmap(tempfile.TemporaryFile(), "int64", "w+", shape=(3,)),  # noqa: SIM115
    "closed file": closed_file,
    "anonymous": lambda path: mmap.mmap(-1, 3),
    "multiprocessing": lambda path: multiprocessing.Array("i", 3),
}


@pytest.mark.parametrize("kind", SHARED)
def test_shared_memory_can_be_read_and_written_there_and_is_unchanged_here(kind, tmp_path):
    shared = SHARED[kind](tmp_path / "a file")
    shared[1] = 7

    def count():
        assert shared[1] == 7
        shared[0] = 1 + shared[0] % 200

    rerun(count)
    assert shared[0] == 1


def test_nothing_reaches_the_parents_files_sockets_or_terminal(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("jupyter_rnnprof.support.progress._DELAY", 1e6)  # A busy machine would show a bar.
    (tmp_path / "data").write_text("x" * 9999)
    ours, theirs = socket.socketpair()
    log = logging.Logger("model")
    log.addHandler(logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=12, backupCount=3))
    with open(tmp_path / "out", "w") as out, open(tmp_path / "data", "rb", buffering=0) as data, ours, theirs:
        out.write("buffered ")

        def talk():
            assert data.read(1) == b"x"
            print("line", file=out, flush=True)
            os.write(ours.fileno(), b"sent")
            log.error("logged")
            print("printed", flush=True)
            os.write(sys.__stderr__.fileno(), b"written")

        rerun(talk)
        assert (data.tell(), theirs.recv(99)) == (1, b"sent")
    log.handlers[0].close()
    assert (tmp_path / "out").read_text() == "buffered line\n"
    assert [path.read_text() for path in tmp_path.glob("log*")] == ["logged\n"]
    assert capfd.readouterr() == ("printed\n", "written")


def test_no_finaliser_or_signal_handler_of_the_parents_runs_there(tmp_path):
    home = os.getpid()

    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    class Closing(Scores):
        __del__ = Garbage.__del__

    previous = signal.signal(signal.SIGWINCH, lambda *_: Garbage.__del__(None))
    gc.disable()
    try:
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        model = Closing(in_child=lambda x: (gc.collect(0), os.kill(os.getpid(), signal.SIGWINCH)))
        assert profiled(model, floats()).forward.useful_macs == USEFUL
        assert list(tmp_path.iterdir()) == []
    finally:
        gc.enable()
        signal.signal(signal.SIGWINCH, previous)
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(home)]
