import itertools

import numpy as np
import pytest

from jupyter_rnnprof.benchmark.time_fit import fit_terms, nonnegative_least_squares, sizes_of
from jupyter_rnnprof.results.batch import Batch

SIZES = sizes_of([Batch((width,) * rows, width) for rows in (1, 4, 32, 128) for width in (2, 10, 50, 250)])
TERMS = ("padded", "call", "width", "pairs", "rows")
SECONDS = 1e-3 + 1e-5 * SIZES.rows * SIZES.width


@pytest.mark.parametrize("seed", range(20))
def test_the_solution_is_the_best_of_all_subsets_with_no_negative_coefficient(seed):
    random = np.random.default_rng(seed)
    columns, target = random.normal(size=(8, 4)), random.normal(size=8)
    best = np.linalg.norm(target)
    for used in itertools.product([False, True], repeat=4):
        solution = np.linalg.lstsq(columns[:, used], target, rcond=None)[0]
        if (solution >= 0).all():
            best = min(best, np.linalg.norm(columns[:, used] @ solution - target))
    found = nonnegative_least_squares(columns, target)
    assert (found >= 0).all()
    assert np.linalg.norm(columns @ found - target) == pytest.approx(best)


def test_noise_does_not_bring_in_a_quadratic_term():
    seconds = SECONDS * np.random.default_rng(0).lognormal(0, 0.03, 16)
    coefficients, error = fit_terms(TERMS, SIZES, seconds, seconds, np.ones(16))
    assert coefficients == pytest.approx({"call": 1e-3, "padded": 1e-5}, rel=0.05)
    assert 0.01 < error < 0.06


def test_one_slow_run_widens_the_error_more_than_it_moves_the_fit():
    seconds = SECONDS * np.where(np.arange(16) == 10, 4, 1)
    coefficients, error = fit_terms(TERMS, SIZES, seconds, seconds, np.ones(16))
    assert coefficients["padded"] == pytest.approx(1e-5, rel=0.05)
    assert error > 0.1
