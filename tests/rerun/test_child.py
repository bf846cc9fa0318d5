"""The child process: where the user's code runs, what its failures cost, and when it ends."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import psutil
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jupyter_rnnprof as rp
from jupyter_rnnprof.lengths.batching import plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.rerun import child, memory, runner, sample
from jupyter_rnnprof.results.notes import NoteKind
from jupyter_rnnprof.support.errors import InputError
from tests.profiling import FEATURES, HIDDEN, LENGTHS, POSITIONS, ROWS, WIDTH, by_name, floats, profiled
from tests.rerun.models import PER_POSITION, USEFUL, Scores, children, logger, needs_fork, never_fork

pytestmark = [needs_fork, pytest.mark.usefixtures("short_reach")]
EPOCH = plan_epoch(Lengths.from_rows(LENGTHS), "sorted", 2)


@pytest.fixture
def others():
    """The children that this process has for other reasons."""
    child.end_idle_child()
    return children()


def conditions():
    return os.getpid(), torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.get_default_dtype()


@pytest.mark.parametrize("forks", [True, False])
def test_one_child_does_every_rerun_with_the_users_settings(forks, tmp_path, monkeypatch, others, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()  # OpenMP now has a pool, which a fork loses.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if not forks:
        never_fork(monkeypatch)
    log, seen = logger(tmp_path / "log", lambda: torch.ones(1 << 17).sum() and conditions())
    calls = []
    with rp.profile() as run:
        Scores(lambda: calls.append(1), log)(floats()).sum().backward()
    with run._session.one_wait():
        assert (run.forward.useful_macs, run.backward.useful_macs is None) == (USEFUL, False)
        # Two threads on busy cores may time nothing in a second.
        assert {"packed", "dense"} <= set(run.compare(budget=1).seconds or run.compare(budget=10).seconds)
        probed = (tmp_path / "log").stat().st_size
        run._session.calibrate(budget=1)  # With two threads on busy cores, it may time too little to predict.
        assert (tmp_path / "log").stat().st_size > probed
        (pid,) = children() - others
    assert (seen(), calls, run.notes) == ({str((pid, *conditions()[1:]))}, [1], ())
    del run
    assert children() == others


@pytest.mark.parametrize(
    "block",
    [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(FlopCounterMode, display=False),
        torch.autograd.graph.save_on_cpu,
    ],
)
def test_the_block_in_which_a_profile_is_read_does_not_reach_its_reruns(block, tmp_path):
    log, seen = logger(tmp_path / "log", lambda: threading.current_thread() is threading.main_thread())
    with rp.profile() as run:
        model = Scores(in_child=log)
        model(floats()).sum().backward()
    with block():
        layers = by_name(run)
    assert (run.forward.useful_macs, layers["model"].activation_bytes) == (USEFUL, ROWS * WIDTH * HIDDEN * 4)
    assert seen() == {str(block is nullcontext)}


def test_a_forked_worker_can_profile_too():
    def work():
        torch.set_num_threads(1)
        os._exit(profiled(Scores(), floats()).forward.useful_macs != USEFUL)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    torch.set_num_threads(threads)
    worker.join(120)
    worker.kill()
    assert worker.exitcode == 0


def test_measure_runs_in_the_child_and_says_why_it_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_rnnprof.benchmark.scheduler._MOST_RUNS", 2)
    calls, broken = [], tmp_path / "broken"
    run = profiled(Scores(lambda: calls.append(1), lambda x: broken.exists() and os._exit(3)), floats())
    measure, progress = run._session.measurer(), []
    assert measure(EPOCH, None, progress.append).seconds > 0
    assert (calls, progress[-1]) == ([1], 1)
    broken.touch()
    with pytest.raises(InputError, match=r"crashed \(exit status 3\)"):
        measure(EPOCH, None, None)


def eat_memory(x):
    eaten = []
    while True:
        eaten.append(bytearray(1 << 24))


FAILURES = {
    "segmentation fault": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
    "lack of memory": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "hung": lambda x: time.sleep(3600),
    "SystemExit": lambda x: sys.exit(),
    "MemoryError": eat_memory,
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_child_that_fails_costs_one_figure_and_a_note_says_why(cause, monkeypatch):
    monkeypatch.setattr(memory, "HOST_SHARE", (1 << 25) / memory.free_bytes())
    with rp.profile() as run:
        bad, good = Scores(in_child=FAILURES[cause]), Scores()
        bad(floats())
        good(floats())
    with monkeypatch.context() as hurried:
        if cause == "hung":
            waits = iter([0.5])
            ask = child.ChildProcess.ask
            hurried.setattr(child.ChildProcess, "ask", lambda self, *a: ask(self, *a[:2], next(waits, a[2]), a[3]))
        layers = by_name(run)
    assert (layers["bad"].forward.useful_macs, layers["bad.rnn"].forward.useful_macs) == (
        None,
        POSITIONS * PER_POSITION,
    )
    assert layers["good"].forward.useful_macs + layers["good.rnn"].forward.useful_macs == USEFUL
    (note,) = run.notes
    assert cause in note
    assert run._result.failure is None


def test_a_crash_is_told_even_if_the_waste_needed_no_probe():
    class Crashes(nn.Linear):
        home = os.getpid()

        def forward(self, x):
            return super().forward(x) if os.getpid() == self.home else os.abort()

    run = profiled(Crashes(FEATURES, 2), floats())
    assert run.forward.useful_macs == POSITIONS * FEATURES * 2
    assert [note.kind for note in run._result.notes] == [NoteKind.RERUN]


def test_a_crash_while_timing_leaves_the_waste_and_the_comparison(tmp_path):
    broken = tmp_path / "broken"
    run = profiled(Scores(in_child=lambda x: broken.exists() and os.abort()), floats())
    broken.touch()
    run._session.calibrate(budget=0.1)
    assert (run.forward.useful_macs, run.what_if().seconds) == (USEFUL, None)
    assert "crashed" in run.notes[0]
    assert "dense" in run.compare(budget=1).seconds


def test_a_child_that_leaves_the_machine_short_of_memory_is_ended(tmp_path, monkeypatch):
    began, free = tmp_path / "began", memory.free_bytes()
    monkeypatch.setattr(memory, "free_bytes", lambda: free // 5 if began.exists() else free)
    run = profiled(Scores(in_child=lambda x: began.touch() or time.sleep(3600)), floats())
    assert "ran out of memory" in run.notes[0]


def test_an_allocation_past_the_childs_share_fails_as_out_of_memory(monkeypatch):
    monkeypatch.setattr(memory, "HOST_SHARE", (1 << 27) / memory.free_bytes())
    run = profiled(Scores(in_child=lambda x: x.size(1) > 12 and torch.empty(1 << 28)), floats())
    run._session.calibrate(budget=1)
    assert run.forward.useful_macs == USEFUL
    assert "do not fit in the free memory" in run._result.calibration.notes[0]


def test_free_memory_is_within_the_jobs_limit(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"max": "5000", "current": "3000", "stat": "anon 2500\ninactive_file 500\n"}
    for name, text in files.items():
        (tmp_path / f"job/memory.{name}").write_text(text)
        (tmp_path / f"job/step/memory.{name}").write_text("max" if name == "max" else text)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setitem(memory._GROUPS, "", (str(tmp_path), *memory._GROUPS[""][1:]))
    assert memory.free_bytes() == 2500


def test_an_interrupt_ends_the_child_and_the_profile_can_be_read_later(tmp_path, others):
    once = tmp_path / "once"

    def interrupt(x):
        if not once.exists():
            once.touch()
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(3600)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with rp.profile() as run:
            Scores(in_child=interrupt)(floats())
        with pytest.raises(KeyboardInterrupt):
            str(run)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert children() == others
    assert (run.forward.useful_macs, run.notes) == (USEFUL, ())


KILLED = """
import os, re, torch, jupyter_rnnprof as rp
home = os.getpid()

