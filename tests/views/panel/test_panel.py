import json
from dataclasses import replace

import pytest

from jupyter_rnnprof.results.batch import Batch, Evidence
from jupyter_rnnprof.results.notes import Note, NoteKind
from jupyter_rnnprof.results.timing import Timing
from jupyter_rnnprof.views.document.blocks import Chart, Text
from jupyter_rnnprof.views.document.stored import to_json
from jupyter_rnnprof.views.panel import comparison, findings, layer_chart, layer_tables, padding, timing
from jupyter_rnnprof.views.panel.sections import build
from tests.results.leaks import CLEAN
from tests.views.handmade import COMPARISON, EMPTY, blind, huge, layer, tagger


def headline(result):
    return {figure.label: (figure.value, figure.basis) for figure in findings.figures(result)}


def traces(chart):
    return {trace["name"]: trace["x"] for trace in chart.figure["data"]}


def column(table, label):
    at = [each.label for each in table.columns].index(label)
    return [row[at].text for row in [*table.rows, table.total] if row]


def test_each_headline_figure_says_how_it_was_obtained():
    assert headline(tagger()) == {
        "Forward": ("8.00 kFLOP", "counted"),
        "Backward": ("12.0 kFLOP", "counted"),
        "Padding waste": ("12%", "counted"),
        "Leaks": ("unknown", "unknown"),
        "Packing the RNN": ("4.0× slower", "measured"),
        "Time": ("10.0 s", "measured"),
    }


def test_unknown_lengths_are_never_shown_as_no_waste():
    result = blind()
    assert headline(result)["Padding waste"] == ("unknown", "unknown")
    assert column(layer_tables.costs(result), "Waste") == ["unknown", "unknown"]
    assert traces(layer_chart.chart(result)) == {"Lengths unknown": [2.0]}
    assert "--lengths" in padding.picture(result).blocks[-1].text


@pytest.mark.parametrize(("useful", "shown"), [(250, "25–92%"), (1000, "0–67%"), (1600, "0–47%")])
def test_waste_that_is_known_for_some_layers_is_a_range(useful, shown):
    result = tagger(layers=(layer("a", 1000, useful), layer("b", 2000, None)))
    assert headline(result)["Padding waste"] == (shown, "counted")
    assert "unknown for 1 of 2 layers" in findings.figures(result)[2].detail


def test_calls_without_evidence_are_named_beside_those_with_it():
    text = padding.evidence(tagger(evidence=(Evidence("encoder", "the mask", 3), Evidence("decoder", None, 2))))
    assert text.startswith("Lengths came from the mask. Nothing revealed them in 2 calls of decoder.")


def test_what_qualifies_the_figures_comes_before_them():
    result = tagger(
        uncounted={"aten.fft": 3},
        failure="KeyError: 7",
        stopped_by="OSError",
        leak_check=CLEAN,
        notes=(Note(NoteKind.TIMING, "Ran eagerly."),),
    )
    document, _ = build(result)
    first = document.sections[0].blocks[:4]
    assert [block.tone for block in first] == ["warning", "warning", "warning", "note"]
    for block, text in zip(first, ["KeyError: 7", "OSError", "aten.fft (3 calls)", "Ran eagerly."], strict=True):
        assert text in block.text
    assert headline(result)["Forward"] == ("≥ 8.00 kFLOP", "counted")


def test_work_that_was_all_uncounted_is_unknown():
    assert headline(blind(layers=(layer("fft", 0, 0),), uncounted={"aten.fft": 1}))["Forward"] == ("unknown", "unknown")


def test_no_model_is_claimed_only_when_nothing_went_wrong():
    document, explorer = build(EMPTY)
    assert (document.findings.verdict, explorer) == (findings.NO_MODEL, None)
    assert "No PyTorch model" not in build(replace(EMPTY, failure="KeyError"))[0].findings.verdict


def test_layers_are_split_into_useful_padding_and_saved():
    chart = layer_chart.chart(tagger())
    assert chart.figure["layout"]["xaxis"]["title"]["text"] == "kFLOP"
    assert chart.figure["layout"]["yaxis"]["ticktext"] == ["model.rnn", "model.head"]
    assert traces(chart) == {"Useful": [6, 1], "Padding": [0, 1], "Saved by packing": [6, 0]}


def test_the_table_adds_up_and_tells_not_applicable_from_zero():
    table = layer_tables.costs(tagger())
    assert column(table, "Forward") == ["0", "6.00 kFLOP", "2.00 kFLOP", "8.00 kFLOP"]
    assert column(table, "Waste") == ["–", "0%", "50%", "12%"]
    assert column(table, "Saved") == ["–", "6.00 kFLOP", "–", "6.00 kFLOP"]
    assert column(table, "Forward time") == ["100 ms", "1.50 s", "400 ms", "2.00 s"]
    assert "Recomputed" not in [each.label for each in table.columns]
    checkpointed = layer_tables.costs(blind(layers=(layer("a", 100, None, recomputed_macs=100),)))
    assert column(checkpointed, "Recomputed") == ["200 FLOP", "200 FLOP"]


