"""The whole model's time under unpad, on a machine whose speed is a formula."""

from types import SimpleNamespace

import pytest

from jupyter_rnnprof.benchmark import unpadded
from jupyter_rnnprof.lengths.batching import example_batches, plan_epoch
from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.calibration import WRITTEN, Calibration, Fit
from jupyter_rnnprof.results.comparison import Comparison
from jupyter_rnnprof.results.unpadding import GroupPrices
from jupyter_rnnprof.results.variant import Variant
from tests.benchmark.machine import Clock, PricedModel

EPOCH = plan_epoch(preset("ud-ewt"), "random", 32)
BATCHES = [Batch(tuple(rows), max(rows)) for rows in example_batches(EPOCH, 6)]
PLAN = SimpleNamespace(why_whole="", prices=GroupPrices(call=30, column=0, pair=0, skipping=0, skipped_share=0.88))


def priced(monkeypatch, position, extra=0.0):
    """Padded, it pays for every position; unpadded, for the real ones and ``extra`` a call."""
    monkeypatch.setattr(unpadded, "unpadding_by", lambda _: lambda lengths, width: extra + position * sum(lengths))
    return PricedModel(Clock(monkeypatch), lambda lengths, width: position * len(lengths) * width)


def compared(monkeypatch, position, extra=0.0):
    model, seen = priced(monkeypatch, position, extra), Comparison("", written="dense")
    seconds = position * BATCHES[3].padded_positions
    found = unpadded.compare_unpadded(model, PLAN, BATCHES, Variant.DENSE, seen, seconds, budget=3.0)
    assert model.clock.now < 2 * 3.0
    return found


@pytest.mark.parametrize(("position", "extrapolated"), [(1e-6, False), (1e-3, False), (5e-3, True)])
def test_the_gain_is_that_of_the_cell_s_batches_even_if_only_some_rows_fit_the_budget(
    monkeypatch, position, extrapolated
):
    found = compared(monkeypatch, position)
    true = sum(batch.padded_positions for batch in BATCHES) / sum(batch.real_positions for batch in BATCHES)
    assert found.seconds["dense"] / found.seconds["unpadded"] == pytest.approx(true, rel=0.15)
    assert (found.winner, bool(found.extrapolated)) == ("unpadded", extrapolated)
    assert any("of a batch's 32 rows" in note for note in found.notes) == extrapolated


def test_a_lone_cold_run_is_not_taken_to_be_slower_than_the_cells_own_steps(monkeypatch):
    model, seen = priced(monkeypatch, 5e-3), Comparison("", written="dense")
    warm = sum(3e-3 * batch.padded_positions for batch in BATCHES)
    found = unpadded.compare_unpadded(model, PLAN, BATCHES, Variant.DENSE, seen, warm / len(BATCHES), budget=3.0)
    assert found.seconds["dense"] == pytest.approx(warm)


def test_it_says_so_where_unpad_is_slower(monkeypatch):
    found = compared(monkeypatch, 1e-6, extra=5e-3)
    assert found.winner == "dense"
    assert "slower" in found.verdict


@pytest.mark.parametrize("written", [Variant.DENSE, Variant.UNPADDED])
def test_a_pass_is_predicted_in_either_variant_whichever_the_cell_ran(monkeypatch, written):
    fit = unpadded.calibrate_unpadded(priced(monkeypatch, 1e-5, extra=1e-3), PLAN, BATCHES, budget=1.5)
    calibration = Calibration(fits={WRITTEN: Fit({"padded": 1e-5})}).with_unpadded(fit, Variant.DENSE, written)
    true = {"dense": 1e-5 * EPOCH.padded_positions, "unpadded": 1e-5 * EPOCH.real_positions + 1e-3 * EPOCH.batch_count}
    predicted = {variant: calibration.predict(EPOCH, variant).seconds for variant in calibration.variants}
    assert predicted == pytest.approx(true, rel=0.05)
    assert calibration.predict(EPOCH).seconds == predicted[written]


@pytest.mark.parametrize("order", [1, -1])
def test_the_flop_ratio_does_not_depend_on_the_order_of_a_file_s_keys(order):
    macs = dict([("dense", 30), ("unpadded", 10)][::order])
    assert Comparison("", seconds=macs, macs=macs).flop_ratio == 3
