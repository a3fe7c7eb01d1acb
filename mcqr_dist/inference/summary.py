"""What a fit reports about its rows, from the pass that also gives the standard errors."""

from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Search, Stepper, ask, together
from mcqr_dist.inference.explained import r_squared
from mcqr_dist.inference.sandwich import Sandwich, sandwich, square_scores
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.screening import SET_ASIDE
from mcqr_dist.solvers.solve import Solution

_CLOSE = 0.05  # whitened; fitted values this near the final ones give errors within about 1% (tests/test_stages.py)


class Summary(NamedTuple):
    r_squared: Floats
    n_set_aside: int
    kept_weight: float  # as a share


class Inspection:
    """The standard errors and the summary. Their pass may ride on the solver's, from a nearly final solution."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._early: tuple[Solution, Stepper[list[Any]]] | None = None

    def board(self, near: Solution) -> Stepper[list[Any]]:
        self._early = near, Stepper(self._search(near))
        return self._early[1]

    def finish(self, solution: Solution) -> tuple[Sandwich, Summary]:
        early = self._early[1] if self._early and self._is_close(self._early[0], solution) else None
        [(squares, summary)] = self._problem.rows.unrecorded().run([early.rest() if early else self._search(solution)])
        return sandwich(self._problem, solution, squares), summary

    def _search(self, solution: Solution) -> Search[list[Any]]:
        searches: list[Search[Any]] = [square_scores(self._problem, solution), summarise(self._problem, solution)]
        return together(searches)

    def _is_close(self, near: Solution, final: Solution) -> bool:
        moves = (final.slopes - near.slopes) @ self._problem.sample.z + (final.centre - near.centre)[:, None]
        gaps = [np.median(np.abs(a.prices - b.prices)) for a, b in zip(final.terms, near.terms, strict=True)]
        return bool(max(np.abs(moves).max(), *gaps) < _CLOSE)


def summarise(problem: Problem, solution: Solution) -> Search[Summary]:
    searches: list[Search[Any]] = [r_squared(problem, solution), ask(_census)]
    explained, (n_set_aside, n_faded, weight) = yield from together(searches)
    kept = min(weight * problem.basis.weight / problem.moments.weight, 1.0)
    return Summary(explained, n_set_aside, kept if n_faded else 1.0)


def _census(rows: Residuals) -> tuple[int, int, float]:
    kept = np.empty(0) if rows.kept is None else rows.kept
    return int(np.count_nonzero(kept < SET_ASIDE)), int(np.count_nonzero(kept < 1)), float(rows.weights.sum())
