"""Length distributions made from a few parameters, and their fits to observed lengths.

Nothing here is random: the rows stand at evenly spaced quantiles, so the same parameters give the same histogram.
Rows that would be shorter than one position have length 1.
"""

import math
from collections.abc import Callable
from functools import cache
from numbers import Real
from statistics import NormalDist

import numpy as np

from ..support.arrays import Floats
from ..support.errors import InputError
from .distribution import MAX_LENGTH, Lengths, whole_number

DEFAULT_ROWS = 10_000
_MAX_QUANTILES = 100_000


def uniform(low: float, high: float, count: int = DEFAULT_ROWS) -> Lengths:
    """Every length from ``low`` to ``high``, both included, equally often."""
    low, high = whole_number(low, "low", 0), whole_number(high, "high", 0)
    if high < low:
        raise InputError(f"low is {low}, above high at {high}. Swap them.")
    points = _points(count)
    return _histogram(low + np.floor((np.arange(points) + 0.5) / points * (high - low + 1)), count, "uniform")


def normal(mean: float, std: float, count: int = DEFAULT_ROWS) -> Lengths:
    """A bell curve, rounded to whole positions."""
    return _histogram(_bell(mean, std, _points(count)), count, "normal")


def lognormal(median: float, sigma: float, count: int = DEFAULT_ROWS) -> Lengths:
    """Lengths whose natural logarithm has standard deviation ``sigma``: the long tail of most text."""
    _check(median=median, sigma=sigma)
    logs = np.minimum(sigma * _standard_quantiles(_points(count)), 50)
    return _histogram(np.maximum(1, np.rint(median * np.exp(logs))), count, "log-normal")


def bimodal(
    short_mean: float, short_std: float, long_mean: float, long_std: float, long_share: float, count: int = DEFAULT_ROWS
) -> Lengths:
    """Two bell curves, with ``long_share`` of the rows under the second."""
    _check(long_share=long_share, short_mean=short_mean, short_std=short_std, long_mean=long_mean, long_std=long_std)
    if long_share > 1:
        raise InputError(f"long_share is {long_share!r}. Give a number from 0 to 1.")
    points = _points(count)
    long = round(points * long_share)
    both = np.concatenate([_bell(short_mean, short_std, points - long), _bell(long_mean, long_std, long)])
    return _histogram(both, count, "bimodal")


FAMILIES: dict[str, Callable[..., Lengths]] = {
    "uniform": uniform,
    "normal": normal,
    "lognormal": lognormal,
    "bimodal": bimodal,
}


def fit(family: str, lengths: Lengths) -> dict[str, float]:
    """The maximum-likelihood parameters, as keywords for ``FAMILIES[family]``."""
    values, counts = lengths.values.astype(np.float64), lengths.counts.astype(np.float64)
    match family:
        case "uniform":
            return {"low": lengths.shortest, "high": lengths.longest}
        case "normal":
            return {"mean": lengths.mean, "std": lengths.std}
        case "lognormal":
            centre, sigma = _moments(np.log(np.maximum(values, 1)), counts)
            return {"median": math.exp(centre), "sigma": sigma}
        case "bimodal":
            return _fit_two_bells(values, counts)
    raise InputError(f"{family!r} is not a distribution. Choose one of {', '.join(FAMILIES)}.")


def _fit_two_bells(values: Floats, counts: Floats) -> dict[str, float]:
    """Expectation-maximisation, starting from a split at the mean."""
    in_long = (values > np.average(values, weights=counts)).astype(np.float64) if values.size > 1 else np.array([0.5])
    for _ in range(100):
        weights = (counts * (1 - in_long), counts * in_long)
        bells = [(*_moments(values, weight), float(weight.sum() / counts.sum())) for weight in weights]
        # A bell that has shrunk onto one length keeps the width of the rounding, or its density would be infinite.
        short, long = (
            math.log(share / max(std, 0.3)) - 0.5 * ((values - mean) / max(std, 0.3)) ** 2 for mean, std, share in bells
        )
        in_long, before = np.exp(long - np.logaddexp(short, long)), in_long
        if np.abs(in_long - before).max() < 1e-4:
            break
    (short_mean, short_std, _share), (long_mean, long_std, long_share) = sorted(bells)
    return {
        "short_mean": short_mean,
        "short_std": short_std,
        "long_mean": long_mean,
        "long_std": long_std,
        "long_share": long_share,
    }


def _moments(values: Floats, weights: Floats) -> tuple[float, float]:
    mean = float(np.average(values, weights=weights))
    return mean, math.sqrt(np.average((values - mean) ** 2, weights=weights))


def _bell(mean: float, std: float, points: int) -> Floats:
    _check(mean=mean, std=std)
    return np.maximum(1.0, np.rint(mean + std * _standard_quantiles(points)))


def _standard_quantiles(points: int) -> Floats:
    shares, scores = _normal_table()
    return np.interp((np.arange(points) + 0.5) / max(points, 1), shares, scores)


@cache
def _normal_table() -> tuple[Floats, Floats]:
    scores = np.linspace(-6, 6, 4801)
    return np.array([NormalDist().cdf(score) for score in scores.tolist()]), scores


def _points(count: int) -> int:
    return min(whole_number(count, "count"), _MAX_QUANTILES)


def _histogram(points: Floats, count: int, name: str) -> Lengths:
    if points.max() > MAX_LENGTH:
        raise InputError(f"This {name} distribution has lengths over the limit of {MAX_LENGTH:,}. Narrow it.")
    return Lengths.from_histogram(*np.unique(points, return_counts=True), name).scaled(count)


def _check(**parameters: float) -> None:
    for name, value in parameters.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"{name} is {value!r}. Give a finite number of at least 0.")
