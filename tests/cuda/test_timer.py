"""CUDA events against a stopwatch that waits for the device. The layers are large, so launching them takes no time."""

from time import perf_counter, sleep

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.capture.ledger.batches import BatchTracker
from jupyter_rnnprof.results.notes import NoteKind
from jupyter_rnnprof.session import Session

ROWS, NARROW, WIDE, STEPS = 8192, 2048, 8192, 10


def stopwatch(work, devices=(None,)):
    for device in devices:
        torch.cuda.synchronize(device)
    began = perf_counter()
    result = work()
    for device in devices:
        torch.cuda.synchronize(device)
    return perf_counter() - began, result


def bare_seconds(work, devices=(None,)):
    work()
    return stopwatch(work, devices)[0]


def watched(work, **options):
    """The figures with no re-run."""
    session = Session(**options)
    session.start()
    try:
        work()
    finally:
        session.stop()
    return session.snapshot()


def padded(device, rows=64, width=128):
    """Only its values show its lengths, so the profiler has to read it from the device."""
    x = torch.randn(rows, width, NARROW, device=device)
    x[1:, width // 2 :] = 0
    return x


def training(model, x, steps=STEPS):
    def loop():
        for _ in range(steps):
            model(x).sum().backward()

    return loop


@pytest.fixture
def heavy(gpu):
    return nn.Sequential(nn.Linear(NARROW, WIDE), nn.Linear(WIDE, WIDE)).to(gpu)


def test_event_times_agree_with_a_synchronised_stopwatch(gpu):
    model = nn.Sequential(nn.Linear(NARROW, WIDE), nn.Linear(WIDE, WIDE)).to(gpu)
    x = torch.randn(ROWS, NARROW, device=gpu)

    def step():
        first, hidden = stopwatch(lambda: model[0](x))
        second, output = stopwatch(lambda: model[1](hidden))
        return first, second, stopwatch(output.sum().backward)[0]

    step()
    expected = [sum(column) for column in zip(*(step() for _ in range(STEPS)), strict=True)]
    with rp.profile() as run:
        for _ in range(STEPS):
            model(x).sum().backward()
    assert run.timing.clock == "CUDA events"
    assert [run.layers[1].seconds, run.layers[2].seconds, run.timing.backward] == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
def test_each_layer_s_backward_time_agrees_with_a_synchronised_stopwatch(gpu, heavy, reentrant):
    x = torch.randn(ROWS, NARROW, device=gpu, requires_grad=True)

    def alone(layer, given):
        forward, output = stopwatch(lambda: layer(given))
        return stopwatch(output.sum().backward)[0] + forward * (reentrant or (reentrant is False and given is x))

    hidden = heavy[0](x).detach().requires_grad_()
    expected = [[alone(heavy[0], x), alone(heavy[1], hidden)] for _ in range(2)][-1]
    with rp.profile() as run:
        for _ in range(STEPS):
            (heavy(x) if reentrant is None else checkpoint(heavy, x, use_reentrant=reentrant)).sum().backward()
    assert [layer.backward_seconds / STEPS for layer in run.layers[1:]] == pytest.approx(expected, rel=0.2)


def test_the_wall_time_is_a_stopwatch_s_when_the_device_is_the_bottleneck(gpu, heavy):
    loop = training(heavy, padded(gpu))
    expected, timing = bare_seconds(loop), watched(loop).timing
    assert timing.wall == pytest.approx(expected, rel=0.15)
    assert timing.outside < 0.15 * expected


def test_bookkeeping_is_left_out_when_the_host_is_the_bottleneck(gpu, monkeypatch):
    end_call = BatchTracker.end_call
    monkeypatch.setattr(BatchTracker, "end_call", lambda *args: (sleep(0.1), end_call(*args)))
    model = nn.Linear(NARROW, 1).to(gpu)
    model.register_forward_pre_hook(lambda *_: sleep(0.1))
    loop = training(model, padded(gpu, 2, 8))
    expected, timing = bare_seconds(loop), watched(loop).timing
    assert [timing.wall, timing.profiler] == pytest.approx([expected, 0.1 * STEPS], rel=0.25)


def test_work_queued_before_the_block_is_left_out(gpu, heavy):
    loop = training(heavy, padded(gpu))
    expected = bare_seconds(loop)
    watched(loop)  # The first profile in a process imports modules, while the queue would drain.
    loop()
    assert watched(loop).timing.wall == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("options", [{"skip": 6}, {"steps": 4}, {"skip": 3, "steps": 4}], ids=str)
def test_the_wall_time_covers_just_the_steps_asked_for(gpu, heavy, options):
    x = padded(gpu)
    expected = bare_seconds(training(heavy, x, 4))
    assert watched(training(heavy, x), **options).timing.wall == pytest.approx(expected, rel=0.15)


def test_the_optimiser_s_kernels_are_not_charged_to_the_next_layer(gpu, heavy):
    optimizer, x = torch.optim.Adam(heavy.parameters()), torch.randn(1, NARROW, device=gpu)

    def loop():
        for _ in range(10 * STEPS):
            heavy(x).sum().backward()
            optimizer.step()

    loop()
    expected, timing = 10 * bare_seconds(lambda: [optimizer.step() for _ in range(STEPS)]), watched(loop).timing
    assert timing.optimizer == pytest.approx(expected, rel=0.25)
    assert timing.forward < timing.optimizer


def test_loading_that_the_device_hides_takes_no_time(gpu, heavy):
    x = padded(gpu)
    pause = bare_seconds(training(heavy, x)) / STEPS / 4

    def loop():
        for batch in DataLoader(range(STEPS), collate_fn=lambda _: (sleep(pause), x)[1]):
            heavy(batch).sum().backward()

    assert watched(loop).timing.loading < 3 * pause


class Split(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Linear(NARROW, 64, device=first), nn.Linear(64, 8 * WIDE, device=second)

    def forward(self, x):
        return self.second(self.first(x).to(self.second.weight.device))


def test_a_model_on_the_cpu_and_one_gpu_is_timed(gpu):
    loop = training(Split("cpu", gpu), padded("cpu"))
    expected, timing = bare_seconds(loop), watched(loop).timing
    assert timing.clock == "CUDA events"
    assert [timing.wall, timing.forward + timing.backward] == pytest.approx([expected] * 2, rel=0.25)


@pytest.mark.parametrize("kind", [NoteKind.UNTIMED, NoteKind.OTHER_THREADS], ids=["split", "DataParallel"])
def test_a_model_on_two_gpus_has_a_note_and_no_advice(two_gpus, heavy, kind):
    model = Split(*two_gpus) if kind is NoteKind.UNTIMED else nn.DataParallel(heavy, two_gpus)
    loop = training(model, padded(two_gpus[0]))
    expected, result = bare_seconds(loop, two_gpus), watched(loop)
    assert result.timing.wall == pytest.approx(expected, rel=0.5)  # With the profiler's own work.
    assert (result.timing.outside, verdict(result).advised) == (None, None)
    assert kind in [note.kind for note in result.notes]


def test_the_peak_is_the_allocator_s_own(gpu):
    model, x = nn.Linear(NARROW, WIDE).to(gpu), torch.randn(ROWS, NARROW, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    with rp.profile() as run:
        model(x)
    peak = torch.cuda.max_memory_allocated()
    assert run._result.peak_bytes == peak >= 4 * ROWS * WIDE
