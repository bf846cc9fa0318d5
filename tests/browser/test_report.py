"""Reports, opened with the network off. ``open_report`` fails any test whose page fetches or logs an error."""

import base64
import shutil
import subprocess

import nbformat
import plotly.graph_objects as go
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.views.document import html
from jupyter_rnnprof.views.document.blocks import Color
from jupyter_rnnprof.views.document.stored import MIME_TYPE, to_json
from tests.formats.samples import BATCHES, FOLDER
from tests.views.document import sample

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
# The wait for a frame to end leaves the chart the most time to take its turn before the next one.
CHANGE_THEME_AS_JUPYTERLAB_DOES = """async panel => {
  await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))));
  document.body.dataset.jpThemeLight = "false";
  panel.style.display = "none";
  requestAnimationFrame(() => panel.style.removeProperty("display"));
}"""


def showing(*bundles):
    return new_code_cell("show()", outputs=[new_output("display_data", bundle) for bundle in bundles])


def export(folder, *cells, name="report.html", options=()):
    nbformat.write(new_notebook(cells=list(cells)), folder / "book.ipynb")
    assert main(["report", str(folder / "book.ipynb"), "-o", str(folder / name), *options]) == 0
    return folder / name


@pytest.fixture
def open_panel(open_report, tmp_path):
    def opened(document):
        (tmp_path / "one.html").write_text(html.page(document), encoding="utf-8")
        return open_report(tmp_path / "one.html").locator(".rnnprof")

    return opened


