"""Whatever state a model moves is the same with and without the profiler and its verdict."""

import argparse
import collections
import functools
import io
import itertools
import queue
import random
import tempfile
import types

import numpy as np
import pytest
import torch
from torch import nn

import jupyter_rnnprof as rp
from tests.profiling import FEATURES, floats
from tests.rerun.models import USEFUL, Scores, needs_fork

STEPS = 2
GLOBALS = {}


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


class LazyMapping(dict):
    """Reading all of it loads things, as a library's table of model classes does."""

    loads = 0

    def items(self):
        self.loads += 1
        return super().items()

    values = __copy__ = items


def count(state):
    state.calls += 1


def add_one(state):
    state[0] += 1


def first(state):
    return float(state[0])


def draw(generator):
    return torch.rand(1, generator=generator).item()


def normalise(norm):
    return norm(torch.arange(6.0).view(3, 2)).tolist(), norm.running_mean.tolist(), int(norm.num_batches_tracked)


def rebind(tensor):
    tensor.data = tensor.data + 1


def counting_module():
    module = types.ModuleType("config")
    module.calls = 0
    return module


# How to make a state, how a forward moves it, and how to read it.
STATES = {
    "iterator": (lambda: iter(range(999)), next, next),
    "count": (itertools.count, next, next),
    "generator": (lambda: (number for number in range(999)), next, next),
    "queue": (queue.Queue, lambda state: state.put(0), queue.Queue.qsize),
    "stream": (io.StringIO, lambda state: state.write("x"), io.StringIO.getvalue),
    "file": (tempfile.TemporaryFile, lambda state: (state.write(b"x"), state.flush()), lambda state: state.seek(0, 2)),
    "slots": (Slotted, count, lambda state: state.calls),
    "namespace": (lambda: argparse.Namespace(calls=0), count, vars),
    "module": (counting_module, count, lambda state: state.calls),
    "user dict": (lambda: collections.UserDict({0: 0}), add_one, first),
    "lazy mapping": (LazyMapping, len, lambda state: state.loads),
    "long list": (lambda: [0.5] * 70_000, lambda state: state.append(1), len),
    "cache": (lambda: functools.cache(abs), lambda state: state(random.random()), lambda state: state.cache_info()),
    "array": (lambda: np.zeros(200_000), add_one, first),
    "mapped array": (lambda: np.memmap(tempfile.TemporaryFile(), "int64", "w+", shape=2), add_one, first),  # noqa: SIM115
    "tensor": (lambda: torch.zeros(1 << 17), add_one, first),
    "shared tensor": (lambda: torch.zeros(1).share_memory_(), add_one, first),
    "rebound tensor": (lambda: torch.zeros(1), rebind, first),
    "weight": (
        lambda: nn.Parameter(torch.zeros(1)),
        lambda state: add_one(state.detach().numpy()),
        lambda w: w.tolist(),
    ),
    "batch norm": (lambda: nn.BatchNorm1d(2), normalise, normalise),
    "torch generator": (lambda: torch.Generator().manual_seed(1), draw, draw),
    "default generator": (lambda: None, draw, draw),
    "numpy generator": (lambda: np.random.default_rng(1).random, lambda state: state(), lambda state: state()),
    "sobol": (lambda: torch.quasirandom.SobolEngine(1), lambda state: state.draw(), lambda state: state.num_generated),
}
PLACES = ("attribute", "class", "closure", "global", "argument")


def job(plan, profile):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    states = {kind: STATES[kind][0]() for kind in plan}
    held = {place: {kind: states[kind] for kind in plan if plan[kind] == place} for place in PLACES}
    GLOBALS["held"] = held["global"]

    class Stateful(Scores):
        shared = held["class"]

        def forward(self, x, given, own=held["closure"]):
            for kind, state in (self.mine | self.shared | own | GLOBALS["held"] | given()).items():
                STATES[kind][1](state)
            return super().forward(nn.functional.dropout(x) + np.random.rand() * x)

    model = Stateful()
    model.mine = held["attribute"]
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(floats(features=FEATURES), lambda: held["argument"]).square().mean().backward()
            optimizer.step()

    if profile:
        with rp.profile() as run:
            train()
        run.compare(budget=0.05)
        run._session.calibrate(budget=0.05)
        run.verdict()
        assert run.forward.useful_macs == STEPS * USEFUL
    else:
        train()
    weights = [(weight.tolist(), weight.grad.tolist(), weight._version) for weight in model.parameters()]
    return (
        {kind: STATES[kind][2](states[kind]) for kind in plan},
        weights,
        draw(None),
        random.random(),
        np.random.rand(),
    )


@needs_fork
@pytest.mark.usefixtures("short_reach")
@pytest.mark.parametrize("seed", range(6))
def test_state_in_any_place_is_as_without_the_profiler(seed):
    chance = random.Random(seed)
    plan = {kind: chance.choice(PLACES) for kind in chance.sample(list(STATES), 16)}
    assert job(plan, profile=True) == job(plan, profile=False)
