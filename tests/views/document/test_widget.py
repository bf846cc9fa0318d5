import json
from dataclasses import replace

import ipywidgets
import numpy as np
import pytest
from traitlets import TraitError

from jupyter_rnnprof.views.document import blocks as d
from jupyter_rnnprof.views.document.stored import MIME_TYPE
from jupyter_rnnprof.views.document.widget import Panel
from tests.views.document import sample


@pytest.fixture
def panel():
    panel = Panel(sample.document(), sample.Product(), "the text")
    panel.sent = []
    panel.send = panel.sent.append
    return panel


def receive(panel, **message):
    panel._handle_custom_msg(message, [])


def total(panel):
    return [message for message in panel.sent if message["kind"] == "view"][-1]["blocks"][0]["text"]


def test_it_displays_as_one_output_of_four_types(panel):
    data, _ = panel._repr_mimebundle_()
    assert set(data) == {"application/vnd.jupyter.widget-view+json", MIME_TYPE, "text/html", "text/plain"}
    assert data["text/plain"] == "the text"


def test_its_state_which_notebooks_save_holds_neither_the_viewer_nor_the_document(panel):
    assert len(json.dumps(panel.get_state())) < 8000


def test_a_linked_widget_moves_a_control_and_is_moved_by_it(panel):
    slider = ipywidgets.IntSlider(4, min=1, max=32)
    ipywidgets.link((slider, "value"), (panel, "rows"))
    slider.value = 9
    assert total(panel) == f"{9 * 20} steps"
    receive(panel, kind="move", ticket=1, changes={"rows": 16})
    assert slider.value == 16


@pytest.mark.parametrize(
    ("name", "value"),
    [("rows", 33), ("rows", 2.5), ("rows", True), ("rows", "4"), ("rows", None), ("length", 15), ("doubled", 1)],
)
def test_a_value_that_the_control_lacks_is_refused(panel, name, value):
    with pytest.raises(TraitError, match=name):
        setattr(panel, name, value)
    assert getattr(panel, name) == sample.START[name]


def test_a_numpy_number_is_taken_as_a_plain_one(panel):
    panel.rows = np.float64(6)
    assert repr(panel.rows) == "6"


def test_one_control_can_change_the_options_of_another(panel):
    seen = []
    panel.observe(lambda change: seen.append(change.new), "length")
    panel.corpus = "long"
    panel.length = 3000
    assert seen == [30, 3000]
    assert total(panel) == f"{4 * 3000} steps"


def test_a_move_of_several_controls_is_answered_once_even_if_one_needs_the_other(panel):
    receive(panel, kind="move", ticket="t", changes={"length": 300, "corpus": "long", "_summary": "x"})
    assert [message["ticket"] for message in panel.sent] == ["t"]
    assert total(panel) == f"{4 * 300} steps"
    assert panel._summary != "x"


def test_the_view_is_true_for_a_control_that_an_observer_moved(panel):
    panel.observe(lambda _: setattr(panel, "rows", 2), "length")
    panel.corpus = "long"
    assert total(panel) == f"{2 * 30} steps"


def test_a_refused_position_sends_its_reason_and_no_figures(panel):
    panel.seed = 13
    assert panel.sent[-1]["error"] == "Seed 13 is unlucky."
    assert "blocks" not in panel.sent[-1]


@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt(), "Interrupted."), (MemoryError("full"), "MemoryError: full")]
)
def test_a_button_that_fails_says_why_and_frees_the_panel(panel, error, message):
    def act(*_):
        raise error

    panel._explorer.act = act
    receive(panel, kind="act", name="measure")
    assert panel.sent[-1] == {"kind": "done", "name": "measure", "error": message}


def test_a_control_cannot_take_a_name_that_widgets_use():
    controls = d.Controls([d.Control("layout", "Layout", "toggle", False)])
    with pytest.raises(ValueError, match="'layout'"):
        Panel(replace(sample.document(), sections=[d.Section("", [controls])]))
