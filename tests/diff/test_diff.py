from dataclasses import replace

import numpy as np
import pytest

from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.diff.changes import diff
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.layer import Layer
from jupyter_rnnprof.views import diff as view
from jupyter_rnnprof.views.document.blocks import Chart, Table
from tests.results.leaks import CLEAN, LOSS, POOLED, REVERSE, UNCHECKED, leaking
from tests.results.simulated import ENVIRONMENT, job, run

BATCHES = [[10, 5], [40, 20], [6, 3], [80, 40]]  # A quarter of the steps are padding.
BASE = run(BATCHES)
HEAD = Layer("model.head", "Linear", 4, 10, Cost(40_800, 30_600), Cost(0, 0), 0.004, 1e-5)


def slowed(result, factors):
    """The same run with each step's time multiplied."""
    steps = [
        replace(step, forward_seconds=step.forward_seconds * factor, backward_seconds=step.backward_seconds * factor)
        for step, factor in zip(result.steps, np.broadcast_to(factors, len(result.steps)).tolist(), strict=True)
    ]
    forward, backward = (sum(getattr(step, f"{part}_seconds") for step in steps) for part in ("forward", "backward"))
    return replace(
        result,
        steps=tuple(steps),
        timing=replace(result.timing, forward=forward, backward=backward),
        layers=(replace(result.layers[0], seconds=forward),),
    )


@pytest.fixture
def command(tmp_path, capsys):
    def run_diff(before, after, *flags):
        storage.save(before, tmp_path / "before.json")
        storage.save(after, tmp_path / "after.json")
        status = main(["diff", str(tmp_path / "before.json"), str(tmp_path / "after.json"), *flags])
        return status, capsys.readouterr().out

    return run_diff


def test_a_run_does_not_differ_from_itself(command):
    status, shown = command(BASE, BASE, "--max-flops", "0", "--max-waste", "0", "--max-time", "0", "--per-layer")
    assert status == 0
    assert shown.startswith("FLOPs are unchanged, padding waste is unchanged, and the model's time is unchanged.")


def test_added_and_removed_layers_are_named(command):
    wider = replace(BASE, layers=(*BASE.layers, HEAD))
    assert [(layer.name, layer.presence) for layer in diff(wider, BASE).layers][1] == ("model.head", "removed")
    _, shown = command(BASE, wider)
    assert "FLOPs rose by 5.0%" in shown
    assert "added" in next(line for line in shown.splitlines() if line.startswith("model.head"))


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 0), (["--max-flops", "5%"], 0), (["--max-flops", "4.9"], 1), (["--max-flops", "50", "--per-layer"], 1)],
)
def test_flops_fail_only_above_their_limit(command, flags, status):
    assert command(BASE, replace(BASE, layers=(*BASE.layers, HEAD)), *flags)[0] == status


def test_waste_is_limited_in_points_and_only_upwards(command):
    even = run([[max(lengths)] * 2 for lengths in BATCHES])
    assert command(even, BASE, "--max-waste", "25")[0] == 0
    assert command(BASE, even, "--max-waste", "0")[0] == 0
    status, shown = command(even, BASE, "--max-waste", "24")
    assert (status, shown.splitlines()[-1]) == (1, "FAIL  waste: +25.0 points; the limit is +24 points.")
    assert "The data differ" in shown


@pytest.mark.parametrize(
    ("factors", "result"), [(1.05, "noise"), ([0.5, 0.6, 0.7, 2.0], "noise"), (3.0, "changed"), (0.4, "changed")]
)
def test_a_change_in_time_is_noise_within_the_drift_or_the_spread(command, factors, result):
    steady = run([[10, 5], [12, 20], [16, 3], [18, 14]])
    after = slowed(steady, factors)
    assert diff(steady, after).seconds.status == result
    status, shown = command(steady, after, "--max-time", "1")
    assert status == (factors == 3.0)
    assert ("noise (" in shown.splitlines()[-1]) == (result == "noise")


@pytest.mark.parametrize(
    ("shares", "factor", "result"),
    [((0, 0.5), 2, "noise"), ((0.5, 0), 0.5, "noise"), ((0, 0.5), 3, "changed"), ((0.5, 0.5), 1.3, "changed")],
)
def test_waiting_for_a_core_on_a_busy_machine_is_noise(command, shares, factor, result):
    steady = run([[10, 5]] * 8)
    before, after = (
        replace(each, timing=replace(each.timing, contention=share))
        for each, share in zip((steady, slowed(steady, factor)), shares, strict=True)
    )
    assert diff(before, after).seconds.status == diff(before, after).layers[0].seconds.status == result
    assert ("The machine was busy" in command(before, after)[1]) == (shares[0] != shares[1])


def test_varied_batches_do_not_hide_a_steady_slowdown():
    result = run(np.random.default_rng(0).integers(1, 400, (12, 1)).tolist())
    assert diff(result, slowed(result, 1.3)).seconds.status == "changed"


def test_chance_alone_is_called_a_change_in_about_one_case_in_twenty():
    random, result = np.random.default_rng(0), run([[10]] * 6)
    pairs = ([slowed(result, random.uniform(0.2, 1.8, 6)) for _ in range(2)] for _ in range(400))
    assert 0.02 < np.mean([diff(*pair).seconds.status == "changed" for pair in pairs]) < 0.08


