"""ipywidgets, from the state that a notebook saved: what each one showed last, with its controls in words.

Colab and ``--execute`` save that state. JupyterLab does so only under Settings > Save Widget State Automatically, and
then leaves out each value that is its default. A widget's ``text/plain`` is how it began, so that is never shown.
"""

import base64
import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

from markupsafe import Markup

from ..views.document.stored import MIME_TYPE
from . import figures, markup, tex
from .draft import CannotShow, Draft

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"
# What ``execution.py`` adds to a widget's state, since it has no browser to keep that true.
FINAL_FIGURE, CLOSED = "_rnnprof_figure", "_rnnprof_closed"
_TQDM = ["HTMLModel", "FloatProgressModel", "HTMLModel"]
UNSAVED = "the notebook was saved without its state. Export with --execute, or turn on Save Widget State Automatically"
GONE = "it was closed, as a passing progress bar is, or is from an earlier kernel. Export with --execute"


class Widgets:
    """A notebook's saved widgets. ``show_outputs`` gives the markup of what an ``Output`` captured."""

    def __init__(self, notebook: Mapping[str, Any], draft: Draft, show_outputs: Callable[[Any], Markup]) -> None:
        saved = _mapping(_mapping(notebook["metadata"].get("widgets")).get(STATE))
        self._models = _mapping(saved.get("state", saved))  # Colab leaves out this level.
        self._draft, self._show_outputs = draft, show_outputs
        self._open: list[str] = []
        # A panel that is also an output of its own keeps its document there, and not in its state.
        outputs = [each for cell in notebook["cells"] for each in cell.get("outputs", [])]
        for model in self._models.values():
            captured = _mapping(_mapping(model).get("state")).get("outputs")
            outputs += captured if isinstance(captured, list) else []
        documents = [_mapping(_mapping(_mapping(each).get("data")).get(MIME_TYPE)) for each in outputs]
        self._documents = {str(each["panel"]): each for each in documents if "panel" in each}
        self.any_unsaved = False

    def show(self, model_id: str) -> Markup:
        """The markup of a widget and all that is inside it."""
        if model_id not in self._models:
            self.any_unsaved = True
            raise CannotShow("A widget", GONE if self._models else UNSAVED)
        if model_id in self._open:
            raise CannotShow("A widget", "it holds itself")
        self._open.append(model_id)
        try:
            return self._model(self._models[model_id])
        finally:
            self._open.pop()

    def _model(self, model: Mapping[str, Any]) -> Markup:
        kind, state = model["model_name"].removesuffix("Model"), _with_buffers(model)
        layout = self._models.get(_id(state.get("layout", "")), {}).get("state", {})
        if state.get(CLOSED) or layout.get("display") == "none" or layout.get("visibility") == "hidden":
            return Markup()
        if "_panel" in state:
            return self._panel(state)
        if FINAL_FIGURE in state:
            return figures.figure(json.loads(state[FINAL_FIGURE]), self._draft)
        if (kind == "Figure" and "plotly" in model["model_module"]) or "_widget_layout" in state:
            parts = {part: state.get(f"_widget_{part}", state.get(f"_{part}")) for part in ("data", "layout")}
            if not parts["data"]:
                raise CannotShow("A FigureWidget", "its traces were not saved. Export with --execute")
            return figures.figure(_with_typed_arrays(parts), self._draft)
        if kind == "Output":
            return self._show_outputs(state.get("outputs", []))
        if not model["model_module"].startswith("@jupyter-widgets/"):
            name = state.get("_anywidget_id") or model["model_module"]
            raise CannotShow(f"A widget of {name}", "a report runs no script of a notebook's")
        if "children" in state or kind.endswith(("Box", "Tab", "Accordion", "Stack")):
            return self._box(kind, state)
        return self._control(kind, state)

    def _panel(self, state: Mapping[str, Any]) -> Markup:
        document = json.loads(state["_saved"]) if state.get("_saved") else self._documents.get(state["_panel"])
        if document is not None:
            return panel(document, self._draft)
        self.any_unsaved = True
        line = self._draft.omit("A profile's panel", "only its summary was saved. Export with --execute")
        return markup.from_html(state["_summary"], self._draft) + line

    def _box(self, kind: str, state: Mapping[str, Any]) -> Markup:
        """Every child in turn, also those on other tabs. Only small controls stay side by side."""
        titles = state.get("_titles") or {str(index): title for index, title in enumerate(state.get("titles", []))}
        children = list(map(_id, state.get("children", [])))
        kinds = [self._models.get(each, {}).get("model_name") for each in children]
        if kinds == _TQDM:
            del children[1]  # The text on its sides has the count. With no total, the bar itself stands at 1 of 1.
        parts = []
        for index, child in enumerate(children):
            if title := titles.get(str(index)):
                parts.append(Markup('<div class="widget-title">{}</div>').format(title))
            parts.append(self._draft.or_line("A widget", self.show, child))
        inside = Markup().join(parts)
        return inside and Markup('<div class="widget-{}">{}</div>').format(
            "row" if kind == "HBox" else "column", inside
        )

    def _control(self, kind: str, state: Mapping[str, Any]) -> Markup:
        label, value = state.get("description", ""), state.get("value")
        shown: str
        if kind in ("HTML", "HTMLMath"):
            shown = markup.from_html(value or "", self._draft)
        elif kind in ("Image", "Audio", "Video"):
            shown = markup.from_html(_media(kind, state), self._draft)
        elif kind == "Button":
            label, shown = "", f"[{label or state.get('tooltip') or state.get('icon') or 'Button'}]"
        else:
            words = _in_words(kind, state)
            shown = (kind == "Label" and tex.in_prose(words)) or words
        if not (label or shown):
            return Markup()
        name = f"{label.rstrip(': ')}:" if label else ""
        return Markup('<div class="widget prose">{} {}</div>').format(tex.in_prose(name) or name, shown)


