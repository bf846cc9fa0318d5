import pytest
import torch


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
