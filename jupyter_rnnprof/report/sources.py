"""Reading what a report is made from: a notebook or a saved profile."""

import json
import warnings
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from ..support.errors import InputError
from ..support.file_kinds import NotJsonError, parse_json, stand_in
from ..support.guards import UserCodeError, user_code

MAX_BYTES = 500_000_000


def bare_name(path: Path) -> str:
    """A source's name without its extension. The rest of a name such as ``lr0.001`` is not one."""
    return path.stem if path.suffix.lower() in (".ipynb", ".json") and not path.is_dir() else path.name


def read_notebook(path: Path) -> NotebookNode | None:
    """The notebook at ``path``, or ``None`` if that is a saved profile or a folder of them."""
    if path.is_dir():
        return None
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB. Clear its largest outputs.")
        content = parse_json(data := path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except NotJsonError as error:
        if path.suffix.lower() == ".json":
            return None  # The reader of profiles says what is wrong with it.
        cause = stand_in(data) or f"{error}. Mend it, or copy it again"
        raise InputError(f"{path} is damaged, or is not a notebook or a saved profile: {cause}.") from None
    if isinstance(content, dict) and content.get("format") == "rnnprof.profile":
        return None
    if not isinstance(content, dict) or "nbformat" not in content:
        raise InputError(f"{path} is not a notebook or a saved profile. Give an .ipynb file, or one from run.save().")
    return _validated(content, path)


def _validated(content: dict[str, Any], path: Path) -> NotebookNode:
    try:
        with warnings.catch_warnings(action="ignore"), user_code():  # nbformat fails in many ways on a damaged file.
            notebook: NotebookNode = nbformat.convert(nbformat.reader.reads(json.dumps(content)), 4)
            # Cell ids mean nothing to a report, and editors and merges often leave them missing or doubled.
            notebook.nbformat_minor = max(notebook.nbformat_minor, 5)
            for number, cell in enumerate(notebook.cells):
                cell["id"] = f"cell-{number}"
            nbformat.validate(notebook, relax_add_props=True)
    except UserCodeError as error:
        cause = (
            str(getattr(error.__cause__, "message", error.__cause__)).partition("\n")[0][-160:]
            or "its version cannot be read"
        )
        raise InputError(f"{path} is not a valid notebook: {cause}. Open it in Jupyter and save it again.") from None
    return notebook
