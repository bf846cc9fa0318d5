import argparse
import re
from importlib import import_module

import pytest

from jupyter_rnnprof.cli.main import COMMANDS
from tests.docs.pages import FENCED, PAGES, text_of
from tests.formats.interface import RELEASED, is_documented


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_released_name_is_still_in_the_manual():
    assert [line for line in RELEASED.read_text().splitlines() if not is_documented(line)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_exactly_the_commands_flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"jupyter_rnnprof.cli.{command}").configure(parser)
    section = text_of("reference").split(f"### rnnprof {command}\n")[1].split("\n#")[0]
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == set(parser._option_string_actions)
