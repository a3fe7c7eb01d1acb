"""Confidence intervals, from standard errors or from bootstrap draws. An estimate with no error gets NaN."""

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from mcqr_dist.arrays import Floats

Interval = tuple[Floats, Floats]


def normal_interval(estimates: Floats, std_error: Floats, degrees: Floats, level: float) -> Interval:
    half = stdtrit(degrees, (1 + level) / 2) * std_error
    return estimates - half, estimates + half


def percentile_interval(estimates: Floats, draws: Floats, degrees: Floats, level: float) -> Interval:
    """The draws' quantiles, moved out as far as t's are from the normal's, since few units make draws too narrow.

    There are few draws beyond half of each tail, so the rest of the way is made up by stretching.
    """
    reach = stdtrit(degrees, (1 + level) / 2)
    tails = np.maximum(ndtr(-reach), (1 - level) / 4)
    ends = np.empty((2, *estimates.shape))
    for at, tail in np.ndenumerate(tails):
        ends[:, *at] = np.quantile(draws[:, *at], [tail, 1 - tail], method="weibull")
    lower, upper = ends + (ends - estimates) * np.maximum(reach / -ndtri((1 - level) / 4) - 1, 0)
    return lower, upper


def simultaneous_interval(
    estimates: Floats, std_error: Floats, draws: Floats, degrees: Floats, level: float
) -> Interval:
    """Intervals that all hold at once, from the quantile of the largest standardised move among the draws."""
    largest = np.nan_to_num(np.abs((draws - estimates) / std_error)).reshape(len(draws), -1).max(axis=1)
    each = 1 - 2 * ndtr(-min(np.quantile(largest, level, method="weibull"), 8.0))
    return normal_interval(estimates, std_error, degrees, max(each, level))


def spread_of(draws: Floats) -> tuple[Floats, Floats]:
    """The standard deviations (d, 1 + p) of draws (B, d, 1 + p), and their correlation."""
    moves = (draws - draws.mean(axis=0)).reshape(len(draws), -1)
    units = np.maximum(np.abs(moves).max(axis=0), np.finfo(float).tiny)
    covariance = (moves / units).T @ (moves / units) / (len(draws) - 1) + 1e-30 * np.eye(len(units))
    spread = np.sqrt(np.diag(covariance))
    return (spread * units).reshape(draws.shape[1:]), covariance / np.outer(spread, spread)
