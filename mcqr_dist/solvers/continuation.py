"""Reaching a narrow smoothing from a wide one, in steps small enough for Newton's method."""

from dataclasses import replace

import numpy as np

from mcqr_dist.execution.passes import Search
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.solvers.semidual import SmoothedSolution, solve_smoothed
from mcqr_dist.solvers.stopping import StoppingRule

_NARROWING = 6.0
_DIRECT_PASSES = 25  # blurring costs more than this, since every row is then shared


def continuation(rule: StoppingRule, start: SmoothedSolution, band: Smoothing) -> Search[SmoothedSolution]:
    """Solve under `band`, from a solution that was found on other rows, with other weights or under another band."""
    floor = float(np.ptp(start.solution.prices)) * min(0.1, 1 / np.sqrt(rule.n))
    if floor > 2:
        if _has_many_rows(rule):
            direct = yield from solve_smoothed(
                replace(rule, max_passes=min(rule.max_passes, _DIRECT_PASSES)), start, band
            )
            if direct.solution.status == "converged":
                return direct
        start = start._replace(hessian=start.hessian / floor, metric=start.metric / floor)
        while floor > max(0.1, 2 * (band.floor + band.width)):
            start = yield from solve_smoothed(replace(rule, tol=0.3), start, band._replace(floor=floor))
            floor /= _NARROWING
    return (yield from solve_smoothed(rule, start, band))


def _has_many_rows(rule: StoppingRule) -> bool:
    return rule.n >= 50 * rule.term.size


def narrow(rule: StoppingRule, start: SmoothedSolution, band: Smoothing) -> Search[SmoothedSolution]:
    """Go from the start's band down to `band`."""
    ratio = (start.smoothing.width + band.floor) / (band.width + band.floor)
    steps = max(1, int(np.ceil(np.log(ratio) / np.log(_NARROWING))))
    rough = replace(rule, tol=max(rule.tol, 0.05))
    step = continuation if _has_many_rows(rule) else solve_smoothed
    for left in range(steps - 1, 0, -1):
        width = (band.width + band.floor) * ratio ** (left / steps) - band.floor
        start = yield from step(rough, start, band._replace(width=width))
        if start.solution.status != "converged":
            return start
    return (yield from step(rule, start, band))
