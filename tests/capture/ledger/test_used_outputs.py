"""Which of a model's outputs the cell went on to compute with."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, HIDDEN, floats

USES = {
    "nothing": (lambda out, h, c: None, set()),
    "only sizes": (lambda out, h, c: (h.shape, c.size(0), h.dim(), torch.zeros_like(c), len(out)), set()),
    "an operator": (lambda out, h, c: out.sum(), {0}),
    "a list": (lambda out, h, c: torch.cat([h, c]), {1, 2}),
    "a keyword": (lambda out, h, c: torch.add(h, other=c), {1, 2}),
    "a product": (lambda out, h, c: h @ torch.ones(HIDDEN, 2), {1}),
    "a property": (lambda out, h, c: c.data + 1, {2}),
    "a module": (lambda out, h, c: nn.Identity()(input=h), {1}),
    "a backward": (lambda out, h, c: h.backward(torch.ones(h.shape)), {1}),
}


@pytest.mark.parametrize("use", USES)
def test_an_output_is_used_once_it_is_an_argument(use):
    (compute, expected), rnn = USES[use], nn.LSTM(FEATURES, HIDDEN, batch_first=True)
    with rp.profile(rerun=False) as run:
        out, (h, c) = rnn(floats())
        compute(out, h, c)
    groups = run._session._watcher.ledger.groups.values()
    assert next(iter(groups)).used_outputs == expected
