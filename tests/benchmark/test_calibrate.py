import numpy as np
import pytest
import torch
from torch import nn

from jupyter_rnnprof.benchmark.calibrate import calibrate
from jupyter_rnnprof.benchmark.measure import measure
from jupyter_rnnprof.benchmark.packed_backward import GradientCost
from jupyter_rnnprof.lengths.batching import plan_epoch
from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.lengths.presets import preset
from jupyter_rnnprof.rerun.errors import CannotRerun
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.variant import Variant
from jupyter_rnnprof.speedup import patch
from jupyter_rnnprof.speedup.stock import STOCK
from tests.benchmark.machine import Clock, PricedModel, layer_of
from tests.profiling import Tagger, ids, profiled

ROWS = np.random.default_rng(0).permutation(preset("ud-ewt").sample(8192))
SEEN = [Batch(tuple(ROWS[:32].tolist()), int(ROWS[:32].max()))]
SETTINGS = [("fixed", 32), ("random", 32), ("sorted", 32), ("random", 1), ("random", 8), ("sorted", 256)]


def dense(lengths, width):
    return 2e-4 + width * (4e-5 + 6e-6 * len(lengths))


def packed(lengths, width):
    if min(lengths) == max(lengths):
        return dense(lengths, max(lengths))
    return 3e-4 + 2e-4 * max(lengths) + 9e-6 * sum(lengths)


def attention(lengths, width):
    return 5e-4 + len(lengths) * width * (5e-6 + 5e-8 * width)


def head(lengths, width):
    return 3e-4 + 2e-6 * len(lengths) * width


def epoch_of(policy="random", size=32, rows=ROWS):
    return plan_epoch(Lengths.from_rows(rows), policy, size)


def real_epoch(cost, policy="random", size=32):
    rows = np.sort(ROWS) if policy == "sorted" else ROWS
    batches = [rows[start : start + size].tolist() for start in range(0, len(rows), size)]
    return sum(cost(batch, int(ROWS.max()) if policy == "fixed" else max(batch)) for batch in batches)