class Stuck(torch.nn.Linear):
    def forward(self, x, lengths):
        if os.getpid() != home:
            with open("child", "w") as file:
                print(os.getpid(), file=file)
            os.kill(home, 9)
            re.fullmatch("(a+)+b", "a" * 99)  # It holds the interpreter's lock.
        return super().forward(x)

with rp.profile() as run:
    Stuck(2, 2)(torch.ones(2, 5, 2), torch.tensor([5, 3]))
str(run)
"""


def test_no_child_outlives_a_parent_that_is_killed(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, check=False).returncode == -9
    pid = int((tmp_path / "child").read_text())
    try:
        for _ in range(300):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        os.kill(pid, signal.SIGKILL)
    except psutil.NoSuchProcess:
        return
    pytest.fail("the child is still running")


def test_a_child_is_not_trusted_to_outlive_the_thread_that_started_it():
    with rp.profile() as run:
        Scores()(floats())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: run.forward.useful_macs).result() == USEFUL
    assert "dense" in run.compare(budget=1).seconds


def test_only_the_latest_profile_keeps_a_child(others):
    threads = threading.enumerate()
    runs = [profiled(Scores(), floats()) for _ in range(3)]
    assert (len(children() - others), threading.enumerate()) == (1, threads)
    with rp.profile():
        assert children() == others
    assert "dense" in runs[0].compare(budget=1).seconds


def test_a_child_whose_memory_could_be_missed_is_not_kept(monkeypatch, others):
    monkeypatch.setattr(memory, "free_bytes", lambda: 2 * psutil.Process().memory_info().rss)
    run = profiled(Scores(), floats())
    assert (run.forward.useful_macs, children()) == (USEFUL, others)


def test_the_child_ends_with_a_large_model(monkeypatch, others):
    monkeypatch.setattr(sample, "SMALL_MODEL_BYTES", 0)
    model = Scores()
    run = profiled(model, floats())
    del model
    assert (run.forward.useful_macs, children()) == (USEFUL, others)


def test_a_panel_that_outlives_its_profile_keeps_no_weight_alive():
    model = Scores()
    weight = torch.multiprocessing.reductions.StorageWeakRef(model.rnn.weight_hh_l0.untyped_storage())
    measure = profiled(model, floats())._session.measurer()
    del model
    gc.collect()
    assert weight.expired()
    with pytest.raises(InputError, match="has been deleted"):
        measure(EPOCH, None, None)


def test_without_reruns_no_process_starts_and_what_needs_one_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "ChildProcess", None)
    run = profiled(Scores(), floats(), backward=True, options={"rerun": False})
    assert (run.forward.useful_macs, run.layers[1].forward.useful_macs) == (None, POSITIONS * PER_POSITION)
    assert run.forward.macs == len(LENGTHS) * max(LENGTHS) * (PER_POSITION + HIDDEN * max(LENGTHS))
    assert (run.compare().seconds, run.what_if().seconds, run._session.measurer()) == ({}, None, None)
    assert all("turned off" in text for text in (run.notes[0], run.compare().verdict))
    run.verdict()
    run.save(tmp_path / "run.json")
    assert rp.load(tmp_path / "run.json").forward == run.forward
    with pytest.raises(InputError, match="neither True nor False"):
        rp.profile(rerun="no")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, index: x[:, index],
        lambda x, index: x.index_select(1, index),
        lambda x, index: x.gather(1, index.expand(len(x), 2, 1)),
        lambda x, index: x.clone().index_fill_(1, index, 0),
        lambda x, index: nn.functional.embedding(index, x[0]),
        lambda x, index: nn.functional.cross_entropy(x[:1, :, 0], index),
    ],
)
def test_on_an_accelerator_a_bad_index_is_stopped_before_the_kernel(look_up, tmp_path, monkeypatch):
    log, reached = logger(tmp_path / "log")

    class Kernels(torch.utils._python_dispatch.TorchDispatchMode):
        """Lies below the profiler's mode, and sees what gets past it."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            try:
                return func(*args, **(kwargs or {}))
            except (IndexError, RuntimeError):
                log()
                raise

    class Fixed(Scores):
        def forward(self, x):
            look_up(x, torch.tensor([6]))
            return super().forward(x)

    reset = runner.ModelRunner.reset
    monkeypatch.setattr(
        runner.ModelRunner,
        "reset",
        lambda *args: reset(*args) or torch._C._len_torch_dispatch_stack() or Kernels().__enter__(),
    )
    for on_accelerator in (True, False):
        monkeypatch.setattr(runner, "on_accelerator", lambda tensor, answer=on_accelerator: answer)
        profiled(Fixed(), floats())
        assert bool(reached()) != on_accelerator
