"""The magic, the panel and reports in a real kernel with the versions of requirements-oldest.txt, which are Colab's."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

from jupyter_rnnprof.views.document.assets import asset
from jupyter_rnnprof.views.document.stored import MIME_TYPE
from tests.jupyter.kernel import OFTEN, SELDOM, started

ROOT = Path(__file__).parents[2]
OLDEST = ROOT / ".venv" / "oldest"
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-oldest.txt").read_text(), flags=re.M))
PANEL_TYPES = {"application/vnd.jupyter.widget-view+json", MIME_TYPE, "text/html", "text/plain"}

SETUP = """
%load_ext jupyter_rnnprof
import asyncio, importlib.metadata, time, torch
from torch import nn
model, x = nn.Linear(3, 5), torch.randn(4, 6, 3)
rnn = nn.LSTM(8, 16, batch_first=True)
def epoch():
    for each in [[10, 6, 3, 1], [8, 8, 2, 2]]:
        rnn(nn.utils.rnn.pack_padded_sequence(torch.ones(4, max(each), 8), each, batch_first=True))
"""
LINEAR_MACS = 4 * 6 * 3 * 5
QUICK = "%%rnnprof -o run --no-compare\n"


@pytest.fixture(scope="module")
def path():
    if not (OLDEST / ".ready").exists():
        pytest.skip("`make oldest` installs the oldest stack")
    return os.pathsep.join([str(OLDEST), str(ROOT)])


@pytest.fixture(scope="module")
def kernel(path, tmp_path_factory):
    with started(tmp_path_factory.mktemp("kernel"), PYTHONPATH=path) as kernel:
        reply = kernel.run(SETUP)
        assert reply.status == "ok", reply.traceback
        yield kernel


@pytest.fixture(scope="module")
def panel(kernel):
    reply = kernel.run("%%rnnprof -o timed --budget 0.2\nepoch()")
    assert (reply.status, reply.stderr) == ("ok", "")
    [panel] = reply.panels
    return panel


def test_the_packages_requirements_admit_the_oldest_stack():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [str(each) for each in declared if each.name in PINS and PINS[each.name] not in each.specifier] == []


def test_the_kernel_runs_on_the_oldest_stack(kernel):
    assert {name: kernel.value(f"importlib.metadata.version({name!r})").strip("'") for name in PINS} == PINS


@pytest.mark.parametrize(
    ("body", "results"),
    [
        ("6 * 7", ["42"]),
        ("6 * 7;", []),
        ("6 * 7;  # quietly\n\n", []),
        ("6 * 7  # aloud;", ["42"]),
        ("';'", ["';'"]),
        ("if x is not None:\n    6 * 7;", []),
        ("await asyncio.sleep(0, 42)", ["42"]),
        ("%xmode Context\n6 * 7", ["42"]),
    ],
)
def test_a_cell_is_counted_and_shows_its_value(kernel, body, results):
    reply = kernel.run(QUICK + "model(x)\n" + body)
    assert (reply.status, reply.stderr, reply.results, len(reply.panels)) == ("ok", "", results, 1)
    assert kernel.value("run.forward.macs") == str(LINEAR_MACS)


def test_run_cell_magic_returns_the_value(kernel):
    reply = kernel.run("got = get_ipython().run_cell_magic('rnnprof', '-o run --no-compare', 'model(x)\\n6 * 7')")
    assert (len(reply.panels), kernel.value("got, run.forward.macs")) == (1, f"(42, {LINEAR_MACS})")


def test_an_error_names_the_cells_line_and_leaves_the_partial_profile(kernel):
    reply = kernel.run(QUICK + "model(x)\n\nmodel(torch.ones(2))")
    assert (reply.errors, len(reply.panels)) == (["RuntimeError"], 1)
    assert "----> 4 model(torch.ones(2))" in reply.traceback
    assert "jupyter_rnnprof" not in reply.traceback
    assert kernel.value("run.forward.macs") == str(LINEAR_MACS)


def test_an_interrupt_leaves_the_partial_profile(kernel):
    waiting = "model(x)\nprint('waiting', flush=True)\nfor i in range(3000): time.sleep(0.01)"
    reply = kernel.run(QUICK + waiting, interrupt_on="waiting")
    assert (reply.errors, len(reply.panels)) == (["KeyboardInterrupt"], 1)
    assert kernel.value("run.forward.macs") == str(LINEAR_MACS)


def test_the_live_figures_go_above_a_text_bar_and_stay_out_of_an_output_widget(kernel):
    kernel.run(f"import ipywidgets\n{OFTEN}")
    inside = kernel.run(QUICK + "with ipywidgets.Output():\n    epoch()")
    reply = kernel.run(QUICK + "print('\\r0%', end='', flush=True)\nepoch()")
    kernel.run(SELDOM)
    assert inside.live == []
    assert "Steps: 2" in reply.live[-1]
    assert (reply.order[0], reply.blanks, reply.displays) == (("display_data", ""), 1, reply.panels)


def test_re_runs_print_nothing_into_the_notebook(kernel):
    kernel.run(
        "class Loud(nn.Linear):\n    def forward(self, x):\n        print('called')\n        return x @ self.weight.T"
    )
    reply = kernel.run("%%rnnprof -o run --budget 0.05 --lengths [6, 4, 2, 1]\nLoud(3, 5)(x);")
    assert (reply.stdout, reply.stderr) == ("called\n", "")
    assert kernel.value("run.forward.useful_macs") == str(13 * 3 * 5)


def test_the_flags_work(kernel, tmp_path):
    kernel.run(f'%%rnnprof -o run --no-compare --lengths [6, 4, 2, 1] --record "{tmp_path / "calls"}"\nmodel(x);')
    assert kernel.value("run.forward.useful_macs") == str(13 * 3 * 5)
    assert len(list(tmp_path.iterdir())) == 1
    kernel.run("PAD, tagger = 7, nn.Sequential(nn.Embedding(9, 3), model)")
    kernel.run("%%rnnprof -o run --no-compare --pad-id PAD\ntagger(torch.tensor([[1, 0, 3], [0, 2, 7]]));")
    assert kernel.value("run.forward.useful_macs") == str(5 * 3 * 5)
    assert "usage: %%rnnprof" in kernel.run("%%rnnprof --frobnicate\nmodel(x)").stderr


@pytest.mark.parametrize("shown", ["timed", "timed.panel()", "timed.diff(timed)"])
def test_a_panel_is_one_output_of_four_types(kernel, panel, shown):
    reply = kernel.run(shown)
    assert (set(panel), set(reply.result_data), reply.displays) == (PANEL_TYPES, PANEL_TYPES, [])


def test_an_output_in_a_frame_of_its_own_gets_the_viewer_by_asking(kernel, panel):
    viewer, document = kernel.tell(panel, "document", kind="fetch", viewer=True)
    assert bytes(viewer["buffers"][0]).decode() == asset("viewer.js")
    assert document["document"] == panel[MIME_TYPE]


def test_the_kernel_answers_the_controls_and_the_measure_button(kernel, panel):
    [view] = kernel.tell(panel, "view", kind="move", ticket="t", changes={"batching": "sorted"})
    # Sorted batches of 4 have 4 * 3 + 4 * 10 steps, of which 40 are real.
    assert '"label": "Padding share", "value": "23%"' in json.dumps(view["blocks"])
    *_, view, done = kernel.tell(panel, "done", kind="act", name="measure")
    assert done["error"] == ""
    assert "Measured: " in json.dumps(view["blocks"])


def test_a_report_holds_a_panel_and_plotly_figures_in_colabs_form_too(path, tmp_path):
    cells = [
        "from jupyter_rnnprof.views.document import blocks, widget",
        "widget.Panel(blocks.Document('A model', blocks.Findings('Leave it.')))",
        "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[11, 12])).show('plotly_mimetype')",
        "go.Figure(go.Bar(y=[21, 22])).show('colab')",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), tmp_path / "book.ipynb")
    command = [sys.executable, "-m", "jupyter_rnnprof", "report", "book.ipynb", "--execute"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path, "IPYTHONDIR": "."}, check=True)
    page = (tmp_path / "book.html").read_text("utf-8")
    assert page.count('<div class="profile"') == 1
    assert re.findall(r'data-rnnprof-figure><script[^>]*>\{"data":\[\{"y":(\[[\d,]+\])', page) == ["[11,12]", "[21,22]"]