def test_the_keyboard_alone_reaches_and_moves_a_slider(open_panel, page):
    panel = open_panel(sample.document())
    for key in ("Tab", "ArrowRight", "Tab", "Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(panel.get_by_role("slider", name="Rows")).to_be_focused()
    expect(panel.locator("[data-block=total]")).to_have_text(f"{8 * 20} steps")
    page.wait_for_function("document.querySelector('[data-block=chart] .rp-plot').data?.[0].y[0] == 8 * 20")


def test_a_position_that_was_not_stored_moves_the_controls_to_one_that_was(open_panel):
    panel = open_panel(sample.document())
    panel.get_by_role("tab", name="Explore").click()
    expect(panel.get_by_role("slider", name="Seed")).to_be_disabled()
    panel.get_by_role("slider", name="Rows").press("End")
    panel.get_by_label("Doubled").check()
    expect(panel.get_by_role("status")).to_have_text("Showing the nearest saved setting: Rows is now 4.")
    expect(panel.get_by_role("slider", name="Rows")).to_have_attribute("aria-valuetext", "4")
    expect(panel.locator("[data-block=total]")).to_have_text(f"{4 * 20 * 2} steps")

    panel.get_by_label("Corpus").select_option("long")
    panel.get_by_role("slider", name="Extra").press("End")
    expect(panel.locator("[data-block=total]")).to_have_text(f"{4 * 30 + 2} steps")


def test_a_long_table_sorts_by_number_with_unknown_last_and_filters(open_panel):
    panel = open_panel(sample.document(layers=500))
    flops = panel.locator("tbody td:nth-child(2)")
    for first in ("499 kFLOP", "0 kFLOP"):
        panel.get_by_role("button", name="FLOPs").click()
        expect(flops.first).to_have_text(first)
        expect(flops.last).to_have_text("unknown")
    assert panel.bounding_box()["height"] < 900
    panel.get_by_label("Filter rows").fill("layer49")
    expect(flops).to_have_count(11)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_role_has_a_colour_and_the_policies_differ(open_panel, page, scheme):
    page.emulate_media(color_scheme=scheme)
    panel = open_panel(sample.document())
    expect(panel).to_have_attribute("data-theme", scheme)
    shade = {
        role: panel.evaluate("(node, name) => getComputedStyle(node).getPropertyValue(name)", role[4:-1])
        for role in Color
    }
    assert all(each.startswith("#") for each in shade.values())
    assert len({shade[Color[name]] for name in ("FIXED", "RANDOM", "SORTED", "BUCKETED", "TOKENS")}) == 5


def test_a_chart_comes_back_when_the_theme_changes_while_it_is_hidden_for_less_than_a_frame(open_panel):
    panel = open_panel(sample.document())
    bar = panel.locator(".bars .point path").first
    light = bar.evaluate("bar => bar.style.fill")
    panel.evaluate(CHANGE_THEME_AS_JUPYTERLAB_DOES)
    expect(bar).not_to_have_css("fill", light)


def test_names_stay_text_everywhere(open_report, tmp_path):
    page = open_report(export(tmp_path, showing({MIME_TYPE: to_json(sample.document(sample.HOSTILE))})))
    for place in (".findings a", ".environment", ".rp-verdict", ".rp-warning", ".xtick", "td.rp-code >> nth=1"):
        expect(page.locator(place).first).to_contain_text(sample.HOSTILE)
    assert page.evaluate("window.ran") is None


def test_prose_maths_images_and_figures_come_along(open_report, tmp_path):
    (tmp_path / "a dot.png").write_bytes(base64.b64decode(PIXEL))
    prose = new_markdown_cell(
        "# Study\n$x_1 < y_1$\n\n$$\\frac{a}{b}$$\n\n\\begin{align}a &= b\\\\c &= d\\end{align}\n\n"
        "![file](a%20dot.png) ![attached](attachment:dot) ![remote](https://example.invalid/dot.png) ![lost](no.png)",
        attachments={"dot": {"image/png": PIXEL}},
    )
    figure = go.Figure(go.Scattergl(x=[1, 2], y=[3, 4], mode="markers"))
    fetching = '<script src="https://example.invalid/a.js"></script><iframe src="https://example.invalid"></iframe>'
    styled = '<style>h1 {display: none} b {background: url(https://example.invalid/b)}</style><b onclick="x">Mine<!--'
    outputs = showing(
        {"application/vnd.plotly.v1+json": figure.to_plotly_json()},
        {"text/html": figure.to_html(include_plotlyjs="cdn", full_html=False)},
        {"image/png": PIXEL},
        {"text/latex": r"$\displaystyle \sqrt{2}$"},
        {"text/html": fetching + styled},
        {MIME_TYPE: {"format": "rnnprof.document", "version": 1}},
        {MIME_TYPE: to_json(sample.document())},
    )
    page = open_report(export(tmp_path, prose, outputs))
    expect(page.get_by_role("heading", name="Study")).to_be_visible()
    expect(page.locator("math")).to_have_count(4)
    expect(page.locator(".figure .scatterlayer .point")).to_have_count(4)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [1, 1, 1]
    expect(page.locator(".omitted")).to_contain_text(["remote", "lost", "Embedded page"])
    expect(page.locator(".findings li")).to_contain_text(["damaged", "1.24 GFLOP"])
    expect(page.locator(".rnnprof")).to_contain_text(["cannot be shown", "Packing is 9× slower"])


def test_a_figure_beyond_the_small_build_of_plotly_is_drawn(open_report, tmp_path):
    figure = go.Figure(go.Sunburst(labels=["all", "part"], parents=["", "all"])).to_plotly_json()
    cell = showing({"application/vnd.plotly.v1+json": figure}, {MIME_TYPE: to_json(sample.document())})
    page = open_report(export(tmp_path, cell))
    expect(page.locator(".sunburstlayer .slice")).to_have_count(2)
    expect(page.locator(".rnnprof .bars .point")).to_have_count(1)


def test_a_pdf_holds_every_section_folded_part_chart_and_row(browser, tmp_path):
    options = () if shutil.which("chromium") else ("--chromium", browser.browser_type.executable_path)
    cell = showing({MIME_TYPE: to_json(sample.document(layers=80))})
    path = export(tmp_path, cell, name="report.pdf", options=options)
    assert path.read_bytes().startswith(b"%PDF")
    if not shutil.which("pdftotext"):
        pytest.skip("reading the PDF needs pdftotext")
    text = subprocess.run(["pdftotext", path, "-"], capture_output=True, text=True, check=True).stdout
    for expected in ("1.24 GFLOP", "layer79", "80 steps", "\nsteps\n", "print('model.rnn')"):
        assert expected in text


@pytest.mark.parametrize("notebook", sorted(FOLDER.glob("notebook-v*.ipynb")), ids=lambda path: path.stem)
def test_the_panel_of_each_format_version_is_drawn_and_its_stored_sliders_work(notebook, open_report, tmp_path):
    assert main(["report", str(notebook), "-o", str(tmp_path / "report.html")]) == 0
    panel = open_report(tmp_path / "report.html").locator(".rnnprof")
    expect(panel.get_by_role("cell", name="model.rnn").first).to_be_visible()
    expect(panel.locator(".rp-plot .bars").first).to_be_attached()
    panel.get_by_role("tab", name="What if").click()
    panel.get_by_label("Batching").select_option("fixed")
    rows = [length for batch in BATCHES[0] for length in batch]
    expect(panel.locator("[data-block=whatif-figures]")).to_contain_text(f"{1 - sum(rows) / len(rows) / max(rows):.0%}")
