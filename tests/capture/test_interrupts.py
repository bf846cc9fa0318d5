"""Ctrl-C at any moment is raised once, leaves nothing behind, and spoils no figure."""

import _signal
import asyncio
import faulthandler
import signal
import sys
import time
import warnings
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

import jupyter_rnnprof as rp
from jupyter_rnnprof.capture.bookkeeper import Bookkeeper
from jupyter_rnnprof.support import interrupts, torch_internals
from jupyter_rnnprof.support.frames import PACKAGE_FOLDER
from tests.profiling import FEATURES, POSITIONS, ROWS, WIDTH, floats

MACS = ROWS * WIDTH * FEATURES * FEATURES


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def global_state():
    owners = (torch._dynamo.eval_frame, torch.inference_mode, torch.cuda.CUDAGraph, torch_internals.FUNCTION_ENTRY[0])
    return (
        [dict(vars(owner)) for owner in (*owners, nn.Module)],
        (module_hooks._has_any_global_hook, module_hooks._has_any_global_hook(), torch.overrides.has_torch_function),
        (len(optimizer_hooks._global_optimizer_pre_hooks), len(optimizer_hooks._global_optimizer_post_hooks)),
        (torch_internals.function_modes(), torch_internals.dispatch_modes(), torch._C._is_torch_function_enabled()),
        (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
        (list(warnings.filters), interrupts._get_handler(signal.SIGINT), _signal.signal, _signal.getsignal),
    )


def traced(work, interrupt_in=None):
    """The profiler's functions that the work calls. The first call of ``interrupt_in`` gets a signal."""
    called = set()

    def trace(frame, event, arg):
        if frame.f_code.co_filename.startswith(PACKAGE_FOLDER) and frame.f_code not in called:
            called.add(frame.f_code)
            if frame.f_code is interrupt_in:
                signal.raise_signal(signal.SIGINT)

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return called


def test_an_interrupt_in_any_function_leaves_nothing_behind_and_whole_counts():
    model, x = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.ReLU()), floats()

    def cell(run):
        with run:
            model(x).sum().backward()

    cell(rp.profile())
    before, functions = global_state(), traced(partial(cell, rp.profile()))
    assert len(functions) > 100
    for function in functions:
        run = rp.profile()
        with suppress(KeyboardInterrupt):  # Some functions are called only now and then.
            assert function not in traced(partial(cell, run), function)
        assert global_state() == before
        if run._session.stopped:
            result = run._session.snapshot()
            assert result.failure is None
            assert (result.forward.macs, result.backward.macs) in ((0, 0), (MACS, 0), (MACS, MACS))
            assert result.forward.useful_macs in (None, result.forward.macs * POSITIONS // (ROWS * WIDTH))


def test_one_that_was_held_back_ends_a_wait_in_the_users_code(monkeypatch):
    monkeypatch.setattr(Bookkeeper, "added_linear", lambda *_: signal.raise_signal(signal.SIGINT))
    layer, reached = nn.Linear(FEATURES, FEATURES), []
    with rp.profile() as run:
        try:
            layer(floats())
            time.sleep(30)
            reached.append("the end")
        except KeyboardInterrupt:
            monkeypatch.undo()
        layer(floats())
    assert (reached, run.forward.macs) == ([], 2 * MACS)


def test_the_users_handler_is_called_and_one_that_they_set_stays():
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append("first"))
    with rp.profile():
        signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, lambda *_: heard.append("second"))
    signal.raise_signal(signal.SIGINT)
    assert heard == ["first", "second"]


def test_asyncio_still_turns_it_into_a_cancellation():
    async def train():
        signal.raise_signal(signal.SIGINT)
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            return "checkpoint saved"

    with rp.profile():
        assert asyncio.run(train()) == "checkpoint saved"


def test_a_handler_set_in_the_block_is_called_once_and_shielded_too(monkeypatch):
    def handler(*arguments):
        heard.append(before)
        before(*arguments)

    monkeypatch.setattr(Bookkeeper, "added_linear", lambda *_: (signal.raise_signal(signal.SIGINT), time.sleep(0.02)))
    layer, heard, run = nn.Linear(FEATURES, FEATURES), [], rp.profile()
    with suppress(KeyboardInterrupt), run:
        before = signal.signal(signal.SIGINT, handler)
        layer(floats())
        for _ in range(3000):  # A signal that comes just as a sleep begins does not end it.
            time.sleep(0.01)
    assert (heard, signal.getsignal(signal.SIGINT)) == ([signal.default_int_handler], handler)
    assert (run._result.stopped_by, run.forward.macs) == ("KeyboardInterrupt", MACS)


def test_a_native_handler_in_front_of_pythons_stays(tmp_path):
    signal.signal(signal.SIGINT, lambda *_: None)
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGINT, stacks, all_threads=False, chain=True)
        with rp.profile():
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        faulthandler.unregister(signal.SIGINT)
    assert (tmp_path / "stacks").read_text().count("most recent call first") == 2


def test_a_held_block_runs_to_its_end_unless_it_hangs(monkeypatch):
    reached = []

    def block(seconds):
        with interrupts.interrupts_held():
            signal.raise_signal(signal.SIGINT)
            time.sleep(seconds)
            reached.append(seconds)

    with pytest.raises(KeyboardInterrupt):
        block(0.01)
    monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt):
        block(30)
    assert (reached, signal.getsignal(signal.SIGINT)) == ([0.01], signal.default_int_handler)
