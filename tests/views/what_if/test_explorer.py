"""The what-if tab, on a made-up tagger whose figures are plain arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.lengths.batching import POLICIES
from jupyter_rnnprof.results.calibration import Prediction
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.layer import Layer, Scaling
from jupyter_rnnprof.results.loop import SeenTrainer, UserLoop
from jupyter_rnnprof.support.errors import InputError
from jupyter_rnnprof.views import option_table as verdict_view
from jupyter_rnnprof.views.document.blocks import Code, Document, Findings, Section, Table
from jupyter_rnnprof.views.document.grid import store
from jupyter_rnnprof.views.document.stored import plain, to_json
from jupyter_rnnprof.views.document.widget import Panel
from jupyter_rnnprof.views.panel.sections import build_what_if
from jupyter_rnnprof.views.what_if.explorer import explore
from tests.predict.made_up import BYTES, HEAD, RNN, Clock, formula, shuffled, tagger

FOUR = [[10, 90], [20, 100]]


class Tab:
    def __init__(self, result, measure=None, lengths=None):
        self.found = explore(result, measure, lengths)
        self.document = Document("", Findings(""), [self.found.section])
        self.controls = self.document.controls()
        self.values = {name: control.value for name, control in self.controls.items() if control.kind != "button"}

    def at(self, **values):
        update = self.found.explorer.update(self.values | values)
        plain(update.blocks)
        return {block.id.removeprefix("whatif-"): block for block in update.blocks}


def traces(chart):
    return {trace.get("name"): trace for trace in chart.figure["data"]}


def test_the_copies_of_a_block_share_a_bar_as_in_the_overview():
    blocks = [(f"net.h.{at}.{part}", macs) for at in range(12) for part, macs in (("up", 10**6), ("down", 2 * 10**6))]
    layers = tuple(Layer(name, "Linear", 1, macs, Cost(macs, macs), Cost(0, 0)) for name, macs in blocks)
    scaling = tuple(Scaling(name, formula(macs, "T"), formula(macs, "T")) for name, macs in blocks)
    chart = Tab(replace(tagger(FOUR), layers=layers, scaling=scaling)).at()["layers"]
    assert chart.figure["layout"]["yaxis"]["ticktext"] == ["net.h.0–11.up ×12", "net.h.0–11.down ×12"]
    assert traces(chart)["Useful"]["x"] == pytest.approx([2 * 12 * 220 / 1000, 4 * 12 * 220 / 1000])


def test_the_controls_start_from_the_cell():
    values = Tab(tagger(shuffled(9, 12), packed=True, width=170)).values
    wanted = {"distribution": "seen", "batching": "fixed", "batch_size": 12, "max_length": 170, "way": "packed"}
    assert wanted.items() <= values.items()
    assert values["mean"] == round(np.mean(shuffled(9, 12)))


def test_the_users_own_lengths_come_first_and_are_not_cut():
    tab = Tab(tagger(FOUR, width=120), lengths=[5, 300])
    assert (tab.values["distribution"], tab.values["max_length"], tab.values["high"]) == ("given", 300, 300)
    assert tab.at()["figures"].figures[0].value == "49%"


def test_the_tab_alone_leads_with_the_verdict_on_the_lengths_given():
    result = tagger([[3, 5]], calibration=Clock())
    alone, _ = build_what_if(result, lengths="ud-ewt")
    assert alone.findings.verdict == verdict(result, "ud-ewt").sentence != verdict(result).sentence
    assert alone.controls()["distribution"].value == "given"
    assert alone.grid


def test_every_chart_shows_the_setting():
    shown = Tab(tagger(FOUR, calibration=Clock(), unit="frames")).at(batching="sorted", max_length=95)
    run, real = 2 * 20 + 2 * 95, 10 + 20 + 90 + 95
    assert [figure.value for figure in shown["figures"].figures] == [
        "6.5%",
        "94.3 MFLOP",
        "2.30 ms",
        "93.5k frames/s",
        "2.3%",
    ]
    assert {name: sum(bars["y"]) for name, bars in traces(shown["lengths"]).items()} == {"Kept whole": 3, "Cut": 1}
    layers, memory = traces(shown["layers"]), traces(shown["memory"])
    assert list(layers["Useful"]["x"]) == pytest.approx([2e-6 * RNN * real, 2e-6 * HEAD * real])
    assert list(layers["Padding"]["x"]) == pytest.approx([2e-6 * RNN * (run - real), 2e-6 * HEAD * (run - real)])
    assert memory["Largest batch"]["x"][2] * 1024 == 2 * 95 * BYTES
    assert (memory["Useful"]["x"][2] + memory["Padding"]["x"][2]) * 1024 == run / 2 * BYTES
    padding = traces(shown["padding"])
    assert dict(zip(padding["Sorted"]["x"], padding["Sorted"]["y"], strict=True)) == {2: 6.52, 4: 43.42}
    lost = traces(shown["truncation"])["Frames lost"]
    assert list(lost["y"]) == pytest.approx(
        [sum(max(0, n - cut) for n in (10, 20, 90, 100)) / 2.2 for cut in lost["x"]], abs=0.01
    )
    assert "5 frames (2.3%) from 1 row (25%)" in shown["truncation"].caption


def test_useful_memory_is_the_same_under_every_policy_with_the_same_batch_size():
    kept = formula(BYTES, "T") + formula(50 * BYTES, rows=0)
    result = tagger(FOUR, scaling=(Scaling("net.rnn", formula(1, "T"), None, kept),))
    assert list(traces(Tab(result).at()["memory"])["Useful"]["x"][:4]) == [220 / 2 + 50] * 4


def test_a_crossover_is_marked_where_the_variants_cost_the_same():
    # Fixed batches of these rows cost 2 * cut dense, and 3 * (10 + cut) / 2 packed: the same at a cut of 30.
    clock = Clock(rates={"dense": (1e-5, 0, 0), "packed": (0, 1.5e-5, 0)}, longest=55)
    chart = Tab(tagger([[10, 80]], calibration=clock)).at(batching="fixed")["speed"]
    assert chart.figure["layout"]["shapes"][0]["x0"] == pytest.approx(30)
    assert "packed takes the lead at a maximum length of about 30" in chart.caption
    dense = traces(chart)["Dense"]
    assert [symbol == "circle-open" for symbol in dense["marker"]["symbol"]] == [cut > 55 for cut in dense["x"]]


def test_only_the_button_runs_the_model_and_its_result_stays_with_its_setting():
    calls = []

    def measure(epoch, variant, progress):
        calls.append((epoch.policy, epoch.real_positions, variant))
        progress(0.5)
        return Prediction(0.004, 0.003, 0.005, False, 2)

    tab, shares = Tab(tagger(FOUR, calibration=Clock()), measure), []
    setting = {"batching": "sorted", "way": "packed"}
    assert "Measured" not in traces(tab.at(**setting)["speed"])
    assert not calls
    tab.found.explorer.act("measure", tab.values | setting, lambda share, text: shares.append(share))
    assert (calls, shares) == ([("sorted", 220, "packed")], [0.5])
    assert "4.00 ms" in tab.at(**setting)["measured"].text
    point = traces(tab.at(**setting)["speed"])["Measured"]
    assert (point["x"], list(point["y"])) == ([100], [55_000])
    for change in ({"max_length": 50}, {"batch_size": 4}, {"batching": "random"}, {"way": "dense"}):
        moved = tab.at(**setting | change)
        assert not moved["measured"].text
        assert "Measured" not in traces(moved["speed"])


def test_under_a_token_budget_the_batch_size_is_off_and_the_automatic_budget_is_shown():
    tab = Tab(tagger(FOUR))
    for batching in tab.controls["batching"].choices():
        shown = {each.name: each for each in tab.found.explorer.update(tab.values | {"batching": batching}).controls}
        assert bool(shown["batch_size"].disabled) == (batching == "token-budget")
    assert shown["max_tokens"].options[0].label == f"auto: {220 // 2}"


def test_a_trainer_job_is_offered_trainers_own_grouping():
    batches, loop = shuffled(40, 8), UserLoop(trainer=SeenTrainer(None, accumulation=2))
    assert Tab(tagger(batches)).controls["batching"].choices() == list(POLICIES)
    tab = Tab(tagger(batches, calibration=Clock(), loop=loop))
    assert tab.controls["batching"].choices() == [*POLICIES, "length-grouped-2"]
    shown = tab.at(batching="length-grouped-2")
    lines = traces(shown["padding"])
    at = {name: dict(zip(line["x"], line["y"], strict=True))[8] for name, line in lines.items()}
    assert at["Sorted"] < at["Length-grouped"] == at["This setting"] < at["Random"]


def test_other_lengths_reset_the_limits_and_the_cells_own_bring_its_width_back():
    tab = Tab(tagger(FOUR, width=120))
    panel = Panel(tab.document, tab.found.explorer)
    panel.max_length, panel.max_tokens = 50, 128
    panel.distribution = "librispeech"
    assert (panel.max_length, panel.max_tokens) == (0, 0)
    panel.max_length = 400
    panel.batching = "sorted"
    assert panel.max_length == 400
    panel._handle_custom_msg({"kind": "move", "ticket": 1, "changes": {"distribution": "seen"}}, [])
    assert panel.max_length == 120
    with panel.hold_trait_notifications():
        panel.distribution, panel.max_length = "squad", 100
    assert panel.max_length == 100


@pytest.mark.parametrize(
    ("batches", "width", "lengths"),
    [
        (shuffled(9, 12), None, None),
        (shuffled(9, 12) * 3, 170, None),
        ([[3, 5]], None, None),
        ([], None, None),
        ([], None, "squad"),
        (FOUR, 120, [5, 300, 20, 7]),
        (FOUR, None, [10, 20, 90, 100]),
    ],
)
def test_the_tab_starts_with_the_headlines_verdict(batches, width, lengths):
    result = tagger(batches, width=width, calibration=Clock())
    headline = verdict(result, lengths)
    _, sentence, *table = Tab(result, lengths=lengths).at()["verdict"].blocks
    assert sentence.text == headline.sentence
    assert table == [verdict_view.table(headline)] * (len(headline.options) > 1)


@pytest.mark.parametrize(
    "result",
    [
        tagger(calibration=Clock()),
        tagger([[1]], packed=True, training=False),
        tagger([[0, 3]], calibration=Clock(None, {None: (1e-5, 0, 0)})),
        tagger([], scaling=(Scaling("net.rnn", None, None),)),
    ],
)
def test_both_ends_of_every_control_can_be_shown(result):
    tab = Tab(result)
    for name in tab.values:
        control = tab.controls[name]
        revealing = {other: allowed[0] for other, allowed in control.shown_when.items()}
        for value in control.choices() if control.kind == "select" else (control.choices()[0], control.choices()[-1]):
            assert tab.at(**revealing, **{name: value}).keys() == tab.at().keys()


def test_a_budget_below_the_longest_row_gets_a_message():
    with pytest.raises(InputError, match="Raise max_tokens"):
        Tab(tagger()).at(distribution="librispeech", batching="token-budget", max_tokens=128)


def test_many_layers_are_charted_as_a_few_bars_with_the_same_total_and_literal_names():
    names = [f"<b>{index}" for index in range(500)]
    layers = tuple(Layer(name, "Linear", 1, 1, Cost(index, 0), Cost(0, 0)) for index, name in enumerate(names))
    scaling = tuple(Scaling(name, formula(index + 1, "T"), None) for index, name in enumerate(names))
    chart = Tab(tagger([[1000]], layers=layers, scaling=scaling)).at()["layers"]
    assert chart.figure["layout"]["yaxis"]["ticktext"][-2:] == ["&lt;b&gt;499", "493 other layers"]
    assert sum(traces(chart)["Useful"]["x"]) == pytest.approx(2e-6 * 1000 * 500 * 501 / 2)


def test_the_stored_tab_takes_well_under_a_tenth_of_a_notebooks_allowance():
    tab = Tab(tagger(calibration=Clock()))
    assert len(str(to_json(store(tab.document, tab.found.explorer, tab.found.sweeps, max_seconds=60)))) < 75_000


def test_the_verdict_shows_each_option_with_its_code():
    found = verdict(tagger(calibration=Clock()))
    blocks = list(Document("", Findings(""), [Section("", verdict_view.blocks(found))]).blocks())
    table = next(block for block in blocks if isinstance(block, Table))
    assert [row[0].removesuffix(" (advised)") for row in table.rows] == [option.title for option in found.options]
    assert [block.code for block in blocks if isinstance(block, Code)] == [o.code for o in found.options if o.code]


def test_the_tab_and_the_verdict_name_the_column_that_was_read(tmp_path):
    (path := tmp_path / "train.csv").write_text("id,n_tokens\na,5\nb,9\n")
    tab = Tab(tagger(FOUR), lengths=path)
    assert 'train.csv, column "n_tokens"' in tab.at()["notes"].text
    assert "train.csv" not in tab.at(distribution="squad")["notes"].text
    assert 'column "n_tokens"' in verdict(tagger(FOUR), path).notes[0]
