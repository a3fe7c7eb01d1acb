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
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.quantiles import Quantiles, quantile
from mcqr_dist.solvers.solve import Solution

if TYPE_CHECKING:
    from mcqr_dist.data.rows import Rows

_WIDTH_LEVEL = 0.75  # h is this quantile of the distances from the median: 1.15σ, and a quarter of the rows may be wild
_SHIFTS = 5  # on Gaussian values each mean shift leaves 43% of the way to m, and a fifth of the excess loss
_FAR = 20.0  # widths; the loss is 1 from here on


def r_squared(dataset: Dataset, problem: Problem, solution: Solution) -> Floats:
    """One number from 0 to 1 for each response, or NaN for a constant one."""
    responses, sample = problem.moments.y_quantiles, problem.unscreened
    standard, widths = _standardised(responses)
    residuals = partial(_residuals, problem.pilot.colour() / widths[:, None], solution.centre, solution.slopes)
    losses, centre = _least_losses(residuals(sample), sample.weights)
    unexplained: np.ndarray
    if len(sample) == problem.moments.n_rows:
        unexplained = losses @ sample.weights
    elif dataset.holds_rows and problem.kept_weight < 1:
        estimates = problem.in_data_units(solution.slopes, solution.centre) / widths[:, None]
        estimates[:, :1] += centre
        sums = dataset.rows.map(problem.covariates.select).total(partial(_raw_sums, estimates, widths))
        unexplained = _recentred(sums / problem.moments.weight)
    else:  # the rows that the solver used may be cached, where the store would have to be read again
        kept = _recentred(problem.rows.total(partial(_kept_sums, residuals, centre)))
        unexplained = problem.kept_weight * kept + (1 - problem.kept_weight) * _mean_loss_set_aside(problem, losses)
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


def _residuals(colour: Floats, centre: Floats, slopes: Floats, rows: Residuals) -> Floats:
    """The fit's residuals (d, n), in widths."""
    with np.errstate(over="ignore", invalid="ignore"):
        white = rows.y * (1 + rows.stretch) if rows.stretch.any() else rows.y
        return colour @ (white - centre[:, None] - slopes @ rows.z)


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


def _raw_sums(estimates: Floats, widths: Floats, rows: "Rows") -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        residuals = rows.y.T / widths[:, None] - estimates[:, :1] - estimates[:, 1:] @ rows.x.T
    return _sums(residuals, np.ones(len(rows.y)) if rows.weights is None else rows.weights)


def _kept_sums(residuals: partial[Floats], centre: Floats, rows: Residuals) -> Floats:
    return _sums(residuals(rows) - centre, rows.weights)


def _sums(values: Floats, weights: Floats) -> Floats:
    """The weighted sums (3, d) of the loss and of its two derivatives."""
    values = _bounded(values)
    losses = _losses(values)
    pulls = (1 - losses) * values
    return np.array([losses @ weights, pulls @ weights, weights.sum() - (losses + pulls * values) @ weights])


def _recentred(sums: Floats) -> Floats:
    """The loss after a Newton step from the sample's centre to that of all the rows."""
    loss, slope, curvature = sums
    return np.maximum(loss - slope**2 / (2 * np.maximum(curvature, 4 * np.abs(slope) + 1e-300)), 0)


def _mean_loss_set_aside(problem: Problem, losses: Floats) -> Floats:
    """The solver's rows no longer hold those values, so the sample's stand for them. Most have a loss of 1."""
    sample, aside = problem.sample, problem.unscreened.weights.copy()
    aside[np.isin(problem.unscreened.index, sample.index)] *= 0 if sample.kept is None else 1 - sample.kept
    return losses @ aside / aside.sum() if aside.any() else np.ones(len(losses))


def _variance(loss: Floats) -> Floats:
    """That of Gaussian values with this mean loss, in squared widths."""
    return loss * (2 - loss) / (1 - loss) ** 2
