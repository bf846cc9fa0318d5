import math

import pytest

from jupyter_rnnprof.unpadding import prices


@pytest.fixture(autouse=True)
def _groups_are_free(request, monkeypatch):
    """At their true prices, models as small as these are not worth splitting."""
    if "true_prices" not in request.fixturenames:
        monkeypatch.setattr(prices, "_CPU_CORE", prices._Device(1.0, math.inf, 0.0))


@pytest.fixture
def true_prices():
    pass
