"""The panel: an ipywidgets widget that shows a document, and answers its controls from the kernel.

It is one output with four MIME types: the widget view, the stored document, HTML and plain text. The labextension's
renderer outranks the widget's, and draws the stored document at once. The widget is then only a line to the kernel,
which the viewer finds by the output's ``panel`` id. Without the labextension, the widget loads the viewer, which the
kernel pushes once, as a message. Widget state can end up in the notebook, so it holds only a small loader, the static
summary and the controls' values.
"""

import json
import numbers
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import anywidget
import numpy as np
import traitlets
from IPython.core.getipython import get_ipython

from ...support.errors import InputError
from ...support.formatting import one_line
from ...support.guards import OwnCode
from . import html
from .assets import asset
from .blocks import Control, Document, Explorer, Value
from .stored import MIME_TYPE, plain, to_json

PROGRESS_SECONDS = 0.1


class Panel(anywidget.AnyWidget):
    """Shows a profile. Each control is a trait under its name, so ``observe`` and ``ipywidgets.link`` work.

    Displaying it gives one output with four MIME types: the widget, the stored document, a static summary, and
    ``text``. The document and the viewer travel as messages, since notebooks may save all of a widget's state.
    Only a panel that its cell leaves with no output of its own, as in a box, keeps the document there, for reports.
    """

    _panel = traitlets.Unicode().tag(sync=True)
    _summary = traitlets.Unicode().tag(sync=True)
    _saved = traitlets.Unicode().tag(sync=True)
    _viewer_sent: ClassVar[bool] = False
    # IPython would prefer ipywidgets 7's method of this name, which shows the widget alone, to the whole bundle.
    _ipython_display_ = None

    def __init__(self, document: Document, explorer: Explorer | None = None, text: str = "") -> None:
        self._document, self._explorer, self._text = document, explorer, text or document.findings.verdict
        self._controls = {name: each for name, each in document.controls().items() if each.kind != "button"}
        self._buttons = document.controls().keys() - self._controls.keys()
        # JupyterLab has the kernel handle widget messages on a thread of their own.
        self._lock = threading.RLock()
        self._settling, self._settled = False, {name: each.value for name, each in self._controls.items()}
        self._view: dict[str, Any] = {"blocks": [], "controls": []}
        self._esm = asset("loader.js")
        panel = uuid.uuid4().hex
        self._stored = {**to_json(document), "panel": panel}
        super().__init__(model_id=panel, _panel=panel, _summary=html.summary(document))
        if taken := [name for name in self._controls if hasattr(self, name)]:
            raise ValueError(f"A control cannot be named {taken[0]!r}: widgets already use that name.")
        self.add_traits(**{name: _ControlValue(each.value).tag(sync=True) for name, each in self._controls.items()})
        self.observe(self._changed, names=list(self._controls))
        self.on_msg(self._received)
        # Pushed, not left to be asked for, since a kernel that is running the next cell may not answer.
        self._send_document(viewer=not Panel._viewer_sent)
        Panel._viewer_sent = True
        self._has_output = False
        if shell := get_ipython():
            shell.events.register("post_execute", self._save_if_boxed)

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._has_output, self._saved = True, ""
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {**data, MIME_TYPE: self._stored, "text/html": self._summary, "text/plain": self._text}, metadata

    def __repr__(self) -> str:
        return self._text

    def _save_if_boxed(self) -> None:
        get_ipython().events.unregister("post_execute", self._save_if_boxed)  # type: ignore[union-attr]
        if not self._has_output:
            self._saved = json.dumps(self._stored, separators=(",", ":"))

    def _values(self) -> dict[str, Value]:
        return {name: getattr(self, name) for name in self._controls}

    def _send_document(self, *, viewer: bool) -> None:
        if viewer:
            self.send({"kind": "viewer"}, [asset("viewer.js").encode()])
        self.send({"kind": "document", "document": self._stored})

    def _send_view(self, ticket: Any = None) -> None:
        # Left unanswered, the viewer works the controls from saved data.
        if self._explorer is not None or not self._controls:
            self.send({"kind": "view", "ticket": ticket, "values": plain(self._values()), **self._view})

    def _received(self, _widget: object, message: Any, _buffers: object) -> None:
        match message:
            case {"kind": "fetch", "viewer": viewer}:
                self._send_document(viewer=bool(viewer))
            case {"kind": "hello"}:
                with self._lock:
                    self._send_view()
            case {"kind": "move", "ticket": ticket, "changes": dict(changes)}:
                self._move(changes, ticket)
            case {"kind": "act", "name": str(name)} if name in self._buttons:
                _between_cells(lambda: self._act(name))

    def _changed(self, _change: object) -> None:
        with self._lock:
            if not self._settling:
                self._move({name: value for name, value in self._values().items() if value != self._settled[name]})

    def _move(self, changes: Mapping[str, Any], ticket: Any = None) -> None:
        """Set several controls as one move, and send the view for where they settle."""
        with self._lock:
            self._settling = True
            try:
                moved = [name for name in self._controls if name in changes and changes[name] != self._settled[name]]
                implied = {key: to for name in moved for key, to in self._controls[name].sets(changes[name]).items()}
                refused = self._set({**implied, **changes})
                self._update()
                # One of the changes may have brought the options that another one needs.
                if refused and self._set(refused) != refused:
                    self._update()
            except Exception as error:
                self._view = {"error": plain(str(error) if isinstance(error, InputError) else one_line(error))}
                if not isinstance(error, InputError):
                    raise
            finally:
                self._settling, self._settled = False, self._values()
                self._send_view(ticket)

    def _set(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Set the controls that take their new value, and return the other changes."""
        refused = {}
        for name in changes.keys() & self._controls.keys():
            try:
                setattr(self, name, changes[name])
            except traitlets.TraitError:
                refused[name] = changes[name]
        return refused

    def _update(self) -> None:
        if self._explorer is None:
            return
        # An observer may move a control in its turn, so go on until the view is true for the values.
        for _ in range(len(self._controls) + 1):
            asked = self._values()
            update = self._explorer.update(asked)
            changed = {each.name: each for each in update.controls if each.name in self._controls}
            starting = self._document.controls()
            self._controls = {name: changed.get(name, starting[name]) for name in self._controls}
            settled = {name: each.value for name, each in changed.items()}
            self._set(settled)
            if self._values() == {**asked, **settled}:
                self._view = {"blocks": plain(update.blocks), "controls": plain(update.controls)}
                return
        raise InputError("The controls keep changing one another. Remove an observer or a link.")

    def _act(self, name: str) -> None:
        last = 0.0

        def progress(share: float, text: str) -> None:
            nonlocal last
            if time.monotonic() - last > PROGRESS_SECONDS:
                last = time.monotonic()
                self.send({"kind": "progress", "name": name, "share": plain(float(share)) or 0, "text": plain(text)})

        problems: list[str] = []
        with self._lock:
            self.send({"kind": "progress", "name": name, "share": 0, "text": "Starting…"})
            try:
                with OwnCode(problems.append):
                    if self._explorer is None:
                        raise InputError("This panel shows saved data only.")
                    self._explorer.act(name, self._values(), progress)
                    self._move({})
            except KeyboardInterrupt:
                problems.append("Interrupted.")
            finally:
                self.send({"kind": "done", "name": name, "error": plain("".join(problems))})


class _ControlValue(traitlets.Any):
    """A control's value: one of the options that it has now."""

    def _validate(self, obj: Any, value: Any) -> Value:
        control: Control = obj._controls[self.name]
        value = value.item() if isinstance(value, np.generic) else value
        for choice in [*control.choices(), control.value]:
            if isinstance(choice, bool) == isinstance(value, bool) and isinstance(value, Value) and choice == value:
                return choice
        limits = [each for each in control.choices() if isinstance(each, int | float)] if control.between else []
        if not limits:
            raise traitlets.TraitError(f"{self.name} must be one of {control.choices()}, not {value!r}.")
        whole = all(isinstance(each, int) for each in limits)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = float(value)
            if min(limits) <= number <= max(limits) and (number.is_integer() or not whole):
                return int(number) if whole else number
        kind = "a whole number" if whole else "a number"
        raise traitlets.TraitError(f"{self.name} must be {kind} from {min(limits)} to {max(limits)}, not {value!r}.")


def _between_cells(work: Callable[[], None]) -> None:
    """Run ``work`` on the kernel's main thread, so that it never runs the model while a cell is using it."""
    if threading.current_thread() is not threading.main_thread():
        with suppress(AttributeError):
            get_ipython().kernel.io_loop.add_callback(work)  # type: ignore[union-attr]
            return
    work()
