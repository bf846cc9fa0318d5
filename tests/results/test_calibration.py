import itertools

import numpy as np
import pytest

from jupyter_rnnprof.lengths.batching import plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.results.calibration import Calibration, Fit, Reach, sizes_of
from jupyter_rnnprof.speedup.sampler import BucketBatchSampler

REACH = Reach(1, 8, 1, 10, 80)
EPOCH = plan_epoch(Lengths.from_rows([2, 4, 6, 8]), "sorted", 2)


def predicted(coefficients, epoch=EPOCH, **more):
    return Calibration(fits={"written": Fit(coefficients, **{"reach": REACH, **more})}).predict(epoch)


def test_a_pass_takes_the_sum_of_its_batches():
    found = predicted({"call": 1000, "padded": 1, "pairs": 0.5})
    assert found.seconds == 2000 + 24 + 80
    assert (found.low, found.high, found.extrapolated) == (pytest.approx(2104 / 1.1), pytest.approx(2104 * 1.1), False)


def test_gradients_cost_the_real_positions_times_the_longest_row():
    assert predicted({}, gradients=((1.0, 0.0, 2.0),)).seconds == 2 * (6 * 4 + 14 * 8)


def test_setting_up_each_shape_raises_only_the_top_of_the_interval():
    plain, found = predicted({"call": 1}), predicted({"call": 1}, setup=5)
    assert (found.seconds, found.low, found.high) == (plain.seconds, plain.low, plain.high + 10)


def test_a_fit_to_too_few_batches_always_extrapolates():
    assert predicted({"call": 1}, reach=None).extrapolated


def test_a_term_from_a_later_release_gives_no_prediction():
    assert predicted({"call": 1, "unheard_of": 1}) is None


def test_the_variant_as_written_goes_by_its_name_too():
    calibration = Calibration("dense", {"written": Fit({"call": 1}), "packed": Fit({"call": 2})})
    assert calibration.variants == ("dense", "packed")
    assert [calibration.predict(EPOCH, variant).seconds for variant in (None, "dense", "packed")] == [2, 2, 4]
    assert calibration.predict(EPOCH, "accelerated") is None


def test_fixed_padding_knows_the_longest_row_that_a_packed_layer_stops_at():
    rows = [1, 2, 2, 7]
    sizes = sizes_of(plan_epoch(Lengths.from_rows(rows * 3), "fixed", 3, max_length=50))
    draws = list(itertools.product(rows, repeat=3))
    assert sizes.width.tolist() == [50]
    assert sizes.longest == pytest.approx(np.mean([max(draw) for draw in draws]))
    assert sizes.ragged == pytest.approx(np.mean([len(set(draw)) > 1 for draw in draws]))


@pytest.mark.parametrize("name", ["ud-ewt", "ljspeech"])
@pytest.mark.parametrize("policy", ["random", "sorted", "bucketed"])
def test_the_share_of_ragged_batches_is_that_of_real_ones(name, policy):
    rows = np.random.default_rng(0).permutation(preset(name).rows())
    if policy == "bucketed":
        batches = [rows[batch] for batch in BucketBatchSampler(rows, batch_size=32)]
    else:
        batches = np.split(np.sort(rows) if policy == "sorted" else rows, range(32, len(rows), 32))
    epoch = plan_epoch(Lengths.from_rows(rows), policy, 32)
    found = np.average(sizes_of(epoch).ragged, weights=epoch.batches)
    assert found == pytest.approx(np.mean([np.ptp(batch) > 0 for batch in batches]), abs=0.05)
