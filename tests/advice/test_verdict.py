"""The verdict on made-up runs, whose gains can be worked out by hand."""

from dataclasses import replace

import pytest

from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.predict.what_if import what_if
from jupyter_rnnprof.results.calibration import REST
from jupyter_rnnprof.results.comparison import Comparison
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.decoding import Decoding
from jupyter_rnnprof.results.phase import Phase
from jupyter_rnnprof.results.timing import Timing
from tests.predict.made_up import HEAD, RNN, Clock, shuffled, tagger
from tests.results.leaks import CLEAN, LOSS, POOLED, REVERSE, UNCHECKED, leaking, with_effect

TWO = [[10, 90], [11, 91]]  # 362 steps as they are, and 204 sorted; 202 are real.
SAME_DENSE, SAME_PACKED = with_effect(CLEAN, "dense", 0.0), with_effect(CLEAN, "packed", 0.0)
MENDED = with_effect(leaking(REVERSE), "packed", 0.4, mends=True)


def compared(written, outputs=0.0, error=0.02, **seconds):
    spread = {variant: (each / (1 + error), each * (1 + error)) for variant, each in seconds.items()}
    return Comparison("", seconds, spread, written=written, output_difference=outputs, state_difference=0.5)


def options(found):
    return {option.name: option for option in found.options}


def test_a_gain_is_on_the_whole_cell_beside_its_flop_ceiling():
    sort = options(verdict(tagger(TWO, model_seconds=6, wall=10, calibration=Clock())))["sort"]
    assert sort.gain == pytest.approx(10 / (4 + 6 * 204 / 362))
    assert (sort.basis, sort.flop_ceiling) == ("predicted", pytest.approx(362 / 204))
    assert sort.interval[0] < sort.gain < sort.interval[1]


def test_the_advised_option_leads_and_the_rest_follow_by_gain():
    found = verdict(tagger(calibration=Clock()))
    assert found.options[0] is found.advised
    assert found.advised.name == "bucket"
    gains = [option.gain for option in found.options[1:]]
    assert gains == sorted(gains, reverse=True)
    assert all(option.cost and (option.code or option.name == "leave") for option in found.options)
    assert f"{found.advised.gain:.1f}×" in found.sentence
    assert found.advised.code.splitlines()[-1] in str(found)


def test_sorting_is_advised_only_without_training():
    batches = [[10, 10, 10, 90], [10, 90, 90, 90]]
    assert verdict(tagger(batches, calibration=Clock(), training=False)).advised.name == "sort"
    assert verdict(tagger(batches, calibration=Clock())).advised.name != "sort"


def test_acceleration_has_its_measured_gain():
    found = verdict(tagger(TWO, packed=True, comparison=compared("packed", 0.3, packed=8, dense=4, accelerated=2)))
    assert (found.advised.name, found.advised.basis) == ("accelerate", "measured")
    assert found.advised.gain == pytest.approx(10 / (10 - 8 + 2))
    assert found.advised.flop_ceiling == 1
    assert "rp.accelerate(net)" in found.advised.code
    assert options(found)["unpack"].flop_ceiling == pytest.approx((RNN * 202 + HEAD * 362) / ((RNN + HEAD) * 362))


def test_two_changes_are_advised_together_when_that_beats_each():
    rates = {"packed": (0, 1e-5, 4e-4), "dense": (1e-4, 0, 0), "accelerated": (0, 2e-6, 1e-4)}
    found = verdict(tagger(packed=True, calibration=Clock("packed", rates)))
    assert found.advised.name == "bucket+accelerate"
    assert "BucketBatchSampler" in found.advised.code
    assert "rp.accelerate" in found.advised.code
    assert [part.count("import jupyter_rnnprof") for part in found.advised.code.split("# Run the rest")] == [1, 1]
    assert "bucket+unpack" not in options(found)


@pytest.mark.parametrize(
    ("layers", "check", "advised", "cost"),
    [
        (0.3, SAME_DENSE, "unpack", "shown to stay the same"),
        (0.0, with_effect(CLEAN, "dense", 2.85), "leave", "Wrong results"),
        (0.0, CLEAN, "leave", "not shown"),
        (0.0, None, "leave", "not shown"),
    ],
)
def test_dense_is_judged_on_the_models_results_whatever_the_layers_outputs_do(layers, check, advised, cost):
    comparison = compared("packed", layers, packed=8, dense=2)
    found = verdict(tagger([[10, 90]], packed=True, comparison=comparison, leak_check=check))
    assert (found.advised.name, options(found)["unpack"].harmful, found.warning) == (advised, advised == "leave", "")
    assert cost in options(found)["unpack"].cost


