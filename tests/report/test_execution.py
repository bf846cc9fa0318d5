"""``--execute`` on a notebook of widgets, in a real kernel."""

import json
import os
import time

import nbformat
import pytest
import zmq
from bs4 import BeautifulSoup
from nbclient.output_widget import OutputWidget
from nbformat.v4 import new_code_cell, new_notebook

from jupyter_rnnprof.cli.main import main
from tests.jupyter.test_oldest_stack import OLDEST, ROOT

CELLS = [
    """
import ipywidgets, plotly.graph_objects as go
from jupyter_rnnprof.views.document.blocks import Document, Findings
from jupyter_rnnprof.views.document.widget import Panel
out, gone, figure = ipywidgets.Output(), ipywidgets.Label("closed"), go.FigureWidget()
ipywidgets.VBox([out, gone, figure, ipywidgets.HBox([Panel(Document("Boxed", Findings("All is well."), ()))])])
""",
    "with out:\n    print('captured')\n    handle = display(1, display_id=True)",
    "handle.update(2)",
    "out.append_stdout('appended'); gone.close(); figure.add_bar(y=[3, 4]);",
]


@pytest.mark.timeout(90)
@pytest.mark.parametrize("stack", [[], [OLDEST]], ids=["newest", "oldest"])
def test_widgets_end_as_a_browser_would_show_them(stack, tmp_path, monkeypatch, capsys):
    if stack and not (OLDEST / ".ready").exists():
        pytest.skip("`make oldest` installs the oldest stack")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [*stack, ROOT])))
    monkeypatch.setattr(
        zmq, "has", lambda _: False
    )  # The installed kernel's spec offers encryption; the oldest has none.
    send = OutputWidget.send

    def send_after_the_reply_has_come(*arguments):
        time.sleep(0.1)
        send(*arguments)

    monkeypatch.setattr(OutputWidget, "send", send_after_the_reply_has_come)
    nbformat.write(new_notebook(cells=list(map(new_code_cell, CELLS))), tmp_path / "book.ipynb")
    assert main(["report", str(tmp_path / "book.ipynb"), "--execute", "--hide-code"]) == 0
    said = capsys.readouterr()
    assert (said.out.split()[:4], said.err) == (["Boxed", "All", "is", "well."], "")
    page = BeautifulSoup((tmp_path / "book.html").read_text(encoding="utf-8"), "html.parser")
    assert [each.get_text() for each in page.select("pre.output, .widget")] == ["captured", "2", "appended"]
    assert json.loads(page.select_one(".figure script").string)["data"][0]["y"] == [3, 4]
