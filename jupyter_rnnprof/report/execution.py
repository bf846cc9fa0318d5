"""Runs a notebook with nbclient, standing in for the browser so that its widgets end as a user would see them."""

import re
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.kernelspec import find_kernel_specs
from jupyter_client.manager import KernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbclient.output_widget import OutputWidget
from nbconvert.preprocessors import ExecutePreprocessor
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from traitlets.config import Config

from ..support.errors import InputError
from .widgets import CLOSED, FINAL_FIGURE

# A FigureWidget sends only its changes, and leaves it to the browser to bring its state up to date.
_SEND_FIGURES = f"""
import gc, plotly.basewidget
for figure in gc.get_objects():
    if issubclass(type(figure), plotly.basewidget.BaseFigureWidget) and figure.comm:
        figure.comm.send({{"method": "update", "state": {{"{FINAL_FIGURE}": figure.to_json()}}}})
"""


class _CapturingOutput(OutputWidget):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.displays: list[tuple[str, NotebookNode]] = []

    def send(self, *arguments: Any, **options: Any) -> None:
        super().send(*arguments, **options)
        # jupyter_client sends through a blocking twin of the socket on which the cell's reply is awaited. If that reply
        # has just come, the send uses up ZeroMQ's one signal of it, and the wait never ends. This has pyzmq look again.
        self.kernel_client.shell_channel.socket.get(zmq.EVENTS)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.outputs = state.get("outputs", self.outputs)  # As append_stdout and the like change them.

    def output(self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int) -> None:
        super().output(outs, msg, display_id, cell_index)
        if display_id:
            self.displays.append((display_id, self.outputs[-1]))

    def update_display(self, content: dict[str, Any]) -> None:
        for name, output in self.displays:
            if name == content["transient"]["display_id"]:
                output.update(data=content["data"], metadata=content["metadata"])
                self.sync_state()


class _WidgetClient(NotebookClient):
    def on_comm_open_jupyter_widget(self, msg: dict[str, Any]) -> Any:
        found = super().on_comm_open_jupyter_widget(msg)
        return found and _CapturingOutput(found.comm_id, found.state, self.kc, self)

    def process_message(self, msg: dict[str, Any], cell: NotebookNode, cell_index: int) -> NotebookNode | None:
        content = msg["content"]
        if msg["msg_type"] == "comm_close" and content["comm_id"] in self.widget_state:
            self.widget_state[content["comm_id"]][CLOSED] = True
        if msg["msg_type"] == "update_display_data":
            for widget in self.comm_objects.values():
                widget.update_display(content)
        return super().process_message(msg, cell, cell_index)

    async def async_execute_cell(self, cell: NotebookNode, cell_index: int, *more: Any, **options: Any) -> NotebookNode:
        cell = await super().async_execute_cell(cell, cell_index, *more, **options)
        if cell_index == len(self.nb.cells) - 1 and any(
            "_py2js_restyle" in each for each in self.widget_state.values()
        ):
            await super().async_execute_cell(new_code_cell(f"exec({_SEND_FIGURES!r}, {{}})"), cell_index)
            self.nb.cells[cell_index] = cell
        return cell

    execute_cell = run_sync(async_execute_cell)


class WidgetExecutePreprocessor(ExecutePreprocessor, _WidgetClient):
    """What ``jupyter nbconvert --to rnnprof --execute`` runs a notebook with."""


def execute(notebook: NotebookNode, path: Path) -> None:
    """Run every cell, in the notebook's folder. The file itself is left as it is."""
    # The notebook may name a kernel that exists only on its author's machine.
    named = notebook.metadata.get("kernelspec", {}).get("name")
    config = Config()
    # Recent kernels print a warning if they are started without encryption.
    if hasattr(KernelManager, "transport_encryption") and zmq.has("curve"):
        config.KernelManager.transport_encryption = "auto"
    client = _WidgetClient(
        notebook,
        config=config,
        kernel_name=named if named in find_kernel_specs() else "python3",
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
