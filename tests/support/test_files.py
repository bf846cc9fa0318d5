"""Saving changes a file's contents, and nothing else about it."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.recording.recorder import Recorder
from jupyter_rnnprof.report import pdf
from jupyter_rnnprof.support import files
from jupyter_rnnprof.support.errors import InputError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Modes, pipes and descriptors are those of POSIX.")
FORMATS = Path(__file__).parents[1] / "formats"
SAVED, NOTEBOOK = str(FORMATS / "profile-v1.json"), str(FORMATS / "notebook-v1.ipynb")
WRITERS = {
    "profile.json": lambda path: rp.load(SAVED).save(path),
    "table.csv": lambda path: rp.load(SAVED).to_csv(path),
    "trace.json": lambda path: rp.load(SAVED).to_trace(path),
    "report.pdf": lambda path: main(["report", NOTEBOOK, "-o", str(path), "--chromium", sys.executable]),
    "diff.html": lambda path: main(["diff", SAVED, SAVED, "-o", str(path)]),
    "recording.safetensors": lambda path: record(path),
}


def record(path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(2, 2)
    with Recorder(path) as recorder:
        layer(torch.ones(1, 2))
    recorder.save()


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    """A file that its group may read, in a folder where no scratch file may be left."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("old").write_text("the old text")
    Path("old").chmod(0o640)
    umask = os.umask(0o022)
    yield tmp_path / "old"
    os.umask(umask)
    assert list(tmp_path.glob(".*")) == []


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_output_keeps_a_link_a_pipe_and_a_mode(name, old, monkeypatch):
    monkeypatch.setattr(pdf, "print_page", lambda page, browser: (page.encode(), []))
    new, link, pipe = (Path(f"{kind}-{name}") for kind in ("new", "link", "pipe"))
    link.symlink_to("old")
    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    for path in (new, link, pipe):
        WRITERS[name](path)
    reader.join(60)
    assert (mode(new), mode(old), link.is_symlink(), pipe.is_fifo()) == (0o644, 0o640, True, True)
    assert len(received[0]) == old.stat().st_size == new.stat().st_size > 100


def test_a_dangling_link_gets_its_file():
    Path("inner").mkdir()
    Path("inner/link").symlink_to("../absent")
    files.writable("inner/link")
    assert not Path("absent").exists()
    files.write_text("inner/link", "new")
    assert (Path("inner/link").is_symlink(), Path("absent").read_text()) == (True, "new")


def test_hard_links_stay_one_file(old):
    os.link(old, "twin")
    files.write_text("twin", "new")
    assert (old.read_text(), old.samefile("twin"), mode(old)) == ("new", True, 0o640)


@pytest.mark.parametrize("names", [1, 2])
def test_a_failure_leaves_the_old_contents_and_the_new_were_never_open_to_others(old, names):
    if names == 2:
        os.link(old, "twin")

    def interrupted():
        with files.replacing(old) as scratch:
            scratch.write_text("half")
            assert mode(scratch) == 0o600
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert old.read_text() == "the old text"


def test_a_reader_of_the_old_file_never_sees_part_of_the_new_and_the_time_moves_on(old):
    os.utime(old, (0, 0))
    with old.open() as reader:
        files.write_text(old, "new")
        assert reader.read() == "the old text"
    assert old.stat().st_mtime > 0


def test_the_owner_is_kept(old):
    if os.geteuid() != 0:
        pytest.skip("Only root can give a file away.")
    os.chown(old, 1234, 5678)
    files.write_text(old, "new")
    assert (old.stat().st_uid, old.stat().st_gid, old.read_text()) == (1234, 5678, "new")


@pytest.mark.parametrize(("refusal", "text"), [(errno.EBUSY, "new"), (errno.ENOSPC, "the old text")])
def test_a_file_that_cannot_be_renamed_over_is_written_in_place_unless_the_disk_is_full(
    old, monkeypatch, refusal, text
):
    def refuse(*_):
        raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(Path, "replace", refuse)
    with suppress(InputError):
        files.write_text(old, "new")
    assert old.read_text() == text


def test_a_pipe_with_no_reader_passes_the_check_and_does_not_hold_up_saving(monkeypatch):
    monkeypatch.setattr(files, "READER_WAIT_SECONDS", 0)
    os.mkfifo("pipe")
    assert files.writable("pipe").is_fifo()
    with pytest.raises(InputError, match="nothing reads from this pipe"):
        files.write_text("pipe", "new")


def test_a_pipe_and_a_descriptor_are_streams_and_a_file_is_not(old):
    os.mkfifo("pipe")
    with old.open() as file:
        paths = ("pipe", f"/dev/fd/{file.fileno()}", "old", "absent")
        assert [files.is_stream(Path(each)) for each in paths] == [True, True, False, False]


def test_standard_output_gets_the_text_in_its_turn_in_a_pipe_or_a_file(old):
    code = (
        "from jupyter_rnnprof.support.files import *\n"
        "print('a'); write_text(writable('/dev/stdout'), 'b'); print('c'); write_text('/dev/fd/1', 'd')"
    )
    command = [sys.executable, "-c", code]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"a\nbc\nd"
    with old.open("a") as log:
        subprocess.run(command, stdout=log, check=True)
    assert old.read_text() == "the old texta\nbc\nd"


@pytest.mark.parametrize(
    ("path", "cause"),
    [(".", "is a folder"), ("absent/new", "No such file"), ("old/new", "Not a dir"), ("loop", "links")],
)
def test_a_path_that_cannot_be_written_is_refused_beforehand(path, cause):
    Path("loop").symlink_to("loop")
    with pytest.raises(InputError, match=cause):
        files.writable(path)


def test_a_write_protected_file_is_refused(old, monkeypatch):
    old.chmod(0o444)
    monkeypatch.setattr(os, "access", lambda path, _: bool(mode(path) & 0o200))  # Root may write anything.
    with pytest.raises(InputError, match="Permission denied"):
        files.write_text(old, "new")
    assert old.read_text() == "the old text"
