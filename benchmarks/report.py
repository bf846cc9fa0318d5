"""What ten profiles weigh in a notebook and in a report, and how fast the report paints and answers a slider.

    python -m benchmarks.report

The targets are 1.5 MB of notebook, 3 MB of HTML, a first panel within about a second, and a slider within 200 ms. First
paint is interleaved with a yardstick: a page that holds only the same plotly.js and one bar. It needs Playwright and
Chromium, as the browser tests do.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import Browser, expect, sync_playwright

from benchmarks.sliders import TIME_ONE_MOVE
from jupyter_rnnprof.report.exporter import export
from jupyter_rnnprof.report.pdf import BROWSERS
from jupyter_rnnprof.views.document.assets import asset

PROFILES = 10
ROUNDS = 5
MOVES = 3  # A saved slider has only a few positions.
SET_UP = """
%load_ext jupyter_rnnprof
import torch
from torch import nn

def made(width):
    model = nn.ModuleDict({
        "embed": nn.Embedding(100, 32, padding_idx=0),
        "rnn": nn.LSTM(32, 64, batch_first=True, bidirectional=True),
        "head": nn.Linear(128, 17),
    })
    return model, [(torch.arange(rows.max()) < rows).long() for rows in torch.randint(2, width, (20, 32, 1))]
"""
PROFILED = """%%rnnprof --budget 1
for ids in batches:
    model.head(model.rnn(model.embed(ids))[0]).sum().backward()
"""
WATCH_FIRST_CHART = """window.painted = new Promise((resolve) => new MutationObserver((_, observer) => {
  if (!document.querySelector(".bars .point")) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, { subtree: true, childList: true }))"""


def executed_notebook() -> nbformat.NotebookNode:
    """Run as ``nbconvert --execute`` does, which also saves the widgets' state."""
    sources = [SET_UP]
    for number in range(PROFILES):
        sources += [f"model, batches = made({30 + 10 * number})", PROFILED]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    return NotebookClient(notebook).execute()


def first_chart_ms(browser: Browser, path: Path) -> float:
    with browser.new_context(viewport={"width": 1366, "height": 900}, offline=True) as context:
        page = context.new_page()
        page.add_init_script(WATCH_FIRST_CHART)
        page.goto(path.as_uri())
        return page.evaluate("window.painted")


def slider_ms(browser: Browser, path: Path) -> list[float]:
    page = browser.new_page(viewport={"width": 1366, "height": 900})
    page.goto(path.as_uri())
    expect(page.locator(".rnnprof")).to_have_count(PROFILES, timeout=30_000)
    panel = page.locator(".rnnprof").last
    panel.get_by_role("tab", name="What if").click()
    expect(panel.locator(".rp-current .js-plotly-plot")).to_have_count(6)
    page.wait_for_timeout(1000)
    slider = panel.get_by_role("slider", name="Maximum length")
    return [slider.evaluate(TIME_ONE_MOVE, by)[1] for by in [-1] * MOVES + [1] * MOVES]


def main() -> None:
    notebook = executed_notebook()
    report = export(notebook, "Ten profiles", None).page
    assert report.count("data-rnnprof-panel>") == PROFILES
    print("| Ten profiles | Measured | Target |\n|---|--:|--:|")
    print(f"| Notebook, with widget state | {len(nbformat.writes(notebook).encode()) / 1e6:.2f} MB | 1.5 MB |")
    print(f"| Report | {len(report.encode()) / 1e6:.2f} MB | 3 MB |")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        ours, bare = Path(folder, "report.html"), Path(folder, "bare.html")
        ours.write_text(report, encoding="utf-8")
        one_bar = "Plotly.newPlot('plot', [{type: 'bar', y: [1]}])"
        bare.write_text(
            f"<meta charset=utf-8><div id=plot></div><script>{asset('plotly.js')};{one_bar}</script>", "utf-8"
        )
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, BROWSERS)), None))
        rounds = [[first_chart_ms(browser, path) for path in (ours, bare)] for _ in range(ROUNDS)]
        first, yardstick = map(statistics.median, zip(*rounds, strict=True))
        print(f"| First chart | {first:.0f} ms, {first / yardstick:.1f}× a page with one bar | about 1,000 ms |")
        moves = slider_ms(browser, ours)
        print(f"| Slider, to its last chart | {statistics.median(moves):.0f} ms, at worst {max(moves):.0f} | 200 ms |")


if __name__ == "__main__":
    main()
