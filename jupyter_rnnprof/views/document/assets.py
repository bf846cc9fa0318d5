"""The viewer's built JavaScript, and the templates of pages."""

from functools import cache
from pathlib import Path

import jinja2

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@cache
def asset(name: str) -> str:
    """The text of one file that building ``labextension/`` leaves in ``static/``."""
    path = Path(__file__).parent.with_name("static") / name
    if not path.is_file():
        raise RuntimeError(f"{path} has not been built. In a checkout, install it again: pip install -e .")
    return path.read_text(encoding="utf-8")
