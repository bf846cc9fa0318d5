"""Models whose waste only a probe can tell, and ways to see where they were called."""

import os
import sys

import psutil
import pytest
import torch
from torch import nn

from jupyter_rnnprof.rerun import child
from tests.profiling import FEATURES, HIDDEN, LENGTHS, POSITIONS

PER_POSITION = 3 * HIDDEN * (FEATURES + HIDDEN)
USEFUL = POSITIONS * PER_POSITION + HIDDEN * sum(length**2 for length in LENGTHS)

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


class Scores(nn.Module):
    """``effect`` is called in every forward; ``in_child`` only in those of another process."""

    def __init__(self, effect=None, in_child=None):
        super().__init__()
        self.rnn = nn.GRU(FEATURES, HIDDEN, batch_first=True)
        self.effect, self.in_child, self.home = effect, in_child, os.getpid()

    def forward(self, x):
        if self.effect is not None:
            self.effect()
        if self.in_child is not None and os.getpid() != self.home:
            self.in_child(x)
        states = self.rnn(x)[0]
        return torch.cat([states @ states[:, :1].mT, states @ states[:, 1:].mT], -1)  # One size is no width.


def never_fork(monkeypatch):
    monkeypatch.setattr(child, "can_fork", lambda: False)


def children():
    """The ids of this process's living children."""
    return {one.pid for one in psutil.Process().children() if one.status() != psutil.STATUS_ZOMBIE}


def logger(path, what=os.getpid):
    """An effect on the world outside the process, and a function that gives the distinct lines that it left."""

    def log(*_):
        with open(path, "a") as file:
            print(what(), file=file)

    return log, lambda: set(path.read_text().splitlines()) if path.exists() else set()
