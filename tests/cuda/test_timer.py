"""CUDA events against a stopwatch that waits for the device. The layers are large, so launching them takes no time."""

from time import perf_counter

import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp

ROWS, NARROW, WIDE, STEPS = 8192, 2048, 8192, 10


def stopwatch(work):
    torch.cuda.synchronize()
    began = perf_counter()
    result = work()
    torch.cuda.synchronize()
    return perf_counter() - began, result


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


def test_the_peak_is_the_allocator_s_own(gpu):
    model, x = nn.Linear(NARROW, WIDE).to(gpu), torch.randn(ROWS, NARROW, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    with rp.profile() as run:
        model(x)
    peak = torch.cuda.max_memory_allocated()
    assert run._result.peak_bytes == peak >= 4 * ROWS * WIDE
