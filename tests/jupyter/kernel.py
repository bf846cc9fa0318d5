"""A real kernel, and what a notebook would keep of each cell that it runs."""

import os
import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from jupyter_rnnprof.views.document.stored import MIME_TYPE

TIMEOUT = 180
BLANK = {"text/plain": ""}
# After these the live figures are due at every layer, or never.
OFTEN = "from jupyter_rnnprof.capture.ledger import alarm\nalarm._INTERVAL, alarm._MOST_SHARE = 0, 1e9"
SELDOM = "from jupyter_rnnprof.capture.ledger import alarm\nalarm._INTERVAL = 1e9"


@dataclass
class Reply:
    status: str = ""
    stdout: str = ""
    stderr: str = ""
    results: list = field(default_factory=list)
    result_data: dict = field(default_factory=dict)  # The last result, in all its types.
    displays: list = field(default_factory=list)  # As they stand after any updates.
    blanks: int = 0  # Displays that ended empty, as a progress bar does. They are not among the others.
    updates: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    traceback: str = ""
    order: list = field(default_factory=list)  # The kinds of the messages that add or clear outputs, and their text.

    @property
    def panels(self):
        return [data for data in self.displays if MIME_TYPE in data]

    @property
    def live(self):
        """The text of each showing of the live figures that was later replaced."""
        return [data["text/plain"] for data in self.updates if "rnnprof-live" in data.get("text/html", "")]


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code, interrupt_on=None):
        """Run a cell. ``interrupt_on`` is text whose appearance in an output makes us press the stop button."""
        reply, places = Reply(), {}

        def keep(message):
            nonlocal interrupt_on
            kind, content = message["msg_type"], message["content"]
            if kind in ("stream", "display_data", "clear_output"):
                reply.order.append((kind, content.get("text", content.get("data", {}).get("text/plain"))))
            if kind == "stream":
                setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
            elif kind == "execute_result":
                reply.results.append(content["data"]["text/plain"])
                reply.result_data = content["data"]
            elif kind == "display_data":
                places[content.get("transient", {}).get("display_id")] = len(reply.displays)
                reply.displays.append(content["data"])
            elif kind == "update_display_data":
                reply.updates.append(reply.displays[places[content["transient"]["display_id"]]])
                reply.displays[places[content["transient"]["display_id"]]] = content["data"]
            elif kind == "error":
                reply.errors.append(content["ename"])
                reply.traceback += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            if (
                interrupt_on
                and kind in ("stream", "display_data", "update_display_data")
                and interrupt_on in str(content)
            ):
                interrupt_on = None
                self._manager.interrupt_kernel()

        done = self._client.execute_interactive(code, output_hook=keep, timeout=TIMEOUT, stop_on_error=False)
        reply.blanks = reply.displays.count(BLANK)
        reply.displays = [data for data in reply.displays if data != BLANK]
        reply.status = done["content"]["status"]
        return reply

    def value(self, expression):
        """The ``repr`` of an expression, which leaves ``_`` and ``Out`` as they were."""
        done = self._client.execute_interactive("", silent=True, user_expressions={"it": expression}, timeout=TIMEOUT)
        answer = done["content"]["user_expressions"]["it"]
        assert answer["status"] == "ok", answer
        return answer["data"]["text/plain"]

    def tell(self, panel, last, **content):
        """Send a message as a panel's viewer does. Gives the answers, up to the first whose kind is ``last``."""
        data = {"comm_id": panel[MIME_TYPE]["panel"], "data": {"method": "custom", "content": content}}
        self._client.shell_channel.send(self._client.session.msg("comm_msg", data))
        answers = []
        while not answers or answers[-1]["kind"] != last:
            message = self._client.get_iopub_msg(timeout=TIMEOUT)
            if message["msg_type"] == "comm_msg" and message["content"]["data"]["method"] == "custom":
                answers.append(message["content"]["data"]["content"] | {"buffers": message["buffers"]})
        return answers


@contextmanager
def started(home, **environment):
    """A kernel of this interpreter, with its files under ``home``."""
    manager = KernelManager(connection_file=str(home / "connection.json"))
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    environment = os.environ | {"IPYTHONDIR": str(home), "OMP_NUM_THREADS": "1"} | environment
    manager.start_kernel(env=environment, cwd=str(home))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
