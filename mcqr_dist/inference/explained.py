"""A robust R², which can be compared between models of the same rows.

The spread of some values v is measured by L = min over m of the mean of 1 - exp(-(v - m)²/2h²), Welsch's bounded loss.
For Gaussian values of variance σ², (1 - L)⁻² - 1 is σ²/h². R² is one minus the ratio of this for the residuals and for
the response, so on Gaussian data it estimates the ordinary R². The width h depends on the response alone, and every row
counts, set aside or not. Two models of the same rows are therefore judged by one yardstick.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.quantiles import Quantiles, quantile
from mcqr_dist.solvers.solve import Solution

if TYPE_CHECKING:
    from mcqr_dist.data.rows import Rows
    from mcqr_dist.execution.partitions import Partitions

_WIDTH_LEVEL = 0.75  # h is this quantile of the distances from the median: 1.15σ, and a quarter of the rows may be wild
_SHIFTS = 5  # on Gaussian values each mean shift leaves 43% of the way to m, and a fifth of the excess loss
_FAR = 20.0  # widths; the loss is 1 from here on


def r_squared(problem: Problem, solution: Solution, rows: "Partitions[Rows]") -> Floats:
    """One number from 0 to 1 for each response, or NaN for a constant one.

    `rows` are as they were read, since the solver's have lost the values of those set aside.
    """
    responses, sample = problem.moments.y_quantiles, problem.unscreened
    standard, widths = _standardised(responses)
    with np.errstate(over="ignore", invalid="ignore"):
        white = sample.y * (1 + sample.stretch) - solution.centre[:, None] - solution.slopes @ sample.z
        losses, centre = _least_losses(problem.pilot.colour() / widths[:, None] @ white, sample.weights)
    unexplained: np.ndarray = losses @ sample.weights
    if len(sample) < problem.moments.n_rows:
        estimates = problem.in_data_units(solution.slopes, solution.centre) / widths[:, None]
        estimates[:, :1] += centre
        sums = rows.map(problem.covariates.select).total(partial(_sums, estimates, widths))
        unexplained = _recentred(sums / problem.moments.weight)
    shares = responses.weights / responses.weights.sum()
    total = _least_losses(standard, shares)[0] @ shares
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(total > 0, np.maximum(1 - _variance(unexplained) / _variance(total), 0), np.nan)


def _standardised(responses: Quantiles) -> tuple[Floats, Floats]:
    """The values less their medians, in widths, and the widths. Ties at the median would make a width of zero."""
    weights, widths = responses.weights, np.ones(len(responses.values))
    centred = responses.values - [[quantile(line, weights, 0.5)] for line in responses.values]
    for at, distances in enumerate(np.abs(centred)):
        if distances.any():
            widths[at] = quantile(distances, weights * (distances > 0), _WIDTH_LEVEL)
    with np.errstate(over="ignore"):
        return centred / widths[:, None], widths


def _bounded(values: Floats) -> Floats:
    """A value that overflowed to NaN counts as far too."""
    return np.fmax(np.fmin(values, _FAR), -_FAR)


def _losses(values: Floats) -> Floats:
    return -np.expm1(-0.5 * values**2)


def _least_losses(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Each value's loss (d, n) about the best centre near zero, and that centre (d, 1)."""
    values, centre = _bounded(values), np.zeros((len(values), 1))
    for _ in range(_SHIFTS):
        near = np.exp(-0.5 * (values - centre) ** 2)
        centre = ((near * values) @ weights / (near @ weights + 1e-300))[:, None]
    return _losses(values - centre), centre


def _sums(estimates: Floats, widths: Floats, rows: "Rows") -> Floats:
    """The weighted sums (3, d) of the residuals' loss and of its two derivatives."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = _bounded(rows.y.T / widths[:, None] - estimates[:, :1] - estimates[:, 1:] @ rows.x.T)
    losses, weights = _losses(values), np.ones(len(rows.y)) if rows.weights is None else rows.weights
    pulls = (1 - losses) * values
    return np.array([losses @ weights, pulls @ weights, weights.sum() - (losses + pulls * values) @ weights])


def _recentred(sums: Floats) -> Floats:
    """The loss after a Newton step from the sample's centre to that of all the rows."""
    loss, slope, curvature = sums
    return np.maximum(loss - slope**2 / (2 * np.maximum(curvature, 4 * np.abs(slope) + 1e-300)), 0)


def _variance(loss: Floats) -> Floats:
    """That of Gaussian values with this mean loss, in squared widths."""
    return loss * (2 - loss) / (1 - loss) ** 2
