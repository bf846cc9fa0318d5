import json
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output, new_raw_cell

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.report import pdf, sources
from jupyter_rnnprof.views.document.stored import MIME_TYPE, to_json
from tests.formats.samples import FOLDER
from tests.views.document import sample

STORED = {MIME_TYPE: to_json(sample.document())}
PROFILED = new_code_cell("my_own_code()", outputs=[new_output("display_data", STORED)])
GOOD = nbformat.writes(new_notebook(cells=[new_markdown_cell("## Speech\nSome *prose*"), PROFILED]))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.ipynb").write_text(GOOD, encoding="utf-8")
    return tmp_path


@pytest.fixture
def refused(folder, capsys):
    """Runs the command, which must fail in one line and leave the folder as it was, and returns the line."""

    def run(*arguments):
        for name in ("old.html", "old.pdf"):
            (folder / name).write_text("the old report")
        before = {path: path.read_bytes() for path in folder.iterdir()}
        assert main(["report", *arguments]) == 2
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


def test_the_report_opens_with_the_findings_and_is_named_after_the_notebook(folder):
    assert main(["report", "book.ipynb"]) == 0
    page = (folder / "book.html").read_text(encoding="utf-8")
    places = [
        page.index(text)
        for text in ("Speech · model.rnn", "1.24 GFLOP", "<dt>Threads</dt>", "<em>prose</em>", "my_own_code")
    ]
    assert places == sorted(places)


@pytest.mark.parametrize("name", ["lr0.001", "lr0.001.json", "lr0.001.ipynb", "lr0.001/"])
def test_a_dot_in_a_name_stays_in_the_reports_name(folder, name):
    source = folder / "runs" / name / ("rank0.json" if name.endswith("/") else "")
    source.parent.mkdir(parents=True)
    source.write_bytes(GOOD.encode() if name.endswith(".ipynb") else next(FOLDER.glob("profile-v1*.json")).read_bytes())
    assert main(["report", f"runs/{name}"]) == 0
    assert [path.name for path in folder.glob("runs/*.html")] == ["lr0.001.html"]


def test_what_is_left_out_is_named_in_its_place_in_the_head_and_in_the_terminal(folder, capsys):
    script = new_code_cell(outputs=[new_output("display_data", {"application/javascript": "draw()"})])
    cells = [
        script,
        PROFILED,
        new_code_cell(outputs=script.outputs),
        new_raw_cell("<raw> text"),
        new_markdown_cell('<img src="\x1b[2J.png">'),
    ]
    nbformat.write(new_notebook(cells=cells), folder / "book.ipynb")
    assert main(["report", "book.ipynb"]) == 0
    scripts, image = capsys.readouterr().err.splitlines()
    assert scripts.startswith("rnnprof: warning: Cells 1, 3: What a script draws is not included")
    assert image.startswith("rnnprof: warning: Cell 5: An image")
    assert image.isprintable()
    page = (folder / "book.html").read_text(encoding="utf-8")
    assert page.count("What a script draws is not included") == 3
    assert "&lt;raw&gt; text" in page


@pytest.mark.parametrize(("others", "cause"), [({}, "saved without its state"), ({"other": {}}, "earlier kernel")])
def test_a_notebook_whose_only_profile_may_be_in_an_unsaved_widget_is_exported(folder, capsys, others, cause):
    metadata = {"widgets": {"application/vnd.jupyter.widget-state+json": {"state": others}}}
    box = new_output("display_data", {"application/vnd.jupyter.widget-view+json": {"model_id": "box"}})
    nbformat.write(new_notebook(cells=[new_code_cell(outputs=[box])], metadata=metadata), folder / "book.ipynb")
    assert main(["report", "book.ipynb"]) == 0
    assert f"{cause}. Export with --execute" in capsys.readouterr().err


def test_the_findings_are_printed_as_plain_text(folder, capsys):
    steering = {MIME_TYPE: to_json(sample.document("\x1b[2J"))}
    outputs = [new_output("display_data", each) for each in (STORED, steering, {MIME_TYPE: {}})]
    nbformat.write(new_notebook(cells=[new_code_cell("", outputs=outputs)]), folder / "book.ipynb")
    assert main(["report", "book.ipynb"]) == 0
    lines = capsys.readouterr().out.split("\n")
    assert [" ".join(line.split()) for line in lines[:4]] == [
        "model.rnn",
        "Packing is 9× slower in model.rnn.",
        "Forward 1.24 GFLOP counted model.rnn",
        "Waste unknown",
    ]
    assert all(line.isprintable() for line in lines)
    assert lines[-4:] == ["  This profile cannot be shown: its saved data is damaged.", "", "Wrote book.html", ""]


