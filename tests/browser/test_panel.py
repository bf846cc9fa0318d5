"""The panel as a user meets it: from the magic in JupyterLab, and with hard records on a page."""

from playwright.sync_api import expect

from jupyter_rnnprof.views.document import html
from jupyter_rnnprof.views.panel.sections import build
from tests.views.handmade import blind, huge, layer

SETUP = """
%load_ext jupyter_rnnprof
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, x, lengths):
        out, _ = self.rnn(pack_padded_sequence(x, lengths, batch_first=True))
        return self.head(pad_packed_sequence(out, batch_first=True)[0])

model = Tagger()
"""
CELL = "%%rnnprof --budget 0.7\nmodel(torch.randn(4, 5, 8), torch.tensor([5, 3, 2, 1])).sum().backward()"
# The brightness, from 0 to 255, of the verdict, of a chart's label and of the page behind them.
# A label is missing while its chart is redrawn. No comparison holds for NaN, so the wait goes on.
BRIGHTNESS = """() => [
  [".rp-verdict", "color"], [".rp-plot .ytick text", "fill"], [".rnnprof", "background-color"]].map(
  ([selector, property]) => !document.querySelector(selector) ? NaN
    : getComputedStyle(document.querySelector(selector)).getPropertyValue(property)
    .match(/[\\d.]+/g).slice(0, 3).reduce((sum, part) => sum + part / 3, 0))"""


def names(table):
    return table.locator("tbody td:first-child")


def fits(panel):
    return panel.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_the_magic_shows_a_readable_panel_in_both_themes(lab):
    lab.open(lab.write(SETUP, CELL))
    lab.run_all()
    panel, page = lab.panel, lab.page
    expect(panel).to_have_attribute("data-state", "live")
    expect(page.locator(".jp-OutputArea progress:visible")).to_have_count(0)
    overview = panel.get_by_role("tabpanel", name="Overview")
    expect(overview.locator(".rp-plot .barlayer")).to_have_count(4)
    expect(overview.get_by_role("img", name="A real batch").locator(".point")).to_have_count(2 * 4)

    # The LSTM runs the 11 real steps at 4 * 16 * (8 + 16) MACs, and the head all 20 steps at 16 * 10.
    table = overview.get_by_role("table")
    expect(table.get_by_role("row", name="model.rnn")).to_contain_text("33.8 kFLOP0%")
    expect(table.get_by_role("row", name="model.head")).to_contain_text("6.40 kFLOP45%")
    table.get_by_role("button", name="Waste").click()
    expect(names(table)).to_have_text(["model.head", "model.rnn", "model"])
    assert fits(panel)
    assert fits(overview.locator(".rp-scroller"))

    page.wait_for_function(f"(([text, label, back]) => back - Math.max(text, label) > 100)(({BRIGHTNESS})())")
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(panel).to_have_attribute("data-theme", "dark")
    page.wait_for_function(f"(([text, label, back]) => Math.min(text, label) - back > 100)(({BRIGHTNESS})())")
    lab.command("apputils:change-theme", theme="JupyterLab Light")
    expect(panel).to_have_attribute("data-theme", "light")


def test_five_hundred_layers_scroll_sort_and_filter(open_report, tmp_path):
    path = tmp_path / "huge.html"
    path.write_text(html.page(build(huge())[0]), encoding="utf-8")
    page = open_report(path)
    overview = page.get_by_role("tabpanel", name="Overview")
    expect(names(overview)).to_have_text(["model.blocks.1–500.linear ×500"])
    overview.get_by_role("button", name="List").click()
    expect(names(overview)).to_have_count(500)
    assert page.locator(".rnnprof").bounding_box()["height"] < 1800
    overview.get_by_role("button", name="Forward counted").click()
    expect(names(overview).first).to_have_text("model.blocks.500.linear")
    overview.get_by_role("searchbox").fill("blocks.42.")
    expect(names(overview)).to_have_text(["model.blocks.42.linear"])


def test_hostile_and_endless_names_stay_text_and_stay_inside(open_report, tmp_path):
    hostile = ["</script><img src=x>", "<b>%{x}</b>&amp;", "model." * 80 + "end"]
    path = tmp_path / "hostile.html"
    result = blind(layers=tuple(layer(name, 1000 + at, 500) for at, name in enumerate(hostile)))
    path.write_text(html.page(build(result)[0]), encoding="utf-8")
    page = open_report(path)
    overview = page.get_by_role("tabpanel", name="Overview")
    expect(names(overview)).to_have_text(hostile)
    labels = overview.get_by_role("img", name="Forward FLOPs by layer").locator(".ytick text")
    expect(labels).to_have_count(3)
    assert set(hostile[:2]) <= set(labels.all_text_contents())
    expect(page.locator(".rnnprof img, .rnnprof b")).to_have_count(0)
    assert fits(page.locator(".rnnprof"))
