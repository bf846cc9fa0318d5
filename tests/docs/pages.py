"""The manual's pages, and the code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def examples():
    """The guide's blocks of code in order, each with its language."""
    return FENCED.findall(text_of("guide"))
