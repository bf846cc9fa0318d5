"""Useful MACs from operators' sizes alone, with no probe: right or unknown."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests import oracle
from tests.cases.counts import CASES
from tests.profiling import FEATURES, LENGTHS, WIDTH, floats, is_real

pytestmark = pytest.mark.filterwarnings("ignore")


def test_no_closed_form_is_contradicted_and_most_are_found():
    found = {}
    for case in CASES:
        if case.useful_macs is not None:
            model, args = case.build()
            with rp.profile(rerun=False) as run:
                model(*args)
            assert run.forward.useful_macs in (None, case.useful_macs), case.name
            found[case.name] = run.forward.useful_macs is not None
    assert sum(found.values()) >= len(found) - 2, found


class Layers(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.mix = nn.Linear(FEATURES, FEATURES)
        self.down = nn.Conv1d(FEATURES, FEATURES, 3, stride=2, padding=1)
        self.cell = nn.GRUCell(FEATURES, FEATURES)
        self.attend = nn.MultiheadAttention(FEATURES, 2, batch_first=True)
        self.experts = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(3))
        self.router = nn.Linear(FEATURES, 3)

    def forward(self, x, mask):
        return self.work(self, self.mix(x), mask)


def cell_loop(model, x, _):
    state = None
    for position in x.unbind(1):
        state = model.cell(position, state)
    return state


def routed(model, x, _):
    x = x.flatten(0, 1)
    choices = model.router(x).argmax(1)
    return torch.cat([expert(x[choices == number]) for number, expert in enumerate(model.experts)])


def stacked(model, x, _):
    x = x[:3, :6]
    for block in model.experts[:2]:
        x = block(x)
    return x


def halved_heads(model, x, _):
    x = model.down(nn.functional.pad(x.mT, (1, 0))).mT
    return model.router(torch.stack([x, x], 1))


WORK = {
    "strides": (True, lambda model, x, _: model.mix(model.down(x.mT).mT)),
    "attention": (True, lambda model, x, mask: model.attend(x, x, x, key_padding_mask=~mask)[0]),
    "a pooled head": (True, lambda model, x, _: model.router(x.mean(1))),
    "real positions only": (True, lambda model, x, mask: model.router(x[mask])),
    "a cell loop": (True, cell_loop),
    "experts": (True, routed),
    "a stack whose positions add up to the batch's": (False, stacked),
    "two heads after a stride of two": (False, halved_heads),
    "a loop over rows": (False, lambda _, x, __: torch.stack([row @ row.T for row in x])),
}


@pytest.mark.parametrize("name", WORK)
def test_useful_work_is_that_of_each_row_alone(name):
    known, work = WORK[name]
    model, x = Layers(work), floats()

    def train(batch):
        model(*batch).sum().backward()

    rows = [(row[None, :n], is_real((n,), n)) for row, n in zip(x, LENGTHS, strict=True)]
    alone = oracle.count_alone(model, train, rows)
    with rp.profile(rerun=False) as run:
        train((x, is_real()))
    truth = alone.forward.total(), alone.backward.total()
    assert (run.forward.useful_macs, run.backward.useful_macs) == (truth if known else (None, None))


@pytest.mark.parametrize("queries", [WIDTH, WIDTH + 1])
@pytest.mark.parametrize("rerun", [False, True])
def test_learnt_queries_as_many_as_the_width_are_not_taken_for_the_rows(queries, rerun):
    model = Layers(lambda model, x, _: model.attend(model.queries.expand(len(x), -1, -1), x, x)[0])
    model.queries, x = nn.Parameter(torch.randn(queries, FEATURES)), floats()
    rows = [row[None, :n] for row, n in zip(x, LENGTHS, strict=True)]
    useful = oracle.count_alone(model, lambda row: model(row, None), rows).forward.total()
    with rp.profile(rerun=rerun) as run:
        model(x, is_real())
    assert run.forward.useful_macs == (useful if rerun else None)


def test_work_outside_the_model_leaves_a_range_and_says_why():
    model, filters = Layers(lambda _, x, __: x), torch.rand(FEATURES, FEATURES)
    with rp.profile(rerun=False) as run:
        model(floats(fill=None) @ filters, is_real())
    own = 1 - sum(LENGTHS) / (len(LENGTHS) * WIDTH)
    assert run._result.waste_bounds == pytest.approx((own / 2, (own + 1) / 2))
    assert ["aten.matmul" in note and "before the profile" in note for note in run.notes] == [True]
