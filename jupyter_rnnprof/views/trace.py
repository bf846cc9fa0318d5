"""A run's timeline in the Trace Event format, which Perfetto and chrome://tracing open.

It has a track of steps, a track of the first layer calls and backward passes, and counters for each step's FLOPs, real
positions and padding. Times are the host's, so on CUDA a slice shows when the work was launched.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from ..results.result import Result
from ..results.timing import Span
from ..support.files import write_text

_PROCESS, _STEPS, _CALLS = 1, 1, 2
Event = dict[str, Any]


def write_trace(result: Result, path: str | os.PathLike[str]) -> None:
    """One track of steps, one of the layers' first calls, and counters for each step's FLOPs and padding."""
    events = [*_names(result), *_steps(result), *_calls(result)]
    trace = {"traceEvents": [{"pid": _PROCESS, **event} for event in events], "displayTimeUnit": "ms"}
    write_text(path, json.dumps(trace, separators=(",", ":"), allow_nan=False))


def _names(result: Result) -> Iterator[Event]:
    steps, calls = "Steps", "Layers"
    if result.ranks and result.ranks.members:
        steps, calls = "Steps (mean over ranks)", f"Layers (rank {result.ranks.members[0].rank})"
    if not result.environment.device.startswith("cpu"):
        calls += ", as launched by the host"
    rank = f", rank {result.ranks.origin.rank}" if result.ranks and result.ranks.origin else ""
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rnnprof on {result.environment.device}{rank}"}}
    yield {"ph": "M", "name": "thread_name", "tid": _STEPS, "args": {"name": steps}}
    yield {"ph": "M", "name": "thread_name", "tid": _CALLS, "args": {"name": calls}}


def _microseconds(seconds: float) -> int:
    """Whole ones: a viewer drops a slice that rounding has pushed past its parent's end."""
    return round(seconds * 1e6)


def _slice(name: str, track: int, start: int, end: int, args: Event) -> Event:
    return {"ph": "X", "name": name, "tid": track, "ts": start, "dur": max(0, end - start), "args": args}


def _steps(result: Result) -> Iterator[Event]:
    sizes: dict[int, tuple[int, int]] = {}
    for batch in result.batches:
        real, padded = sizes.get(batch.step, (0, 0))
        sizes[batch.step] = real + batch.real_positions, padded + batch.padded_positions
    ends = [step.start for step in result.steps[1:]] + [result.timing.wall + result.timing.profiler]
    for index, (step, end) in enumerate(zip(result.steps, ends, strict=False)):
        args = {
            "flops": 2 * step.macs,
            "forward_seconds": step.forward_seconds,
            "backward_seconds": step.backward_seconds,
        }
        start = _microseconds(step.start)
        yield {"ph": "C", "name": "Forward", "ts": start, "args": {"FLOPs": 2 * step.macs}}
        if index in sizes:
            real, padded = sizes[index]
            counts = {"real": real, "padding": padded - real}
            args |= {"real_steps": real, "padding_steps": padded - real}
            yield {"ph": "C", "name": result.unit.capitalize(), "ts": start, "args": counts}
        known = {name: value for name, value in args.items() if value is not None}
        yield _slice(f"step {index}", _STEPS, start, _microseconds(end), known)


def _calls(result: Result) -> Iterator[Event]:
    kinds = {layer.name: layer.kind for layer in result.layers}
    open_ends: list[int] = []
    for span in sorted(result.spans, key=_outermost_first):
        start, end = _microseconds(span.start), _microseconds(span.start + span.seconds)
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        open_ends.append(min([end, *open_ends[-1:]]))
        yield _slice(span.name, _CALLS, start, open_ends[-1], {"kind": kinds[span.name]} if span.name in kinds else {})


def _outermost_first(span: Span) -> tuple[int, float]:
    return _microseconds(span.start), -span.seconds
