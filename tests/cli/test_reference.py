import argparse
import re
from importlib import import_module
from pathlib import Path

import pytest

from jupyter_rnnprof.cli.main import COMMANDS

REFERENCE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_exactly_the_commands_flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"jupyter_rnnprof.cli.{command}").configure(parser)
    section = REFERENCE.split(f"## rnnprof {command}\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == set(parser._option_string_actions)
