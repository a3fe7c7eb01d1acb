"""The sandwich covariance of the intercepts and slopes."""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.inference.bread import BreadQuery, bread
from mcqr_dist.inference.dependence import row_inflation
from mcqr_dist.inference.scores import Largest, ScoreQuery
from mcqr_dist.model.problem import Problem
from mcqr_dist.solvers.solve import Solution


class Sandwich(NamedTuple):
    std_error: Floats  # (d, 1 + p): each response's intercept, then its slopes
    correlation: Floats  # of those, row by row; unlike a covariance it cannot overflow
    degrees_of_freedom: float
    shape_noise: float  # what a test of many restrictions adds to the reciprocal of those
    n_groups: int | None
    serial_correlation: float  # of neighbouring rows' scores, if it is beyond doubt
    leverage: Largest
    inflation: float  # what a typical unit's score was multiplied by, for the fit's lean towards it


def infer(problem: Problem, solution: Solution) -> Sandwich:
    d, p = solution.slopes.shape
    pulls, curvatures = zip(*(smooth.schur_complement() for smooth in solution.wide), strict=True)
    sums = problem.rows.total(ScoreQuery(BreadQuery.of(problem, solution), list(pulls), problem.options["serial"]))
    meat, blind, count, leverage = sums.squares if sums.units is None else sums.units.squares()  # type: ignore[misc]
    meat[: d * p, : d * p] += np.kron(np.eye(d), blind)

    moves = bread(problem, solution, sums.bread)
    moves[:, 1:] = problem.basis.whitener.T @ moves[:, 1:]
    moves[:, 0] -= problem.basis.mean @ moves[:, 1:]
    influence = np.tensordot(problem.pilot.colour(), moves, 1).reshape(d * (1 + p), -1)
    units = np.abs(influence).max(axis=1)
    influence /= units[:, None]
    covariance = influence @ meat @ influence.T
    spread = np.sqrt(np.diag(covariance))

    freedom, n_groups = max(problem.n_effective - p - 1, 1.0), None
    shape_noise = _shape_noise(problem, solution, curvatures, freedom)
    if problem.options["serial"] is not None:
        freedom = min(freedom, 1.5 * problem.moments.n_rows / problem.options["serial"])
    elif sums.units is not None:
        if (n_groups := int(count)) < 2:
            raise InputError("All rows are in one group, and standard errors need at least two groups.")
        freedom = min(freedom, n_groups - 1)
    correlation = (covariance + covariance.T) / 2 / np.outer(spread, spread)
    serial = _serial_correlation(sums.neighbours)
    # In an exact fit, what is left is floating-point error, which does not average out.
    reach = np.linalg.norm(
        np.column_stack([problem.basis.whitener @ problem.basis.mean, problem.basis.whitener]), axis=0
    )
    rounding = np.outer(problem.standardisation.resolution.spread, reach + np.eye(1, 1 + p)[0]) * 1e-13
    return Sandwich(
        np.hypot((spread * units).reshape(d, 1 + p), rounding),
        correlation,
        freedom,
        shape_noise,
        n_groups,
        serial,
        sums.leverage,
        float(row_inflation(np.array(leverage / count))),
    )


def _shape_noise(problem: Problem, solution: Solution, curvatures: tuple[Floats, ...], row_freedom: float) -> float:
    """How much noisier the covariance's entries are than those of a sample covariance of Gaussian scores.

    Scores are products, with heavier tails. And the curvature, which enters twice, rests on the rows in the band alone.
    """
    d, noise = len(solution.slopes), 0.0
    for term, smooth, curvature in zip(problem.terms, solution.wide, curvatures, strict=True):
        size = len(curvature)
        mean = np.trace(smooth.hessian[:size, :size]) / size
        variance = max(smooth.squares * problem.n_effective - term.dim * mean**2, 0.0) / problem.n_distinct
        noise += variance / (d * np.trace(curvature) / size) ** 2
    return float(0.5 / row_freedom + 4 * noise)


def _serial_correlation(neighbours: Floats) -> float:
    products, squared_products, squares = neighbours
    clear = products > 4.5 * np.sqrt(squared_products)
    return float(np.max(products[clear] / squares[clear], initial=0.0))
