"""A leak comes first wherever a profile is shown, and a run that was not checked never reads as clean."""

import json
import math
from dataclasses import replace

import pytest

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.leak import RowChange
from jupyter_rnnprof.views.document import html, stored
from jupyter_rnnprof.views.document.blocks import Chart, Code, Text
from jupyter_rnnprof.views.panel import comparison, findings, leaks
from jupyter_rnnprof.views.panel.sections import build
from jupyter_rnnprof.views.text import summary
from tests.results.leaks import CLEAN, LOSS, POOLED, REVERSE, UNCHECKED, leaking, with_effect
from tests.views.handmade import COMPARISON, tagger


def flowing(text):
    return " ".join(text.split())


def test_a_leak_stands_above_the_verdict_with_its_picture_and_its_fix():
    result = tagger(leak_check=leaking(REVERSE, LOSS))
    document = build(result)[0]
    first = [block for block in document.blocks() if isinstance(block, Text | Chart | Code)][:3]
    assert (first[0].text, first[2].code) == (f"Leak: {REVERSE.sentence}", REVERSE.code)
    assert isinstance(first[1], Chart)
    report = html.Report("")
    page = report.render(report.panel(stored.to_json(document)))
    for shown in (flowing(summary(result)), html.summary(document), page):
        assert (
            shown.index(REVERSE.sentence)
            < shown.index("terms are padding")
            < shown.index(document.findings.verdict[:15])
        )
    assert "    out, _ = rnn(packed)\n" in summary(result)


@pytest.mark.parametrize(
    ("side", "real", "padded", "strip"),
    [("right", [0, 1, 2, 3], (3.5, 9.5), " _▂▄█······ "), ("left", [6, 7, 8, 9], (-0.5, 5.5), " ······_▂▄█ ")],
)
def test_the_picture_has_each_real_position_and_the_padding_on_its_side(side, real, padded, strip):
    leak = replace(REVERSE, row=replace(REVERSE.row, side=side))
    figure = leaks.picture(leak).figure
    (bars,), (band,) = figure["data"], figure["layout"]["shapes"]
    assert (bars["x"], bars["y"], (band["x0"], band["x1"])) == (real, [0, 10, 20, 40], padded)
    assert strip in summary(tagger(leak_check=leaking(leak)))


def test_a_short_row_in_a_wide_batch_is_still_drawn_large():
    chart = leaks.picture(replace(REVERSE, row=replace(REVERSE.row, width=512, side="left")))
    low, high = chart.figure["layout"]["xaxis"]["range"]
    assert (chart.figure["data"][0]["x"], high) == ([508, 509, 510, 511], 511.5)
    assert high - low < 40
    assert "Not all the padding" in chart.caption


def test_fewer_changes_than_positions_are_spread_along_the_row():
    (bars,) = leaks.picture(replace(REVERSE, row=replace(REVERSE.row, length=400, width=500))).figure["data"]
    assert bars["x"] == [49.5, 149.5, 249.5, 349.5]


def test_a_pooled_result_has_one_change_and_a_loss_has_shares():
    (bar,) = leaks.picture(POOLED).figure["data"]
    assert (bar["x"], bar["width"], bar["y"]) == ([7.5], [4], [25])
    assert [trace["x"] for trace in leaks.picture(replace(LOSS, share=0.25)).figure["data"]] == [[75], [25]]


def test_a_long_row_keeps_its_one_changed_position_and_nan_is_not_drawn_as_no_change():
    changes = (0.0,) * 5000 + (0.3,) + (0.0,) * 4998 + (math.nan,)
    leak = replace(REVERSE, row=RowChange(10_000, 20_000, "right", changes))
    (bars,) = leaks.picture(leak).figure["data"]
    assert len(bars["y"]) <= 200
    assert [text for text in bars["hovertext"] if text != "0%"] == ["30%", "not finite"]
    assert bars["y"][-1] == 30
    assert max(map(len, summary(tagger(leak_check=leaking(leak))).splitlines())) <= 100


@pytest.mark.parametrize(
    ("check", "value", "said"),
    [
        (CLEAN, "none", "in model or the loss, to 0.01%"),
        (replace(CLEAN, loss_checked=False), "none", "in the outputs of"),
        (None, "unknown", "Not checked for leaks"),
        (UNCHECKED, "unknown", "Not checked for leaks: model, because re-runs are off."),
        (
            replace(CLEAN, unchecked={"head": "it raised"}),
            "unknown",
            "head, because it raised. Checked for leaks: model",
        ),
        (replace(CLEAN, unchecked={"model": "it raised"}), "unknown", "Only partly checked for leaks: model"),
    ],
)
def test_clean_differs_from_not_checked(check, value, said):
    result = tagger(leak_check=check)
    assert (leaks.headline(result).value, leaks.opening(result)) == (value, [])
    assert said in flowing(summary(result))
    assert bool(findings.alerts(result)) == (value == "unknown")


def test_a_run_without_padding_says_nothing_of_leaks():
    assert "leak" not in summary(tagger(batches=(Batch((5, 5), 5),), leak_check=UNCHECKED)).lower()


def test_the_comparison_speaks_of_the_whole_model_where_that_is_known():
    def said(check):
        return " ".join(comparison.qualifications(tagger(leak_check=check), COMPARISON))

    assert said(with_effect(CLEAN, "dense", 0.0)) == "The whole model's results are the same, packed or dense."
    assert (
        said(with_effect(CLEAN, "dense", 2.85)) == "Running dense would change the whole model's results by up to 285%."
    )
    assert "whole model was not compared" in said(CLEAN)


def test_a_users_text_in_a_leak_stays_text(tmp_path, capsys):
    name = "</script><img src=x>\x1b[2J\u202e"
    leak = replace(REVERSE, layer=name, sentence=name, code=name, row=replace(REVERSE.row, at_layer=True))
    result = tagger(leak_check=replace(leaking(leak), checked=(name,), unchecked={name: name}))
    storage.save(result, tmp_path / "run.json")
    assert main(["report", str(tmp_path / "run.json")]) == 0
    printed, document = capsys.readouterr().out, build(result)[0]
    assert printed.splitlines()[1].startswith("  Warning: Leak: </script>")
    assert all(line.isprintable() for line in (printed + summary(result)).split("\n"))
    assert "<img src=x" not in (tmp_path / "run.html").read_text("utf-8") + html.summary(document)
    assert "img" not in json.dumps(leaks.picture(leak).figure)
