"""Finding the compiled loop, and doing without it."""

import shutil

import pytest
from torch import nn

import jupyter_rnnprof as rp
from jupyter_rnnprof.speedup import accelerate, build, library
from tests.speedup.batches import assert_same, plan_of, ragged, results_and_gradients, twins


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the sources and their library, in the place of the real ones."""
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "native"))
    return build.SOURCES


def edit(sources):
    with (sources / "call.h").open("a") as file:
        file.write("// edited\n")


def test_a_library_from_other_sources_is_not_loaded(sources):
    assert isinstance(library.load(), library.Library)
    edit(sources)
    assert "other sources" in library.load()


def test_a_missing_or_damaged_library_is_explained(sources):
    for path in sources.glob("*.so"):
        path.unlink()
    assert library.load() == "it has not been compiled"
    build.library_path().write_text("not a library")
    assert "cannot be loaded" in library.load()


def test_building_again_replaces_the_stale_library(sources, monkeypatch):
    stale = build.library_path()
    edit(sources)
    monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-O0"))
    assert build.build().exists()
    assert not stale.exists()
    assert isinstance(library.load(), library.Library)


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-compiler", "cannot be run"), ("false", "false failed")])
def test_a_compiler_is_needed_only_for_new_sources(sources, monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    assert build.build().exists()
    edit(sources)
    files = set(sources.iterdir())
    with pytest.raises(build.BuildError, match=reason):
        build.build()
    assert set(sources.iterdir()) == files


@pytest.mark.filterwarnings("error")
def test_without_the_library_one_line_says_why_and_the_results_stand(monkeypatch, capsys):
    monkeypatch.setattr(library, "LOADED", "it has not been compiled")
    accelerate._say_once.cache_clear()
    stock, fast = twins(nn.LSTM, 6, 320)
    rp.accelerate(nn.GRU(2, 2), verbose=True)
    said = capsys.readouterr()
    (line,) = said.err.splitlines()
    assert "it has not been compiled" in line
    assert f"python -m {build.__name__}" in line
    assert said.out == "GRU: accelerated, but falls back on torch, because there is no native time loop\n"
    assert [plan_of(fast, ragged(lengths=[99, last])).strategy for last in (98, 99)] == ["torch", "stock"]
    assert_same(results_and_gradients(fast, ragged()), results_and_gradients(stock, ragged()))
