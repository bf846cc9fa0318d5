"""``unpad`` on a device, whose check runs in a fresh process with a context of its own."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jupyter_rnnprof as rp
from jupyter_rnnprof.unpadding import unpadder
from jupyter_rnnprof.unpadding.plan import UnpadPlan
from tests.profiling import is_real
from tests.unpadding.agreement import messages

pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = (40, 38, 3, 9, 5, 12, 2, 7)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.embed, self.encoder, self.head = nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 5)

    def forward(self, tokens, mask, labels):
        scores = self.head(self.encoder(self.embed(tokens), src_key_padding_mask=~mask))
        return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten()), scores


@pytest.fixture
def _groups_are_free(monkeypatch):
    """At their true prices, a model as small as this is not worth splitting."""
    in_child = unpadder._in_child

    def cheaply(*args):
        plan = in_child(*args)
        if not isinstance(plan, UnpadPlan):
            return plan
        return replace(plan, prices=replace(plan.prices, call=10.0, skipping=0.0))

    monkeypatch.setattr(unpadder, "_in_child", cheaply)


@pytest.mark.usefixtures("_groups_are_free")
@pytest.mark.parametrize("half", [False, True], ids=["float32", "autocast"])
def test_results_gradients_and_useful_work_stay_the_same(device, half):
    model, real = Tagger().to(device), is_real(LENGTHS, 48).to(device)
    tokens = torch.randint(1, 50, real.shape, device=device) * real
    found, tolerance = [], 5e-2 if half else 1e-4
    with messages() as said:
        for each in (model, rp.unpad(copy.deepcopy(model))):
            with rp.profile() as run:
                with torch.autocast(device.type, torch.bfloat16, enabled=half):
                    loss, scores = each(tokens, real, (tokens % 5).masked_fill(~real, -100))
                loss.backward()
            found.append((run, [loss, scores[real], *(weight.grad for weight in each.parameters())]))
    (padded, wanted), (unpadded, got) = found
    assert said == []
    assert_close(got, wanted, rtol=tolerance, atol=tolerance)
    assert unpadded.forward.useful_macs == padded.forward.useful_macs < unpadded.forward.macs < padded.forward.macs / 2
