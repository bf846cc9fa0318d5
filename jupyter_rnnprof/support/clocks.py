"""The host clock and CUDA events, behind one small interface."""

import threading
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

import torch


class Clock(Protocol):
    """Marks points in one device's stream of work, and later tells the time between two of them."""

    name: str
    several_queues: bool  # Marks have been made in more than one, so stretches can overlap.

    def mark(self, aside: bool = False) -> Any:
        """A point after all the work given so far; None if none can be made now. It never waits.

        A mark made ``aside`` goes in the queue of the last one, as the model's is the queue that a loader holds up.
        """

    def reached(self, mark: Any) -> bool:
        """Whether the device has got that far."""

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two marks that have been reached."""

    def wait(self) -> Any:
        """Wait until all marks have been reached, and mark that moment; None if no mark can be made now."""


class HostClock:
    """For the CPU, whose work is done when a call returns."""

    name, several_queues = "host", False

    def mark(self, aside: bool = False) -> float:
        return perf_counter()

    def reached(self, mark: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start

    def wait(self) -> float:
        return perf_counter()


class CudaClock:
    """Events on the device's current stream. One is reached when both the host and the device have got that far."""

    name = "CUDA events"

    def __init__(self, device: torch.device) -> None:
        self._device, self.several_queues = device, False
        self._stream: Any = None

    def mark(self, aside: bool = False) -> Any:
        # An event recorded now would become part of the user's CUDA graph.
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        if self._stream is None or not aside:
            stream = torch.cuda.current_stream(self._device)
            self.several_queues |= self._stream is not None and stream != self._stream
            self._stream = stream
        event.record(self._stream)
        return event

    def reached(self, mark: Any) -> bool:
        return not torch.cuda.is_current_stream_capturing() and bool(mark.query())

    def seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def wait(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        torch.cuda.synchronize(self._device)
        now = self.mark()
        now.synchronize()  # The device is idle, but an event can be read only once it has taken it.
        return now


def accelerator_may_be_busy() -> bool:
    """Whether this process can have work queued on any device. It starts none."""
    found = torch.accelerator.current_accelerator()
    return found is not None and (found.type != "cuda" or torch.cuda.is_initialized())


def queued_seconds() -> tuple[int, float] | None:
    """This thread, and how long it has so far been ready to run with no core free; None if the system does not say."""
    try:
        return threading.get_ident(), int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return None


def contention_since(before: tuple[int, float] | None, seconds: float) -> float | None:
    """The share of the ``seconds`` since ``queued_seconds`` gave ``before`` in which this thread waited for a core."""
    now = queued_seconds()
    if not (seconds and before and now and now[0] == before[0]):
        return None
    return min(1.0, max(0.0, now[1] - before[1]) / seconds)


def clock_for(device: torch.device) -> Clock | None:
    """None for a device whose work the host clock would not measure, such as meta or MPS."""
    if device.type == "cuda":
        return CudaClock(device)
    return HostClock() if device.type == "cpu" else None
