"""Fitting a time to a batch's shape: non-negative least squares on relative errors, keeping few terms."""

import math
from collections.abc import Sequence

import numpy as np

from ..results.batch import Batch
from ..results.calibration import TERMS, Sizes
from ..support.arrays import Floats
from .workload import is_ragged

_ROUNDS = 3
_OUTLIER = 0.15  # Relative errors beyond this count in proportion, not squared.
_NOISE = 0.03  # No term is kept for explaining errors smaller than this.


def sizes_of(batches: Sequence[Batch]) -> Sizes:
    rows = [(len(b.lengths), b.width, max(b.lengths), b.real_positions, is_ragged(b)) for b in batches]
    return Sizes(*np.array(rows, dtype=np.float64).T)


def fit_terms(
    names: Sequence[str], sizes: Sizes, wanted: Floats, scale: Floats, weights: Floats
) -> tuple[dict[str, float], float]:
    """Coefficients that give ``wanted``, with errors taken relative to ``scale``; and the error to expect elsewhere.

    That error is the root mean square when each batch is left out of the fit in turn. Where two terms do equally well,
    the earlier one stays.
    """
    columns = np.stack([TERMS[name](sizes) / scale for name in names], axis=1)
    norms = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    columns, target = columns / norms, wanted / scale
    trust = weights
    for _ in range(_ROUNDS):
        solution = _sparse(columns * trust[:, None], target * trust)
        errors = np.abs(columns @ solution - target)
        trust = weights * np.sqrt(_OUTLIER / np.maximum(errors, _OUTLIER))
    basis = np.linalg.qr((columns * trust[:, None])[:, solution > 0])[0]
    left_out = errors / np.maximum(1 - (basis**2).sum(axis=1), 0.2)
    error = math.sqrt(np.average(left_out**2, weights=weights**2))
    return {name: float(value) for name, value in zip(names, solution / norms, strict=True) if value > 0}, error


def _sparse(columns: Floats, target: Floats) -> Floats:
    """Drop terms, the last first, while the information criterion allows it."""
    count = len(target)

    def attempt(used: list[int]) -> tuple[float, Floats]:
        solution = np.zeros(columns.shape[1])
        solution[used] = nonnegative_least_squares(columns[:, used], target)
        squares = float(np.mean((columns @ solution - target) ** 2))
        return count * math.log(squares + _NOISE**2) + 2 * np.count_nonzero(solution), solution

    used = list(range(columns.shape[1]))
    score, solution = attempt(used)
    for term in reversed(range(columns.shape[1])):
        fewer = [other for other in used if other != term]
        if solution[term] == 0:
            used = fewer
        elif fewer and (other := attempt(fewer))[0] <= score + 1e-9:
            used, (score, solution) = fewer, other
    return solution


def nonnegative_least_squares(columns: Floats, target: Floats) -> Floats:
    """The active-set method of Lawson and Hanson."""
    solution = np.zeros(columns.shape[1])
    free = np.zeros(columns.shape[1], dtype=bool)
    for _ in range(3 * len(solution)):
        slopes = np.where(free, 0.0, columns.T @ (target - columns @ solution))
        if slopes.max() < 1e-10:
            break
        free[slopes.argmax()] = True
        while free.any():
            trial = np.zeros_like(solution)
            trial[free] = np.linalg.lstsq(columns[:, free], target, rcond=None)[0]
            blocked = np.flatnonzero(free & (trial <= 0))
            if not blocked.size:
                solution = trial
                break
            shares = solution[blocked] / np.maximum(solution[blocked] - trial[blocked], 1e-300)
            solution = solution + shares.min() * (trial - solution)
            solution[blocked[shares.argmin()]] = 0.0
            free &= solution > 0
    return solution
