"""Whether two fits of the same rows, under different references, estimate the same slopes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import stdtr

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.bread import curvature_noise
from mcqr_dist.inference.sandwich import Sandwich, infer
from mcqr_dist.model.pilot import PilotFit, Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.solvers.solve import Solution

# Of the first fit's standard error. Fits that are nearly the same differ by their smoothing and their stopping rule as
# much as by their scores, so this much is added to the standard error of their difference.
_SLACK = 0.2

Solved = tuple[Problem, Solution]


class Agreement(NamedTuple):
    coef: Floats  # (d, p), of the first fit
    std_error: Floats  # of that
    gaps: Floats  # the second fit's slopes less those, in standard errors of that difference
    p_value: float  # of the largest gap, with Bonferroni's correction
    errors: Sandwich  # of the second fit, which then needs no pass of its own


def agreement(first: Solved, second: Solved) -> Agreement:
    """Stacked as one model with twice the responses, the two fits get their joint covariance from the sandwich."""
    problem, solution = _stacked(first, second)
    errors, (d, p) = infer(problem, solution), first[1].slopes.shape
    coef, other = np.split(problem.in_data_units(solution.slopes, solution.centre)[:, 1:], 2)
    error, other_error = np.split(errors.std_error[:, 1:], 2)
    correlation = np.diagonal(errors.correlation, d * (1 + p)).reshape(d, 1 + p)[:, 1:]
    ratio = other_error / error
    gaps = (other - coef) / error / np.sqrt(1 + ratio**2 - 2 * correlation * ratio + _SLACK**2)
    chances = 2 * stdtr(errors.noise.degrees[d:, 1:], -np.abs(gaps))[np.isfinite(gaps)]
    p_value = float(np.min(chances * len(chances), initial=1.0))
    return Agreement(coef, error, gaps, p_value, _second_half(errors, *second))


def _second_half(errors: Sandwich, problem: Problem, solution: Solution) -> Sandwich:
    d, half = len(solution.centre), len(errors.correlation) // 2
    curvature = curvature_noise(problem, solution, [wide.schur_complement[1] for wide in solution.wide])
    return errors._replace(
        std_error=errors.std_error[d:],
        correlation=errors.correlation[half:, half:].copy(),
        noise=errors.noise._replace(degrees=errors.noise.degrees[d:], curvature=curvature),
    )


def _stacked(first: Solved, second: Solved) -> Solved:
    (problem, solution), (other_problem, other) = first, second
    pilot, found, d = problem.pilot, problem.standardisation, len(solution.centre)

    def moved(columns: slice) -> slice:
        return slice(columns.start + d, columns.stop + d)

    resolution = type(found.resolution)(*(np.tile(values, 2) for values in found.resolution))
    stacked = replace(
        problem,
        standardisation=found._replace(resolution=resolution),
        pilot=PilotFit(np.tile(pilot.centre, 2), np.tile(pilot.slopes, (2, 1)), block_diag(*[pilot.whitener] * 2)),
        terms=problem.terms + [replace(term, columns=moved(term.columns)) for term in other_problem.terms],
        locations=problem.locations + [place._replace(columns=moved(place.columns)) for place in problem.locations],
        rows=problem.rows.map(_twice),
        sample=_twice(problem.sample),
    )
    return stacked, replace(
        solution,
        terms=solution.terms + other.terms,
        smoothings=solution.smoothings + other.smoothings,
        wide=solution.wide + other.wide,
        centre=np.concatenate([solution.centre, other.centre]),
    )


def _twice(rows: Residuals) -> Residuals:
    return replace(rows, y=np.tile(rows.y, (2, 1)))
