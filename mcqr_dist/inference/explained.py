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
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.products import less_product, whiten
from mcqr_dist.quantiles import Quantiles, quantile
from mcqr_dist.solvers.solve import Solution

_WIDTH_LEVEL = 0.75  # h is this quantile of the distances from the median: 1.15σ, and a quarter of the rows may be wild
_SHIFTS = 5  # on Gaussian values each mean shift leaves 43% of the way to m, and a fifth of the excess loss
_CENTRING_ROWS = 2048
_FAR = 20.0  # widths; the loss is 1 from here on


def r_squared(problem: Problem, solution: Solution) -> Search[Floats]:
    """One number from 0 to 1 for each response, or NaN for a constant one."""
    responses, sample = problem.moments.y_quantiles, problem.unscreened
    standard, widths = _standardised(responses)
    residuals = partial(_residuals, problem.pilot.colour() / widths[:, None], solution.slopes, solution.centre)
    if partly := len(sample) < problem.moments.n_rows:
        sample = sample.thinned(_CENTRING_ROWS, 0)
    unexplained, centre = _least_loss(residuals(sample), sample.weights)
    if partly:
        sums = yield from ask(partial(in_slabs, partial(_sums, residuals, centre), width=128 * len(widths)))
        unexplained = _recentred(sums[1:] / sums[0])
    total = _least_loss(_bounded(standard), responses.weights / responses.weights.sum())[0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(total > 0, np.maximum(1 - _variance(unexplained) / _variance(total), 0), np.nan)


def _residuals(colour: Floats, slopes: Floats, centre: Floats, rows: Residuals) -> Floats:
    """In widths. A row without weight has lost its covariates, so it keeps the pilot's slopes."""
    with np.errstate(over="ignore", invalid="ignore"):
        white = less_product(rows.y * (1 + rows.stretch) if rows.stretch.any() else rows.y, slopes, rows.z)
        white -= centre[:, None]
        return _bounded(whiten(colour, white)[0])


def _standardised(responses: Quantiles) -> tuple[Floats, Floats]:
    """The values less their medians, in widths, and the widths. Ties at the median would make a width of zero."""
    weights, widths = responses.weights, np.ones(len(responses.values))
    centred = responses.values - [[quantile(line, weights, 0.5, runs=True)] for line in responses.values]
    for at, distances in enumerate(np.abs(centred)):
        if distances.any():
            widths[at] = quantile(distances, weights * (distances > 0), _WIDTH_LEVEL, runs=True)
    with np.errstate(over="ignore"):
        return centred / widths[:, None], widths


def _bounded(values: Floats) -> Floats:
    """A value that overflowed to NaN counts as far too."""
    return np.fmax(np.fmin(values, _FAR, out=values), -_FAR, out=values)


def _least_loss(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean loss (d,) of values (d, n) about the best centre near zero, and that centre (d, 1)."""
    centre = np.zeros((len(values), 1))
    for _ in range(_SHIFTS):
        total, loss, slope, _ = _moments(values - centre, weights)
        centre = centre + (slope / (total - loss + 1e-300))[:, None]
    return _moments(values - centre, weights)[1], centre


def _sums(residuals: Callable[[Residuals], Floats], centre: Floats, rows: Residuals) -> Floats:
    return _moments(residuals(rows) - centre, np.ones(len(rows)) if rows.given is None else rows.given)


def _moments(values: Floats, weights: Floats) -> Floats:
    """The sums (4, d) of the weights, and of those times the loss and its two derivatives."""
    gains = np.square(values)
    gains *= -0.5
    return _add_up(values, np.expm1(gains, out=gains), weights)  # NumPy's exponential uses vectors, and Numba's not


@kernel
def _add_up(values: Floats, gains: Floats, weights: Floats) -> Floats:
    sums = np.empty((4, len(values)))
    for a in range(len(values)):
        total = loss = slope = curvature = 0.0
        for i in range(len(weights)):
            near = weights[i] * (1 + gains[a, i])
            total, loss = total + weights[i], loss - weights[i] * gains[a, i]
            slope, curvature = slope + near * values[a, i], curvature + near * (1 - values[a, i] ** 2)
        sums[0, a], sums[1, a], sums[2, a], sums[3, a] = total, loss, slope, curvature
    return sums


def _recentred(sums: Floats) -> Floats:
    """The loss after a Newton step from the sample's centre to that of all the rows."""
    loss, slope, curvature = sums
    return np.maximum(loss - slope**2 / (2 * np.maximum(curvature, 4 * np.abs(slope) + 1e-300)), 0)


def _variance(loss: Floats) -> Floats:
    """That of Gaussian values with this mean loss, in squared widths."""
    return loss * (2 - loss) / (1 - loss) ** 2
