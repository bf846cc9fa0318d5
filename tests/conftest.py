import os

import pytest
import torch

from jupyter_rnnprof.support.guards import STRICT

os.environ[STRICT] = "1"  # Kernels and scripts that the tests start inherit it.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
def as_for_users(monkeypatch):
    """The profiler's own failures are reported, and not raised."""
    monkeypatch.delenv(STRICT)
