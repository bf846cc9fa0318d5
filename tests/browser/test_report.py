"""Reports, opened with the network off. ``open_report`` fails any test whose page fetches or logs an error."""

import base64
import json
import re
import shutil
import subprocess

import nbformat
import numpy as np
import pandas as pd
import plotly.express as px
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
WIDE = pd.DataFrame({f"column{x}": [f"{x}.{y}2345e-05" for y in range(3)] for x in range(40)})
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
    expect(page.locator(".omitted")).to_contain_text(["remote", "lost", "embedded page", "script", "A profile"])
    expect(page.locator(".findings li")).to_contain_text(["damaged", "1.24 GFLOP"])
    expect(page.locator(".rnnprof")).to_contain_text(["cannot be shown", "Packing is 9× slower"])


def test_a_figure_beyond_the_small_build_of_plotly_is_drawn(open_report, tmp_path):
    figure = go.Figure(go.Sunburst(labels=["all", "part"], parents=["", "all"])).to_plotly_json()
    cell = showing({"application/vnd.plotly.v1+json": figure}, {MIME_TYPE: to_json(sample.document())})
    page = open_report(export(tmp_path, cell))
    expect(page.locator(".sunburstlayer .slice")).to_have_count(2)
    expect(page.locator(".rnnprof .bars .point")).to_have_count(1)


def test_references_macros_and_environments_are_typeset_as_mathjax_would(open_report, tmp_path):
    define = new_markdown_cell(r"$\newcommand{\twice}[1]{#1#1}$ See \eqref{eq:b}, $\ref{eq.b}$ and \eqref{none}.")
    use = new_markdown_cell(
        r"\begin{eqnarray}a &=& \twice{z}\\ c &=& d \label{eq:b}\end{eqnarray} $$e \tag{x}\label{eq.b}$$ $\nosuch$"
    )
    page = open_report(export(tmp_path, define, use, showing({MIME_TYPE: to_json(sample.document())})))
    expect(page.locator(".tml-ref")).to_have_text(["(2)", "x", "(???)"])
    expect(page.locator("mtable").first).to_contain_text("a=zz")
    expect(page.locator(".omitted")).to_contain_text(["refers to no numbered equation", "\\nosuch"])
    expect(page.locator(".missing li")).to_contain_text(["Cell 1", "Cell 2"])


def test_at_phone_width_whatever_is_too_wide_wraps_or_scrolls_by_itself(open_report, page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    prose = new_markdown_cell(f"{'long' * 40}\n\n$${'+x' * 80}$$")
    wide = {"application/vnd.plotly.v1+json": go.Figure(go.Bar(y=[1]), {"width": 1200}).to_plotly_json()}
    cell = showing(
        {"text/html": WIDE.to_html()}, {"text/plain": "1" * 300}, wide, {MIME_TYPE: to_json(sample.document())}
    )
    open_report(export(tmp_path, prose, cell))
    expect(page.locator(".figure .bars .point")).to_have_count(1)
    too_wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).map(node => node.className)"
    assert page.locator("html, .findings li, .figure, pre, .prose").evaluate_all(too_wide) == ["output prose"]


def test_an_output_with_its_own_ink_keeps_a_light_ground_in_the_dark(open_report, page, tmp_path):
    page.emulate_media(color_scheme="dark")
    inked = {"text/html": '<pre><span style="color: #800080">Name</span></pre>'}
    open_report(export(tmp_path, showing(inked, {MIME_TYPE: to_json(sample.document())})))
    expect(page.locator(".output.prose pre")).to_have_css("background-color", "rgb(245, 247, 249)")


def test_a_pdf_holds_every_section_folded_part_chart_row_and_column_and_warns_of_the_rest(browser, tmp_path, capsys):
    options = () if shutil.which("chromium") else ("--chromium", browser.browser_type.executable_path)
    values = np.arange(1001.0)
    drawn = [
        px.scatter(x=values, y=values, title="Typed arrays"),
        px.scatter_3d(x=values[:3], y=values[:3], z=values[:3], title="Depth"),
    ]
    figures = [*(json.loads(each.to_json()) for each in drawn), {"data": [{"type": "nosuch"}]}]
    cell = showing(
        {MIME_TYPE: to_json(sample.document(layers=80))},
        {"text/html": WIDE.to_html()},
        {"text/plain": ",".join(["1.2345e-07"] * 50)},
        *({"application/vnd.plotly.v1+json": each} for each in figures),
    )
    scripts = [new_markdown_cell("Café"), new_markdown_cell("\U00031349")]  # A Chinese character that few fonts have.
    path = export(tmp_path, cell, *scripts, name="report.pdf", options=options)
    assert path.read_bytes().startswith(b"%PDF")
    failure = "A figure is not included: plotly.js has no nosuch trace."
    figure, font = capsys.readouterr().err.splitlines()
    assert figure == f"rnnprof: warning: Cell 1: {failure}"
    assert re.match("rnnprof: warning: Cell 3: .* no font", font)
    if not shutil.which("pdftotext"):
        pytest.skip("reading the PDF needs pdftotext")
    text = subprocess.run(["pdftotext", path, "-"], capture_output=True, text=True, check=True).stdout
    for expected in ("1.24 GFLOP", "layer79", "80 steps", "\nsteps\n", "print('model.rnn')", "Typed arrays", "Depth"):
        assert expected in text
    assert all("Layer" in page for page in text.split("\f") if re.search(r"layer\d", page))
    assert {*WIDE.columns, *WIDE.to_numpy().flat} <= {*text.split()}
    assert (text.count("1.2345e-07"), text.count(failure)) == (50, 2)
    # Had anything been too wide, every page would be shrunk, and the title with it.
    boxes = subprocess.run(["pdftotext", "-bbox", path, "-"], capture_output=True, text=True, check=True).stdout
    top, bottom = re.search(r'yMin="([\d.]+)".*yMax="([\d.]+)">book<', boxes).groups()
    assert float(bottom) - float(top) > 28 * 0.74 * 0.75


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
