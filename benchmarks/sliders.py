"""How long the what-if sliders take to repaint in JupyterLab, on the 16-million-row Wikipedia histogram.

    python -m benchmarks.sliders

Each move is timed in a page of 1366 by 900, from the input to the frame after the last chart on screen has been drawn,
and to that after the last of all six. It goes to a position that the kernel has not seen. The same moves on UD-EWT,
with 12,544 rows, are interleaved as a yardstick. It needs Playwright and Chromium, as the browser tests do.
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, sync_playwright

from jupyter_rnnprof.report.pdf import BROWSERS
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
# Resolves with the milliseconds to the last change on screen and to the last of all, once the panel has been still.
TIME_ONE_MOVE = """(input, by) => new Promise((resolve, reject) => {
  const panel = input.closest(".rnnprof"), started = performance.now();
  const stuck = () => reject(new Error(`no chart changed when ${input.name} moved to ${input.ariaValueText}`));
  let seen, last, timer = setTimeout(stuck, 10000);
  const watcher = new MutationObserver((changes) => {
    const plots = [...new Set(changes.map(({ target }) => target.closest?.(".rp-plot")))].filter(Boolean);
    if (!plots.length) return;
    requestAnimationFrame(() => {
      last = performance.now() - started;
      if (plots.some((plot) => plot.getBoundingClientRect().top < innerHeight)) seen = last;
    });
    clearTimeout(timer);
    timer = setTimeout(() => { watcher.disconnect(); resolve([seen, last]); }, 500);
  });
  watcher.observe(panel, { subtree: true, childList: true, attributes: true });
  input.valueAsNumber += by;
  input.dispatchEvent(new Event("input", { bubbles: true }));
})"""


def time_moves(panel: Locator, slider: str, skip: int) -> list[list[float]]:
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
        print("| Slider | Batching | Charts on screen, ms | At worst | All six, ms | Against UD-EWT |")
        print("|---|---|--:|--:|--:|--:|")
        for batching in ("random", "bucketed", "token-budget"):
            panel.get_by_label("Batching", exact=True).select_option(batching)
            for slider, skip in (("Batch size", 1), ("Maximum length", 5)):
                times = {}
                for name in ("wikipedia", "ud-ewt"):
                    panel.get_by_role("combobox", name="Lengths").select_option(name)
                    lab.page.wait_for_timeout(1000)
                    times[name] = time_moves(panel, slider, skip)
                (seen, large), (_, small) = (map(statistics.median, zip(*each, strict=True)) for each in times.values())
                worst = max(move[0] for move in times["wikipedia"])
                print(f"| {slider} | {batching} | {seen:.0f} | {worst:.0f} | {large:.0f} | {large / small:.2f}× |")
        lab.close()


if __name__ == "__main__":
    main()