def recurrent_model(clock, written="dense", stride=1, backward=False, **costs):
    """A layer and a head, and the cost of that model in each variant."""
    costs = {"dense": dense, "packed": packed, **costs}
    clock.price_layers(really_run=backward, **costs)

    def strided(lengths):
        return [-(-length // stride) for length in lengths]

    def whole(variant):
        return lambda lengths, width: head(lengths, width) + costs[variant](strided(lengths), *strided([width]))

    layer = layer_of(nn.RNN(1, 1), strided(SEEN[0].lengths), written=written, backward=backward)
    return PricedModel(clock, whole(written), training=backward), [layer], whole


@pytest.mark.parametrize("cost", [dense, attention])
def test_each_policy_and_batch_size_is_predicted_on_a_noisy_machine(monkeypatch, cost):
    clock = Clock(monkeypatch, noise=0.1)
    calibration = calibrate(PricedModel(clock, cost), [], SEEN)
    assert clock.now <= 3
    assert (calibration.variants, calibration.predict(epoch_of(), "packed")) == ((), None)
    for setting in SETTINGS:
        found, truth = calibration.predict(epoch_of(*setting)), 1.05 * real_epoch(cost, *setting)
        assert found.seconds == pytest.approx(truth, rel=0.1)
        assert found.low < truth < found.high


@pytest.mark.parametrize("written", ["dense", "packed", "accelerated"])
def test_each_variant_is_predicted_however_the_model_is_written(monkeypatch, written):
    clock = Clock(monkeypatch)
    model, layers, whole = recurrent_model(clock, written, accelerated=lambda lengths, _: 4e-4 + 5e-6 * sum(lengths))
    calibration = calibrate(model, layers, SEEN)
    assert clock.now <= 3
    assert (calibration.written, set(calibration.variants)) == (written, {"dense", "packed", "accelerated"})
    for variant in calibration.variants:
        for setting in SETTINGS:
            truth = real_epoch(whole(variant), *setting)
            assert calibration.predict(epoch_of(*setting), variant).seconds == pytest.approx(truth, rel=0.12)


def test_a_layer_after_a_stride_is_timed_at_its_own_lengths(monkeypatch):
    model, layers, whole = recurrent_model(Clock(monkeypatch), stride=2)
    found = calibrate(model, layers, SEEN).predict(epoch_of(), "packed")
    assert found.seconds == pytest.approx(real_epoch(whole("packed")), rel=0.12)


def test_a_layer_whose_rows_are_not_the_models_is_not_offered_in_other_variants(monkeypatch):
    over_characters = layer_of(nn.RNN(1, 1), [3, 8] * 200)
    calibration = calibrate(PricedModel(Clock(monkeypatch), dense), [over_characters], SEEN)
    assert calibration.variants == ()
    assert calibration.predict(epoch_of()).seconds == pytest.approx(real_epoch(dense), rel=0.05)


def test_a_backward_far_too_slow_to_run_is_predicted_from_the_cost_of_its_gradients(monkeypatch):
    def gradient(size):
        return size * (5e-9 if size < 2**20 else 5e-8)

    def quadratic(lengths, width):
        return packed(lengths, width) + max(lengths) * gradient(4 * sum(lengths))

    monkeypatch.setattr(GradientCost, "seconds", lambda self, size: gradient(size))
    clock = Clock(monkeypatch)
    model, layers, whole = recurrent_model(clock, "packed", backward=True, packed=quadratic)
    rows = np.arange(20_000, 20_032)
    found = calibrate(model, layers, SEEN).predict(epoch_of("sorted", rows=rows))
    assert clock.now <= 3
    assert found.extrapolated
    assert found.seconds == pytest.approx(whole("packed")(rows.tolist(), 20_031), rel=0.05)


def test_far_longer_rows_are_flagged_and_get_a_wider_interval(monkeypatch):
    calibration = calibrate(PricedModel(Clock(monkeypatch), attention), [], SEEN)
    near, far = calibration.predict(epoch_of()), calibration.predict(epoch_of(rows=ROWS * 100))
    assert (near.extrapolated, far.extrapolated) == (False, True)
    assert far.high / far.low > 2 * near.high / near.low


@pytest.mark.parametrize(
    "refused",
    [
        lambda lengths, width: width > ROWS.max(),
        lambda lengths, width: width < 12,
        lambda lengths, width: len(lengths) != 32,
        lambda lengths, width: len(lengths) == 1,
        lambda lengths, width: width % 4,
    ],
)
def test_a_model_may_refuse_some_shapes(monkeypatch, refused):
    def cost(lengths, width):
        if refused(lengths, width):
            raise IndexError("index out of range\nin self")
        return dense(lengths, width)

    calibration = calibrate(PricedModel(Clock(monkeypatch), cost), [], SEEN)
    assert calibration.predict(epoch_of()).seconds == pytest.approx(real_epoch(dense), rel=0.05)
    assert calibration.notes == ("The model refused some batches (IndexError: index out of range).",)


def test_a_model_that_refuses_everything_says_so(monkeypatch):
    calibration = calibrate(PricedModel(Clock(monkeypatch), lambda lengths, width: 1 / 0), [], SEEN)
    assert calibration.predict(epoch_of()) is None
    assert "ZeroDivisionError" in calibration.notes[0]


@pytest.mark.parametrize("slowness", [30, 100, 300, 1000, 3000])
def test_a_slow_model_keeps_to_the_budget_and_is_never_confidently_wrong(monkeypatch, slowness):
    clock = Clock(monkeypatch, noise=0.1)
    calibration = calibrate(PricedModel(clock, lambda *batch: slowness * attention(*batch)), [], SEEN)
    assert clock.now <= 3.3
    found = calibration.predict(epoch_of("fixed"))
    if found is None:
        assert "too slow for the budget" in calibration.notes[0]
    else:
        assert found.extrapolated
        assert found.low < 1.05 * slowness * real_epoch(attention, "fixed") < found.high


def test_no_row_is_shorter_than_the_model_takes(monkeypatch):
    model = PricedModel(Clock(monkeypatch), dense, shortest=7)
    calibrate(model, [], SEEN)
    measure(model, [], epoch_of())
    assert min(min(lengths) for lengths, _ in model.asked) == 7


@pytest.mark.parametrize(("position_bytes", "most"), [(1 << 20, SEEN[0].padded_positions), (1 << 13, 1 << 14)])
def test_no_batch_is_larger_than_the_runs_own_unless_it_takes_little_memory(monkeypatch, position_bytes, most):
    model = PricedModel(Clock(monkeypatch), head)
    model.position_bytes = position_bytes
    assert calibrate(model, [], SEEN).predict(epoch_of()).seconds == pytest.approx(real_epoch(head), rel=0.05)
    assert most / 2 < max(len(lengths) * width for lengths, width in model.asked) <= most


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_batches_that_do_not_fit_in_memory_are_scaled_down(monkeypatch, error):
    def cost(lengths, width):
        if len(lengths) * width > 2000:
            raise error
        return dense(lengths, width)

    calibration = calibrate(PricedModel(Clock(monkeypatch), cost), [], SEEN)
    assert calibration.predict(epoch_of()).seconds == pytest.approx(real_epoch(dense), rel=0.05)
    assert "free memory" in calibration.notes[0]
    found = measure(PricedModel(Clock(monkeypatch), cost), [], epoch_of("fixed"))
    assert found.extrapolated
    assert found.low < real_epoch(dense, "fixed") < found.high


def test_a_model_is_calibrated_without_lengths_but_not_on_the_meta_device(monkeypatch):
    clock = Clock(monkeypatch)
    found = calibrate(PricedModel(clock, dense), [], []).predict(epoch_of())
    assert found.seconds == pytest.approx(real_epoch(dense), rel=0.05)
    assert calibrate(PricedModel(clock, dense, device="meta"), [], SEEN) is None


@pytest.mark.parametrize("variant", [None, Variant.PACKED])
@pytest.mark.parametrize("setting", SETTINGS[:3])
def test_measuring_runs_the_policys_own_batches(monkeypatch, setting, variant):
    clock, progress = Clock(monkeypatch), []
    model, layers, whole = recurrent_model(clock)
    found = measure(model, layers, epoch_of(*setting), variant, 5, progress.append)
    truth = real_epoch(whole(variant or "dense"), *setting)
    assert found.seconds == pytest.approx(truth, rel=0.1)
    assert found.low < truth < found.high
    assert (found.extrapolated, found.timed_batches > 1, progress[-1]) == (False, True, 1)
    assert clock.now <= 5


def test_measuring_shortens_a_batch_that_is_too_slow_and_says_so(monkeypatch):
    clock = Clock(monkeypatch)
    found = measure(PricedModel(clock, attention), [], epoch_of("fixed", rows=[4000] * 64), None, 5)
    assert found.extrapolated
    assert found.low < 2 * attention([4000] * 32, 4000) < found.high
    assert clock.now <= 5


def test_a_setting_that_cannot_be_measured_gives_its_own_reason(monkeypatch):
    clock = Clock(monkeypatch)
    with pytest.raises(CannotRerun, match="wide the model raised ZeroDivisionError"):
        measure(PricedModel(clock, lambda lengths, width: 1e-3 / (width < 50)), [], epoch_of("fixed"))
    with pytest.raises(CannotRerun, match="none can run packed"):
        measure(PricedModel(clock, dense), [], epoch_of(), Variant.PACKED)
    with pytest.raises(CannotRerun, match="not even a shortened batch fits in 5 s"):
        measure(PricedModel(clock, lambda lengths, width: 60.0), [], epoch_of(), None, 5)


def test_a_packed_model_is_measured_accelerated_by_really_running_it_so(monkeypatch):
    clock, lengths = Clock(monkeypatch), [9, 4, 3, 2]

    def packed_rnn(mode, data, *args):
        clock.advance(1e-2 * len(data))
        return STOCK[mode](data, *args)

    monkeypatch.setattr(patch, "packed_rnn", packed_rnn)
    run = profiled(Tagger(), ids(lengths), torch.tensor(lengths))
    found = run._session.measurer()(epoch_of("sorted", 2, lengths), Variant.ACCELERATED, None)
    assert found.seconds == pytest.approx(18e-2)


def test_a_slow_models_own_steps_carry_its_fit_to_real_batches(monkeypatch):
    def cost(lengths, width):
        return 0.2 + 4e-3 * len(lengths) * width

    own = {Batch((width,) * 32, width): cost((width,) * 32, width) for width in (30, 45, 60, 90)}
    found = calibrate(PricedModel(Clock(monkeypatch), cost), [], list(own), slow_steps=own).predict(epoch_of())
    assert found.seconds == pytest.approx(real_epoch(cost), rel=0.05)
    assert not found.extrapolated


def test_growth_among_a_few_short_batches_is_not_taken_for_attention(monkeypatch):
    def cost(lengths, width):
        return 0.03 + 1e-3 * len(lengths) * width * (1.5 if width > 4 else 1)

    found = calibrate(PricedModel(Clock(monkeypatch), lambda *batch: 2 * cost(*batch)), [], SEEN)
    prediction = found.predict(epoch_of("fixed", rows=[1600] * 32))
    assert prediction.low < 2 * cost([1600] * 32, 1600) < prediction.high
