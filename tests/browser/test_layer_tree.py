"""The layer table of a big model, in a narrow window."""

import pytest
from playwright.sync_api import expect

from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.views.document import html
from jupyter_rnnprof.views.document.blocks import Document, Findings, Section
from jupyter_rnnprof.views.panel import layer_tables
from tests.views.handmade import transformer

RESULT = transformer(**{"model.blocks.3.mlp.up": {"forward": Cost(8000, None), "backward_seconds": None}})
IS_ON_TOP = """node => {
  const box = node.getBoundingClientRect();
  return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


@pytest.fixture
def table(page, open_report, tmp_path):
    path = tmp_path / "tree.html"
    path.write_text(
        html.page(Document("", Findings(""), [Section("", [layer_tables.costs(RESULT)])])), encoding="utf-8"
    )
    page.set_viewport_size({"width": 640, "height": 900})
    return open_report(path).locator(".rp-grouped").first


def names(table):
    return table.locator("tbody td:first-child")


def test_the_keyboard_reaches_every_row_column_and_view(page, table):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator(":focus")

    table.get_by_role("button", name="Params").focus()
    assert table.get_by_role("button", name="Params").evaluate(IS_ON_TOP)
    assert names(table).first.evaluate(IS_ON_TOP)
    expect(press("Tab")).to_have_attribute("aria-level", "1")
    table.locator(".rp-scroller").evaluate("node => node.scrollTo({left: 0})")
    expect(press("End")).to_have_attribute("aria-expanded", "false")
    expect(press("ArrowRight", "ArrowDown")).to_contain_text("0 Linear")
    expect(press("ArrowLeft", "ArrowLeft")).to_have_attribute("aria-expanded", "false")
    press("Home", "ArrowDown", "Enter")
    expect(names(table)).to_have_text(["model", "blocks.0–11 ×12", "head"])
    press("Home", "*")
    expect(names(table)).to_have_count(11)
    press("ArrowRight")
    page.wait_for_function("node => node.scrollLeft > 0", arg=table.locator(".rp-scroller").element_handle())

    table.get_by_role("button", name="Tree").focus()
    press("Tab", "Enter")
    expect(names(table).first).to_have_text("Linear ×25")
    press("Tab", "Enter")
    expect(names(table)).to_have_count(len(RESULT.layers))
    table.locator(".rp-scroller").evaluate("node => (node.scrollIntoView(), node.scrollTo(1000, 1000))")
    assert table.get_by_role("columnheader", name="Layer").evaluate(IS_ON_TOP)
    assert table.locator("tfoot td").first.evaluate(IS_ON_TOP)
    assert page.locator(".rnnprof").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_filter_has_its_totals_and_paper_gets_the_whole_tree(page, table):
    sums = {row[0].text.strip(): row for row in layer_tables.costs(RESULT).outline().rows}
    matching = table.locator("tfoot tr").first.locator("td")
    for words, name in ((".attention", "attention"), ("MLP", "mlp"), ("linear up", "up")):
        table.get_by_role("searchbox").fill(words)
        assert matching.all_text_contents()[:6] == [f"Matching “{words}”", *(each.text for each in sums[name][1:6])]
    table.get_by_role("searchbox").fill("blocks.7.mlp.up")
    expect(names(table)).to_have_text(["model 1 of 76", "blocks.0–11 ×12 1 of 72", "mlp 1 of 36", "up 1 of 12"])
    expect(table.locator("tbody tr").first).to_contain_text("16.0 kFLOP50%6.0%8.00 ms16.0 ms")

    table.get_by_role("searchbox").fill("")
    table.get_by_role("button", name="Forward counted").click()
    expect(names(table).nth(2)).to_have_text("mlp")
    names(table).first.click()
    expect(names(table)).to_have_count(1)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(names(table)).to_contain_text(["up", "1 Tanh", "By type", "Linear ×25"])
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    expect(names(table)).to_have_count(1)
