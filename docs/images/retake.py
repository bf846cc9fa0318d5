"""Retakes panel.png from the guide's first profile, in a real JupyterLab: ``python docs/images/retake.py``.

It downloads DistilBERT. Run it on a quiet machine, or the plan will say that the machine is busy.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT))

from jupyter_rnnprof.report.pdf import BROWSERS  # noqa: E402
from tests.browser.jupyter import WAIT_MS, Lab, serve  # noqa: E402
from tests.docs.pages import examples  # noqa: E402


def main() -> None:
    sources = [source for _, source in examples()]
    profiled = next(at for at, source in enumerate(sources) if source.startswith("%%rnnprof"))
    expect.set_options(timeout=WAIT_MS)
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, BROWSERS)), None))
        page = browser.new_page(viewport={"width": 1440, "height": 2600}, device_scale_factor=1.5)
        page.set_default_timeout(WAIT_MS)
        lab = Lab(page, server)
        lab.open(lab.write(*sources[: profiled + 1]))
        lab.run_all()
        expect(lab.panel).to_have_attribute("data-state", "live")
        expect(lab.panel.locator(".rp-current .rp-plot .barlayer")).to_have_count(4)
        cell = page.locator(".jp-Cell", has=lab.panel).bounding_box()
        chart = lab.panel.locator(".rp-current .rp-plot").first.bounding_box()
        assert cell
        assert chart
        page.screenshot(path=HERE / "panel.png", clip={**cell, "height": chart["y"] + chart["height"] - cell["y"]})
        lab.close()


if __name__ == "__main__":
    main()
