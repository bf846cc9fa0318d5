"""One plan: its order, its promises and its reasons, on made-up runs."""

import itertools
from dataclasses import replace

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.advice.verdict import verdict
from jupyter_rnnprof.results.batch import Batch
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.formula import Factor, Formula, Term
from jupyter_rnnprof.results.layer import Layer, Scaling
from jupyter_rnnprof.results.loop import UserLoop
from jupyter_rnnprof.results.phase import Phase
from jupyter_rnnprof.results.timing import Step, Timing
from jupyter_rnnprof.support.formatting import percent
from jupyter_rnnprof.views.panel import findings
from jupyter_rnnprof.views.panel.sections import build
from jupyter_rnnprof.views.text import summary
from tests.advice.test_verdict import MENDED, SAME_PACKED, compared, options
from tests.predict.made_up import HEAD, RNN, Clock, shuffled, tagger
from tests.predict.test_observed import passes
from tests.results.leaks import LOSS, REVERSE, leaking

RATES = {"dense": (1e-4, 0, 0), "packed": (0, 1e-4, 4e-4), "accelerated": (0, 3e-5, 4e-4)}
UNSURE = {"dense": (1e-4, 0, 0), "packed": (0, 4e-5, 0)}


def positions(batches):
    return sum(len(batch) * max(batch) for batch in batches)


def bucketed(rows, size, seeds=(0,)):
    return [[rows[i] for i in batch] for seed in seeds for batch in rp.BucketBatchSampler(rows, size, seed=seed)]


def test_the_plan_has_both_changes_their_total_gain_and_the_waste_that_stays():
    batches = shuffled()
    result = tagger(batches, calibration=Clock("dense", RATES), leak_check=SAME_PACKED)
    found, real = verdict(result), sum(map(sum, batches))
    after = RNN * real + HEAD * positions(bucketed([*itertools.chain(*batches)], 32))
    assert found.advised.name == "bucket+accelerate"
    assert found.advised.waste == pytest.approx(1 - (RNN + HEAD) * real / after)
    assert found.advised.flop_ceiling == pytest.approx(result.forward.macs / after)
    assert found.sentence == (
        f"Bucket by length, pack and use rp.accelerate: the whole cell would run {found.advised.gain:.1f}× as fast "
        f"(predicted), and the padding waste would fall from {percent(result.forward.waste)} to "
        f"{percent(found.advised.waste)}."
    )


def test_packing_leaves_the_waste_of_the_layers_that_are_not_packed():
    pack = options(verdict(tagger([[10, 90]], leak_check=SAME_PACKED)))["pack"]
    assert pack.waste == pytest.approx(HEAD * 80 / (RNN * 100 + HEAD * 180))


def test_ten_epochs_are_promised_what_their_rows_can_give():
    rows = shuffled(1, 100)[0]
    seen = passes(rows, 10, 32)
    found = verdict(tagger(seen, calibration=Clock()))
    promised = options(found)["bucket"].flop_ceiling
    assert promised == pytest.approx(positions(seen) / positions(bucketed(rows, 32, range(10))))
    assert "10 times over the same 100 rows" in found.notes[-1]


@pytest.mark.parametrize("count", [128, 1280])
def test_bucketing_is_not_offered_to_a_cell_that_buckets(count):
    batches = bucketed(shuffled(1, count)[0], 32, range(3))
    assert not {"bucket", "sort", "trim"} & options(verdict(tagger(batches, calibration=Clock()))).keys()


def test_a_cell_that_stopped_early_is_promised_what_its_whole_data_set_gives():
    rows = shuffled(1, 6400)[0]
    early = tagger([rows[start : start + 32] for start in range(0, 256, 32)], loop=UserLoop(dataset_rows=6400))
    real = 1 - sum(rows) / positions(bucketed(rows, 32))
    assert options(verdict(early))["bucket"].waste == pytest.approx(real, abs=0.03)


