"""The jobs of benchmarks/models.py at tiny sizes, against the truth from running every row alone."""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

import jupyter_rnnprof as rp
from benchmarks.model_jobs import JOBS

FRAMEWORKS = ("trainer-lora", "pipeline", "sentence-transformers", "lightning")

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


@cache
def profiled(name):
    """The job, its profile, and what its code returned while it was watched."""
    job = JOBS[name](tiny=True)
    with rp.profile() as run:
        output = job.run()
    return job, run, output


@cache
def truth_of(name):
    return profiled(name)[0].truth()


@pytest.fixture(scope="module", autouse=True)
def _profiles_released():
    """A profile may hold a child process, which later tests would find."""
    yield
    profiled.cache_clear()


@pytest.mark.parametrize("name", JOBS)
def test_useful_macs_are_those_of_each_row_alone(name):
    (_, run, _), truth = profiled(name), truth_of(name)
    assert 0 < truth.useful.forward.total() < truth.executed.forward.total()
    assert run.uncounted == {}
    for direction in ("forward", "backward"):
        cost = getattr(run, direction)
        executed, useful = (getattr(count, direction).total() for count in (truth.executed, truth.useful))
        assert (cost.macs, cost.useful_macs) == (executed, useful), (direction, run.notes)
        if executed:
            assert cost.waste == pytest.approx(1 - useful / executed)


@pytest.mark.parametrize("name", ["pipeline", "sentence-transformers", "gpt2-sampled", "t5-beams", "whisper"])
def test_watching_changes_no_output(name):
    job, _, watched = profiled(name)
    bare = tree_leaves(job.run())
    assert bare
    for got, want in zip(tree_leaves(watched), bare, strict=True):
        assert torch.equal(got, want) if isinstance(want, torch.Tensor) else got == want


@pytest.mark.parametrize("name", ["gpt2-greedy", "gpt2-sampled", "t5-greedy", "whisper"])
def test_decoding_counts_the_tokens_and_the_positions_of_rows_that_had_ended(name):
    decoding, (tokens, finished) = profiled(name)[1].decoding, truth_of(name).decoding
    assert finished > 0
    assert (decoding.tokens, decoding.finished) == (tokens, finished)


@pytest.mark.parametrize("name", JOBS)
def test_layers_carry_the_users_variable(name):
    job, run, _ = profiled(name)
    assert {layer.name.partition(".")[0] for layer in run.layers} == {job.variable}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_frameworks_get_predictions(name):
    job, run, _ = profiled(name)
    run.compare(budget=0.3)  # The verdict would spend three seconds on each of these.
    run._session.calibrate(budget=1.0)

    gains = [option.gain for option in run.verdict().options if option.basis in ("predicted", "extrapolated")]
    assert gains, run.verdict().notes
    assert all(gain > 0 for gain in gains)

    predicted = run.what_if([20, 3, 14, 9], batch_size=2, batching="sorted")
    cost = {length: job.row_cost(length) for length in (3, 9, 14, 20)}
    padded = cost[9] + cost[9] + cost[20] + cost[20]
    assert predicted.useful_macs == sum(row.forward.total() for row in cost.values())
    assert (predicted.macs, predicted.backward_macs) == (padded.forward.total(), padded.backward.total())
    assert predicted.seconds > 0
