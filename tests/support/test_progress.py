"""A wait is shown on standard error, whoever waits. Notebooks and terminals are tested with the magic."""

import io
import sys
import threading

import pytest

from jupyter_rnnprof.support import progress
from jupyter_rnnprof.views.panel import sections
from tests.profiling import Dense, floats, profiled


class Stream(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def flush(self):
        self.written.set()


@pytest.fixture
def stderr(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_INTERVAL", 0.001)
    monkeypatch.setattr(sys, "__stderr__", stream := Stream())
    return stream


def test_work_that_never_reports_is_shown_and_no_thread_is_left(stderr):
    threads = threading.enumerate()
    with progress.ProgressBar().stage("waiting"):
        assert stderr.written.wait(60)
    assert stderr.getvalue() == "rnnprof: waiting...\n"
    assert set(threading.enumerate()) <= set(threads)


def test_a_short_wait_shows_nothing(stderr, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 1e6)
    with progress.ProgressBar().stage("waiting") as report:
        report(0.5)
    assert stderr.getvalue() == ""


def test_a_closed_stream_costs_only_the_bar(stderr):
    run = profiled(Dense(), floats())
    stderr.close()
    assert run.compare(1).seconds


def test_a_log_gets_one_line_for_each_stage_and_standard_output_nothing(stderr, capsys):
    profiled(Dense(), floats()).compare(0.05)
    assert stderr.getvalue() == "rnnprof: working out the waste...\nrnnprof: timing packed against dense...\n"
    assert capsys.readouterr() == ("", "")


def test_a_callers_own_progress_function_takes_the_bars_place(stderr):
    reports = []
    profiled(Dense(), floats()).compare(0.05, progress=reports.append)
    assert reports[-1] == 1
    assert "timing" not in stderr.getvalue()


def test_only_the_first_rank_shows_a_wait(stderr, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert profiled(Dense(), floats()).forward.waste > 0
    assert stderr.getvalue() == ""


def test_drawing_a_panel_is_shown_too(stderr, monkeypatch, tmp_path):
    build = sections.build

    def slowly(*args):
        stderr.written.clear()
        assert "drawing" in stderr.getvalue() or stderr.written.wait(60)
        return build(*args)

    monkeypatch.setattr(sections, "build", slowly)
    profiled(Dense(), floats()).to_html(tmp_path / "run.html")
    assert stderr.getvalue().endswith("rnnprof: drawing the panel...\n")
