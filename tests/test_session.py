import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof import session as session_module
from jupyter_rnnprof.analysis import assemble, waste
from jupyter_rnnprof.benchmark import calibrate
from jupyter_rnnprof.results.notes import NoteKind
from jupyter_rnnprof.session import Session
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.support.guards import ProfilerError
from tests.profiling import HEAD_MACS, LENGTHS, LSTM_MACS, ROWS, WIDTH, Dense, Tagger, floats, ids, profiled

STEP_MACS = ROWS * WIDTH * (LSTM_MACS + HEAD_MACS)


def figures(result):
    """All but the times."""
    layers = [(layer.name, layer.calls, layer.forward, layer.backward) for layer in result.layers]
    return layers, result.batches, result.evidence, result.notes, [step.macs for step in result.steps]


def trained(look, **options):
    """``look`` is called between any two things that the loop does, and inside the model."""
    torch.manual_seed(0)
    model, session = Tagger(dropout=0.5), Session(**options)
    model.rnn.register_forward_hook(lambda *_: None if session.stopped else look(session) and None)
    with rp.Profile(session):
        for _ in range(4):
            first = model(ids())
            look(session)
            second = model(ids())
            look(session)
            (first - second).square().sum().backward()
            look(session)
    look(session)
    return figures(session.result()), model.head.weight.grad.tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("options", [{}, {"skip": 1, "steps": 2}, {"lengths": [LENGTHS] * 4}])
def test_snapshots_change_neither_the_run_nor_its_result(options):
    assert trained(Session.snapshot, **options) == trained(lambda session: None, **options)


def test_a_snapshot_has_the_counts_so_far_and_runs_no_model():
    class Counted(Tagger):
        def forward(self, tokens):
            calls.append(tokens)
            return super().forward(tokens)

    model, session, calls, seen = Counted(), Session(), [], []
    with rp.Profile(session):
        for _ in range(3):
            model(ids()).sum().backward()
            seen.append(session.snapshot())
    seen.append(session.snapshot())
    assert [result.forward.macs for result in seen] == [steps * STEP_MACS for steps in (1, 2, 3, 3)]
    assert [len(result.batches) for result in seen] == [1, 2, 3, 3]
    assert seen[1].forward.useful_macs == 2 * sum(LENGTHS) * (LSTM_MACS + HEAD_MACS)
    assert len(calls) == 3


def test_there_is_no_snapshot_before_the_start():
    with pytest.raises(InputError, match="not been started"):
        Session().snapshot()


def broken(*_, **__):
    raise KeyError("a bug of ours")


OUR_PARTS = [
    (session_module, "compare", rp.Profile.compare),
    (calibrate, "calibrate", rp.Profile.verdict),
    (assemble, "analyse", str),
    (waste, "Fitter", str),
]


@pytest.mark.parametrize(("module", "name", "use"), OUR_PARTS)
def test_a_bug_of_ours_raises_under_test(module, name, use, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(ProfilerError, match="a bug of ours"):
        use(profiled(Dense(), floats()))


@pytest.mark.usefixtures("as_for_users")
@pytest.mark.parametrize(("module", "name", "use"), OUR_PARTS)
def test_users_are_told_that_a_bug_is_ours_and_keep_their_counts(module, name, use, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    with rp.profile() as run:
        Dense()(floats())
    use(run)
    (note,) = [note for note in run.notes if "a bug of ours" in note]
    assert note.startswith("The profiler failed")
    assert run.forward.macs == ROWS * WIDTH * LSTM_MACS


def test_a_model_that_refuses_a_probe_is_no_failure_of_ours():
    class Picky(nn.Linear):
        def forward(self, x):
            if x.shape[:2] != (ROWS, WIDTH):
                raise KeyError("only this shape")
            return super().forward(x), super().forward(x[:, 2:7])

    run = profiled(Picky(6, 3), floats())
    assert run.forward.useful_macs is None
    assert [note.kind for note in run._result.notes] == [NoteKind.UNKNOWN_WASTE]
    assert "only this shape" in run.notes[0]


@pytest.mark.usefixtures("as_for_users")
def test_what_a_progress_function_raises_reaches_its_caller():
    def cancel(done):
        raise TimeoutError

    run = profiled(Dense(), floats())
    with pytest.raises(TimeoutError):
        run.compare(progress=cancel)
    assert run.notes == ()


def test_an_error_that_cannot_even_be_printed_is_still_the_users():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    def lengths():
        raise Unprintable

    run = profiled(Dense(), floats(fill=None), options={"lengths": lengths})
    assert [note.kind for note in run._result.notes] == [NoteKind.GIVEN_LENGTHS]
    assert "Unprintable" in run.notes[0]


@pytest.mark.parametrize(("skip", "steps", "watched"), [(2, None, [3, 4, 5]), (0, 2, [1, 2]), (1, 3, [2, 3, 4])])
def test_skip_and_steps_watch_a_part_of_a_loop_that_runs_to_its_end(skip, steps, watched):
    model = nn.Linear(3, 5)
    with rp.profile(skip=skip, steps=steps) as run:
        for rows in range(1, 6):
            model(torch.ones(rows, 3)).sum().backward()
    assert run.forward.macs == run.backward.macs == sum(watched) * 3 * 5
    assert model.bias.grad.tolist() == [1 + 2 + 3 + 4 + 5] * 5


@pytest.mark.parametrize(
    ("name", "value"), [("skip", -1), ("skip", None), ("skip", "2"), ("steps", 0), ("steps", 2.0), ("steps", True)]
)
def test_a_bad_number_of_steps_is_refused_before_anything_runs(name, value):
    with pytest.raises(InputError, match=f"{name}={value!r} is not a number of steps"):
        rp.profile(**{name: value})


def test_training_and_validation_and_each_sequence_can_be_read_apart():
    model = Dense()
    with rp.profile() as run:
        model(floats((5, 2), 5)).sum().backward()
        with torch.no_grad():
            model(floats((8, 2, 4), 8))
    assert [(phase.training, phase.forward.macs, phase.padding_share) for phase in run.phases] == [
        (True, 10 * LSTM_MACS, pytest.approx(3 / 10)),
        (False, 24 * LSTM_MACS, pytest.approx(10 / 24)),
    ]
    assert [one.padding_share for one in run.sequences] == [pytest.approx(13 / 34)]
    assert run.decoding is None
