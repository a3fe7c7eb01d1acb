"""A robust R², which can be compared between models of the same rows.

The spread of some values v is measured by L = min over m of the mean of 1 - exp(-(v - m)²/2h²), Welsch's bounded loss.
For Gaussian values of variance σ², (1 - L)⁻² - 1 is σ²/h². R² is one minus the ratio of this for the residuals and for
the response, so on Gaussian data it estimates the ordinary R². The width h depends on the response alone, and every row
counts, set aside or not. Two models of the same rows are therefore judged by one yardstick.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Search, ask, in_slabs
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.products import less_product, whiten
from mcqr_dist.quantiles import Quantiles, quantile
from mcqr_dist.solvers.solve import Solution

_WIDTH_LEVEL = 0.75  # h is this quantile of the distances from the median: 1.15σ, and a quarter of the rows may be wild
_SHIFTS = 5  # on Gaussian values each mean shift leaves 43% of the way to m, and a fifth of the excess loss
_CENTRING_ROWS = 2048
_FAR = 9.0  # widths; the loss is 1 from here on


def r_squared(problem: Problem, solution: Solution) -> Search[Floats]:
    """One number from 0 to 1 for each response, or NaN for a constant one."""
    responses, sample = problem.moments.y_quantiles.condensed(), problem.unscreened
    standard, widths = _standardised(responses)
    residuals = partial(_residuals, problem.pilot.colour() / widths[:, None], solution.slopes, solution.centre)
    if partly := len(sample) < problem.moments.n_rows:
        sample = sample.thinned(_CENTRING_ROWS, 0)
    unexplained, centre = _least_loss(residuals(sample), sample.weights)
    if partly:
        sums = yield from ask(partial(in_slabs, partial(_sums, residuals, centre), width=128 * len(widths)))
        unexplained = _recentred(sums[1:] / sums[0])
    total = _least_loss(standard, responses.weights / responses.weights.sum())[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(total > 0, np.maximum(1 - _variance(unexplained) / _variance(total), 0), np.nan)


def _residuals(colour: Floats, slopes: Floats, centre: Floats, rows: Residuals) -> Floats:
    """In widths. A row without weight has lost its covariates, so it keeps the pilot's slopes."""
    with np.errstate(over="ignore", invalid="ignore"):
        white = less_product(rows.y * (1 + rows.stretch) if rows.stretch.any() else rows.y, slopes, rows.z)
        white -= centre[:, None]
        return whiten(colour, white)[0]


def _standardised(responses: Quantiles) -> tuple[Floats, Floats]:
    """The values less their medians, in widths, and the widths. Ties at the median would make a width of zero."""
    weights, widths = responses.weights, np.ones(len(responses.values))
    centred = responses.values - [[quantile(line, weights, 0.5)] for line in responses.values]
    for at, distances in enumerate(np.abs(centred)):
        if distances.any():
            widths[at] = quantile(distances, weights * (distances > 0), _WIDTH_LEVEL)
    with np.errstate(over="ignore"):
        return centred / widths[:, None], widths


def _least_loss(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean loss (d,) of values (d, n) about the best centre near zero, and that centre (d,)."""
    centre = np.zeros(len(values))
    for _ in range(_SHIFTS):
        total, loss, slope, _ = _moments(values, centre, weights)
        centre = centre + slope / (total - loss + 1e-300)
    return _moments(values, centre, weights)[1], centre


def _sums(residuals: Callable[[Residuals], Floats], centre: Floats, rows: Residuals) -> Floats:
    return _moments(residuals(rows), centre, np.ones(len(rows)) if rows.given is None else rows.given)


@kernel
def _moments(values: Floats, centre: Floats, weights: Floats) -> Floats:
    """The sums (4, d) of the weights, and of those times the loss and its two derivatives."""
    sums = np.empty((4, len(values)))
    for a in range(len(values)):
        total = loss = slope = curvature = 0.0
        line, middle = line_of(values, a, 0, len(weights)), centre[a]
        for i in range(len(weights)):
            value = line[i] - middle
            value = value if abs(value) < _FAR else _FAR  # also one that overflowed to NaN
            # expm1(-value²/2) by its series and six doublings. Few processors have vectors for the library's.
            gain, small = 0.0, value * value / -128
            for power in range(9, 0, -1):
                gain = (1 + gain) * small * (1 / power)
            for _ in range(6):
                gain *= 2 + gain
            near = weights[i] * (1 + gain)
            total, loss = total + weights[i], loss - weights[i] * gain
            slope, curvature = slope + near * value, curvature + near * (1 - value * value)
        sums[0, a], sums[1, a], sums[2, a], sums[3, a] = total, loss, slope, curvature
    return sums


def _recentred(sums: Floats) -> Floats:
    """The loss after a Newton step from the sample's centre to that of all the rows."""
    loss, slope, curvature = sums
    return np.maximum(loss - slope**2 / (2 * np.maximum(curvature, 4 * np.abs(slope) + 1e-300)), 0)


def _variance(loss: Floats) -> Floats:
    """That of Gaussian values with this mean loss, in squared widths."""
    return loss * (2 - loss) / (1 - loss) ** 2
