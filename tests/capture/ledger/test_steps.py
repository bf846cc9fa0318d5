"""Every kind of loop has the same steps for all who ask: the counts, the window, the lengths and the recorder."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_rnnprof as rp
from jupyter_rnnprof.recording.file import open_recording
from jupyter_rnnprof.recording.recorder import Recorder
from jupyter_rnnprof.session import Session

# No two steps have the same width or the same real positions, so a figure from the wrong step shows.
LENGTHS = [[5, 1], [6, 3], [7, 5], [8, 7], [9, 8], [11, 9]]
GRU_MACS = 3 * 8 * (4 + 8)


def once(call, x):
    call(x).sum().backward()


def two_views(call, x):
    first = call(x)
    second = call(x.flip(2))
    (first - second).sum().backward()


def views_from_one_line(call, x):
    sum(call(x * scale).sum() for scale in (1, 2, 3)).backward()


def pseudo_labels(call, x):
    with torch.no_grad():
        labels = call(x)
    (call(x * 2) - labels).square().sum().backward()


def without_gradients(call, x):
    with torch.no_grad():
        call(x)


def no_backward(call, x):
    call(x)


def two_backwards(call, x):
    output = call(x)
    output.sum().backward(retain_graph=True)
    output.mean().backward()


CALLS = {
    once: 1,
    two_views: 2,
    views_from_one_line: 3,
    pseudo_labels: 2,
    without_gradients: 1,
    no_backward: 1,
    two_backwards: 1,
}
every_loop = pytest.mark.parametrize("turn", CALLS)


def watched(turn, recorder=None, **options):
    """The padding is noise, so only lengths that are given can tell it."""
    rnn = nn.GRU(4, 8, batch_first=True)
    with rp.Profile(Session(recorder, **options)) as run:
        for lengths in LENGTHS:
            turn(lambda x: rnn(x)[0], torch.randn(2, max(lengths), 4))
    return run


def macs(turn, lengths):
    return CALLS[turn] * 2 * max(lengths) * GRU_MACS


@every_loop
def test_a_step_is_one_turn_of_the_loop(turn):
    assert [step.macs for step in watched(turn)._result.steps] == [macs(turn, lengths) for lengths in LENGTHS]


@every_loop
@pytest.mark.parametrize(("skip", "steps"), [(0, None), (0, 1), (0, 2), (1, None), (1, 1), (2, 3)])
def test_the_window_and_the_listed_lengths_keep_to_those_steps(turn, skip, steps):
    run, kept = watched(turn, skip=skip, steps=steps, lengths=LENGTHS), LENGTHS[skip:][:steps]
    assert [step.macs for step in run._result.steps] == [macs(turn, lengths) for lengths in kept]
    assert run.forward.macs == sum(macs(turn, lengths) for lengths in kept)
    assert run.forward.useful_macs == CALLS[turn] * sum(map(sum, kept)) * GRU_MACS
    assert [(batch.step, list(batch.lengths)) for batch in run._result.batches] == list(enumerate(kept))


@every_loop
@pytest.mark.parametrize(("skip", "steps"), [(0, 1), (0, 2), (1, 1), (2, 2)])
def test_a_recording_holds_every_call_of_those_steps(turn, skip, steps, tmp_path):
    recorder = Recorder(tmp_path / "layers.safetensors", steps=steps)
    recorder.save(watched(turn, recorder, skip=skip)._result)
    calls, tensors = open_recording(recorder.path).manifest.calls, load_file(recorder.path)
    found = [(call.step, tensors[call.tensors["input"].key].size(1)) for call in calls]
    kept = enumerate(LENGTHS[skip:][:steps])
    assert found == [(step, max(lengths)) for step, lengths in kept for _ in range(CALLS[turn])]


@pytest.mark.parametrize("turn", [once, without_gradients, no_backward])
def test_warm_up_steps_are_skipped_and_watching_stops(turn, monkeypatch):
    seen = []
    monkeypatch.setattr(Session, "_begin_step", lambda session, step: seen.append(step.index))
    run = watched(turn, skip=2, steps=3, on_stop=lambda: seen.append("stop"))
    assert seen == [-2, -1, 0, 1, 2, "stop"]
    assert run.forward.macs == sum(macs(turn, lengths) for lengths in LENGTHS[2:5])


def test_inference_that_keeps_its_graphs_is_cut_at_the_limit():
    kept = []
    run = watched(lambda call, x: kept.append(call(x)), steps=2, lengths=LENGTHS)
    assert (run.forward.macs, run.forward.useful_macs) == (2 * (5 + 6) * GRU_MACS, (6 + 9) * GRU_MACS)


@pytest.mark.parametrize("build", [lambda: nn.GRUCell(4, 8), lambda: nn.Linear(4, 8)])
def test_a_loop_over_positions_is_one_step(build):
    layer, head = build(), nn.Linear(8, 3)
    with rp.Profile(Session(skip=1, steps=2)) as run:
        for lengths in LENGTHS:
            sum(head(layer(x)).sum() for x in torch.randn(max(lengths), 2, 4)).backward()
    each = 2 * (24 + (GRU_MACS if isinstance(layer, nn.GRUCell) else 32))
    assert [step.macs for step in run._result.steps] == [6 * each, 7 * each]


def test_one_backward_over_several_batches_takes_their_lengths_call_by_call():
    rnn = nn.GRU(4, 8, batch_first=True)
    with rp.profile(lengths=LENGTHS) as run:
        sum(rnn(torch.randn(2, max(lengths), 4))[0].sum() for lengths in LENGTHS).backward()
    assert len(run._result.steps) == 1
    assert run.forward.useful_macs == sum(map(sum, LENGTHS)) * GRU_MACS


def test_lengths_that_fit_neither_the_steps_nor_the_calls_are_not_used():
    rnn = nn.GRU(4, 8, batch_first=True)
    with rp.profile(lengths=LENGTHS) as run:
        for _ in range(3):
            sum(rnn(torch.randn(2, 11, 4))[0].sum() for _ in range(2)).backward()
    assert (run.forward.macs, run.forward.useful_macs) == (6 * 2 * 11 * GRU_MACS, None)
    assert any("could not be matched" in note for note in run.notes)


def test_views_whose_graph_is_hidden_by_a_checkpoint_never_get_the_wrong_lengths():
    def turn(call, x):
        first, second = (checkpoint(call, x.requires_grad_() * scale, use_reentrant=True) for scale in (1, 2))
        (first - second).sum().backward()

    run = watched(turn, lengths=LENGTHS)
    assert run.forward.macs == sum(macs(two_views, lengths) for lengths in LENGTHS)
    assert run.forward.useful_macs in (None, 2 * sum(map(sum, LENGTHS)) * GRU_MACS)
