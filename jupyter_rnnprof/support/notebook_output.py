"""One output of a notebook's cell that is rewritten in place, and ends empty."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .patches import patched

_BLANK = {"text/plain": ""}


class NotebookOutput:
    """A widget would be saved with the notebook, and would read "model not found" once closed."""

    def __init__(self, publisher: Any) -> None:
        self._publisher, self._parent = publisher, publisher.parent_header
        self._id, self._process = uuid.uuid4().hex, os.getpid()
        self._made = self.has_content = False
        self._clear_waits = False  # The cell's next output will wipe the earlier ones.
        self._cleared = False  # Since the last offer.
        self._line_open = self._is_noting = False

    @classmethod
    def of_this_cell(cls) -> "NotebookOutput | None":
        """None outside a kernel, and where the cell's outputs are being captured."""
        publisher = getattr(_shell(), "display_pub", None)
        return cls(publisher) if getattr(publisher, "pub_socket", None) is not None else None

    def show(self, bundle: dict[str, str]) -> None:
        self.has_content = True
        self._send(bundle)

    def offer(self, bundle: dict[str, str]) -> None:
        """Show it while the user's code runs, unless a new output now would disturb the cell's own."""
        cleared, self._cleared = self._cleared, False
        if self._made or not (cleared or self._line_open or self._would_disturb()):
            self.show(bundle)

    def clear(self) -> None:
        if self._made and self.has_content:
            self._send(_BLANK)
            self.has_content = False

    @contextmanager
    def among_the_cells_own(self) -> Iterator[None]:
        """For while the user's code runs: it sees what that prints, displays and clears. It is empty afterwards."""
        streams = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "pub_thread")]  # The kernel's own.
        with ExitStack() as patches:
            patches.enter_context(patched(self._publisher, "clear_output", self._noting(self._note_clear)))
            patches.enter_context(patched(self._publisher, "publish", self._noting(self._note_display)))
            for stream in streams:
                patches.enter_context(patched(stream, "write", self._noting(self._note_text)))
            try:
                self._is_noting = True
                yield
            finally:
                self._is_noting = False  # The user's code may have kept a stand-in.
                self.clear()

    def _noting(self, note: Callable[..., None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def stand_in(*args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                answer = original(*args, **kwargs)
                if self._is_noting:
                    note(*args, **kwargs)
                return answer

            return stand_in

        return wrap

    def _note_clear(self, wait: bool = False) -> None:
        if not _widget_captures():
            self._clear_waits = True
            if not wait:
                self._note_output()

    def _note_display(self, *_: object, update: bool = False, **__: object) -> None:
        if not update:
            self._note_output()

    def _note_text(self, text: str = "", *_: object, **__: object) -> None:
        if text:
            self._note_output(line_open=not text.endswith("\n"))
        # A later output would cut a progress bar in two. The stream still holds the bar, so this one gets above it.
        if not self._made and "\r" in text and not self._cleared and not self._would_disturb():
            self._send(_BLANK)

    def _note_output(self, line_open: bool = False) -> None:
        if self._clear_waits and not _widget_captures():
            self._made, self._cleared, self._clear_waits = False, True, False
        self._line_open = line_open

    def _would_disturb(self) -> bool:
        return self._clear_waits or self._process != os.getpid() or _widget_captures()

    def _send(self, bundle: dict[str, str]) -> None:
        """``publish`` would first flush the user's streams, and wait for that."""
        kind, self._made = "update_display_data" if self._made else "display_data", True
        content, publisher = {"data": bundle, "metadata": {}, "transient": {"display_id": self._id}}, self._publisher
        publisher.session.send(publisher.pub_socket, kind, content, parent=self._parent, ident=publisher.topic)


def in_kernel() -> bool:
    return getattr(_shell(), "kernel", None) is not None


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _widget_captures() -> bool:
    """Whether the cell is inside ``with ipywidgets.Output()``, which takes new outputs and never updates them."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return False
    widgets = module._instances if hasattr(module, "_instances") else module.Widget.widgets  # The second is 7's.
    return any(getattr(widget, "msg_id", "") for widget in list(widgets.values()))
