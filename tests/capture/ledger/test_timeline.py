"""The times of whole profiles, on a machine whose clocks move only when told to."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.results.notes import NoteKind
from jupyter_rnnprof.session import Session
from jupyter_rnnprof.support import torch_internals
from jupyter_rnnprof.views.panel import findings
from jupyter_rnnprof.views.text import summary
from tests.capture.ledger.virtual_machine import CPU, GPU, MPS, SECOND_GPU, Event, Takes, VirtualMachine, placed
from tests.profiling import Dense, by_name, floats


@pytest.fixture
def machine(monkeypatch):
    return VirtualMachine(monkeypatch)


@contextmanager
def watched(**options):
    """As the magic and the command do it, which take skip and steps."""
    session = Session(**options)
    session.start()
    try:
        yield session
    finally:
        session.stop()


def train(model, loader, optimizer=None):
    with rp.profile() as run:
        for x in loader:
            model(x).backward()
            if optimizer is not None:
                optimizer.step()
    return run


def figures(run, *names):
    return pytest.approx(tuple(getattr(run.timing, name) for name in names))


def notes(run, kind):
    return " ".join(note.text for note in run._result.notes if note.kind is kind)


def shown_time(run):
    return findings.figures(run._result)[-1].value


def assert_untimed(run, kind, *words):
    """No time of the model's is shown, a note says why, and nothing is advised."""
    result, found = run._result, verdict(run._result)
    assert (run.timing.forward, run.timing.backward, run.timing.outside) == (None, None, None)
    assert {layer.seconds for layer in run.layers} | {step.forward_seconds for step in result.steps} == {None}
    assert all(word in notes(run, kind) for word in words)
    assert notes(run, kind) in " ".join(summary(result).split())
    assert "Measured time" not in summary(result)
    assert (found.advised, [one for one in found.options if one.gain and one.name != "leave"]) == (None, [])
    assert "nothing is advised" in found.sentence


def test_host_time_goes_to_layers_backward_and_outside(machine):
    model = nn.Sequential(Takes(machine, 1, 100, CPU), Takes(machine, 2, 100, CPU))
    machine.bookkeeping(50)
    run = train(model, machine.loader(2, 1000, CPU), machine.optimizer(model, 7, CPU))
    assert [layer.seconds for layer in run.layers] == [0, 2, 4]
    assert figures(run, "forward", "backward", "outside", "loading", "optimizer") == (6, 400, 2014, 2000, 14)
    assert (run.timing.clock, run.timing.profiler, machine.waits) == ("host", 100, [])
    assert [(step.forward_seconds, step.backward_seconds) for step in run._result.steps] == [(3, 200)] * 2


@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_optimiser_that_calls_a_closure_is_timed_apart_from_it(machine, by_keyword):
    class Twice(torch.optim.Optimizer):
        def step(self, closure):
            for _ in range(2):
                machine.work(3)
                loss = closure()
                depths.append(torch_internals.function_depth())
                machine.work(4)
            return loss

    def closure():
        machine.work(1000)
        model(torch.ones(1)).backward()
        return "the loss"

    model, depths = nn.Sequential(Takes(machine, 1, 100, CPU)), []
    optimizer = Twice(model.parameters(), {})
    with rp.profile() as run:
        assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == "the loss"
    assert figures(run, "forward", "backward", "outside", "optimizer") == (2, 200, 2014, 14)
    assert depths == [0, 0]


@pytest.mark.parametrize("given", ["object", "model"])
def test_an_optimiser_that_is_given_another_callable_is_timed_apart_from_it(machine, given):
    class Closure:
        def __call__(self, x):
            machine.work(500)
            loss = model(x)
            machine.work(500)
            return loss

    class Twice(torch.optim.Optimizer):
        def step(self, loss_of, fails=False):
            assert loss_of is callable_
            if fails:
                raise ZeroDivisionError
            for _ in range(2):
                machine.work(3)
                loss_of(torch.ones(1)).backward()
                machine.work(4)

    model, own_call = nn.Sequential(Takes(machine, 1, 100, CPU)), Closure.__call__
    optimizer, callable_ = Twice(model.parameters(), {}), Closure() if given == "object" else model
    with rp.profile() as run:
        optimizer.step(callable_)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(callable_, fails=True)
        model(torch.ones(1))
        machine.work(50)
    assert figures(run, "forward", "backward", "outside", "optimizer") == (3, 200, 64 + 2000 * (given == "object"), 14)
    assert Closure.__call__ is own_call