def test_sorting_by_one_sequence_is_not_promised_to_trim_another():
    sources, targets = [[10, 90], [11, 91]], [[50, 6], [5, 51]]
    formula = Formula(tuple((1, Term(1, (Factor("T", sequence),))) for sequence in (0, 1)))
    result = tagger(
        sources,
        layers=(Layer("net", "Net", 2, 1, Cost(362 + 202, 202 + 112), Cost(0, 0)),),
        scaling=(Scaling("net", formula, Formula()),),
        sequence_ratios=(1.0, 112 / 202),
    )
    both = (Batch(tuple(a), max(a), 0, "right", (tuple(b),), (max(b),)) for a, b in zip(sources, targets, strict=True))
    sort = options(verdict(replace(result, batches=tuple(both), calibration=Clock())))["sort"]
    assert sort.gain == pytest.approx(10 / (1 + 9 * (204 + 202) / (362 + 202)), rel=0.01)
    assert sort.flop_ceiling == pytest.approx((362 + 202) / (204 + 202))


def test_batches_that_are_padded_to_a_multiple_are_promised_to_stay_so():
    def rounded(batches):
        return [Batch(tuple(rows), -(-max(rows) // 8) * 8) for rows in batches]

    batches = shuffled(20)
    before, after = (
        sum(one.padded_positions for one in rounded(each))
        for each in (batches, bucketed([*itertools.chain(*batches)], 32))
    )
    result = tagger(batches)
    layers = tuple(
        replace(one, forward=Cost(macs * before, None)) for one, macs in zip(result.layers, (RNN, HEAD), strict=True)
    )
    found = verdict(replace(result, batches=tuple(rounded(batches)), layers=layers))
    assert options(found)["bucket"].flop_ceiling == pytest.approx(before / after)


@pytest.mark.parametrize("signs", [{"loop": UserLoop(dataset_rows=128)}, {"steps": (Step(0, 1, 1, 1),)}])
def test_two_sources_of_batches_are_not_taken_for_two_epochs_of_one(signs):
    found = verdict(tagger(shuffled(4) + shuffled(4, name="ljspeech"), calibration=Clock(), **signs))
    assert not {"bucket", "sort", "truncate"} & options(found).keys()
    assert "not those of one data set" in found.notes[0]
    assert not found.sentence.startswith("Leave it")


def test_validation_keeps_its_waste_when_training_is_regrouped():
    result = tagger([[10, 90], [11, 91], [20, 60]])
    training, validation = (Cost((RNN + HEAD) * a, (RNN + HEAD) * b) for a, b in ((362, 202), (120, 80)))
    result = replace(
        result,
        batches=tuple(replace(batch, step=step) for step, batch in enumerate(result.batches)),
        phases=(Phase(True, (0, 1), training, Cost(0, 0), 4.0), Phase(False, (2,), validation, Cost(0, 0), 2.0)),
    )
    assert options(verdict(result))["sort"].waste == pytest.approx(1 - (202 + 80) / (204 + 120))


def test_nothing_is_promised_from_formulas_that_miss_the_cells_own_count():
    result = tagger(calibration=Clock())
    twice = tuple(replace(layer, forward=Cost(2 * layer.forward.macs, None)) for layer in result.layers)
    bucket = options(verdict(replace(result, layers=twice)))["bucket"]
    assert (bucket.flop_ceiling, bucket.waste) == (None, None)


def test_a_leak_comes_before_speed():
    found = verdict(tagger(calibration=Clock(), leak_check=leaking(LOSS)))
    assert found.sentence.startswith("First mend the leak. Then bucket by length: ")


def test_a_plan_for_a_leak_that_packing_mends_packs_even_if_bucketing_alone_is_faster():
    slow = {"dense": (1e-4, 0, 0), "packed": (0, 1.5e-4, 4e-4)}
    found = verdict(tagger(calibration=Clock("dense", slow), leak_check=MENDED))
    assert found.advised.name == "bucket+pack"
    assert "which mends the leak" in found.sentence
    assert "would leave the leak" in found.notes[0]


def test_a_leak_that_the_plan_mends_has_no_second_fix():
    result = tagger(calibration=Clock("dense", RATES), leak_check=MENDED)
    text = summary(result)
    assert verdict(result).advised.code.splitlines()[-1] in text
    assert REVERSE.code.splitlines()[-1] not in text
    assert "part of the plan" in str(build(result)[0].opening)


def test_the_headline_figure_for_packing_says_whether_the_plan_packs():
    def detail(rates, packed, winner="packed"):
        comparison = replace(compared("dense", packed=packed, dense=9), winner=winner)
        result = tagger(calibration=Clock("dense", rates), leak_check=SAME_PACKED, comparison=comparison)
        advised = verdict(result).advised
        return advised.name, next(one.detail for one in findings.figures(result, advised) if "Packing" in one.label)

    assert detail({"dense": (1e-4, 0, 0), "packed": (0, 1e-4, 0)}, 7) == ("bucket", "than dense; not in the plan")
    assert detail({"dense": (1e-4, 0, 0), "packed": (0, 1e-4, 0)}, 1) == ("pack", "than dense; in the plan")
    assert detail(RATES, 12, "dense") == ("bucket+accelerate", "than dense; it gains only as in the plan")


def test_leave_it_gives_its_reason_for_passing_over_a_large_gain():
    found = verdict(tagger([[10] * 8] * 30 + [[1000] * 8], calibration=Clock(rates={"dense": (1e-5, 0, 0)})))
    assert found.sentence.startswith("Leave it")
    assert found.options[1].gain >= 1.5
    assert (
        f'"{found.options[1].title}" would be {found.options[1].gain:.1f}× as fast, at a cost. Loses' in found.sentence
    )


@pytest.mark.parametrize(("batches", "advised"), [([[85, 90]], None), (shuffled(), "bucket")])
def test_a_wide_spread_is_said_and_leaves_the_choice_to_the_flops(batches, advised):
    found = verdict(tagger(batches, calibration=Clock("dense", UNSURE, error=5), leak_check=SAME_PACKED))
    assert (found.advised and found.advised.name) == advised
    assert "anywhere from" in found.sentence
    assert "busy" in found.sentence


def test_a_large_time_outside_the_model_is_not_left():
    timing, comparison = Timing("host", 10, 2, 4, loading=4), compared("dense", packed=6, dense=6)
    assert verdict(tagger([[89, 90]], timing=timing, comparison=comparison)).advised.name == "loader"


class TestOnABusyMachine:
    @pytest.fixture
    def _quiet_machine(self):
        """The real thresholds hold."""

    @pytest.mark.parametrize(
        "signs",
        [
            {"timing": Timing("host", 10, 3, 6, contention=0.5)},
            {"calibration": Clock("dense", RATES, contention=0.5)},
            {"calibration": Clock("dense", RATES, scatter=0.6)},
            {"comparison": replace(compared("dense", packed=1, dense=9), contention=0.5)},
        ],
    )
    def test_the_plan_says_so_and_follows_the_flops(self, signs):
        found = verdict(tagger(**{"calibration": Clock("dense", RATES), "leak_check": SAME_PACKED, **signs}))
        assert "busy" in found.sentence
        assert f"{found.advised.flop_ceiling:.1f}× fewer FLOPs" in found.sentence
        assert "as fast" not in found.sentence

    def test_the_advice_is_the_same_whatever_the_times_were(self):
        clocks = (Clock("dense", {**RATES, "accelerated": (0, rate, 0)}, contention=0.5) for rate in (1e-6, 1e-4, 1))
        assert len({verdict(tagger(calibration=one, leak_check=SAME_PACKED)).advised.name for one in clocks}) == 1

    def test_it_is_never_leave_it(self):
        quiet = tagger([[89, 90]], comparison=compared("dense", packed=6, dense=6))
        busy = verdict(replace(quiet, timing=replace(quiet.timing, contention=0.4)))
        assert (verdict(quiet).advised.name, busy.advised) == ("leave", None)
        assert "busy" in busy.sentence
        assert "leave it" not in busy.sentence.lower()

    def test_one_interruption_of_a_very_short_cell_is_no_sign(self):
        timing = Timing("host", 0.01, 0.003, 0.006, contention=0.5)
        assert "busy" not in str(verdict(tagger(timing=timing, calibration=Clock(contention=0.02))))
