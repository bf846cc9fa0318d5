import json
import re
from dataclasses import replace

import pytest

import jupyter_rnnprof as rp
from jupyter_rnnprof.distributed.merge import merge
from jupyter_rnnprof.results.cost import Cost
from jupyter_rnnprof.results.decoding import Decoding
from jupyter_rnnprof.results.timing import NO_CLOCK, Timing
from jupyter_rnnprof.views.metrics import metrics
from tests.formats.samples import FOLDER
from tests.profiling import HEAD_MACS, LSTM_MACS, POSITIONS, ROWS, WIDTH, Dense, Tagger, floats, ids, profiled
from tests.results.simulated import MACS_PER_POSITION, job, run

BASE = run([[10, 5], [4, 4]])


def test_a_live_run_gives_its_figures_untimed_and_the_same_once_saved(tmp_path):
    live = profiled(Tagger(), ids(), backward=True)
    found = live.metrics()
    assert (live._result.comparison, live._result.calibration) == (None, None)
    flops, padding = 2 * ROWS * WIDTH * (LSTM_MACS + HEAD_MACS), pytest.approx(1 - POSITIONS / (ROWS * WIDTH))
    assert found == {
        "forward_flops": flops,
        "backward_flops": live.backward.flops,
        "steps": 1,
        "padding_waste_fraction": padding,
        "padding_share_fraction": padding,
        "leaks_found": 0,
        **{f"{name}_seconds": getattr(live.timing, name) for name in ("wall", "forward", "backward", "outside")},
    }
    live._session.calibrate(0.01)
    live.save(tmp_path / "run.json")
    assert rp.load(tmp_path / "run.json").metrics() == found


@pytest.mark.parametrize("name", ["profile-v1.json", "merged-v1.json", "ranks-v2", "leak-v2.json"])
def test_keys_and_values_are_what_any_tracker_takes(name):
    found = rp.load(FOLDER / name).metrics()
    assert all(re.fullmatch("[a-z_]+", key) and type(value) in (int, float) for key, value in found.items())
    assert json.loads(json.dumps(found, allow_nan=False)) == found != {}
    assert found.get("leaks_found") == (1 if name.startswith("leak") else None)


def test_what_is_unknown_is_left_out():
    blind = profiled(Dense(), floats(fill=None), options={"rerun": False}).metrics()
    assert [key for key in blind if "padding" in key or "leaks" in key] == []
    untimed = metrics(replace(BASE, timing=Timing(NO_CLOCK, 1.0, None, None)))
    assert [key for key in untimed if "seconds" in key] == []
    assert rp.load(FOLDER / "warm-up-only-v1.json").metrics() == {}


@pytest.mark.parametrize(
    ("result", "steps"),
    [
        (replace(BASE, uncounted={"aten.fft": 1}), "steps"),
        (replace(BASE, failure="KeyError"), "steps_at_least"),
        (merge(job([[[10, 5], [4, 4]]] * 2)[:1]), "steps_at_least"),
    ],
)
def test_a_lower_bound_has_a_key_of_its_own(result, steps):
    found = metrics(result)
    assert (found["forward_flops_at_least"], found[steps]) == (2 * 28 * MACS_PER_POSITION, 2)
    assert not {"forward_flops", "backward_flops"} & found.keys()


def test_generation_and_ranks_add_their_figures():
    decoding = Decoding(Cost(1, 1), Cost(2, 2), 30, 0, 0, 0.5, 1.0)
    found = metrics(merge([replace(each, decoding=decoding) for each in job([[[3, 1]]] * 2)]))
    added = {key: found[key] for key in found.keys() - metrics(BASE).keys()}
    assert added == {"generated_tokens": 60, "generated_tokens_per_second": 40, "ranks": 2, "missing_ranks": 0}
