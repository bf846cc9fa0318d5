import base64
import json
import zlib

import numpy as np
import plotly.graph_objects as go
import pytest

from jupyter_rnnprof.views.document import blocks as d
from jupyter_rnnprof.views.document import html
from jupyter_rnnprof.views.document.grid import store
from jupyter_rnnprof.views.document.stored import plain, read_heading, to_json
from tests.views.document import sample


def unpack(packed):
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def positions(document):
    """Each stored position's values and blocks, read as ``grid`` describes them."""
    grid = unpack(document.grid)

    def fill(shape, leaves):
        if isinstance(shape, dict):
            return {key: fill(each, leaves) for key, each in shape.items()}
        return [fill(each, leaves) for each in shape] if isinstance(shape, list) else grid["leaves"][next(leaves)]

    for values, blocks, _ in grid["positions"]:
        parts = [grid["parts"][index] for index in blocks]
        yield (
            {name: grid["leaves"][index] for name, index in zip(grid["names"], values, strict=True)},
            [fill(grid["shapes"][part[0]], iter(part[1:])) for part in parts],
        )


def test_every_stored_position_shows_what_its_values_give():
    for values, blocks in positions(sample.document()):
        total = values["rows"] * values["length"] * (1 + values["doubled"]) + values["extra"]
        assert blocks[0]["text"] == f"{total} steps"
        assert blocks[1]["figure"]["data"][0]["y"] == [total]


def test_the_grid_holds_lone_moves_what_they_reveal_and_the_sweeps():
    stored = [values for values, _ in positions(sample.document())]
    assert len(stored) == 6 * 3 + 1 + 3  # Rows by length; doubled; the long corpus with each extra.
    assert {**sample.START, "corpus": "long", "length": 30, "extra": 2} in stored
    assert {values["seed"] for values in stored} == {0}


def test_out_of_time_the_grid_still_holds_every_lone_move():
    document = store(sample.document(), sample.Product(), [("rows", "length")], max_seconds=-1)
    assert len(list(positions(document))) == 1 + 2 + 5 + 1 + 3


def test_the_grid_stops_near_its_size_limit():
    class Noise:
        def update(self, values):
            noise = np.random.default_rng([values["a"], values["b"]]).random(50)
            return d.Update([d.Chart("", {"data": [{"y": noise}]}, id="chart")])

    controls = [d.Control(name, name, "slider", 0, sample.options(range(30))) for name in "ab"]
    document = d.Document("", d.Findings(""), [d.Section("", [d.Controls(controls)])])
    assert 36_000 < len(store(document, Noise(), ["ab"], max_bytes=40_000, max_seconds=60).grid) < 42_000


def test_figures_keep_whole_numbers_round_fractions_and_leave_gaps():
    chart = d.Chart("", {"data": [{"y": np.array([123456789012.0, 1 / 3, np.nan]), "x": [np.int64(2**40 + 1)]}]})
    assert plain(chart)["figure"]["data"] == [{"y": [123456789012, 0.33333, None], "x": [2**40 + 1]}]


def test_a_plotly_figure_takes_colour_roles_and_loses_its_template():
    figure = plain(d.Chart("", go.Figure(go.Bar(y=[1], marker_color=d.Color.REAL.faint))))["figure"]
    assert figure == {
        "data": [{"type": "bar", "y": [1], "marker": {"color": "var(--rnnprof-real-faint)"}}],
        "layout": {},
    }


def test_a_sort_key_of_zero_is_kept_and_an_unknown_one_is_not():
    assert plain([d.Field("0", 0), d.Field("?", None)]) == [{"text": "0", "key": 0}, {"text": "?"}]


def test_the_heading_reads_back():
    document = sample.document()
    heading = read_heading(json.loads(json.dumps(to_json(document))))
    assert (heading.title, heading.findings, dict(heading.environment)) == (
        document.title,
        document.findings,
        document.environment,
    )


@pytest.mark.parametrize("change", [{"version": "1"}, {"title": 3}, {"findings": {"figures": [1]}}, {"environment": 0}])
def test_a_damaged_heading_says_so(change):
    assert "damaged" in read_heading({**to_json(sample.document()), **change}).findings.verdict


def test_the_summary_escapes_names_and_cuts_long_tables():
    summary = html.summary(sample.document(sample.HOSTILE, layers=500))
    assert "<img" not in summary
    assert "$x$" not in summary
    assert f"and {501 - html.SUMMARY_ROWS} more" in summary


def test_a_name_that_is_not_unicode_still_gives_a_page():
    assert b"bad?name" in html.page(sample.document("bad\udcffname")).encode()


def test_profiles_from_different_machines_each_state_their_own():
    report = html.Report("Three profiles")
    page = report.render("".join(report.panel(to_json(sample.document(name))) for name in ("one", "two", "one")))
    assert "<dt>Profiles</dt><dd>1, 3</dd>" in page
    assert "<dt>Profile</dt><dd>2</dd>" in page
