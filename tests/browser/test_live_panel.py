"""The panel and its kernel, on a document whose numbers are plain arithmetic."""

import pytest
from playwright.sync_api import expect

SHOW = """
from jupyter_rnnprof.views.document.widget import Panel
from tests.views.document import sample
panel = Panel(sample.document(), sample.Product())
panel
"""


TWO_BUTTONS = """
import pathlib, time
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.views.document import blocks as d, widget

class Failing:
    def update(self, values):
        return d.Update([])

    def act(self, name, values, progress):
        progress(0.5, "Halfway")
        while not pathlib.Path(name).exists():
            time.sleep(0.05)
        raise InputError(f"No {name} today.")

rows = d.Control("rows", "Rows", "slider", 1, [d.Choice(1), d.Choice(2)], disabled="set elsewhere")
tabs = [("Options", [d.Control("trial", "Try it", "button")]), ("What if", [rows, d.Control("run", "Run", "button")])]
widget.Panel(d.Document("", d.Findings(""), [d.Section(name, [d.Controls(each)]) for name, each in tabs]), Failing())
"""


def test_progress_and_failure_stand_beside_the_button_that_was_pressed(lab):
    lab.open(lab.write(TWO_BUTTONS))
    lab.run_all()
    expect(lab.panel).to_have_attribute("data-state", "live")
    trial, run = (lab.panel.locator(".rp-button").nth(place) for place in (0, 1))
    trial.get_by_role("button").click()
    expect(trial).to_contain_text("Halfway")
    expect(run).to_have_text("Run")
    (lab.server.folder / "trial").touch()
    expect(trial.get_by_role("alert")).to_have_text("No trial today.")
    lab.panel.get_by_role("tab", name="What if").click()
    expect(run).to_have_text("Run")
    expect(lab.panel.get_by_role("slider")).to_be_disabled()
    expect(lab.panel.locator(".rp-slider")).to_contain_text("set elsewhere")


def test_a_panel_goes_live_on_a_page_too_busy_for_anywidgets_time_limit(lab):
    lab.unload()
    lab.open(lab.write(SHOW))
    timeout = lab.page.evaluate_handle("() => AbortSignal.timeout")
    lab.page.evaluate("""() => { AbortSignal.timeout = () => {
        const limit = new AbortController();
        queueMicrotask(() => limit.abort());
        return limit.signal;
    } }""")
    lab.run_all()
    expect(lab.panel).to_have_attribute("data-state", "live")
    timeout.evaluate("timeout => { AbortSignal.timeout = timeout }")


def test_a_button_waits_until_the_running_cell_has_finished(lab):
    wait = (
        "import pathlib, time\nwhile not pathlib.Path('go').exists(): time.sleep(0.05)\nseen = panel._explorer.measured"
    )
    lab.open(lab.write(SHOW, wait))
    lab.command("notebook:run-cell-and-select-next")
    expect(lab.panel).to_have_attribute("data-state", "live")
    lab.panel.get_by_role("tab", name="Explore").click()
    lab.notebook("content.activeCellIndex = 1")
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status == 'busy'")

    lab.panel.get_by_role("button", name="Measure").click()
    lab.panel.get_by_role("slider", name="Rows").press("End")
    expect(lab.panel.locator("[data-block=total]")).to_have_text(f"{32 * 20} steps")
    (lab.server.folder / "go").touch()

    expect(lab.panel.locator("[data-block=measured]")).to_contain_text("rows")
    assert lab.evaluate("seen") == "'not measured'"


@pytest.mark.parametrize("extension", [True, False])
def test_controls_and_traits_follow_each_other(lab, extension):
    lab.set_extension(extension)
    lab.open(lab.write(SHOW))
    lab.run_all()
    panel = lab.panel
    total = panel.locator("[data-block=total]")
    expect(panel).to_have_attribute("data-state", "live")
    panel.get_by_role("tab", name="Explore").click()

    # This position is not stored, and the arrow keys would otherwise leave the cell.
    panel.get_by_label("Doubled").check()
    for _ in range(3):
        panel.get_by_role("slider", name="Rows").press("ArrowUp")
    expect(total).to_have_text(f"{32 * 20 * 2} steps")
    expect(panel.get_by_role("slider", name="Rows")).to_be_focused()
    assert lab.evaluate("panel.rows, panel.doubled") == "(32, True)"

    lab.evaluate("setattr(panel, 'rows', 5)")
    expect(total).to_have_text(f"{5 * 20 * 2} steps")
    expect(panel.get_by_role("slider", name="Rows")).to_have_attribute("aria-valuetext", "5")

    panel.get_by_label("Corpus").select_option("long")
    expect(total).to_have_text(f"{5 * 30 * 2} steps")
    expect(panel.get_by_role("slider", name="Extra")).to_be_visible()

    panel.get_by_role("button", name="Measure").click()
    expect(panel.locator("[data-block=measured]")).to_have_text("measured 5 rows")

    panel.get_by_role("slider", name="Seed").press("End")
    expect(panel.get_by_role("status")).to_have_text("Seed 13 is unlucky.")
    expect(total).to_contain_class("rp-stale")
    panel.get_by_role("slider", name="Seed").press("Home")
    expect(total).not_to_contain_class("rp-stale")

    # A restart leaves the last true figures, and the stored positions.
    lab.notebook("sessionContext.restartKernel()")
    expect(panel).to_have_attribute("data-state", "saved")
    expect(total).to_have_text(f"{5 * 30 * 2} steps")
    expect(panel.get_by_role("button", name="Measure")).to_be_disabled()
    panel.get_by_label("Corpus").select_option("short")
    panel.get_by_role("slider", name="Rows").press("Home")
    panel.get_by_role("slider", name="Length").press("Home")
    expect(total).to_have_text("10 steps")
