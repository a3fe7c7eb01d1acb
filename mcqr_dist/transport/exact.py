"""One block's exact optimal transport, by POT's network simplex."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import SolverError
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.radial import radial_prices

MAX_PIVOTS = 2**31 - 1  # emd's default cap stops early with only a warning.
_FIRST_LINKS = 6  # pairs for each row or point, whichever are more. From warm prices that is nearly always enough.
_ROUNDING = 1e-11  # of costs that are about 1


class Matching(NamedTuple):
    matched: Floats  # (k, n): the mean reference point that each row is sent to
    prices: Floats  # (m,): optimal dual potentials of the reference points
    mass: Floats  # (m,): what each point receives


def match_block(residuals: Floats, weights: Floats, points: Floats, warm: Floats | None = None) -> Matching:
    """Couple residuals (k, n) of mass `weights` with points (m, k) so that their mean inner product is largest.

    `warm` is a guess at the prices (m,). Residual norms must lie within about 1e9 of each other.

    `emd` is given only the pairs that are cheapest under the guess. Its plan is optimal among all pairs if none
    undercuts its dual potentials, and until then it is given more.
    """
    (m, _), n, mass = points.shape, len(weights), weights / weights.sum()
    prices = radial_prices(residuals, weights, points) if warm is None else warm
    costs = residuals.T @ -points.T
    costs += prices
    # emd returns an empty plan when every cost is negative, and a poor one when costs are far from 1.
    costs -= costs.min(axis=1, keepdims=True)
    largest = np.sort(costs.max(axis=1))
    scale = float(largest[n // 2] or largest[-1] or 1.0)
    if not np.isfinite(largest.sum()):
        raise SolverError("A transport cost is not finite, which emd would report as solved.")
    costs /= scale
    pairs, reduced, links = _staircase(mass, m), costs, _FIRST_LINKS * max(1, m / n)
    while True:
        pairs |= _cheapest(reduced.astype(np.float32), links * np.maximum(mass * min(n, m), 1), links * n / m)
        plan, row_duals, point_duals = _solve(mass, costs, pairs)
        if not _undercut(costs, row_duals, point_duals, pairs):
            break
        reduced, links = costs - row_duals[:, None] - point_duals, 2 * links
    prices = prices - scale * point_duals
    rows, targets = plan.coords  # SciPy's own products are slow on a small block
    matched = np.array([np.bincount(rows, plan.data * line[targets], n) for line in points.T])
    return Matching(matched / mass, prices - prices.mean(), np.bincount(targets, plan.data, m))


def _staircase(mass: Floats, m: int) -> np.ndarray:
    """The pairs (n, m) that fill the points in order, so that some plan exists."""
    ends, pairs = np.cumsum(mass) * m, np.zeros((len(mass), m), bool)
    pairs[np.arange(len(mass)), np.minimum(ends.astype(int), m - 1)] = True
    pairs[np.minimum(ends.searchsorted(np.arange(1, m + 1)), len(mass) - 1), np.arange(m)] = True
    return pairs


def _cheapest(costs: Floats, of_rows: Floats, of_points: float) -> np.ndarray:
    """So many of each row's pairs, and of each point's."""
    (n, m), last = costs.shape, min(int(of_points), len(costs) - 1)
    by_row = np.sort(costs)[np.arange(n), np.minimum(of_rows, m).astype(int) - 1, None]
    (by_point := costs.T.copy()).partition(last)
    return (costs <= by_row) | (costs <= by_point[:, last].copy())


@kernel
def _undercut(costs: Floats, row_duals: Floats, point_duals: Floats, pairs: np.ndarray) -> int:
    """How many pairs that were left out cost less than their potentials."""
    count = 0
    for i in range(len(row_duals)):
        for j in range(len(point_duals)):
            count += (costs[i, j] - point_duals[j] < row_duals[i] - _ROUNDING) & ~pairs[i, j]
    return count


def _solve(mass: Floats, costs: Floats, pairs: np.ndarray) -> tuple[coo_array, Floats, Floats]:
    """The best plan on these pairs, and its dual potentials."""
    from ot import emd  # slow to import, and a saved fit can be used without it

    (n, m), at = costs.shape, np.flatnonzero(pairs)
    sparse = coo_array((costs.take(at), np.divmod(at, m)), shape=(n, m))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="numItermax")
        plan, log = emd(mass, np.full(m, 1 / m), sparse, MAX_PIVOTS, log=True, center_dual=False, check_marginals=False)
    if log["result_code"] != 1:
        raise SolverError(f"POT's emd did not solve a block of {n:,} rows: {log['warning']}")
    return plan, log["u"], log["v"]
