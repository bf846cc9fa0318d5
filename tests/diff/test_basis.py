"""Whether whole runs or mean steps are compared, and what the runs are called."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jupyter_rnnprof as rp
from jupyter_rnnprof.cli.main import main
from jupyter_rnnprof.diff.changes import diff
from jupyter_rnnprof.diff.limits import rulings
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results import storage
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.views import diff as view
from tests.diff.test_diff import slowed
from tests.formats.samples import FOLDER
from tests.profiling import Tagger, ids
from tests.results.simulated import job, run

ROWS = np.random.default_rng(0).lognormal(3, 0.7, 96).astype(int).clip(2).tolist()


def batched(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def padded(batches):
    return sum(len(lengths) * max(lengths) for lengths in batches)


def dearer(result, factor):
    (layer,) = result.layers
    costs = {name: Cost(int(factor * getattr(layer, name).macs), None) for name in ("forward", "backward")}
    return replace(result, layers=(replace(layer, **costs),))


def results(before, after, **limits):
    return [each.result for each in rulings(diff(before, after), limits, per_layer=True)]


SMALL, FULL = batched(ROWS, 4), batched(sorted(ROWS), 12)


def test_the_same_rows_in_fuller_batches_are_compared_whole():
    changes = diff(run(SMALL), run(FULL))
    assert changes.flops.relative == changes.layers[0].flops.relative == pytest.approx(padded(FULL) / padded(SMALL) - 1)
    assert results(run(SMALL), run(FULL), FLOPs=0, waste=0, time=0) == ["within"] * 6
    for shown in (view.text(changes), view.document(changes).findings.verdict):
        assert "Whole runs are compared, since both saw the same rows." in shown
        assert "per step" not in shown


def test_a_regression_on_the_same_rows_fails_though_its_steps_are_cheaper():
    assert results(run(FULL), run(SMALL), FLOPs=0.02) == ["over"] * 2


def test_the_variety_of_sorted_batches_does_not_hide_a_slower_run():
    before = run(batched(sorted(ROWS), 8))
    assert results(before, slowed(run(FULL), 1.4), time=0.1) == ["over"] * 2


@pytest.mark.parametrize(
    ("batches", "relation", "words"),
    [
        (FULL * 3, "repeated", "Each row of the first run is in the second run 3 times"),
        (batched(ROWS, 20)[:-1], "subset", "All the rows of the second run are among"),
        (batched([min(row, 30) for row in ROWS], 4), "cut", "cut to 30 positions"),
        (batched([row + 1 for row in ROWS], 4), "other", "The data differ"),
    ],
)
def test_other_rows_are_compared_per_step_with_the_reason(batches, relation, words):
    changes = diff(run(SMALL), run(batches))
    assert (changes.per_step, changes.rows) == (True, relation)
    assert changes.flops.relative == pytest.approx(padded(batches) / len(batches) / (padded(SMALL) / len(SMALL)) - 1)
    assert words in view.text(changes)
    assert "Figures are per step, since the runs saw different rows." in view.document(changes).findings.verdict
    assert ("The batch sizes differ: 4 rows" in view.document(changes).findings.warning) == (len(batches[0]) != 4)


def test_smaller_batches_do_not_hide_a_dearer_model_per_step():
    before, after = run([[10] * 8] * 4), run([[10] * 4] * 4)
    assert results(before, after, FLOPs=0) == ["within"] * 2
    (ruling,) = rulings(diff(before, dearer(after, 1.5)), {"FLOPs": 0.02})
    assert (ruling.passed, ruling.change.relative) == (False, -0.25)
    assert "a rise of 50%" in ruling.reason
    assert "For each real position, FLOPs rose by 50%." in diff(before, dearer(after, 1.5)).warnings[0]


def validating(batches, count):
    """The last ``count`` steps have no backward."""
    result, trained = run(batches), run(batches[: len(batches) - count])
    steps = (*trained.steps, *(replace(step, backward_seconds=0.0) for step in result.steps[len(trained.steps) :]))
    return replace(result, steps=steps, layers=(replace(result.layers[0], backward=trained.backward),))


def without_lengths(batches):
    result = run(batches)
    layer = replace(result.layers[0], input_shape=(len(batches[0]), max(batches[0])))
    return replace(result, batches=(), layers=(layer,))


EVEN = [[10] * 8] * 4


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (run(EVEN), run([[5] * 8] * 4)),
        (run(EVEN[:2]), run([*EVEN[:2], [10]])),
        (validating(EVEN, 1), validating(EVEN * 2, 5)),
        (validating(EVEN, 1), validating(EVEN, 3)),
        (without_lengths(EVEN), without_lengths([[10] * 4] * 4)),
    ],
    ids=["shorter rows", "a last batch", "more validation", "the same rows with fewer trained on", "unknown lengths"],
)
def test_less_data_does_not_hide_a_dearer_model(before, after):
    assert results(before, after, FLOPs=0) == ["within"] * 2
    changes = diff(before, dearer(after, 1.25))
    assert changes.flops.relative < 0
    assert [each.passed for each in rulings(changes, {"FLOPs": 0.24})] == [False]
    assert [each.passed for each in rulings(changes, {"FLOPs": 0.26})] == [True]
    assert ("hides a rise of 25%" if before.batches else "would hide a rise") in changes.warnings[0]


def test_a_sanity_check_of_two_batches_does_not_make_the_rows_differ():
    def fit(size, checked):
        check, trained, validated = batched(checked, size)[:2], batched(ROWS[:72], size), batched(ROWS[72:], size)
        result = validating(check + trained + validated, len(validated))
        steps = [replace(step, backward_seconds=0.0) for step in result.steps[:2]]
        return replace(result, steps=(*steps, *result.steps[2:]))

    changes = diff(fit(4, ROWS[72:]), fit(8, ROWS[72:]))
    assert not changes.per_step
    assert "the first run has 104 rows, and the second run has 112" in view.text(changes)
    assert diff(fit(4, ROWS[72:]), fit(8, [999] * 16)).per_step


def test_the_luck_of_a_shuffle_is_no_hidden_rise():
    assert results(run([[10, 9]] * 4), run([[10, 2]] * 4), FLOPs=0) == ["within"] * 2
    assert results(without_lengths([[20], [5]]), without_lengths([[5], [20]]), FLOPs=0) == ["within"] * 2


def test_rows_are_the_same_if_each_batch_only_lost_its_last_column():
    small, full = ([[min(row, max(rows) - 1) for row in rows] for rows in batches] for batches in (SMALL, FULL))
    assert sum(map(sum, small)) != sum(map(sum, full))
    assert diff(run(small), run(full)).rows == "same"
    assert diff(run([[8, 8]] * 2), run([[9] * 4])).rows != "same"


def test_lengths_that_are_unknown_in_some_steps_prove_nothing():
    partly = replace(run(SMALL + FULL), batches=run(SMALL).batches)
    changes = diff(run(SMALL), partly, ("a.json", "b.json"))
    assert (changes.per_step, changes.rows) == (True, "unknown")
    assert "Some lengths are unknown in b.json" in view.text(changes)


def test_a_second_sequence_counts_where_its_lengths_are_known():
    def with_target(batches, target):
        result = run(batches)
        seen = [replace(each, other_lengths=(tuple(map(target, each.lengths)),)) for each in result.batches]
        return replace(result, batches=tuple(replace(one, other_widths=(max(*one.other_lengths),)) for one in seen))

    before = with_target(SMALL, lambda row: 2 * row)
    assert diff(before, with_target(FULL, lambda row: 2 * row)).rows == "same"
    longer = diff(before, with_target(FULL, lambda row: 3 * row))
    assert (longer.rows, "or those of a further sequence" in view.text(longer)) == ("other", True)
    assert diff(before, with_target(FULL, lambda row: 500)).rows == diff(before, run(FULL)).rows == "same"


def test_a_decoders_start_tokens_are_no_further_rows():
    start = Batch((1, 1), 1, 0, other_lengths=((7, 3),), other_widths=(7,))
    plain = run([[7, 3], [4, 4]])
    assert diff(replace(plain, batches=(*plain.batches, start)), run([[3, 4, 4, 7]])).rows == "same"


def test_the_same_rows_on_more_ranks_are_the_same_work_and_time():
    batches = [[10, 5]] * 8
    changes = diff(merge(job(batched(batches, 4))), merge(job(batched(batches, 2))))
    assert (changes.per_step, changes.flops.status) == (False, "same")
    assert changes.seconds.relative == pytest.approx(0)


def test_a_missing_rank_is_a_warning(capsys):
    assert main(["diff", str(FOLDER / "ranks-v1"), str(FOLDER / "profile-v1.json")]) == 0
    assert "\nWarning: Missing from ranks-v1: rank 2." in capsys.readouterr().out


def test_files_of_one_name_are_told_apart_everywhere(tmp_path, capsys, monkeypatch):
    paths, loaded = [tmp_path / name / "run.json" for name in ("main", "branch")], []
    for path, result in zip(paths, (run(SMALL), replace(run(FULL), stopped_by="KeyError")), strict=True):
        path.parent.mkdir()
        storage.save(result, path)
        monkeypatch.chdir(path.parent)
        loaded.append(rp.load("run.json"))
    main(["diff", *map(str, paths), "-o", "diff.html"])
    for shown in (capsys.readouterr().out, repr(loaded[0].diff(loaded[1]))):
        assert f"Before: {paths[0]}\nAfter:  {paths[1]}\n" in shown
        assert "KeyError stopped branch/run.json" in shown
    assert "<title>main/run.json → branch/run.json" in (paths[1].parent / "diff.html").read_text("utf-8")


def test_live_runs_go_by_their_variables_and_validation_is_part_of_the_rows():
    model = Tagger()

    def epoch(batches):
        with rp.profile(rerun=False) as profile:
            for lengths in batches:
                model(ids(lengths, max(lengths))).sum().backward()
            with torch.no_grad():
                model(ids())
        return profile

    shuffled, bucketed = epoch([[9, 2], [3, 8], [2, 9]]), epoch([[2, 2, 3], [8, 9, 9]])
    shown = repr(shuffled.diff(bucketed))
    assert "Before: shuffled\nAfter:  bucketed\n" in shown
    assert shown.startswith(f"FLOPs fell by {1 - (3 * 36 + 36) / (3 * 52 + 36):.0%}")
    shown = repr(shuffled.diff(epoch([[9, 2]])))
    assert "25% of those in shuffled had no backward, and 50% in the second run" in shown