def test_nbconvert_writes_the_same_page_and_both_can_hide_code(folder):
    command = [sys.executable, "-m", "nbconvert", "--to", "rnnprof", "--no-input", "book.ipynb"]
    nbformat.write(new_notebook(cells=[PROFILED, new_markdown_cell("![](absent.png)")]), folder / "book.ipynb")
    assert b"Cell 2: An image, absent.png, is not" in subprocess.run(command, check=True, capture_output=True).stderr
    assert main(["report", "book.ipynb", "--hide-code", "-o", "ours.html"]) == 0
    assert (folder / "book.html").read_bytes() == (folder / "ours.html").read_bytes()
    assert b"my_own_code" not in (folder / "ours.html").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_again_by_an_editor_gives_the_same_report(folder, encoding):
    main(["report", "book.ipynb", "-o", "clean.html"])
    content = json.loads(GOOD)
    content["cells"][0]["id"] = content["cells"][1]["id"]
    (folder / "book.ipynb").write_text(json.dumps(content, indent=2), encoding=encoding, newline="\r\n")
    assert main(["report", "book.ipynb"]) == 0
    assert (folder / "book.html").read_bytes() == (folder / "clean.html").read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD[:200], "it is cut short"),
        ("", "it is empty"),
        ("<!DOCTYPE html>", "it is a web page"),
        ("[" * 100_000, "nested too deeply"),
        ("[1, 2]", "not a notebook or a saved profile"),
        ('{"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [3]}', "not a valid notebook"),
        ('{"nbformat": 99}', "not a valid notebook"),
        (GOOD.replace('"output_type": "display_data"', '"output_type": "other"'), "not a valid notebook"),
        (nbformat.writes(new_notebook(cells=[new_code_cell("1")])), "holds no profiles"),
    ],
    ids=lambda each: each[:24],
)
def test_a_bad_notebook_is_refused(folder, refused, content, cause):
    (folder / "book.ipynb").write_text(content, encoding="utf-8")
    assert cause in refused("book.ipynb", "-o", "old.html")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.ipynb", "-o", "old.html"], "absent.ipynb cannot be read"),
        (["book.ipynb", "-o", "book.ipynb"], "End it with .html or .pdf"),
        (["book.ipynb", "-o", "absent/report.html"], "cannot be written"),
        (["book.ipynb", "-o", "old.pdf", "--chromium", "absent"], "is not a program"),
        (["book.ipynb", "-o", "old.pdf", "--chromium", sys.executable], "did not print the report"),
        ([".", "--execute"], "cannot be run"),
    ],
)
def test_bad_arguments_are_refused(refused, arguments, cause):
    assert cause in refused(*arguments)


def test_a_pdf_without_a_browser_says_what_to_do(refused, monkeypatch):
    monkeypatch.setattr(pdf, "BROWSERS", ())
    assert "needs Chromium" in refused("book.ipynb", "-o", "old.pdf")


def test_a_file_past_the_size_limit_is_refused(refused, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    assert "is over" in refused("book.ipynb")


def test_execute_runs_in_the_notebooks_folder_with_a_kernel_that_exists_here(folder, capfd):
    (folder / "inner").mkdir()
    (folder / "inner" / "stored.json").write_text(json.dumps(STORED))
    cell = new_code_cell("import json\ndisplay(json.load(open('stored.json')), raw=True)")
    text = nbformat.writes(new_notebook(cells=[cell], metadata={"kernelspec": {"name": "theirs", "display_name": ""}}))
    (folder / "inner" / "book.ipynb").write_text(text)
    assert main(["report", "inner/book.ipynb", "--execute"]) == 0
    assert b"1.24 GFLOP" in (folder / "inner" / "book.html").read_bytes()
    assert (folder / "inner" / "book.ipynb").read_text() == text
    assert "without encryption" not in capfd.readouterr().err


def test_a_cell_that_fails_under_execute_is_named(folder, refused):
    nbformat.write(new_notebook(cells=[new_code_cell("1"), new_code_cell("1 / 0")]), folder / "book.ipynb")
    assert "cell 2 failed with ZeroDivisionError" in refused("book.ipynb", "--execute", "-o", "old.html")