def panel(document: Any, draft: Draft) -> Markup:
    """The markup of a stored profile, whose findings also open the report."""
    shown = draft.report.panel(document)
    if not draft.report.headings[-1].readable:
        return draft.omit("A profile", "its saved data is damaged, or from a newer jupyter_rnnprof") + shown
    return shown


def _in_words(kind: str, state: Mapping[str, Any]) -> str:
    value = state.get("value")
    if kind == "Password":
        return "(hidden)"  # The notebook shows only dots.
    if "_options_labels" in state:
        index = state.get("index")
        chosen = [state["_options_labels"][each] for each in ([index] if isinstance(index, int) else index or [])]
        return (" to " if "Range" in kind else ", ").join(chosen) or "nothing chosen"
    if kind in ("Checkbox", "ToggleButton", "Valid"):
        return "yes" if value else "no"
    if kind.endswith("Progress"):
        return f"{_number(value or 0)} of {_number(state.get('max', 100))}"
    if kind.startswith(("Int", "Float", "Bounded", "Play")) and not kind.endswith("sInput"):
        default = 1 if "Log" in kind else 0
        return " to ".join(map(_number, value)) if isinstance(value, list) else _number(state.get("value", default))
    if kind == "DatePicker" and value:  # Its months count from 0.
        return f"{value['year']}-{value['month'] + 1:02}-{value['date']:02}"
    if kind.endswith("sInput"):
        return ", ".join(map(str, value or []))
    if kind in ("Label", "Text", "Textarea", "Combobox", "DatePicker", "ColorPicker"):
        return str(value or ("black" if kind == "ColorPicker" else ""))
    raise CannotShow(f"A {kind} widget", "it has no form in words")


def _number(value: float) -> str:
    return f"{value:.12g}"


def _media(kind: str, state: Mapping[str, Any]) -> Markup:
    content = state.get("value")
    if not isinstance(content, bytes):
        raise CannotShow(f"The content of a widget ({kind})", "it was not saved. Export with --execute")
    form = state.get("format", {"Image": "png", "Audio": "mp3", "Video": "mp4"}[kind])
    embedded = f"data:{kind.lower()}/{form};base64,{base64.b64encode(content).decode()}"
    address = content.decode(errors="replace") if form == "url" else embedded
    tag = "img" if kind == "Image" else kind.lower()
    return Markup('<{0} src="{1}" width="{2}"></{0}>').format(tag, address, state.get("width", ""))


def _with_buffers(model: Mapping[str, Any]) -> dict[str, Any]:
    """A model's state, with its binary values back in their places."""
    state: dict[str, Any] = copy.deepcopy(model["state"]) if model.get("buffers") else model["state"]
    for buffer in model.get("buffers", []):
        *parents, last = buffer["path"]
        holder: Any = state
        try:
            for key in parents:
                holder = holder[key]
            holder[last] = (bytes.fromhex if buffer["encoding"] == "hex" else base64.b64decode)(buffer["data"])
        except (LookupError, TypeError):
            continue  # nbclient keeps the buffers of values that have since been replaced.
    return state


def _with_typed_arrays(item: Any) -> Any:
    """A FigureWidget's arrays as plotly.js reads them. Python saves them as ``buffer``, a browser as ``value``."""
    if isinstance(item, list):
        return list(map(_with_typed_arrays, item))
    if isinstance(item, bytes):
        raise CannotShow("A FigureWidget", "its arrays were saved without their type. Export with --execute")
    if not isinstance(item, dict):
        return item
    if "dtype" in item and "bdata" not in item:
        content = item.get("buffer", item.get("value"))
        if isinstance(content, list):
            return content
        if not isinstance(content, bytes):
            raise CannotShow("A FigureWidget", "its arrays were not saved. Export with --execute")
        size = int("".join(filter(str.isdigit, item["dtype"]))) // 8
        return {"dtype": f"{item['dtype'][0]}{size}", "bdata": base64.b64encode(content).decode()}
    return {key: _with_typed_arrays(each) for key, each in item.items()}


def _id(reference: Any) -> str:
    return str(reference).removeprefix("IPY_MODEL_")


def _mapping(item: Any) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else {}
