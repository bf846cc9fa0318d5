"""How long the what-if sliders take to repaint in JupyterLab, on the 16-million-row Wikipedia histogram.

    python -m benchmarks.sliders

Each move is timed in the page, from the input to the frame after the last chart has been drawn, and goes to a position
that the kernel has not seen. The same moves on UD-EWT, with 12,544 rows, are interleaved as a yardstick. It needs
Playwright and Chromium, as the browser tests do.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, sync_playwright

from jupyter_rnnprof.notebook.pdf import BROWSERS
from tests.browser.jupyter import Lab, serve

MOVES = 6
SET_UP = """
%load_ext jupyter_rnnprof
import torch
from torch import nn

model = nn.Sequential(nn.Embedding(100, 64, padding_idx=0), nn.LSTM(64, 128, batch_first=True))
batches = [(torch.arange(rows.max()) < rows).long() for rows in torch.randint(5, 200, (10, 32, 1))]
"""
PROFILED = "%%rnnprof\nfor ids in batches:\n    model(ids)[0].sum().backward()"
# Resolves with the milliseconds from the input to the last change in the panel, once it has been still for a while.
TIME_ONE_MOVE = """(input, by) => new Promise((resolve, reject) => {
  const panel = input.closest(".rnnprof"), started = performance.now();
  const stuck = () => reject(new Error(`no chart changed when ${input.name} moved to ${input.ariaValueText}`));
  let last, timer = setTimeout(stuck, 10000);
  const watcher = new MutationObserver((changes) => {
    if (!changes.some(({ target }) => target.closest?.(".rp-plot"))) return;
    requestAnimationFrame(() => (last = performance.now()));
    clearTimeout(timer);
    timer = setTimeout(() => { watcher.disconnect(); resolve(last - started); }, 500);
  });
  watcher.observe(panel, { subtree: true, childList: true, attributes: true });
  input.valueAsNumber += by;
  input.dispatchEvent(new Event("input", { bubbles: true }));
})"""


def time_moves(panel: Locator, slider: str, skip: int) -> list[float]:
    control = panel.get_by_role("slider", name=slider)
    start = control.input_value()
    times = [control.evaluate(TIME_ONE_MOVE, -skip if move == 0 else -1) for move in range(MOVES)]
    control.evaluate(TIME_ONE_MOVE, int(start) - int(control.input_value()))
    return times


def main() -> None:
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, BROWSERS)), None))
        lab = Lab(browser.new_page(viewport={"width": 1366, "height": 900}), server)
        lab.open(lab.write(SET_UP, PROFILED))
        lab.run_all()
        panel = lab.panel
        panel.get_by_role("tab", name="What if").click(timeout=120_000)
        panel.get_by_role("slider", name="Batch size").evaluate("input => input.scrollIntoView()")
        print(f"{'Slider':<16}{'Batching':<14}{'Wikipedia, ms':>14}{'worst':>7}{'UD-EWT, ms':>12}{'ratio':>7}")
        for batching in ("random", "bucketed", "token-budget"):
            panel.get_by_label("Batching", exact=True).select_option(batching)
            for slider, skip in (("Batch size", 1), ("Maximum length", 5)):
                times = {}
                for name in ("wikipedia", "ud-ewt"):
                    panel.get_by_role("combobox", name="Lengths").select_option(name)
                    lab.page.wait_for_timeout(1000)
                    times[name] = time_moves(panel, slider, skip)
                large, small = map(statistics.median, times.values())
                worst = max(times["wikipedia"])
                print(f"{slider:<16}{batching:<14}{large:>14.0f}{worst:>7.0f}{small:>12.0f}{large / small:>7.2f}")
        lab.close()


if __name__ == "__main__":
    main()
