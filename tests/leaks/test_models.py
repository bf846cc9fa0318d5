"""Every leak is found at its layer and line, its fix works, and no clean model raises an alarm."""

import linecache
from functools import cache

import pytest
import torch

import jupyter_rnnprof as rp
from jupyter_rnnprof.results.leak import Cause
from tests.leaks import models
from tests.leaks.models import CLEAN, LEAKING, LENGTHS, Net, batch


def profiled(case, code=None):
    model = Net(case.body, code).train(case.training)
    with torch.set_grad_enabled(case.training), rp.profile() as run:
        model(batch(case.left), LENGTHS)
    return run


@cache
def leaks_of(name):
    return profiled(LEAKING[name]).leaks()


def alone_and_batched(case, code=None):
    """The independent truth, for the batch's first row: its result in its own batch, and with no padding."""
    model, ids, length = Net(case.body, code).eval(), batch(case.left), int(LENGTHS[0])
    real = slice(-length, None) if case.left else slice(length)
    return model(ids[:1, real], LENGTHS[:1])[0], model(ids, LENGTHS)[0], real


@pytest.mark.parametrize("name", LEAKING)
def test_a_leak_is_found_at_its_layer_and_line(name):
    case, [leak] = LEAKING[name], leaks_of(name)
    assert (leak.cause, leak.layer, leak.kind) == (case.cause, case.layer, "output" if case.layer else "loss")
    file, line = leak.place.split(":")
    assert file == "models.py"
    assert linecache.getline(models.__file__, int(line)).endswith("# leaks\n")
    assert leak.place in leak.sentence
    assert leak.difference > 1e-3


@pytest.mark.parametrize("name", [name for name, case in LEAKING.items() if case.cause is not Cause.OTHER])
def test_the_code_that_is_offered_mends_the_leak(name):
    assert profiled(LEAKING[name], leaks_of(name)[0].code).leaks() == ()


def test_every_known_cause_has_a_model():
    assert {case.cause for case in LEAKING.values()} == set(Cause) - {Cause.RIGHT_PROMPTS}  # That is Hugging Face's.


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_model_is_checked_and_raises_no_alarm(name):
    run = profiled(CLEAN[name])
    assert run.leaks() == (), run._result.leak_check
    assert run._result.leak_check.reruns <= 10


@pytest.mark.parametrize("name", ["last_column", "mean_over_the_width", "dense_bidirectional", "group_norm"])
def test_the_size_is_that_of_the_row_in_the_users_own_batch(name):
    alone, batched, real = alone_and_batched(LEAKING[name])
    gaps, [leak] = (alone - (batched if alone.dim() == 1 else batched[real])).abs() / alone.abs().max(), leaks_of(name)
    assert leak.difference == pytest.approx(gaps.max().item(), rel=1e-3)
    assert (leak.row.length, leak.row.width) == (5, 14)
    assert leak.row.changes == pytest.approx(gaps.amax(1).tolist() if gaps.dim() == 2 else [], rel=1e-3)
