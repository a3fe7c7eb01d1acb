"""Maximising aᵀμ_a - bᵀμ_b + ν by constraint generation, where μ = μ_a - μ_b.

HiGHS holds the dual of this program, the one over distributions. Its basis has one row for each feature however
many constraints there are: a new constraint is a new column, and the last basis is a feasible start.
"""

from collections.abc import Callable
from typing import NamedTuple

import highspy
import numpy as np
from scipy import sparse

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError, SolverError
from mcqr_dist.minimax.cuts import Cuts, Point
from mcqr_dist.minimax.features import Features

_TOLERANCE = 2e-9
_FIRST_BOX = 1.0
_MAX_BOX = 1e8
_COLUMNS_PER_ROW = 3
_SETTINGS: dict[str, bool | int | float | str] = {
    "output_flag": False,
    "presolve": "off",
    "solver": "simplex",
    "simplex_strategy": 4,  # primal
    "simplex_scale_strategy": 0,  # so that the tolerances apply to the numbers that the cuts are measured in
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "small_matrix_value": 1e-12,
}


class Intervals(NamedTuple):
    """The ends a and b (classes, features in a block) of the intervals for the expectation of Φ."""

    low: Floats
    high: Floats

    def value(self, point: Point) -> float:
        return float(point.nu + np.minimum(self.low * point.mu, self.high * point.mu).sum())


class Maximum(NamedTuple):
    """The point meets every constraint, so its value gives a true bound even if it has not converged."""

    point: Point
    value: float
    passes: int
    converged: bool


def maximise(features: Features, intervals: Intervals, search: Callable[[Point], Cuts], max_passes: int) -> Maximum:
    """`search` makes one pass over the data, and returns the constraints that a point violates most."""
    program = _Restricted(features, intervals)
    point = Point(np.zeros(intervals.low.shape), 2.0)  # violates a constraint of every pattern
    best, ceiling, shortfall = Point(point.mu, -1.0), np.inf, np.inf
    for passes in range(1, max_passes + 1):
        cuts = search(point)
        feasible = Point(point.mu, point.nu - float(cuts.excess.max(initial=0)))
        best = max(feasible, best, key=intervals.value)
        if (value := intervals.value(best)) > 1 + 1e-6:
            raise InputError("No distribution on these rows has the fitted feature means. Give the training rows.")
        if ceiling - value <= _TOLERANCE or point.nu - feasible.nu <= _TOLERANCE:
            if shortfall <= _TOLERANCE:
                return Maximum(best, value, passes, True)
            if not program.widen():
                break
        program.add(cuts)
        point, ceiling, shortfall = program.solve()
    return Maximum(best, intervals.value(best), passes, False)


class _Restricted:
    """The program under the constraints found so far, with |μ| ≤ `box` to keep it bounded until there are enough.

    Rows: Σ mass·g(x) = steps·s for each class, and the total mass. Columns: the expectations s in [a, b], what the
    masses fall short of them by in either direction (priced at `box`), and the mass on each constraint.
    """

    def __init__(self, features: Features, intervals: Intervals) -> None:
        self.features, self.shape, self.box = features, intervals.low.shape, _FIRST_BOX
        self.m = m = intervals.low.size
        self.steps = sparse.csr_array(sparse.block_diag([features.steps.T] * self.shape[0]))
        self.highs = highspy.Highs()
        for name, setting in _SETTINGS.items():
            self.highs.setOptionValue(name, setting)
        totals = np.append(np.zeros(m), 1.0)
        self.highs.addRows(m + 1, totals, totals, 0, np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))
        self._append(-self.steps, np.zeros(m), intervals.low.ravel(), intervals.high.ravel())
        self._append(sparse.vstack([self.steps, -self.steps], format="csr"), np.full(2 * m, self.box))

    def add(self, cuts: Cuts) -> None:
        design = self.features.design(cuts.patterns).tocoo()
        entries, classes = np.nonzero(cuts.classes[design.row])
        values = np.append(design.data[entries], cuts.classes.sum(axis=1))
        columns = np.append(design.row[entries], np.arange(len(cuts)))
        rows = np.append(design.col[entries] + classes * self.features.size, np.full(len(cuts), self.m))
        self._append(sparse.csr_array((values, (columns, rows)), (len(cuts), self.m + 1)), cuts.limits)

    def widen(self) -> bool:
        self.box *= 4
        m = self.m
        self.highs.changeColsCost(2 * m, np.arange(m, 3 * m, dtype=np.int32), np.full(2 * m, self.box))
        return self.box <= _MAX_BOX

    def solve(self) -> tuple[Point, float, float]:
        """The best point, its value, and the shortfall, which is zero once the box no longer binds."""
        self.highs.run()
        if (status := self.highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            raise SolverError(f"HiGHS stopped with the status {self.highs.modelStatusToString(status)!r}.")
        solution, value, m = self.highs.getSolution(), self.highs.getObjectiveValue(), self.m
        duals, slack = np.array(solution.row_dual), np.array(solution.col_dual[3 * m :])
        shortfall = max(solution.col_value[m : 3 * m])
        if len(slack) > (room := _COLUMNS_PER_ROW * max(m, 100)):  # each column slows every pivot
            idle = np.flatnonzero(slack > max(1e-6, np.partition(slack, 2 * room // 3)[2 * room // 3]))
            self.highs.deleteCols(len(idle), (idle + 3 * m).astype(np.int32))
        return Point((self.steps @ duals[:-1]).reshape(self.shape), float(duals[-1])), value, shortfall

    def _append(
        self, columns: sparse.csr_array, costs: Floats, low: Floats | float = 0.0, high: Floats | float = np.inf
    ) -> None:
        values, lows, highs = (np.full(len(costs), end, np.float64) for end in (costs, low, high))
        status = self.highs.addCols(
            len(costs), values, lows, highs, columns.nnz, columns.indptr[:-1], columns.indices, columns.data
        )
        if status == highspy.HighsStatus.kError:
            raise SolverError("HiGHS refused a constraint, most likely for the size of a feature.")
