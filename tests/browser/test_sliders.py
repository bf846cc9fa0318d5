"""The what-if sliders of a real profile, in JupyterLab."""

import numpy as np
from playwright.sync_api import expect

from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.support import formatting

SET_UP = """
%load_ext jupyter_rnnprof
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, lengths):
        return self.head(self.rnn(x)[0])

model = Tagger()
batches = [(torch.randn(4, max(rows), 4), torch.tensor(rows)) for rows in ([9, 30, 4, 12], [21, 3, 8, 40])]
"""
PROFILED = "%%rnnprof -o run --budget 1\nfor x, lengths in batches:\n    model(x, lengths).sum().backward()"
RNN, HEAD = 3 * 8 * (4 + 8), 8 * 3  # MACs a frame.


def drag(page, slider, share):
    """With the mouse, from the thumb to this share of the track."""
    slider.scroll_into_view_if_needed()
    box, start = slider.bounding_box(), int(slider.input_value()) / int(slider.get_attribute("max"))
    x, y = (lambda at: box["x"] + 8 + at * (box["width"] - 16)), box["y"] + box["height"] / 2
    page.mouse.move(x(start), y)
    page.mouse.down()
    page.mouse.move(x(share), y, steps=6)
    page.mouse.up()
    return int(slider.get_attribute("aria-valuetext").replace(",", ""))


def test_dragging_the_sliders_shows_the_right_numbers(lab):
    lab.open(lab.write(SET_UP, PROFILED))
    lab.run_all()
    panel, page = lab.panel, lab.page
    expect(panel).to_have_attribute("data-state", "live", timeout=60_000)
    panel.get_by_role("tab", name="What if").click()
    figures = panel.locator("[data-block=whatif-figures]")
    expect(panel.get_by_role("slider", name="Batch size")).to_have_attribute("aria-valuetext", "4")

    panel.get_by_role("combobox", name="Lengths").select_option("ud-ewt")
    panel.get_by_role("combobox", name="Batching").select_option("sorted")
    expect(figures).to_contain_text("3,136 batches")
    size = drag(page, panel.get_by_role("slider", name="Batch size"), 0.72)
    cut = drag(page, panel.get_by_role("slider", name="Maximum length"), 0.2)
    whole = preset("ud-ewt").rows()
    rows = np.minimum(np.sort(whole), cut)
    steps = sum(batch.size * int(batch.max()) for batch in np.split(rows, range(size, rows.size, size)))
    assert size > 32
    assert rows.sum() < whole.sum()
    expect(figures).to_contain_text(formatting.flops(2 * (RNN + HEAD) * steps))
    expect(figures).to_contain_text(f"Padding share{formatting.percent(1 - rows.sum() / steps)}")
    expect(panel.locator("[data-block=whatif-truncation]")).to_contain_text(f"{whole.sum() - rows.sum():,} frames")
    expect(panel.locator("[data-block=whatif-lengths]")).to_contain_text(f"cut at {cut}")

    panel.get_by_role("combobox", name="Run it").select_option("packed")
    expect(figures).to_contain_text(formatting.flops(2 * (RNN * int(rows.sum()) + HEAD * steps)))

    panel.get_by_role("button", name="Measure").click()
    expect(panel.locator("[data-block=whatif-measured]")).to_contain_text("The prediction was")
    expect(panel.locator("[data-block=whatif-speed] .legend")).to_contain_text("Measured")

    panel.get_by_role("combobox", name="Lengths").select_option("uniform")
    longest = drag(page, panel.get_by_role("slider", name="Longest"), 0.7)
    expect(panel.locator("[data-block=whatif-lengths]")).to_contain_text(f"longest {longest:,}.")

    panel.get_by_role("tab", name="Options").click()
    panel.get_by_role("combobox", name="Option").select_option("sort")
    panel.get_by_role("button", name="Try it").click()
    expect(panel.locator("[data-block=trials]")).to_contain_text("Sort by length: measured at")
    expect(panel.locator("[data-block=trials]")).to_contain_text("The results stayed the same.")
    assert lab.evaluate("[one.basis for one in run.verdict().options if one.name == 'sort']") == "['measured']"