@pytest.mark.parametrize(
    ("check", "harmful", "cost"),
    [
        (SAME_PACKED, False, "shown to stay the same"),
        (MENDED, False, "tuning again"),
        (with_effect(leaking(POOLED), "packed", 0.2), True, "by up to 20%, and the leak would stay"),
        (UNCHECKED, True, "not shown"),
    ],
)
def test_packing_is_harmless_only_if_it_keeps_the_results_or_mends_them(check, harmful, cost):
    rates = {"packed": (0, 1e-5, 4e-4), "dense": (1e-4, 0, 0), "accelerated": (0, 2e-6, 1e-4)}
    found = options(verdict(tagger(calibration=Clock("dense", rates), leak_check=check)))
    assert ("bucket+accelerate" in found) != harmful
    for name in {"pack", "accelerate", "bucket+accelerate"} & found.keys():
        assert found[name].harmful == harmful
        assert cost in found[name].cost


def test_equal_real_results_do_not_cover_what_the_cell_does_with_the_padded_ones():
    def unpack(leak):
        return options(verdict(tagger(packed=True, leak_check=replace(SAME_DENSE, leaks=(leak,)))))["unpack"]

    assert unpack(replace(POOLED, layer=None)).harmful
    assert "The loss would change" in unpack(LOSS).cost


def test_packing_is_advised_at_a_loss_if_it_mends_a_leak():
    found = verdict(tagger([[10, 90]], comparison=compared("dense", packed=8, dense=2), leak_check=MENDED))
    assert (found.advised.name, found.advised.gain) == ("pack", pytest.approx(10 / 16))
    assert found.warning == REVERSE.sentence
    assert str(found).startswith(REVERSE.sentence)


@pytest.mark.parametrize("leak", [POOLED, LOSS])
def test_leave_it_is_never_said_over_a_leak(leak):
    comparison = compared("dense", error=0.3, packed=5, dense=6)
    found = verdict(tagger([[88, 90]], comparison=comparison, leak_check=leaking(leak)))
    assert (found.advised, options(found)["leave"].harmful) == (None, True)
    assert found.sentence.startswith("Mend the leak")


@pytest.mark.parametrize(
    ("check", "said"),
    [(leaking(POOLED), "results would change"), (leaking(LOSS), "loss would change"), (UNCHECKED, "could not be")],
)
def test_regrouping_stays_on_offer_and_says_what_it_would_do_to_the_results(check, said):
    found, clean = (options(verdict(tagger(width=200, calibration=Clock(), leak_check=one))) for one in (check, CLEAN))
    for name in ("trim", "bucket", "sort", "token-budget"):
        assert found[name].harmful == (name == "sort")
        assert said in found[name].cost
        assert "leak" not in clean[name].cost
    assert clean["trim"].cost.startswith("Nothing:")


def test_truncation_does_not_lead_by_being_fastest():
    batches = [[10] * 8] * 30 + [[1000] * 8]
    found = verdict(tagger(batches, calibration=Clock(rates={"dense": (1e-5, 0, 0), "packed": (0, 2e-5, 0)})))
    truncate = options(found)["truncate"]
    assert truncate.gain == pytest.approx(10 / (1 + 9 * 310 / 1300))
    assert f"{990 / 1300:.1%} of the positions" in truncate.cost
    assert found.advised.name == "leave"


def test_a_wide_interval_on_time_does_not_hide_a_gain_between_similar_batches():
    found = verdict(
        tagger(
            shuffled(name="librispeech"),
            calibration=Clock(rates={"dense": (1e-5, 0, 0), "packed": (0, 1e-4, 0)}, error=0.3),
        )
    )
    assert (found.advised.name, found.advised.gain) == ("bucket", pytest.approx(1.23, abs=0.03))


def test_a_gain_inside_the_noise_is_leave_it():
    clear = verdict(tagger([[80, 90]], comparison=compared("dense", packed=5, dense=6), leak_check=SAME_PACKED))
    assert clear.advised.name == "pack"
    noisy = verdict(tagger([[85, 90]], comparison=compared("dense", error=0.3, packed=5, dense=6)))
    assert noisy.sentence.startswith("Leave it")


@pytest.mark.parametrize(
    ("timing", "name", "gain"),
    [
        (Timing("host", 10, 1, 1, loading=7), "loader", 10 / 3),
        (Timing("host", 10, 1, 1, optimizer=6, fusable=6), "optimizer", 10 / 4),
        (Timing("host", 10, 1, 1, optimizer=6), "accumulate", 10 / 4),
        (Timing("host", 10, 1, 1), "outside", 10 / 2),
    ],
)
def test_time_outside_the_model_comes_first(timing, name, gain):
    found = verdict(tagger(timing=timing, calibration=Clock()))
    assert (found.advised.name, found.advised.gain, found.advised.basis) == (name, pytest.approx(gain), "upper bound")
    assert "80% of the cell's time is outside the model" in found.sentence
    assert options(found)["bucket"].gain < 10 / 8


