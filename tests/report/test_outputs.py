"""Every output is shown, or gives a line and a warning."""

import base64
import json

import numpy as np
import plotly.graph_objects as go
import plotly.io
import pytest
from bs4 import BeautifulSoup

from jupyter_rnnprof.report import widgets
from jupyter_rnnprof.report.draft import Draft, warnings
from jupyter_rnnprof.report.outputs import PLOTLY, Outputs
from jupyter_rnnprof.views.document.html import Report
from jupyter_rnnprof.views.document.stored import MIME_TYPE, to_json
from tests.views.document import sample


def display(data):
    return {"output_type": "display_data", "data": data}


def view(name):
    return display({widgets.VIEW: {"model_id": name}, "text/plain": "as it began"})


def model(kind, module="@jupyter-widgets/controls", buffers=(), **state):
    return {"model_name": f"{kind}Model", "model_module": module, "state": state, "buffers": list(buffers)}


def box(*children, kind="HBox", **state):
    return model(kind, children=[f"IPY_MODEL_{each}" for each in children], **state)


class Shown:
    def __init__(self, *items, saved=None):
        self.draft = Draft(Report(""))
        notebook = {"metadata": {"widgets": {widgets.STATE: saved}}, "cells": [{"outputs": items}]}
        self.html = Outputs(notebook, self.draft).show(items)
        soup = BeautifulSoup(self.html, "html.parser")
        self.text = " ".join(soup.get_text(" ").split())
        self.figures = [json.loads(each.string) for each in soup.select("[data-rnnprof-figure] script")]
        self.warnings = warnings(self.draft.omissions, printed=False)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ({"application/x-anything": "?"}, "An output of type application/x-anything"),
        ({"application/pdf": "AAAA", "text/plain": "<Figure>"}, "A PDF image"),
        ({"application/javascript": "draw()"}, "What a script draws"),
        ({"application/vnd.vegalite.v5+json": {}}, "A Vega chart"),
        ({"application/vnd.bokehjs_exec.v0+json": "", "application/javascript": "draw()"}, "A Bokeh chart"),
        ({"text/html": "<div id='a'></div><script>vegaEmbed('#a')</script>"}, "A Vega chart"),
        ({"text/html": "<b>Attention</b><script>draw()</script>"}, "What a script draws"),
        ({"text/html": "<iframe srcdoc='a map'></iframe>"}, "An embedded page"),
        ({"text/html": "<audio><source src='https://far/a.wav'></audio>"}, "A sound on the web"),
        ({"text/markdown": "```mermaid\ngraph TD\n```"}, "A Mermaid diagram"),
        ({PLOTLY: {"data": [{"type": "choropleth"}]}}, "A map"),
        ({PLOTLY: {"data": 3}}, "A figure"),
        ({MIME_TYPE: {}}, "A profile"),
        (view("unsaved")["data"], "A widget"),
    ],
)
def test_what_cannot_be_shown_gives_a_line_and_the_same_warning(data, named):
    shown = Shown(display(data))
    [warning] = shown.warnings
    assert warning.startswith(f"{named} is not included: ")
    assert warning in shown.text
    assert "as it began" not in shown.text


@pytest.mark.parametrize(
    ("data", "part"),
    [
        ({"text/html": "<style>b {}</style><div></div><script>draw()</script>", "image/png": "AAAA\n"}, "base64,AAAA"),
        ({**view("unsaved")["data"], "image/png": "AAAA"}, "base64,AAAA"),
        ({"application/vnd.google.colaboratory.intrinsic+json": {}, "text/plain": "'words'"}, "words"),
        ({"text/html": "<table><tr><td>1</table><script>find('.colab-df-convert')</script>"}, "<td>1"),
        ({"text/html": "<svg viewBox='0 0 1 1'><clipPath id='c'></clipPath></svg>"}, 'viewBox="0 0 1 1"><clipPath'),
        ({"text/html": "<style>#T_a {color: red}</style><td id='T_a'>1"}, "@scope {#T_a {color: red}}"),
        ({"application/json": {"key": [1]}}, "key"),
        ({"text/latex": r"$\sqrt{2}$"}, r'rp-maths">\sqrt{2}<'),
    ],
)
def test_an_output_with_a_form_that_works_gives_no_warning(data, part):
    shown = Shown(display(data))
    assert part in shown.html
    assert shown.warnings == []


