"""A saved profile, opened from the file browser."""

import pytest
from playwright.sync_api import expect

from tests.browser.jupyter import ROOT

PROFILE = (ROOT / "tests" / "formats" / "profile-v2.json").read_bytes()
CURRENT = "jupyterapp.shell.currentWidget.context.path"


def answer_dialog(lab, command, text):
    lab.page.evaluate("command => void jupyterapp.commands.execute(command)", command)
    lab.page.get_by_role("dialog").get_by_role("textbox").fill(text)
    lab.page.keyboard.press("Enter")


def test_the_file_menu_acts_on_the_profile_and_never_writes_it(lab):
    folder = lab.server.folder
    (folder / "other.json").write_text('{"a": 1}')
    (path := folder / "first.json").write_bytes(PROFILE)
    written = path.stat().st_mtime_ns
    lab.start()
    lab.command("docmanager:open", path="other.json")
    expect(lab.page.locator(".jp-RenderedJSON")).to_be_visible()
    lab.command("docmanager:open", path="first.json")
    expect(lab.panel).to_contain_text("15.3 kFLOP")
    assert lab.page.evaluate(CURRENT) == "first.json"

    lab.command("docmanager:save")
    answer_dialog(lab, "docmanager:rename", "lr0.001.json")
    lab.page.wait_for_function(f"{CURRENT} == 'lr0.001.json'")
    path = folder / "lr0.001.json"
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (PROFILE, written)
    with lab.page.expect_download() as download:
        lab.command("rnnprof:export-report")
    assert download.value.suggested_filename == "lr0.001.html"
    assert "Profile of model" in download.value.path().read_text()

    path.write_bytes(PROFILE[:900])
    expect(lab.panel.get_by_role("alert")).to_contain_text("lr0.001.json is a damaged profile: it is cut short")
    answer_dialog(lab, "docmanager:save-as", "copy.json")
    lab.page.wait_for_function(f"jupyterapp.shell.currentWidget?.context && {CURRENT} == 'copy.json'")
    assert (folder / "copy.json").read_bytes() == PROFILE[:900]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pointer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("newer.json", '{"version": 9, "format": "rnnprof.profile"}', "newer release"),
    ],
)
def test_a_profile_that_cannot_be_shown_says_why_in_its_tab_and_offers_its_text(lab, name, content, cause):
    (lab.server.folder / name).write_text(content)
    lab.start()
    lab.command("docmanager:open", path=name)
    expect(lab.panel.get_by_role("alert")).to_contain_text(name)
    expect(lab.panel.get_by_role("alert")).to_contain_text(cause)
    expect(lab.page.get_by_role("dialog")).to_have_count(0)
    lab.panel.get_by_role("button", name="Open as text").click()
    expect(lab.page.locator(".jp-FileEditor")).to_contain_text(content)


def test_notebook_7_keeps_the_profile_as_its_pages_document(lab):
    (lab.server.folder / "cut.json").write_bytes(PROFILE[:900])
    lab.unload()
    lab.page.goto(f"{lab.server.url}/edit/cut.json?token={lab.server.token}")
    expect(lab.panel.get_by_role("alert")).to_contain_text("cut short")
    answer_dialog(lab, "application:rename", "renamed.json")
    expect(lab.page.locator("#jp-title")).to_have_text("renamed.json")
