"""The panel after its page, its kernel or its trust has gone."""

import base64
import zlib

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from jupyter_rnnprof.views.document.stored import MIME_TYPE, pack, to_json
from tests.browser.jupyter import ROOT
from tests.browser.test_live_panel import SHOW
from tests.views.document import sample


def saved_cell(stored):
    output = nbformat.v4.new_output("display_data", {MIME_TYPE: stored, "text/plain": "a profile"})
    return nbformat.v4.new_code_cell("panel", outputs=[output])


def slide_to_most_rows(lab):
    lab.panel.get_by_role("tab", name="Explore").click()
    lab.panel.get_by_role("slider", name="Rows").press("End")
    expect(lab.panel.locator("[data-block=total]")).to_have_text(f"{32 * 20} steps")
    expect(lab.panel.locator("[data-block=chart] .bars .point")).to_have_count(1)


def test_a_panel_outlives_a_reload_and_then_its_kernel(lab):
    path = lab.write(SHOW)
    lab.open(path)
    lab.run_all()
    expect(lab.panel).to_have_attribute("data-state", "live")
    lab.evaluate("setattr(panel, 'rows', 7)")
    lab.save()
    assert set(nbformat.read(path, 4).cells[0].outputs[0].data) == {MIME_TYPE, "text/html", "text/plain"}

    lab.unload()
    lab.open(path)
    expect(lab.panel).to_have_attribute("data-state", "live")
    expect(lab.panel.locator("[data-block=total]")).to_have_text(f"{7 * 20} steps")
    assert not lab.notebook("model.dirty")

    lab.notebook("sessionContext.shutdown()")
    expect(lab.panel).to_contain_text("From saved data")
    slide_to_most_rows(lab)


def test_an_untrusted_notebook_works_follows_the_theme_and_keeps_text_as_text(lab):
    lab.open(lab.write(saved_cell(to_json(sample.document(sample.HOSTILE)))))
    assert not lab.notebook("model.cells.get(0).trusted")
    expect(lab.panel).to_contain_text("From saved data")
    expect(lab.panel.locator(".xtick").first).to_have_text(sample.HOSTILE)
    expect(lab.panel.get_by_role("cell", name=sample.HOSTILE, exact=True)).to_be_visible()
    bar = lab.panel.locator(".bars .point path").first
    light = bar.evaluate("bar => bar.style.fill")
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.panel).to_have_attribute("data-theme", "dark")
    expect(bar).not_to_have_css("fill", light)
    lab.command("apputils:change-theme", theme="JupyterLab Light")
    expect(lab.panel).to_have_attribute("data-theme", "light")
    slide_to_most_rows(lab)
    assert lab.page.evaluate("window.ran") is None


def test_damaged_data_gives_a_message_in_its_place(lab):
    good = to_json(sample.document())
    # Stored without compression, so that one changed digit leaves valid JSON, and only the checksum can tell.
    altered = zlib.compress(b'[{"title":"1","blocks":[]}]', 0).replace(b'"1"', b'"7"')
    damaged = [
        ({"version": 1}, "not an rnnprof output"),
        ({**good, "version": 2}, "newer jupyter_rnnprof"),
        ({**good, "findings": 3}, "an object is missing"),
        ({**good, "sections": good["sections"][:-40]}, "packed data is damaged"),
        ({**good, "sections": base64.b64encode(altered).decode()}, "packed data is damaged"),
        ({**good, "sections": pack(" " * 40_000_000)}, "more than 32 MB"),
        ({**good, "grid": "?"}, "saved settings cannot be used"),
        (good, "Packing is 9× slower"),
    ]
    lab.open(lab.write(*(saved_cell(stored) for stored, _ in damaged)))
    expect(lab.panel).to_contain_text([message for _, message in damaged])


def test_the_file_menu_exports_the_notebook(lab, tmp_path):
    path = lab.write(saved_cell(to_json(sample.document())), nbformat.v4.new_markdown_cell("![](attachment:lost)"))
    lab.open(path)
    lab.page.get_by_role("menuitem", name="File").click()
    with lab.page.expect_download() as download:
        lab.page.get_by_role("menuitem", name="Export rnnprof report").click()
    assert download.value.suggested_filename == f"{path.stem}.html"
    assert "Packing is 9× slower" in download.value.path().read_text()
    expect(lab.page.locator(".jp-toast-message")).to_contain_text("Cell 2: An image, attachment:lost, is not included")

    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("rnnprof")
    expect(lab.page.locator(".lm-CommandPalette-item", has_text="Export rnnprof report")).to_be_visible()
    lab.page.keyboard.press("Escape")

    lab.open(lab.write("1 + 1"))
    lab.page.evaluate("void jupyterapp.commands.execute('rnnprof:export-report')")
    expect(lab.page.get_by_role("dialog")).to_contain_text("holds no profiles")
    lab.page.keyboard.press("Escape")
    expect(lab.page.get_by_role("dialog")).to_have_count(0)


def test_the_server_answers_only_its_own_user_about_its_own_files(lab, page):
    """Unlike JupyterLab's own page, this one has no cookie."""
    path = lab.write(saved_cell(to_json(sample.document())))
    (lab.server.folder.parent / "outside.ipynb").write_bytes(path.read_bytes())
    signed = {"Authorization": f"token {lab.server.token}"}

    def status(address, headers):
        return page.request.get(f"{lab.server.url}/{address}", headers=headers, max_redirects=0).status

    for kind in ("report", "document"):
        assert status(f"rnnprof/{kind}/{path.name}", {}) == 403
    for kind in ("report", "document"):
        assert status(f"rnnprof/{kind}/..%2Foutside.ipynb", signed) == 404
    assert status(f"nbconvert/rnnprof/{path.name}", signed) == 200


def test_notebook_7_shows_a_live_panel_and_a_saved_one(lab):
    path = lab.write(SHOW)
    lab.open(path, app="notebook")
    lab.run_all()
    expect(lab.panel).to_have_attribute("data-state", "live")
    lab.notebook("sessionContext.restartKernel()")
    expect(lab.panel).to_have_attribute("data-state", "saved")
    slide_to_most_rows(lab)


@pytest.mark.parametrize("run_by", ["JupyterLab", "nbclient"])
def test_without_the_extension_a_saved_notebook_shows_its_summary(lab, run_by, monkeypatch):
    lab.set_extension(False)
    path = lab.write(SHOW)
    if run_by == "JupyterLab":
        lab.open(path)
        lab.run_all()
        expect(lab.panel).to_have_attribute("data-state", "live")
        lab.page.wait_for_function("!JSON.stringify(jupyterapp.shell.currentWidget.model).includes('widget-view')")
        expect(lab.panel).to_have_count(1)
        lab.save()
        lab.notebook("sessionContext.shutdown()")
        lab.unload()
    else:
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        nbformat.write(NotebookClient(nbformat.read(path, 4)).execute(), path)
        lab.trust(path)
    lab.open(path)
    expect(lab.page.locator(".rnnprof-summary")).to_contain_text("Packing is 9× slower")
    expect(lab.page.get_by_text("model not found")).to_have_count(0)
