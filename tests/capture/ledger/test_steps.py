"""Every kind of loop has the same steps for all who ask: the counts, the window, the lengths and the recorder."""

import weakref
from contextlib import suppress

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
    (call(x) - call(x.flip(2))).sum().backward()


def views_in_a_loop(call, x):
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
    views_in_a_loop: 3,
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
    if turn is views_in_a_loop and steps and skip + steps + 1 < len(LENGTHS):
        # Until the list has been used up, these could as well be three batches, with an entry for each.
        assert run.forward.useful_macs is None
        assert any("could not be matched" in note for note in run.notes)
        return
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
    assert [(batch.step, list(batch.lengths)) for batch in run._result.batches] == list(enumerate(LENGTHS))
    assert run.forward.useful_macs is None


@every_loop
@pytest.mark.parametrize("given", [LENGTHS, lambda: LENGTHS])
@pytest.mark.parametrize("build", [lambda: nn.GRU(16, 8, batch_first=True), lambda: nn.Linear(16, 36)])
def test_batches_that_the_next_steps_lengths_would_fit_too_get_their_own(turn, given, build):
    layer = build()
    with rp.profile(lengths=given) as run:
        for lengths in LENGTHS:
            turn(lambda x: layer(x)[0], torch.randn(2, 12 if isinstance(layer, nn.GRU) else max(lengths), 16))
    assert run.forward.useful_macs == CALLS[turn] * sum(map(sum, LENGTHS)) * 576
    assert [list(batch.lengths) for batch in run._result.batches] == LENGTHS
    assert run.notes == ()


def test_one_backward_over_several_batches_may_be_followed_by_evaluation():
    rnn = nn.GRU(4, 8, batch_first=True)
    with rp.profile(lengths=LENGTHS) as run:
        sum(rnn(torch.randn(2, 11, 4))[0].sum() for _ in range(4)).backward()
        for _ in range(2):
            without_gradients(rnn, torch.randn(2, 11, 4))
    assert run.forward.useful_macs == sum(map(sum, LENGTHS)) * GRU_MACS


def test_a_run_that_is_cut_short_does_not_take_each_calls_entry_for_a_steps():
    rnn, session = nn.GRU(4, 8, batch_first=True), Session(lengths=LENGTHS)
    with suppress(KeyboardInterrupt), rp.Profile(session):
        for _ in range(2):
            sum(rnn(torch.randn(2, 11, 4))[0].sum() for _ in range(2)).backward()
        snapshot = session.snapshot()
        raise KeyboardInterrupt
    assert [(each.forward.useful_macs, each.batches) for each in (snapshot, session.result())] == [(None, ())] * 2


def test_a_snapshot_does_not_guess_the_lengths_of_a_second_view():
    rnn, session = nn.GRU(4, 8, batch_first=True), Session(lengths=LENGTHS)
    with rp.Profile(session):
        first = rnn(torch.randn(2, 11, 4))[0]
        second = rnn(torch.randn(2, 11, 4))[0]
        assert session.snapshot().forward.useful_macs is None
        (first - second).sum().backward()
        assert [list(batch.lengths) for batch in session.snapshot().batches] == LENGTHS[:1]


@pytest.mark.parametrize("turn", [without_gradients, no_backward])
def test_an_output_that_is_kept_neither_holds_later_batches_nor_keeps_the_watching_on(turn):
    rnn, session = nn.GRU(4, 8, batch_first=True), Session(steps=4, lengths=LENGTHS)
    with rp.Profile(session):
        kept = rnn(torch.randn(2, 11, 4))
        for step in range(1, 6):
            turn(rnn, x := torch.randn(2, 11, 4))
            batch = weakref.ref(x)
            del x
            assert (batch(), session.stopped) == (None, step >= 4)
    assert kept[0].grad_fn is not None
    assert session.result().forward.useful_macs == sum(map(sum, LENGTHS[:4])) * GRU_MACS


def test_what_follows_the_last_step_is_no_part_of_the_profile_or_the_recording(tmp_path):
    rnn, recorder = nn.GRU(4, 8), Recorder(tmp_path / "layers.safetensors", steps=2, max_bytes=60_000)
    with suppress(KeyError), rp.Profile(Session(recorder, steps=2)) as run:
        raise KeyError([rnn(torch.randn(9, 2, 4)) for _ in range(30)])
    assert (len(run._result.steps), run._result.stopped_by) == (2, None)
    assert recorder.save(run._result).endswith("MiB).")


@pytest.mark.parametrize("window", [{}, {"skip": 1, "steps": 2}, {"steps": 5}])
def test_a_turn_of_two_steps_is_not_given_the_next_turns_lengths(window):
    def twice(call, x):
        once(call, x)
        once(call, x * 2)

    run = watched(twice, lengths=LENGTHS, **window)
    assert (run.forward.useful_macs, run.padding_share) == (None, None)
    assert any("could not be matched" in note for note in run.notes)


def test_a_step_stays_the_same_call_once_python_has_specialised_the_loop():
    rnn, lengths = nn.GRU(4, 8, batch_first=True), LENGTHS * 12
    with rp.Profile(Session(lengths=lengths, steps=70)) as run:
        for _ in lengths:
            sum(rnn(x)[0].sum() for x in [torch.randn(2, 11, 4)]).backward()
    assert run.forward.useful_macs == sum(map(sum, lengths[:70])) * GRU_MACS