def test_cuda_is_timed_by_events_with_one_wait_at_the_end(machine):
    model = nn.Sequential(Takes(machine, 1, 100), Takes(machine, 2, 100))
    optimizer = machine.optimizer(model, 7)
    with rp.profile() as run:
        for x in machine.loader(100):
            model(x).backward()
            optimizer.step()
        assert machine.now == 0
    assert (machine.waits, machine.marked) == ([GPU], {GPU})
    assert [layer.seconds for layer in run.layers] == [0, 100, 200]
    assert (run.timing.clock, run.timing.backward, run.timing.wall) == ("CUDA events", 20_000, machine.now)


def test_waiting_for_the_device_in_our_bookkeeping_stays_in_the_wall_time(machine):
    machine.bookkeeping(1, reads=GPU)
    run = train(Takes(machine, 10, 20), machine.loader(4))
    assert figures(run, "wall", "profiler", "outside") == (120, 4, 0)
    assert not notes(run, NoteKind.TIMING)


def test_bookkeeping_is_left_out_when_the_host_is_the_bottleneck(machine):
    machine.bookkeeping(50)
    run = train(Takes(machine, 0, 0, launch=3), machine.loader(4, 2))
    assert figures(run, "wall", "forward", "backward", "loading", "profiler") == (32, 12, 12, 8, 200)


def test_bookkeeping_that_the_device_hides_is_not_taken_off(machine):
    machine.bookkeeping(5)
    assert figures(train(Takes(machine, 10, 20), machine.loader(4)), "wall", "profiler") == (120, 0)


@pytest.mark.parametrize("device", [GPU, CPU], ids=["kernels", "launches"])
def test_the_optimiser_is_charged_its_own_time(machine, device):
    model = Takes(machine, 0, 0, launch=1)
    run = train(model, machine.loader(4), machine.optimizer(model, 8, device))
    assert figures(run, "wall", "forward", "optimizer", "fusable") == (
        (34, 1, 32, 32) if device == GPU else (40, 4, 32, 32)
    )
    assert verdict(run._result).advised.name == "optimizer"


def test_an_optimiser_that_steps_during_backward_is_counted_once(machine):
    model = Takes(machine, 1, 2)
    optimizer = machine.optimizer(model, 8)
    with rp.profile() as run:
        output = model(placed(torch.ones(1), GPU))
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        output.backward()
    assert figures(run, "wall", "backward", "optimizer") == (11, 2, 8)


@pytest.mark.parametrize(("seconds", "wall", "loading"), [(25, 25 + 120, 25), (40, 160 + 30, 40 + 3 * 10)])
def test_loading_counts_only_while_the_device_waits_for_it(machine, seconds, wall, loading):
    run = train(Takes(machine, 10, 20), machine.loader(4, seconds))
    assert figures(run, "wall", "loading", "outside") == (wall, loading, loading)
    assert ("loader" in [option.name for option in verdict(run._result).options]) == (seconds > 30)


def test_a_note_says_when_our_reading_may_have_exposed_the_loader(machine):
    machine.bookkeeping(0, reads=GPU)
    run = train(Takes(machine, 10), machine.loader(4, 5))
    assert figures(run, "wall", "loading") == (60, 20)
    assert "up to 20.0 s" in notes(run, NoteKind.TIMING)


@pytest.mark.parametrize("copies", [False, True], ids=["at once", "after a blocking copy"])
def test_work_queued_before_the_block_is_left_out(machine, copies):
    model = Takes(machine, 10, 20)
    machine.work(500, GPU)
    with rp.profile() as run:
        machine.drain(GPU if copies else CPU)
        model(placed(torch.ones(1), GPU)).backward()
    assert figures(run, "wall", "outside") == (30, 0)


def test_the_parts_fit_in_the_wall_time_behind_earlier_work(machine):
    machine.work(500, GPU)
    assert figures(train(Takes(machine, 10, 20), machine.loader(2, 5)), "wall", "loading", "outside") == (65, 5, 5)


@pytest.mark.parametrize("options", [{"skip": 3}, {"steps": 2}, {"skip": 1, "steps": 2}], ids=str)
@pytest.mark.parametrize("holding_memory", [[GPU], []], ids=["in use", "first used in the block"])
def test_the_wall_time_covers_just_the_steps_asked_for(machine, options, holding_memory):
    model, machine.holding_memory = Takes(machine, 10, 20), holding_memory
    optimizer = machine.optimizer(model, 4)
    with watched(**options) as session:
        machine.holding_memory = [GPU]
        for x in machine.loader(5):
            model(x).backward()
            optimizer.step()
    assert figures(session.result(), "wall", "forward", "optimizer") == (68, 20, 8)
    assert machine.waits == [GPU]


