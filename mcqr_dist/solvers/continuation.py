"""Reaching a narrow smoothing from a wide one, in steps small enough for Newton's method."""

from dataclasses import replace

import numpy as np

from mcqr_dist.execution.passes import Search
from mcqr_dist.model.smoothing import Smoothing, for_errors
from mcqr_dist.solvers.absorbed import solve_absorbed
from mcqr_dist.solvers.semidual import SmoothedSolution, solve_smoothed
from mcqr_dist.solvers.stopping import StoppingRule

# These set the number of passes (benchmarks/grid.py), and never the solution.
_NARROWING = 6.0  # between successive smoothings
_ROUGH_TOL, _BLURRED_TOL = 0.05, 0.25  # on the way
_BULK = 2.0  # the span of the prices within the bulk of whitened residuals
_MOST_PRICE_ERROR = 0.1  # as a share of the prices' whole span


def continuation(
    rule: StoppingRule, start: SmoothedSolution, target: Smoothing, *, other_rows: bool
) -> Search[SmoothedSolution]:
    """Solve under `target`, along a geometric path from the smoothing under which `start` can be trusted.

    `other_rows` says that the start was found on other rows, or under other weights. Gross outliers make some prices
    huge, and so is their sampling error. A step of that size would drop a point into the bulk of the rows and take
    them all, so the path then begins with the bulk blurred on the same scale.
    """
    start = start.stepped()
    # Any band as wide as that of the standard errors holds enough rows for Newton's method to get there in one go.
    width = max(target.width, min(start.smoothing.width, for_errors(rule.term, rule.n).width))
    first, tol = target._replace(width=width), _ROUGH_TOL
    price_error = float(np.ptp(start.solution.prices)) * min(_MOST_PRICE_ERROR, 1 / np.sqrt(rule.n))
    if other_rows and price_error > _BULK:
        first, tol = first._replace(floor=target.floor + _NARROWING * price_error), _BLURRED_TOL
        start = replace(start, hessian=start.hessian / price_error, metric=start.metric / price_error)
    ratio = (first.width + first.floor) / (target.width + target.floor)
    steps = int(np.ceil(np.log(ratio) / np.log(_NARROWING)))
    minimised = solve_smoothed if start.effects is None else solve_absorbed
    rough = replace(rule, tol=max(rule.tol, tol))
    for left in range(steps - 1, 0, -1):
        share = (ratio ** (left / steps) - 1) / (ratio - 1)
        between = Smoothing(*(to + share * (at - to) for at, to in zip(first, target, strict=True)))
        start = yield from minimised(rough, start, between)
    return (yield from minimised(rule, start, target))
