"""A real ``%%rnnprof`` cell, from a live panel to a saved file and an offline report."""

import nbformat
from playwright.sync_api import expect

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.views.document.stored import MIME_TYPE
from tests.jupyter.kernel import BLANK

SET_UP = """
%load_ext jupyter_rnnprof
import torch
from torch import nn

model = nn.LSTM(8, 16, batch_first=True)
lengths = [[10, 6, 3, 1], [8, 8, 2, 2]]
"""
PROFILED = """%%rnnprof -o run --budget 0.3
for each in lengths:
    model(nn.utils.rnn.pack_padded_sequence(torch.ones(4, max(each), 8), each, batch_first=True))
"""
# 40 real frames of 4 gates of 16 x (8 + 16) multiply-accumulates, at 2 FLOPs each, are 122,880.
FORWARD = "123 kFLOP"


def tile(panel, label):
    return panel.locator(".rp-tile", has=panel.page.get_by_text(label, exact=True)).locator(".rp-value")


def check_figures_and_controls(panel):
    """The rows have 40 real frames. Two sorted batches have 4 * 3 + 4 * 10 frames, and a single batch has 8 * 10."""
    expect(tile(panel, "Forward")).to_have_text(FORWARD)
    panel.get_by_role("tab", name="Overview").click()
    expect(panel.locator(".rp-current .bars .point").first).to_be_attached()
    panel.get_by_role("tab", name="What if").click()
    panel.get_by_label("Batching", exact=True).select_option("sorted")
    expect(tile(panel, "Padding share")).to_have_text("23%")
    panel.get_by_role("slider", name="Batch size").press("End")
    expect(tile(panel, "Padding share")).to_have_text("50%")
    panel.get_by_label("Batching", exact=True).select_option("random")
    slider = panel.get_by_role("slider", name="Batch size")
    slider.press("Home")
    while slider.get_attribute("aria-valuetext") != "4":
        slider.press("ArrowUp")
    expect(tile(panel, "Padding share")).to_have_text("43%")


def test_a_profile_works_in_every_state(lab):
    path = lab.write(SET_UP, PROFILED, "run.save('run.rnnprof.json')")
    lab.open(path)
    lab.run_all()
    expect(lab.panel).to_have_attribute("data-state", "live")
    check_figures_and_controls(lab.panel)
    lab.save()

    lab.unload()
    lab.open(path)
    expect(lab.panel).to_have_attribute("data-state", "live")
    check_figures_and_controls(lab.panel)

    lab.notebook("sessionContext.restartKernel()")
    expect(lab.panel).to_have_attribute("data-state", "saved")
    check_figures_and_controls(lab.panel)

    # Any change voids the notebook's signature.
    untrusted = lab.write(*nbformat.read(path, 4).cells, "# Sent by a colleague")
    lab.open(untrusted, app="notebook")
    assert not lab.notebook("model.cells.get(1).trusted")
    expect(lab.panel).to_have_attribute("data-state", "saved")
    check_figures_and_controls(lab.panel)

    lab.start()
    lab.page.locator(".jp-DirListing-itemText").get_by_text("run.rnnprof.json", exact=True).dblclick()
    check_figures_and_controls(lab.panel)


def test_figures_show_while_a_cell_runs_and_are_not_saved(lab):
    cell = """%%rnnprof --no-compare
import pathlib, time
while not pathlib.Path("enough").exists():
    model(nn.utils.rnn.pack_padded_sequence(torch.ones(4, 10, 8), lengths[0], batch_first=True))
    time.sleep(0.05)
"""
    path = lab.write(SET_UP, cell)
    lab.open(path)
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    live = lab.page.locator(".rnnprof-live")
    expect(live).to_contain_text("Padding50%of frames")
    expect(live).not_to_have_text(live.text_content())
    (lab.server.folder / "enough").touch()
    expect(lab.panel).to_be_visible()
    expect(live).to_have_count(0)
    lab.save()
    blank, panel = nbformat.read(path, 4).cells[1].outputs
    assert (blank.data, MIME_TYPE in panel.data) == (BLANK, True)


def test_an_executed_notebook_and_its_saved_profile_give_reports_that_work_offline(open_report, tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in (SET_UP, PROFILED, "run.save('run.json')")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "book.ipynb")
    assert main(["report", str(tmp_path / "book.ipynb"), "--execute"]) == 0
    assert main(["report", str(tmp_path / "run.json")]) == 0
    for name in ("book.html", "run.html"):
        page = open_report(tmp_path / name)
        expect(page.locator(".environment")).to_contain_text("Threads")
        check_figures_and_controls(page.locator(".rnnprof"))
