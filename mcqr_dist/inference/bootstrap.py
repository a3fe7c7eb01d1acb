"""Bootstrap draws. Each is a function of the seed and its replicate's number, and of nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.passes import Passes, Query, Search, together
from mcqr_dist.inference.bread import BreadQuery, gain
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Location, Problem
from mcqr_dist.randomness import mix, uniform
from mcqr_dist.solvers.continuation import continuation
from mcqr_dist.solvers.intercept import find_centre
from mcqr_dist.solvers.semidual import SmoothedSolution
from mcqr_dist.solvers.solve import Solution
from mcqr_dist.solvers.stopping import StoppingRule, worst

R = TypeVar("R")


@dataclass(frozen=True)
class Reweighted:
    """A query under exponential weights, which are a function of the seed, the replicate and the row's unit."""

    query: Query
    seed: int
    replicate: int
    serial: int | None

    def __call__(self, rows: Residuals) -> object:
        salt = mix(np.array([self.seed]), self.replicate)
        units = rows.index if rows.groups is None else rows.groups
        if self.serial is not None:  # runs of rows, cut at another place in each replicate
            units = (rows.index + int(salt[0]) % self.serial) // self.serial
        return self.query(replace(rows, weights=rows.weights * -np.log(uniform(units, salt))))


def reweighted(search: Search[R], seed: int, replicate: int, serial: int | None) -> Search[R]:
    answer = None
    while True:
        try:
            query = search.send(answer)
        except StopIteration as end:
            return end.value
        answer = yield Reweighted(query, seed, replicate, serial)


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
    values, vectors = np.linalg.eigh(correlation)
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
    gain: Floats
    inflation: float
    centre: Floats
    locations: list[Location]
    seed: int
    serial: int | None

    def solve(self, numbers: Sequence[int], rows: Residuals | Partitions[Residuals]) -> dict[int, _Move | None]:
        searches = [reweighted(self._replicate(), self.seed, number, self.serial) for number in numbers]
        return dict(zip(numbers, Passes(rows).run(searches), strict=True))

    def _replicate(self) -> Search[_Move | None]:
        ends = yield from together(
            [
                continuation(rule, start, start.smoothing, other_rows=True)
                for rule, start in zip(self.rules, self.starts, strict=True)
            ]
        )
        move = np.vstack(
            [end.solution.slopes - start.solution.slopes for end, start in zip(ends, self.starts, strict=True)]
        )
        slopes = self.slopes + (self.gain @ move.ravel()).reshape(move.shape)
        n, tol = self.rules[0].n, _TOL * np.sqrt(len(slopes))
        centre, centred = yield from find_centre(self.locations, slopes, self.centre, n, tol)
        slopes, centre = (at + self.inflation * (to - at) for at, to in ((self.slopes, slopes), (self.centre, centre)))
        return (slopes, centre) if worst(centred, *(end.solution.status for end in ends)) == "converged" else None


def refit_draws(
    dataset: Dataset, problem: Problem, solution: Solution, inflation: float, seed: int, numbers: Sequence[int]
) -> Iterator[Draws]:
    """Solve the replicates again under exponential weights, and yield them as they finish.

    They scatter as the fitted rows' scores do, which the fit has shrunk, so their moves get the same `inflation`.
    """
    p, max_passes = solution.slopes.shape[1], problem.options["max_passes"]
    searches = [
        _base(StoppingRule(term, problem.n_distinct, _TOL, max_passes), wide)
        for term, wide in zip(problem.terms, solution.wide, strict=True)
    ]
    refit = _Refit(
        [StoppingRule(term, problem.n_effective, _TOL * np.sqrt(term.dim * p), max_passes) for term in problem.terms],
        problem.rows.run(searches),
        solution.slopes,
        gain(problem, solution, problem.rows.total(BreadQuery.of(problem, solution))),
        inflation,
        solution.centre,
        problem.locations,
        seed,
        problem.options["serial"],
    )
    size = int(np.clip(_BATCH_BYTES // (4 * sum(smooth.hessian.nbytes for smooth in solution.wide)), 1, _BATCH))
    jobs = [partial(refit.solve, numbers[start : start + size]) for start in range(0, len(numbers), size)]
    rows = problem.rows.rows
    for moves in dataset.spread(rows, jobs) if dataset.is_small else (job(rows) for job in jobs):
        yield {number: move and problem.in_data_units(*move) for number, move in moves.items()}


def _base(rule: StoppingRule, wide: SmoothedSolution) -> Search[SmoothedSolution]:
    """The point that moves are measured from. Under a narrower band than this, replicates would scatter too little."""
    if wide.tol <= _TOL:
        return wide
    return (yield from continuation(rule, wide, wide.smoothing, other_rows=False))
