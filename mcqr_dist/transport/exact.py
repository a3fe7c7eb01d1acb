"""One block's exact optimal transport, by POT's network simplex."""

import warnings
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import SolverError

MAX_PIVOTS = 2**31 - 1  # emd's default cap stops early with only a warning.


class Matching(NamedTuple):
    matched: Floats  # (k, n): the mean reference point that each row is sent to
    prices: Floats  # (m,): optimal dual potentials of the reference points
    mass: Floats  # (m,): what each point receives


def match_block(residuals: Floats, weights: Floats, points: Floats, warm: Floats | None = None) -> Matching:
    """Couple residuals (k, n) of mass `weights` with points (m, k) so that their mean inner product is largest.

    `warm` is a guess at the prices (m,). Residual norms must lie within about 1e9 of each other.
    """
    from ot import emd  # slow to import, and a saved fit can be used without it

    scores = residuals.T @ points.T
    if warm is not None:
        scores -= warm
    # emd returns an empty plan when every cost is negative, and a poor one when costs are far from 1.
    costs = scores.max(axis=1, keepdims=True) - scores
    scale = float(np.median(costs.max(axis=1))) or float(costs.max()) or 1.0
    costs /= scale
    if not np.isfinite(costs.sum()):
        raise SolverError("A transport cost is not finite, which emd would report as solved.")
    n, m = costs.shape
    mass = weights / weights.sum()
    start = None if warm is None else (np.zeros(n), np.zeros(m))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="numItermax")
        plan, log = emd(
            mass,
            np.full(m, 1 / m),
            costs,
            numItermax=MAX_PIVOTS,
            log=True,
            center_dual=False,
            check_marginals=False,
            potentials_init=start,
        )
    if log["result_code"] != 1:
        raise SolverError(f"POT's emd did not solve a block of {n:,} rows: {log['warning']}")
    prices = -scale * log["v"] + (0 if warm is None else warm)
    return Matching((plan @ points).T / mass, prices - prices.mean(), plan.sum(axis=0))
