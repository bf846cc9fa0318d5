"""Which linked images a report embeds: on a real server on loopback, and from the command line."""

import base64
import re
import urllib.parse
import urllib.request

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.report.images import ImageFolder
from jupyter_rnnprof.views.document.stored import MIME_TYPE, to_json
from tests.browser.jupyter import serve
from tests.views.document import sample

# Each image holds its own name. The notebook is in files/book, and files is the server's root.
SHOWN = {"beside": "beside.png", "above": "../above.png", "linked": "link-in.png", "spaced": "a%20b.png"}
LOCAL_ONLY = {
    "outside": "../../outside.png",
    "encoded": "%2E%2E%2F%2E%2E%2Fencoded.png",
    "sibling": "../../files-old/sibling.png",
    "linked out": "link-out.png",
    "in linked folder": "away/inner.png",
    "above linked folder": "away/../behind.png",
    "hidden": ".hidden.png",
    "in hidden folder": "../.private/inner.png",
    "linked hidden": "link-hidden.png",
    "hidden link": ".link.png",
}
LINKS = {
    "link-in.png": "../linked.png",
    "link-out.png": "../../linked.png",
    "link-hidden.png": "../.private/linked.png",
    ".link.png": "../visible.png",
    "away": "../../elsewhere",
    "loop.png": "loop.png",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp(".home")) as running:  # A root in a hidden folder is not itself hidden.
        book = running.folder / "book"
        for folder in (book, book / "../.private", book / "../../elsewhere", book / "../../files-old"):
            folder.mkdir()
        for name, target in LINKS.items():
            (book / name).symlink_to(target)
        for name, address in (SHOWN | LOCAL_ONLY).items():
            (book / urllib.parse.unquote(address)).write_text(name)
        absolute = book / "absolute.png"
        absolute.write_text("absolute")
        never = [str(absolute), absolute.as_uri(), urllib.parse.quote(str(absolute), safe=""), "loop.png", "%00.png"]
        addresses = [*SHOWN.values(), *LOCAL_ONLY.values(), *never]
        forms = [
            "\n\n".join(form.format(each) for each in addresses)
            for form in ("![]({})", "![][{0}]\n\n[{0}]: {0}", '<img src="{}">', '<video src="{}"></video>')
        ]
        shown = [{MIME_TYPE: to_json(sample.document())}, {"text/markdown": forms[0]}, {"text/html": forms[2]}]
        cells = [*map(new_markdown_cell, forms), new_code_cell(outputs=[new_output("display_data", x) for x in shown])]
        nbformat.write(new_notebook(cells=cells), book / "study.ipynb")
        yield running


def embedded(page):
    found = re.findall(r'<(?:img|video)[^<>]* src="data:image/png;base64,([^"]*)"', page)
    return sorted(base64.b64decode(each).decode() for each in found)


@pytest.mark.parametrize("route", ["rnnprof/report", "nbconvert/rnnprof"])
def test_the_server_embeds_nothing_hidden_or_outside_its_root(server, route):
    request = urllib.request.Request(f"{server.url}/{route}/book/study.ipynb")
    request.add_header("Authorization", f"token {server.token}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        page = response.read().decode()
    assert embedded(page) == sorted([*SHOWN] * 6)
    assert "An image, ../../outside.png, is not included" in page


def test_the_command_embeds_every_image_linked_by_a_relative_path(server):
    assert main(["report", str(server.folder / "book" / "study.ipynb")]) == 0
    assert embedded((server.folder / "book" / "study.html").read_text("utf-8")) == sorted([*SHOWN, *LOCAL_ONLY] * 6)


def test_the_root_may_itself_be_a_link(server, tmp_path):
    (tmp_path / "root").symlink_to(server.folder)
    folder = ImageFolder(tmp_path / "root" / "book", tmp_path / "root")
    assert [folder.read(link) for link in ("beside.png", "link-out.png")] == [b"beside", None]