@pytest.mark.parametrize("holding_memory", [[GPU], []], ids=["in use", "first used in the block"])
def test_a_last_step_that_is_known_only_later_ends_where_the_device_ended_it(machine, holding_memory):
    model, machine.holding_memory = Takes(machine, 10), holding_memory
    with watched(steps=2) as session:
        kept = []  # A backward could still make one step of all these.
        for x in machine.loader(5):
            kept.append(model(x))
            machine.work(1, GPU)
    assert (len(session.result().steps), machine.waits) == (2, [GPU])
    assert figures(session.result(), "wall", "forward", "outside") == (22, 20, 2)


def test_a_snapshot_covers_what_the_device_has_done_and_waits_for_nothing(machine):
    model = Takes(machine, 10)
    machine.work(500, GPU)
    with watched() as session:
        for x in machine.loader(3):
            model(x).backward()
        machine.work(525)
        during, waits = session.snapshot().timing, machine.waits.copy()
    machine.work(1000)
    assert (during.wall, during.forward, waits) == (20, 20, [])
    assert session.snapshot().timing.wall == 30


def test_a_cuda_graph_gets_no_event_and_no_wait(machine):
    model = Takes(machine, 1)
    with rp.profile() as run:
        machine.capturing = True
        model(placed(torch.ones(1), GPU))
    assert (run.forward.macs, shown_time(run)) == (1, "unknown")
    assert_untimed(run, NoteKind.UNTIMED, "CUDA graph")


def test_queued_work_without_a_model_has_no_time(machine):
    with rp.profile() as run:
        machine.work(10, GPU)
    assert (shown_time(run), machine.waits) == ("unknown", [])


def test_a_lost_gpu_does_not_stop_a_run_on_the_cpu(machine, monkeypatch):
    monkeypatch.setattr(Event, "record", device_side_assert)
    assert train(Takes(machine, 1, 2, CPU), machine.loader(1, device=CPU)).timing.wall == 3


def test_a_gpu_that_is_lost_in_the_run_leaves_the_times_unknown(machine, monkeypatch, as_for_users):
    monkeypatch.setattr(torch.cuda, "synchronize", device_side_assert)
    with pytest.warns(RuntimeWarning, match="device-side assert"):
        run = train(Takes(machine, 1, 2), machine.loader(2, 5))
    assert (run.timing.outside, shown_time(run), verdict(run._result).advised) == (None, "unknown", None)


def device_side_assert(*_):
    raise RuntimeError("CUDA error: device-side assert triggered")


@pytest.mark.parametrize("devices", [(CPU, GPU), (GPU, CPU)], ids=str)
def test_a_model_on_the_cpu_and_one_gpu_is_timed(machine, devices):
    model = nn.Sequential(Takes(machine, 3, 0, devices[0]), Takes(machine, 10, 0, devices[1]))
    with rp.profile() as run:
        for x in machine.loader(4, device=devices[0]):
            output = model(x)
            machine.drain(output.device)
    assert (run.timing.clock, run._result.environment.device) == ("CUDA events", "cuda:0")
    assert figures(run, "wall", "forward", "outside") == (52, 52, 0)
    assert [layer.seconds for layer in run.layers] == [0, 12, 40]


def test_a_model_on_two_gpus_has_a_wall_time_and_no_other(machine):
    model = nn.Sequential(Takes(machine, 1), Takes(machine, 10, device=SECOND_GPU))
    machine.holding_memory = [GPU, SECOND_GPU]
    machine.bookkeeping(0, reads=SECOND_GPU)
    with rp.profile() as run:
        for x in machine.loader(4):
            model(x)
        machine.work(6, SECOND_GPU)
    assert (run.timing.wall, shown_time(run)) == (50, "50.0 s")
    assert_untimed(run, NoteKind.UNTIMED, "cuda:0 and cuda:1")


def test_two_gpus_with_unequal_earlier_work_have_no_wall_time(machine):
    machine.holding_memory = [GPU, SECOND_GPU]
    machine.work(100, SECOND_GPU)
    run = train(nn.Sequential(Takes(machine, 50), Takes(machine, 10, device=SECOND_GPU)), machine.loader(1))
    assert shown_time(run) == "unknown"


