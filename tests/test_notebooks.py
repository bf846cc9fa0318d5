"""The notebooks that ship with the project."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from jupyter_rnnprof.views.document.stored import MIME_TYPE

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_tour_is_among_them():
    assert "tour.ipynb" in [path.name for path in NOTEBOOKS]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))
    assert "widgets" not in notebook.metadata


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_every_profiled_cell_shows_a_whole_profile(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    for cell in code_cells(notebook):
        cell.source = cell.source.replace("%%rnnprof ", "%%rnnprof --budget 1 ", 1)  # The default would take minutes.
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"] == []
    profiled = [cell for cell in code_cells(notebook) if cell.source.startswith("%%rnnprof")]
    assert profiled
    for cell in profiled:
        [text] = [output.data["text/plain"] for output in cell.outputs if MIME_TYPE in output.get("data", {})]
        assert "FLOP" in text
        assert "The profiler failed" not in text
        assert "Not counted" not in text
