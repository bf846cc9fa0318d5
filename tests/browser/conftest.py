"""Fixtures for tests in Chromium: ``page``, a JupyterLab to drive (``lab``), and ``open_report``."""

import runpy
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from jupyter_rnnprof.report.pdf import BROWSERS
from tests.browser.jupyter import ROOT, WAIT_MS, Lab, serve

expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="session", autouse=True)
def _front_end():
    """Tests never run against bundles that are older than their sources."""
    runpy.run_path(str(ROOT / "labextension" / "hatch_build.py"))["build"]()


@pytest.fixture(scope="package")
def browser():
    """An installed Chromium, or else Playwright's own. Playwright's event loop must not outlive these tests."""
    with sync_playwright() as playwright:
        installed = next(filter(None, map(shutil.which, BROWSERS)), None)
        browser = playwright.chromium.launch(executable_path=installed)
        yield browser
        browser.close()


def laptop_page(browser):
    page = browser.new_page(viewport={"width": 1366, "height": 900})
    page.set_default_timeout(WAIT_MS)
    return page


@pytest.fixture
def page(browser):
    """A new page. ``page.problems`` collects its errors, and ``page.fetched`` what it asked for."""
    page = laptop_page(browser)
    page.problems, page.fetched = [], []
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.on("request", lambda request: page.fetched.append(request.url))
    yield page
    page.close()


@pytest.fixture
def open_report(page):
    """Opens a file with the network off. Afterwards, it must have fetched nothing and logged no error."""
    opened = []

    def open_file(path):
        opened.append(path.as_uri())
        page.context.set_offline(True)
        page.goto(path.as_uri())
        return page

    yield open_file
    assert [url for url in page.fetched if url not in opened and not url.startswith(("data:", "blob:"))] == []
    assert page.problems == []


@pytest.fixture(scope="package")
def _shared_lab(browser, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("jupyter")) as server, laptop_page(browser) as page:
        yield Lab(page, server)


@pytest.fixture
def lab(_shared_lab, request):
    """JupyterLab, with this checkout's extension. Loading it takes seconds, so a test that passes hands its page on."""
    failed = request.session.testsfailed
    yield _shared_lab
    if request.session.testsfailed > failed:
        _shared_lab.unload()
    _shared_lab.close()
