"""A host and GPUs with queues, in virtual time: nothing takes any unless a test says so."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from jupyter_rnnprof.capture import backward_timer
from jupyter_rnnprof.capture.ledger import batches, ledger, steps, timeline
from jupyter_rnnprof.support import clocks

CPU, GPU, SECOND_GPU, MPS = map(torch.device, ("cpu", "cuda:0", "cuda:1", "mps:0"))


class Placed(torch.Tensor):
    """A tensor on the CPU that names another device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cpu = CPU, False


def placed(tensor, device):
    tensor = tensor.as_subclass(torch.Tensor if device == CPU else Placed)
    if device != CPU:
        tensor.device = device
    return tensor


class VirtualMachine:
    """Work that is given to a device starts when the device is free, and the host goes on at once."""

    def __init__(self, monkeypatch):
        self.now, self.capturing = 0.0, False
        self.holding_memory = [GPU]
        self.waits, self.marked = [], set()  # The devices that the profiler waited for, and those that got an event.
        self._free_at, self._monkeypatch = {}, monkeypatch
        for module in (clocks, ledger, backward_timer, steps, timeline):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        monkeypatch.setattr(ledger, "cuda_peaks", lambda: {0: 0, 1: 0} | {one.index: 1 for one in self.holding_memory})
        for name, stand_in in {
            "Event": lambda enable_timing: Event(self),
            "synchronize": self._synchronize,
            "current_stream": lambda device: device,
            "is_current_stream_capturing": lambda: self.capturing,
            "get_device_name": str,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    def free_at(self, device):
        return max(self.now, self._free_at.get(device, 0.0))

    def work(self, seconds, device=CPU):
        if device == CPU:
            self.now += seconds
        else:
            self._free_at[device] = self.free_at(device) + seconds

    def drain(self, *devices):
        """What reading a value from a device does."""
        self.now = max(map(self.free_at, devices))

    def bookkeeping(self, seconds, reads=None):
        """After each call of a model, the profiler reads the batch from a device, and then works for so long."""
        read = batches.BatchTracker.read

        def slowed(*args):
            self.drain(reads or CPU)
            self.work(seconds)
            return read(*args)

        self._monkeypatch.setattr(batches.BatchTracker, "read", slowed)

    def loader(self, count, seconds=0, device=GPU):
        def collate(_):
            self.work(seconds)
            return placed(torch.ones(1), device)

        return DataLoader(range(count), collate_fn=collate)

    def optimizer(self, model, seconds, device=GPU):
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_step_pre_hook(lambda *_: self.work(seconds, device))
        return optimizer

    def _synchronize(self, device):
        assert not self.capturing
        self.waits.append(device)
        self.drain(device)


class Event:
    def __init__(self, machine):
        self._machine = machine

    def record(self, stream):
        assert not self._machine.capturing
        self._machine.marked.add(stream)
        self.device, self.at = stream, self._machine.free_at(stream)

    def query(self):
        return self.at <= self._machine.now

    def synchronize(self):
        assert self.query(), "this would hold up the host"

    def elapsed_time(self, end):
        assert (self.query(), end.query(), end.device) == (True, True, self.device), "CUDA refuses to time these"
        return 1000 * (end.at - self.at)


class Takes(nn.Linear):
    """A layer that gives its device so many seconds of work, after the host has taken ``launch`` to start it."""

    def __init__(self, machine, forward, backward=0, device=GPU, launch=0):
        super().__init__(1, 1)
        self.machine, self.seconds, self.place, self.launch = machine, (forward, backward), device, launch

    def forward(self, x):
        if x.device not in (CPU, self.place):
            self.machine.drain(x.device)
        output = super().forward(placed(x, self.place))
        self._run(self.seconds[0])
        if output.requires_grad:
            output.register_hook(lambda _: self._run(self.seconds[1]))
        return placed(output, self.place)

    def _run(self, seconds):
        self.machine.work(self.launch)
        self.machine.work(seconds, self.place)