def test_shapes_formulas_and_memory_have_their_own_tables():
    table = layer_tables.shapes(tagger())
    assert column(table, "MACs per batch") == ["0", "75*N", "unknown"]
    assert column(table, "In symbols")[2] == "(B, T, 5)"
    assert column(table, "With inner layers")[0] == "8.00 kFLOP"
    memory = layer_tables.memory(tagger())
    assert column(memory, "Kept for backward") == ["2.00 KiB", "2.00 KiB"]
    assert column(memory, "Holding padding") == ["unknown", "unknown"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_picture_puts_the_padding_where_it_was(side):
    drawn = traces(padding.picture(tagger(batches=(Batch((2, 4), 5, side=side),))))
    assert drawn == {"Real positions": [4, 2], "Padding": [1, 3]}
    assert (next(iter(drawn)) == "Padding") == (side == "left")


def test_the_picture_is_of_a_typical_batch():
    chart = padding.picture(tagger(batches=(Batch((9, 9), 9), Batch((9, 4), 9), Batch((9, 1), 9))))
    assert traces(chart)["Real positions"] == [9, 4]


def test_a_tall_batch_is_drawn_from_its_longest_row_to_its_shortest():
    chart = padding.picture(tagger(batches=(Batch(tuple(range(1, 1001)), 1000),)))
    rows = traces(chart)["Real positions"]
    assert (len(rows), rows[0], rows[-1]) == (64, 1000, 1)
    assert chart.caption.startswith("1,000 rows of width 1,000: 50% padding.")


def test_throughput_is_in_real_positions_with_its_spread():
    chart = comparison.chart(tagger())
    [bars] = chart.figure["data"]
    assert chart.figure["layout"]["yaxis"]["ticktext"] == ["dense", "packed (as written)"]
    assert (bars["x"], bars["error_x"]["array"], bars["error_x"]["arrayminus"]) == ([2000, 500], [500, 125], [400, 100])
    assert "25% in the outputs and 50% in the final states" in chart.caption
    assert "which does 2.0× the FLOPs" in comparison.headline(tagger()).detail


def test_a_scaled_up_time_is_called_predicted_and_a_tie_is_no_gain():
    scaled = tagger(comparison=replace(COMPARISON, extrapolated=("packed",)))
    assert headline(scaled)["Packing the RNN"] == ("4.0× slower", "predicted")
    assert column(comparison.table(scaled.comparison), "Time was") == ["measured", "predicted"]
    assert "×" not in headline(tagger(comparison=replace(COMPARISON, winner=None)))["Packing the RNN"][0]


def test_the_parts_of_the_time_add_up_to_the_whole():
    parts = timing.parts(tagger().timing)
    assert parts == {"forward": 2, "backward": 4, "loading data": 2.5, "optimiser": 1, "other code": 0.5}


def test_a_device_without_a_timer_shows_no_time_for_the_model():
    result = blind(timing=Timing("none", 1.0, None, None))
    assert not isinstance(timing.chart(result), Chart)
    assert findings.figures(result)[-1].value == "unknown"
    assert column(layer_tables.costs(result), "Forward time") == ["unknown", "unknown"]


def test_names_reach_plotly_escaped():
    figure = layer_chart.chart(blind(layers=(layer("<b>%{x}</b>", 5, 1),))).figure
    assert "<b>" not in json.dumps(figure)
    assert "%{" not in json.dumps(figure)
    assert figure["layout"]["yaxis"]["ticktext"] == ["&lt;b&gt;&#37;{x}&lt;/b&gt;"]


def test_layers_that_the_chart_leaves_out_are_accounted_for():
    chart = layer_chart.chart(tagger(layers=tuple(layer(f"part{at}", at, at) for at in range(1, 21))))
    assert chart.figure["layout"]["yaxis"]["ticktext"] == [f"part{at}" for at in range(12, 21)]
    assert f"not drawn do {sum(range(12)) / sum(range(21)):.0%}" in chart.caption


def test_a_huge_run_lists_every_layer_and_keeps_its_charts_small():
    document, _ = build(huge())
    chart = next(block for block in document.blocks() if isinstance(block, Chart))
    assert len(document.sections[0].blocks[-1].rows) == 500
    assert chart.figure["layout"]["yaxis"]["ticktext"] == ["model.blocks.1–500.linear ×500"]
    assert traces(chart) == {"Useful": [500 * 501 / 2000], "Padding": [500 * 501 / 2000]}
    assert sum(padding.spread(huge()).figure["data"][0]["y"]) == 10_000
    assert timing.steps(huge()).figure["data"][0]["y"] == [0.2] * 100
    assert len(json.dumps(to_json(document))) < 500_000


@pytest.mark.parametrize("result", [tagger(), blind(), tagger(comparison=None), EMPTY])
def test_every_chart_is_valid_plotly_and_says_its_basis(result):
    graph_objects = pytest.importorskip("plotly.graph_objects")
    document, _ = build(result)
    own = replace(document, sections=[each for each in document.sections if each.title in ("Overview", "Details")])
    for block in own.blocks():
        if isinstance(block, Chart):
            graph_objects.Figure(json.loads(json.dumps(block.figure)))
            assert block.basis
            assert block.caption
        assert not (isinstance(block, Text) and block.tone == "warning")
