"""The timer, against clocks that move only when told to."""

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.capture import bookkeeper
from jupyter_rnnprof.capture.ledger import ledger, steps, timeline
from jupyter_rnnprof.support import clocks
from tests.profiling import Dense, by_name, floats


class Takes(nn.Linear):
    """Moves a clock by its own amount forward, and by 100 backward."""

    def __init__(self, clock, seconds):
        super().__init__(1, 1)
        self.clock, self.seconds = clock, seconds

    def forward(self, x):
        self.clock.advance(self.seconds)
        output = super().forward(x)
        output.register_hook(lambda _: self.clock.advance(100))
        return output


class FakeHost:
    now = 0.0

    def advance(self, seconds):
        self.now += seconds


class FakeCuda:
    """A device that runs behind the host: no event is reached until someone waits."""

    def __init__(self):
        self.queued, self.done, self.waits, self.capturing = 0.0, -1.0, 0, False
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                assert stream == "stream of cuda:1"
                assert not device.capturing
                self.at = device.queued

            def query(self):
                return self.at <= device.done

            def elapsed_time(self, end):
                assert end.query(), "CUDA refuses to time an event that has not been reached"
                return 1000 * (end.at - self.at)

        self.Event = Event

    def advance(self, seconds):
        self.queued += seconds

    def synchronize(self, device):
        self.done, self.waits = self.queued, self.waits + 1

    def current_stream(self, device):
        return f"stream of {device}"

    def is_current_stream_capturing(self):
        return self.capturing


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    for name in ("Event", "synchronize", "current_stream", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(timeline, "clock_for", lambda device: clocks.CudaClock(torch.device("cuda:1")))
    return fake


def test_host_time_goes_to_layers_backward_and_outside(monkeypatch):
    host = FakeHost()
    for module in (clocks, ledger, bookkeeper, steps, timeline):
        monkeypatch.setattr(module, "perf_counter", lambda: host.now)
    model = nn.Sequential(Takes(host, 1), Takes(host, 2))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: host.advance(7))
    with rp.profile() as run:
        for _ in range(2):
            host.advance(1000)
            model(torch.ones(1, 1)).backward()
            optimizer.step()
    assert [layer.seconds for layer in run.layers] == [0, 2, 4]
    assert (run.timing.forward, run.timing.backward, run.timing.outside, run.timing.optimizer) == (6, 400, 2014, 14)
    assert [(step.forward_seconds, step.backward_seconds) for step in run._result.steps] == [(3, 200)] * 2


def test_cuda_is_timed_by_events_with_one_wait_at_the_end(cuda):
    model = nn.Sequential(Takes(cuda, 1), Takes(cuda, 2))
    with rp.profile() as run:
        for _ in range(200):
            model(torch.ones(1, 1)).backward()
        assert cuda.waits == 0
    assert cuda.waits == 1
    assert [layer.seconds for layer in run.layers] == [0, 200, 400]
    assert (run.timing.clock, run.timing.backward) == ("CUDA events", 200 * 200)


def test_no_event_is_recorded_into_a_cuda_graph(cuda):
    model = Takes(cuda, 1)
    with rp.profile() as run:
        cuda.capturing = True
        model(torch.ones(1, 1))
        cuda.capturing = False
    assert (run.layers[0].seconds, run.timing.forward, run.forward.macs) == (None, None, 1)


def test_a_device_without_a_timer_has_unknown_times():
    model = Dense().to("meta")
    with rp.profile() as run:
        model(floats().to("meta"))
    assert (by_name(run)["model.rnn"].seconds, run.timing.forward, run.timing.outside) == (None, None, None)