@pytest.mark.parametrize("first", [MPS, CPU], ids=["all of it", "its second layer"])
def test_a_model_on_mps_has_no_times(machine, first):
    model = nn.Sequential(Takes(machine, 1, device=first), Takes(machine, 100, device=MPS))
    run = train(model, machine.loader(2, 5, first))
    assert (run.forward.macs, run.timing.clock, shown_time(run), machine.waits) == (4, "none", "unknown", [])
    assert_untimed(run, NoteKind.UNTIMED, "mps:0")


def test_a_model_on_the_meta_device_has_no_times():
    model = Dense().to("meta")
    with rp.profile() as run:
        model(floats().to("meta"))
    assert by_name(run)["model.rnn"].forward.macs
    assert_untimed(run, NoteKind.UNTIMED, "meta")


class Replicated(nn.Module):
    """Runs its module as DataParallel does on several GPUs: a replica in each of some threads."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        replica = self.module._replicate_for_data_parallel()
        replica.weight, replica.bias = self.module.weight * 1, self.module.bias * 1
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(replica, x).result()


def test_data_parallel_has_a_wall_time_and_no_other(machine):
    run = train(Replicated(Takes(machine, 10, 20)), machine.loader(2, 50))
    assert (run.timing.wall, shown_time(run)) == (130, "2.17 min")
    assert_untimed(run, NoteKind.OTHER_THREADS, "DataParallel")
    assert verdict(run._result).options == ()
    assert "register_rule" not in summary(run._result)


@pytest.mark.parametrize(("device", "time"), [(CPU, "51.0 s"), (MPS, "unknown")], ids=["cpu", "accelerator"])
def test_a_model_in_another_thread_is_not_time_outside_the_model(machine, monkeypatch, device, time):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None if device == CPU else device)
    body, head = Takes(machine, 50, device=device), Takes(machine, 1, device=CPU)
    with rp.profile() as run, ThreadPoolExecutor(1) as pool:
        pool.submit(body, torch.ones(1)).result()
        head(torch.ones(1))
    assert shown_time(run) == time
    assert_untimed(run, NoteKind.OTHER_THREADS, "other threads")


def test_a_transform_in_a_prefetching_thread_leaves_the_times_known():
    with rp.profile() as run, ThreadPoolExecutor(1) as pool:
        nn.Linear(1, 1)(pool.submit(nn.Tanh(), torch.ones(1)).result())
    assert (run.timing.forward > 0, run.uncounted) == (True, {"Tanh in another thread": 1})


def test_a_model_that_ran_only_in_another_thread_is_not_said_not_to_have_run():
    model = nn.Linear(1, 1)
    with rp.profile() as run, ThreadPoolExecutor(1) as pool:
        pool.submit(model, torch.ones(1)).result()
    assert "other threads" in verdict(run._result).sentence
    assert run.timing.outside is None


@pytest.fixture
def streams(machine, monkeypatch):
    """The stack of current streams, each of which is a queue of the one GPU."""
    stack = [GPU]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stack[-1])
    monkeypatch.setattr(Event, "elapsed_time", lambda start, end: 1000 * (end.at - start.at))
    return stack


def test_a_loader_that_prefetches_on_its_own_stream_adds_no_time(machine, streams):
    model, batches = Takes(machine, 4, 6), iter(machine.loader(11, 5))
    x = next(batches)
    with rp.profile() as run:
        for _ in range(10):
            model(x).backward()
            streams.append("side")
            x = next(batches)
            streams.pop()
    assert figures(run, "wall", "forward", "loading") == (100, 40, 0)


def test_work_that_overlaps_on_two_streams_has_a_wall_time_and_no_other(machine, streams):
    kernels, launches = Takes(machine, 10), Takes(machine, 0, launch=8)
    with rp.profile() as run:
        for x in machine.loader(10):
            kernels(x)
            streams.append("side")
            launches(x)
            streams.pop()
    assert run.timing.wall == 100
    assert_untimed(run, NoteKind.UNTIMED, "streams")


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_ranks_collectives_are_taken_from_whatever_they_interrupt_step_by_step(machine, monkeypatch, device):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "barrier", lambda: machine.work(7, device))
    model = Takes(machine, 2, 3, device)
    model.register_forward_pre_hook(lambda *_: torch.distributed.barrier())
    with rp.profile(rerun=False) as run:
        for x in machine.loader(3, 1, device):
            model(x).backward()
            torch.distributed.barrier()
            machine.drain(device)
    assert figures(run, "forward", "backward", "loading", "collectives", "wall") == (6, 9, 3, 42, 60)
    activities = run._session.to_save().ranks.origin.activities
    assert (activities.loading, activities.collectives) == ((1, 1, 0), (14, 14, 14))
    assert run._session.early_seconds == 1
