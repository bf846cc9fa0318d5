"""Fifty models whose cost is known in closed form, with no hints passed."""

import pytest
import torch

import jupyter_rnnprof as rp
from jupyter_rnnprof.support.nesting import tensors_in
from tests.cases.counts import CASES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_counts_are_exact_and_outputs_unchanged(case):
    model, args = case.build()
    expected = list(tensors_in(model(*args)))
    model, args = case.build()
    with rp.profile() as run:
        output = model(*args)

    assert run.forward.macs == case.macs == sum(layer.forward.macs for layer in run.layers)
    if case.useful_macs is not None:
        assert run.forward.useful_macs == case.useful_macs
    elif run.forward.useful_macs is not None:
        assert any(layer.packed for layer in run.layers)
    assert run.uncounted == {}
    assert run._result.failure is None
    assert all(layer.name.startswith("model") and layer.formula for layer in run.layers)
    assert expected
    for got, want in zip(tensors_in(output), expected, strict=True):
        assert got.is_meta or torch.equal(got, want)
