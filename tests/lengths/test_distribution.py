import numpy as np
import pytest

from jupyter_rnnprof.lengths.distribution import Lengths
from jupyter_rnnprof.lengths.families import FAMILIES, fit, normal, uniform
from jupyter_rnnprof.lengths.presets import PRESETS, preset
from jupyter_rnnprof.support.errors import InputError


def test_figures_are_python_ints():
    lengths = Lengths.from_rows(np.array([200, 0, 200, 3], dtype=np.uint8))
    figures = [lengths.count, lengths.total, lengths.longest, lengths.zeros, lengths.quantile(0.5)]
    assert figures == [4, 403, 200, 1, 3]
    assert {type(figure) for figure in figures} == {int}
    assert "1 of length zero" in repr(lengths)


def test_equal_histograms_are_one_value_that_cannot_change():
    lengths = Lengths.from_rows([5, 3, 5])
    assert {lengths} == {Lengths.from_histogram([5, 9, 3, 5], [1, 0, 1, 1], "other")}
    assert lengths != Lengths.from_rows([5, 3])
    with pytest.raises(ValueError, match="read-only"):
        lengths.counts[0] = 2


def test_a_sample_is_seeded_and_without_replacement():
    lengths = Lengths.from_rows(range(50))
    assert sorted(lengths.sample(50)) == list(range(50))
    assert lengths.sample(9, 1).tolist() == lengths.sample(9, 1).tolist() != lengths.sample(9, 2).tolist()
    assert len(lengths.sample(80)) == 80


def test_presets_have_their_published_sizes():
    assert [preset(name).count for name in PRESETS] == [16_279_552, 88_641, 12_544, 28_539, 12_500]
    wikipedia = preset("Wikipedia")
    assert 512 * wikipedia.count / wikipedia.total == pytest.approx(2.0013, abs=5e-5)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("uniform", {"low": 3, "high": 99}),
        ("normal", {"mean": 120, "std": 25}),
        ("lognormal", {"median": 40, "sigma": 0.6}),
        ("bimodal", {"short_mean": 30, "short_std": 8, "long_mean": 200, "long_std": 40, "long_share": 0.2}),
    ],
)
def test_a_fit_recovers_the_parameters(family, parameters):
    lengths = FAMILIES[family](**parameters, count=1_234_567)
    assert lengths.count == 1_234_567
    assert fit(family, lengths) == pytest.approx(parameters, rel=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_to_one_length_gives_it_back(family):
    lengths = Lengths.from_rows([7] * 4)
    assert FAMILIES[family](**fit(family, lengths), count=4) == lengths


def test_uniform_includes_both_ends_and_bells_stop_at_one():
    assert uniform(1, 4, count=8).rows().tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    assert normal(2, 10).shortest == 1
    with pytest.raises(InputError, match="std"):
        normal(2, -1)
