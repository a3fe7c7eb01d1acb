"""What a fit reports about its rows. It can share the pass of the standard errors."""

from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Search, ask, together
from mcqr_dist.inference.explained import r_squared
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.screening import SET_ASIDE
from mcqr_dist.solvers.solve import Solution


class Summary(NamedTuple):
    r_squared: Floats
    n_set_aside: int
    kept_weight: float  # as a share


def summarise(problem: Problem, solution: Solution) -> Search[Summary]:
    searches: list[Search[Any]] = [r_squared(problem, solution), ask(_census)]
    explained, (n_set_aside, n_faded, weight) = yield from together(searches)
    kept = min(weight * problem.basis.weight / problem.moments.weight, 1.0)
    return Summary(explained, n_set_aside, kept if n_faded else 1.0)


def _census(rows: Residuals) -> tuple[int, int, float]:
    kept = np.empty(0) if rows.kept is None else rows.kept
    return int(np.count_nonzero(kept < SET_ASIDE)), int(np.count_nonzero(kept < 1)), float(rows.weights.sum())
