import gc
import os

import pytest
import torch

from jupyter_rnnprof.support.garbage import gc_paused
from jupyter_rnnprof.support.guards import STRICT

os.environ[STRICT] = "1"  # Kernels and scripts that the tests start inherit it.


def pytest_collection_modifyitems(items):
    """The longest file goes first, so that no process is left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import stays to the end, so the garbage collector need never look through it."""
    with gc_paused():
        found = yield
        gc.freeze()
    return found


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _quiet_machine(monkeypatch):
    """The other tests keep this machine busy, which would change the advice. Override this to test that."""
    monkeypatch.setattr("jupyter_rnnprof.advice.noise._BUSY", 2)
    monkeypatch.setattr("jupyter_rnnprof.advice.noise._WIDE", float("inf"))


@pytest.fixture
def own_rules():
    """Whatever rules a test registers are gone after it."""
    from jupyter_rnnprof.rules.catalog import COSTS

    kept = dict(COSTS.rules)
    yield
    COSTS.rules.clear()
    COSTS.rules.update(kept)
    COSTS.derived.clear()


@pytest.fixture
def short_reach(monkeypatch):
    """A calibration tries the formulas on rows of just over 101 steps. The usual thousands take seconds."""
    monkeypatch.setattr("jupyter_rnnprof.analysis.whole_model._FURTHEST_WIDTH", 101)


@pytest.fixture
def as_for_users(monkeypatch):
    """The profiler's own failures are reported, and not raised."""
    monkeypatch.delenv(STRICT)
