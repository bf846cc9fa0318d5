"""The panel on a phone."""

from playwright.sync_api import expect

from jupyter_rnnprof.cli.main import main
from tests.browser.jupyter import ROOT

CLIPPED = """plots => plots.flatMap(plot => {
    const edge = plot.getBoundingClientRect();
    const outside = box => box.width && (box.left < edge.left - 1 || box.right > edge.right + 1);
    return [...plot.querySelectorAll("text")].filter(text => outside(text.getBoundingClientRect()));
}).map(text => text.textContent)"""


def test_no_words_are_cut_off_at_a_phones_width(open_report, page, tmp_path):
    assert main(["report", str(ROOT / "tests" / "formats" / "profile-v2.json"), "-o", str(tmp_path / "run.html")]) == 0
    page.set_viewport_size({"width": 390, "height": 844})
    open_report(tmp_path / "run.html")
    plots = page.locator(".rp-current .rp-plot")
    expect(plots.filter(has=page.locator("svg"))).to_have_count(plots.count())
    expect(plots.get_by_text("in the RNN")).to_be_visible()
    assert plots.evaluate_all(CLIPPED) == []
    page.get_by_role("tab", name="Options").click()
    cost = page.locator(".rp-current").get_by_role("cell").filter(has_text="Less shuffling").first.bounding_box()
    assert 300 < cost["width"] <= 390 - cost["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == 390