def test_an_embedded_sound_plays_in_the_page_and_is_a_warning_only_in_print():
    shown = Shown(display({"text/html": "<audio><source src='data:audio/wav;base64,AAAA'></audio>"}))
    assert '<audio controls=""><source src="data:audio/wav;base64,AAAA">' in shown.html
    assert (shown.warnings, len(warnings(shown.draft.omissions, printed=True))) == ([], 1)


@pytest.mark.parametrize(
    ("pieces", "left"),
    [
        (["10%\r", "100% <b>\r\ndone\n"], "100% &lt;b&gt;\ndone"),
        (["done\r\x1b[?25h"], "done"),
        (["1/2\b\b\b", "2/2"], "2/2"),
        (["\x1b[31mred\x1b[0m"], '<span class="ansi-red-fg">red</span>'),
    ],
)
def test_a_stream_is_escaped_and_shows_what_a_terminal_would(pieces, left):
    streams = [{"output_type": "stream", "name": "stdout", "text": each} for each in pieces]
    assert Shown(*streams).html == f'<pre class="output stdout">{left}</pre>'


def bars(title):
    return go.Figure(go.Bar(y=[1, 2]), {"title": title, "template": {}})


@pytest.mark.parametrize("renderer", ["notebook_connected", "colab"])
def test_a_figure_is_taken_from_the_script_of_plotlys_renderers(renderer):
    shown = Shown(display(plotly.io.renderers[renderer].to_mimebundle(bars("one").to_dict())))
    assert ([each["data"][0]["y"] for each in shown.figures], shown.warnings) == ([[1, 2]], [])


def test_several_figures_in_one_output_keep_their_places_in_its_text():
    first, second = (bars(title).to_html(include_plotlyjs="cdn", full_html=False) for title in ("first", "second"))
    shown = Shown(display({"text/html": f"{first}<p>between</p>{second}"}))
    assert shown.html.index('"first"') < shown.html.index("between") < shown.html.index('"second"')
    assert (len(shown.figures), shown.warnings) == (2, [])


@pytest.mark.parametrize("nest", [lambda models: {"state": models}, lambda models: models], ids=["Jupyter", "Colab"])
def test_widgets_show_their_last_values_in_words(nest):
    models = {
        "tabs": box("bar", "form", kind="Tab", _titles={"1": "Settings"}),
        "bar": box("left", "progress", "right"),
        "right": model("HTML", value="9/? [00:01]"),
        "left": model("HTML", value="<b>100%</b>"),
        "progress": model("FloatProgress", value=7.0, max=7.0),
        "form": box(
            "progress", "rate", "unmoved", "choice", "secret", "hidden", "theirs", "tabs", "captured", kind="VBox"
        ),
        "rate": model("FloatRangeSlider", description="Rate:", value=[0.1, 0.25]),
        "unmoved": model("IntSlider", description="Seed"),
        "choice": model("Dropdown", _options_labels=["GRU", "<LSTM>"], index=1),
        "secret": model("Password", value="hunter2"),
        "hidden": model("Label", value="unseen", layout="IPY_MODEL_none"),
        "none": model("Layout", display="none"),
        "theirs": model("Map", "jupyter-leaflet"),
        "captured": model("Output", outputs=[display({"text/plain": "inside"})]),
    }
    shown = Shown(view("tabs"), saved=nest(models))
    foreign, loop = shown.warnings
    assert "jupyter-leaflet" in foreign
    assert (
        shown.text
        == f"100% 9/? [00:01] Settings 7 of 7 Rate: 0.1 to 0.25 Seed: 0 <LSTM> (hidden) {foreign} {loop} inside"
    )


def test_a_figure_widgets_arrays_are_read_from_its_buffers():
    content = base64.b64encode(np.array([1, 2], "float32").tobytes()).decode()
    buffer = {"path": ["_data", 0, "y", "buffer"], "encoding": "base64", "data": content}
    figure = model("Figure", "jupyterlab-plotly", [buffer], _data=[{"y": {"dtype": "float32", "shape": [2]}}])
    [drawn] = Shown(view("figure"), saved={"figure": figure}).figures
    assert drawn["data"] == [{"y": {"dtype": "f4", "bdata": content}}]


def test_a_boxed_panel_that_was_also_displayed_is_drawn_from_that_output():
    saved = {"box": box("id"), "id": model("Any", "anywidget", _panel="id", _saved="")}
    shown = Shown(view("box"), display({MIME_TYPE: {**to_json(sample.document()), "panel": "id"}}), saved=saved)
    assert ([each.title for each in shown.draft.report.headings], shown.warnings) == (["model.rnn"] * 2, [])
