import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.advice.snippets.notebook import Notebook


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """A new one, in this process. IPython takes over ``__main__`` and some builtins, which are put back."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), ipython_dir=str(tmp_path))
    shell.run_line_magic("load_ext", "jupyter_rnnprof")
    # No test reads the panel, and it would cost more than all the rest.
    monkeypatch.setattr("jupyter_rnnprof.jupyter.cell.ProfiledCell._show", lambda cell, run: None)
    yield Notebook(shell)
    shell.run_line_magic("unload_ext", "jupyter_rnnprof")
    shell.cleanup()
    shell.user_ns.clear()
