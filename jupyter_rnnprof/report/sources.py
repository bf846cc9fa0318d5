"""Reading what a report is made from, a notebook or a saved profile, and running a notebook first."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import nbformat
import zmq
from jupyter_client.kernelspec import find_kernel_specs
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbformat import NotebookNode
from traitlets.config import Config

from ..support.errors import InputError
from ..support.file_kinds import NotJsonError, parse_json, stand_in
from ..support.guards import UserCodeError, user_code

MAX_BYTES = 500_000_000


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


def execute(notebook: NotebookNode, path: Path) -> None:
    """Run every cell, in the notebook's folder. The file itself is left as it is."""
    # The notebook may name a kernel that exists only on its author's machine.
    named = notebook.metadata.get("kernelspec", {}).get("name")
    config = Config()
    # Recent kernels print a warning if they are started without encryption.
    if hasattr(KernelManager, "transport_encryption") and zmq.has("curve"):
        config.KernelManager.transport_encryption = "auto"
    client = NotebookClient(
        notebook,
        config=config,
        kernel_name=named if named in find_kernel_specs() else "python3",
        store_widget_state=False,
        resources={"metadata": {"path": str(path.parent)}},
    )
    running = 0

    def started(cell: NotebookNode, cell_index: int) -> None:
        nonlocal running
        running = cell_index + 1

    client.on_cell_start = started
    try:
        client.execute()
    except CellExecutionError as error:
        cause = re.sub(r"\x1b\[[\d;]*m", "", f"{error.ename}: {error.evalue}").strip().partition("\n")[0]
        raise InputError(f"{path}, cell {running} failed with {cause.rstrip('.')}. No report was written.") from None
    except DeadKernelError:
        raise InputError(f"{path}, cell {running}: the kernel died. No report was written.") from None
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} cannot be run, since its kernel did not start: {error}") from None