def test_a_layers_noise_comes_from_its_own_error():
    after = slowed(BASE, 1.5)
    assert diff(BASE, after).layers[0].seconds.status == "changed"
    shaky = replace(after, layers=(replace(after.layers[0], seconds_error=after.layers[0].seconds / 4),))
    assert diff(BASE, shaky).layers[0].seconds.status == "noise"


def test_one_step_cannot_tell_noise_from_change(command):
    single = run(BATCHES[:1])
    status, shown = command(single, slowed(single, 2), "--max-time", "20")
    assert status == 1
    assert "+100% (noise unknown)" in shown


def test_more_steps_or_more_ranks_are_not_a_regression():
    for bigger, word in ((run(BATCHES * 3), "per step"), (merge(job([BATCHES] * 4)), "per rank")):
        changes = diff(BASE, bigger)
        assert changes.flops.status == changes.waste.status == changes.layers[0].flops.status == "same"
        assert changes.seconds.status in ("same", "noise")
        assert word in view.text(changes)


@pytest.mark.parametrize(
    ("after", "flag", "reason"),
    [
        (replace(BASE, environment=replace(ENVIRONMENT, hardware="Other CPU")), "--max-time", "different set-ups"),
        (replace(BASE, environment=replace(ENVIRONMENT, threads=8)), "--max-time", "8 threads"),
        (replace(BASE, timing=replace(BASE.timing, forward=None)), "--max-time", "not measured"),
        (replace(BASE, layers=(replace(BASE.layers[0], forward=Cost(5, None)),)), "--max-waste", "lengths are unknown"),
        (replace(BASE, uncounted={"aten.fft": 1}), "--max-flops", "aten.fft"),
        (replace(BASE, layers=()), "--max-flops", "no model ran"),
        (replace(BASE, failure="KeyError"), "--max-flops", "profiler failed"),
    ],
)
def test_an_unknown_figure_does_not_pass_its_limit(command, after, flag, reason):
    assert command(BASE, after)[0] == 0
    status, shown = command(BASE, after, flag, "1000")
    assert status == 1
    assert "cannot be checked" in shown.splitlines()[-1]
    assert reason in shown.splitlines()[-1]


def test_a_renamed_model_is_still_the_same_model():
    (layer,) = diff(BASE, replace(BASE, layers=(replace(BASE.layers[0], name="faster.rnn"),))).layers
    assert (layer.name, layer.presence, layer.flops.status) == ("faster.rnn", "both", "same")


def test_the_page_and_the_text_show_a_hostile_name_literally(command, tmp_path):
    after = replace(BASE, layers=(*BASE.layers, replace(HEAD, name="</script><b>\x1b[2J")))
    _, shown = command(BASE, after, "-o", str(tmp_path / "diff.html"))
    assert "</script><b>\\x1b[2J" in shown
    assert "</script><b>" not in (tmp_path / "diff.html").read_text()
    blocks = list(view.document(diff(BASE, after)).blocks())
    assert next(block for block in blocks if isinstance(block, Table)).rows[0][0].text == "</script><b>\x1b[2J"
    assert "<b>" not in str(next(block for block in blocks if isinstance(block, Chart)).figure)


def test_bad_input_gives_status_2_and_one_line(tmp_path, capsys):
    (path := tmp_path / "cut.json").write_text('{"format":"rnnprof.profile","vers')
    assert main(["diff", str(path), str(path), "--max-flops", "1"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "cut.json" in line
    with pytest.raises(SystemExit, match="2"):
        main(["diff", str(path), str(path), "--max-time", "nan"])


def test_a_run_that_crashed_does_not_pass_a_limit(command):
    assert command(BASE, replace(BASE, stopped_by="RuntimeError"), "--max-flops", "2")[0] == 1


@pytest.mark.parametrize(
    ("before", "after", "statuses"),
    [
        (CLEAN, leaking(REVERSE, LOSS), ["new", "new"]),
        (None, leaking(REVERSE), ["found"]),
        (leaking(REVERSE, LOSS), leaking(replace(REVERSE, place="model.py:99")), ["remains", "mended"]),
        (leaking(REVERSE), CLEAN, ["mended"]),
        (leaking(REVERSE, LOSS), None, ["unknown", "unknown"]),
        (leaking(REVERSE), UNCHECKED, ["unknown"]),
        (leaking(REVERSE), replace(CLEAN, unchecked={"model": "a call raised"}), ["unknown"]),
        (leaking(REVERSE), replace(CLEAN, checked=("other",)), ["unknown"]),
        (leaking(LOSS), replace(CLEAN, loss_checked=False), ["unknown"]),
        (leaking(REVERSE), leaking(POOLED), ["found", "unknown"]),
    ],
)
def test_a_leak_is_new_or_mended_only_if_the_other_run_ruled_it_out(before, after, statuses):
    changes = diff(replace(BASE, leak_check=before), replace(BASE, leak_check=after))
    assert [change.status for change in changes.leaks] == statuses
    assert ("Mended" in view.text(changes)) == ("mended" in statuses)
    assert view.text(changes).startswith(view.document(changes).opening[0].text)


def test_a_leak_follows_a_renamed_model():
    leak = replace(REVERSE, model="faster", layer="faster.rnn")
    check = replace(leaking(leak), checked=("faster",))
    after = replace(BASE, layers=(replace(BASE.layers[0], name="faster.rnn"),), leak_check=check)
    assert [change.status for change in diff(replace(BASE, leak_check=leaking(REVERSE)), after).leaks] == ["remains"]