@pytest.mark.parametrize("result", [tagger(), tagger(calibration=Clock(), timing=Timing("none", 1, None, None))])
def test_flops_are_never_offered_as_a_speed_up(result):
    found = verdict(result)
    assert found.advised is None
    assert {option.gain for option in found.options if option.name != "leave"} == {None}
    assert options(found)["bucket"].flop_ceiling > 2
    assert "×" not in found.sentence


def test_one_batch_says_nothing_about_reordering():
    found = verdict(tagger(shuffled(1) * 5, width=200, calibration=Clock()))
    assert set(options(found)) == {"trim", "pack", "leave"}
    assert "One batch" in found.notes[0]


@pytest.mark.parametrize(
    "result",
    [
        tagger([[10, 90]], packed=True),
        tagger([[10, 90]], layers=tagger().layers[1:], calibration=Clock()),
        tagger([[10, 90]], comparison=compared("dense", packed=8, dense=2)),
    ],
)
def test_leave_it_is_not_said_of_options_that_were_never_judged(result):
    found = verdict(result)
    assert found.advised is None
    assert found.sentence.startswith("Padding is 44% of the positions")


def test_other_lengths_are_judged_under_the_cells_policy():
    found = verdict(tagger([[3, 5]], width=8, calibration=Clock()), [10, 11, 90, 91])
    assert options(found)["sort"].flop_ceiling == pytest.approx(4 * 91 / 204)


def test_what_is_unknown_is_said():
    assert "lengths are unknown" in verdict(tagger([])).sentence
    assert "lengths are unknown" in verdict(tagger([], model_seconds=1)).sentence
    assert "No model ran" in str(verdict(tagger([], layers=(), scaling=())))
    unfitted = replace(tagger(calibration=Clock()), scaling=())
    assert (verdict(unfitted).advised.name, verdict(unfitted).advised.flop_ceiling) == ("bucket", None)


def test_every_gain_from_a_variant_agrees_with_the_comparison():
    """The calibration has acceleration ten times too slow, and the cell's own time holds one-off set-up."""
    rates = {"packed": (0, 1e-4, 0), "dense": (1e-4, 0, 0), "accelerated": (0, 2.8e-4, 0), REST: (0, 1e-5, 0)}
    comparison = compared("packed", 0.3, packed=0.5, dense=0.4, accelerated=0.1)
    result = tagger(packed=True, model_seconds=10, calibration=Clock("packed", rates), comparison=comparison)
    expected = 1 / (0.1 + 0.9 * 0.1 / 0.5)
    for found in (verdict(result), verdict(result, "ljspeech")):
        assert (found.advised.name, found.advised.gain) == ("accelerate", pytest.approx(expected))
    assert what_if(result).seconds / what_if(result, way="accelerated").seconds == pytest.approx(expected)


@pytest.mark.parametrize(("dense", "advised"), [(1.6, "accelerate"), (0.5, "unpack")])
def test_dense_displaces_acceleration_only_when_surely_faster(dense, advised):
    comparison = compared("packed", error=0.2, packed=9, dense=dense, accelerated=2)
    found = verdict(tagger([[10, 90]], packed=True, comparison=comparison, leak_check=SAME_DENSE))
    assert found.advised.name == advised


def test_regrouping_leaves_the_time_of_validation_as_it_is():
    result = tagger(TWO, model_seconds=6, wall=10, calibration=Clock())
    training = Phase(True, (0, 1), result.forward, result.backward, 4.0)
    result = replace(result, phases=(training, Phase(False, (2,), Cost(0, 0), Cost(0, 0), 2.0)))
    assert options(verdict(result))["sort"].gain == pytest.approx(10 / (4 + 2 + 4 * 204 / 362))


def test_a_model_of_one_width_is_offered_no_other():
    found = verdict(replace(tagger(TWO, calibration=Clock()), one_width=True))
    assert not {"trim", "bucket", "sort", "token-budget", "truncate"} & options(found).keys()


@pytest.mark.parametrize(
    ("ended", "useful", "answer"),
    [
        (0.3, 0.6, "30% on rows that had ended and 10% on padded inputs. Batch inputs"),
        (0, 0.6, "spent 40% on padded inputs. If there are more inputs than one batch holds, sort"),
        (0, 1, "No waste was found"),
    ],
)
def test_generation_is_told_where_its_waste_comes_from(ended, useful, answer):
    result = tagger(TWO, training=False)
    macs = result.forward.macs
    decoding = Decoding(Cost(0, 0), Cost(macs, round(useful * macs)), 9, 3, round(ended * macs))
    assert answer in verdict(replace(result, decoding=decoding)).sentence


def test_waste_with_no_padding_is_not_called_none():
    result = tagger([[10, 10], [12, 12]], calibration=Clock())
    layers = tuple(replace(one, forward=Cost(100, 70)) for one in result.layers)
    assert "each sequence alone would cost 30% less" in verdict(replace(result, layers=layers)).sentence
