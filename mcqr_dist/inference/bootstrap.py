"""Bootstrap draws. Each is a function of the seed and its replicate's number, and of nothing else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtri

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.passes import Passes, Query, Search, Stepper, together
from mcqr_dist.inference.bread import BreadQuery, sensitivity
from mcqr_dist.inference.sandwich import infer
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import InterceptTerm, Problem
from mcqr_dist.model.terms import Term
from mcqr_dist.randomness import mix, uniform
from mcqr_dist.solvers.continuation import continuation
from mcqr_dist.solvers.intercept import find_centre
from mcqr_dist.solvers.semidual import SmoothedSolution
from mcqr_dist.solvers.solve import Solution
from mcqr_dist.solvers.stopping import StoppingRule, worst

# A fit is not linear in the weight of a unit of real leverage: exponential weights give a level of m rows m/(m + 1) of
# its scores' variance. So once the jackknife's excess, 1/(m - 1), passes this, weights stay near 1.
_GENTLE_EXCESS = 1 / 15
_GENTLE_SPREAD, _GENTLE_REACH = 0.15, 4.0  # the standard deviation of those weights, and how many of it they may go


@dataclass(frozen=True)
class Weights:
    """A replicate's weights, which are a function of the seed, its number and each row's unit."""

    seed: int
    serial: int | None
    gentle: bool  # Gaussian, and not exponential
    replicate: int = 0

    def __call__(self, rows: Residuals) -> Residuals:
        salt = mix(np.array([self.seed]), self.replicate)
        units = rows.index if rows.groups is None else rows.groups
        if self.serial is not None:  # runs of rows, cut at another place in each replicate
            units = (rows.index + int(salt[0]) % self.serial) // self.serial
        if not self.gentle:
            return replace(rows, weights=rows.weights * -np.log(uniform(units, salt)))
        normal = ndtri(uniform(units, salt))
        if rows.crossed is not None:
            normal = (normal + ndtri(uniform(rows.crossed, salt, 1))) / np.sqrt(2)
        return replace(
            rows, weights=rows.weights * (1 + _GENTLE_SPREAD * np.clip(normal, -_GENTLE_REACH, _GENTLE_REACH))
        )


@dataclass(frozen=True)
class _Reweighted:
    query: Query
    weights: Weights

    def __call__(self, rows: Residuals) -> object:
        return self.query(self.weights(rows))


def reweighted[R](search: Search[R], weights: Weights) -> Search[R]:
    stepper = Stepper(search)
    while stepper.query is not None:
        stepper.take((yield _Reweighted(stepper.query, weights)))
    return stepper.result


Draws = dict[int, Floats | None]  # by replicate: intercepts and slopes (d, 1 + p), or None if it did not converge
_Move = tuple[Floats, Floats]  # whitened slopes and centre

_TOL = 0.06  # for each coefficient
_BATCH = 8
_BATCH_BYTES = 2**26


def multiplier_draws(
    estimates: Floats, std_error: Floats, correlation: Floats, seed: int, numbers: Sequence[int]
) -> Draws:
    """Perturb each unit's score by a standard normal multiplier.

    The perturbed sum is exactly Gaussian with the sandwich covariance, so it is drawn from that, with no pass.
    """
    values, vectors = np.linalg.eigh(np.nan_to_num(correlation))
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    moves = (root @ np.random.default_rng([seed, number]).standard_normal(len(root)) for number in numbers)
    return {
        number: estimates + std_error * move.reshape(estimates.shape)
        for number, move in zip(numbers, moves, strict=True)
    }


@dataclass(frozen=True)
class _Refit:
    """All that a worker needs to solve replicates, warm-started from the fit."""

    rules: list[StoppingRule]
    starts: list[SmoothedSolution]
    slopes: Floats
    gain: Floats  # how much further the slopes move than they do under fixed screening weights
    centre: Floats
    locations: list[InterceptTerm]
    weights: Weights
    tol: float
    relearn: Callable[[], Search[list[Term]]] | None

    def solve(self, numbers: Sequence[int], rows: Residuals | Partitions[Residuals]) -> dict[int, _Move | None]:
        searches = [reweighted(self._replicate(), replace(self.weights, replicate=number)) for number in numbers]
        return dict(zip(numbers, Passes(rows).run(searches), strict=True))

    def _replicate(self) -> Search[_Move | None]:
        rules = self.rules
        if self.relearn is not None:
            rules = [replace(rule, term=term) for rule, term in zip(rules, (yield from self.relearn()), strict=True)]
        ends = yield from together(
            [
                continuation(rule, start, start.smoothing, other_rows=True)
                for rule, start in zip(rules, self.starts, strict=True)
            ]
        )
        move = np.vstack(
            [end.solution.slopes - start.solution.slopes for end, start in zip(ends, self.starts, strict=True)]
        )
        slopes = self.slopes + (self.gain @ move.ravel()).reshape(move.shape)
        n, tol = self.rules[0].n, self.tol * np.sqrt(len(slopes))
        centre, centred = yield from find_centre(self.locations, slopes, self.centre, n, tol)
        return (slopes, centre) if worst(centred, *(end.solution.status for end in ends)) == "converged" else None


def refit_draws(
    dataset: Dataset, problem: Problem, solution: Solution, seed: int, numbers: Sequence[int]
) -> Iterator[Draws]:
    """Solve the replicates again under random weights, and yield them as they finish.

    They scatter as the fitted scores do, which the fit has shrunk. So each estimate's moves are enlarged by as much as
    the jackknife enlarges its standard error.
    """
    p, max_passes = solution.slopes.shape[1], problem.options["max_passes"]
    errors, plain = (infer(problem, solution, jackknife=corrected) for corrected in (True, False))
    gentle = errors.excess > _GENTLE_EXCESS or len(errors.group_counts) > 1
    spread = _GENTLE_SPREAD if gentle else 1.0
    inflation, tol = np.nan_to_num(errors.std_error / plain.std_error) / spread, _TOL * spread
    searches = [
        _base(StoppingRule(term, problem.n_distinct, tol, max_passes), wide)
        for term, wide in zip(problem.terms, solution.wide, strict=True)
    ]
    curvatures = [wide.schur_complement[1] for wide in solution.wide]
    sums = problem.rows.total(BreadQuery.of(problem, solution))
    refit = _Refit(
        [StoppingRule(term, problem.n_effective, tol * np.sqrt(term.dim * p), max_passes) for term in problem.terms],
        problem.rows.run(searches),
        solution.slopes,
        sensitivity(problem, solution, sums, curvatures) @ block_diag(*curvatures),
        solution.centre,
        problem.locations,
        Weights(seed, problem.options["serial"], gentle),
        tol,
        problem.relearn,
    )
    size = int(np.clip(_BATCH_BYTES // (4 * sum(smooth.hessian.nbytes for smooth in solution.wide)), 1, _BATCH))
    jobs = [partial(refit.solve, numbers[start : start + size]) for start in range(0, len(numbers), size)]
    rows, estimates = problem.rows.rows, problem.in_data_units(solution.slopes, solution.centre)
    for moves in dataset.spread(rows, jobs) if dataset.is_small else (job(rows) for job in jobs):
        yield {
            number: move and estimates + inflation * (problem.in_data_units(*move) - estimates)
            for number, move in moves.items()
        }


def _base(rule: StoppingRule, wide: SmoothedSolution) -> Search[SmoothedSolution]:
    """The point that moves are measured from. Under a narrower band than this, replicates would scatter too little."""
    if wide.tol <= rule.tol:
        return wide
    return (yield from continuation(rule, wide, wide.smoothing, other_rows=False))
