"""A re-run starts from the model as it ran, and one that does other work gives no figure."""

from types import SimpleNamespace

import pytest
import torch

import jupyter_rnnprof as rp
from jupyter_rnnprof.rerun import child, sample
from tests.profiling import HIDDEN, ROWS, WIDTH, by_name, floats, profiled
from tests.rerun.models import USEFUL, Scores, logger, needs_fork

pytestmark = [needs_fork, pytest.mark.usefixtures("short_reach")]
MEMORY = []


class Remembering(Scores):
    """Attends to all that it has seen since the loop last cleared its memory."""

    def forward(self, x):
        memory = self.state.memory if hasattr(self, "state") else MEMORY
        memory.append(states := self.rnn(x)[0])
        return states @ torch.cat([one[:1].expand(len(x), -1, -1) for one in memory], 1).mT


class State:
    def __init__(self, memory):
        self.memory = memory


def remembered(model, memory):
    with rp.profile() as run:
        model(floats()).sum().backward()
        memory.clear()
    run._session.calibrate(budget=1)
    return run


@pytest.mark.parametrize("holder", [SimpleNamespace, State])
def test_state_in_a_helper_object_does_not_build_up(holder):
    model = Remembering()
    model.state = holder(memory=[])
    run = remembered(model, model.state.memory)
    assert (run.forward.useful_macs, run.what_if().seconds > 0) == (USEFUL, True)
    assert by_name(run)["model"].activation_bytes == 2 * ROWS * WIDTH * HIDDEN * 4


def test_state_that_builds_up_in_a_global_makes_time_and_memory_unknown():
    run = remembered(Remembering(), MEMORY)
    assert (run.what_if().seconds, by_name(run)["model"].activation_bytes) == (None, None)
    assert run.forward.useful_macs == USEFUL
    assert "other work" in run._result.calibration.notes[0]


def test_a_model_that_does_other_work_in_the_child_is_not_timed():
    model = Scores()
    model.in_child = model.rnn
    run = profiled(model, floats(), backward=True)
    assert (run.what_if().seconds, by_name(run)["model.rnn"].activation_bytes) == (None, None)
    assert "other work" in run._result.calibration.notes[0]


def test_a_model_whose_work_changes_while_it_is_timed_has_no_time():
    model = Scores(in_child=lambda x: (len(x) > 4 and MEMORY.append(1), MEMORY and model.rnn(x)))
    run = profiled(model, floats())
    run._session.calibrate(budget=1)
    assert (run.forward.useful_macs, run.what_if().seconds) == (USEFUL, None)


def test_a_large_model_is_timed_as_it_ran_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SMALL_MODEL_BYTES", 0)

    class Telling(Scores):
        def forward(self, x):
            logger(tmp_path / "log", lambda: (self.training, self.rnn.weight_hh_l0.requires_grad))[0]()
            return super().forward(x)

    frozen, halved = Telling(), Telling()
    runs = [profiled(model, floats(), backward=True) for model in (frozen, halved)]
    frozen.eval().requires_grad_(False)
    halved.half()
    child.end_idle_child()
    for run in runs:
        run._session.calibrate(budget=0.2)
    assert logger(tmp_path / "log")[1]() == {"(True, True)"}
    assert "changed their shape, type or device" in runs[1]._result.calibration.notes[0]


def test_a_model_that_drops_layers_at_random_is_timed():
    class Dropping(torch.nn.Linear):
        def forward(self, x):
            for kept in torch.rand(12) > 0.1:
                x = super().forward(x) if kept else x
            return x

    run = profiled(Dropping(6, 6), floats(), backward=True)
    run._session.calibrate(budget=1)
    assert run.what_if().seconds > 0
