"""The shared-price stage: Newton's method on the slopes and one price for each reference point."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats
from mcqr_dist.passes.prices import Band, PriceQuery, PriceSums
from mcqr_dist.passes.sweeps import Search
from mcqr_dist.passes.terms import Term
from mcqr_dist.solver.certificate import Certificate, Solution, Yardstick
from mcqr_dist.solver.newton import Local, minimise, solve
from mcqr_dist.solver.stages import Watch

_NARROWING = 6.0
_DIRECT_PASSES = 25  # blurring costs more than this, since every row is then shared


class Smooth(NamedTuple):
    """A solution under one band, with the curvature that the next band and the standard errors start from."""

    solution: Solution
    band: Band
    tol: float
    hessian: Floats  # in (slopes, prices)
    metric: Floats  # positive definite: the Hessians of the wider bands so far
    squares: float = 0.0  # of the rows' parts of the curvature

    def profile(self) -> tuple[Floats, Floats]:
        """K = H_bψ·H_ψψ⁺, how prices pull on the slopes' equation, and the slopes' curvature J = H_bb - K·H_ψb."""
        size = self.solution.slopes.size
        hessian = self.hessian + 1e-4 * self.metric
        pull = solve(hessian[size:, size:], hessian[size:, :size]).T
        return pull, hessian[:size, :size] - pull @ hessian[size:, :size]


def first_guess(term: Term, prices: Floats) -> Smooth:
    """Start from a block's prices and no covariates, with roughly the curvature of Gaussian residuals."""
    m = term.size
    metric = np.eye(m) * min(m ** (2 / term.dim), 30) / m
    return Smooth(Solution(np.zeros((term.dim, 0)), prices), Band(np.inf), np.inf, metric, metric)


def with_covariates(start: Smooth, p: int) -> Smooth:
    """Give a start that has only prices the frame's slopes on `p` covariates."""
    k, known = start.solution.slopes.shape
    if known == p:
        return start
    hessian, metric = (block_diag(np.eye(k * p), matrix) for matrix in (start.hessian, start.metric))
    return start._replace(solution=Solution(np.zeros((k, p)), start.solution.prices), hessian=hessian, metric=metric)


def share_prices(yardstick: Yardstick, start: Smooth, band: Band, max_passes: int, watch: Watch) -> Search[Smooth]:
    """Solve under `band`, from a solution that was found on other rows, with other weights or under another band."""
    # Gross outliers make some prices huge, and so is their sampling error. A step of that size would drop a
    # point into the bulk of the rows and take them all, so the bulk is first blurred on the same scale.
    floor = float(np.ptp(start.solution.prices)) * min(0.1, 1 / np.sqrt(yardstick.n))
    if floor > 2:
        if _has_many_rows(yardstick):
            direct = yield from _newton(yardstick, start, band, min(max_passes, _DIRECT_PASSES), watch)
            if direct.solution.converged:
                return direct
        start = start._replace(hessian=start.hessian / floor, metric=start.metric / floor)
        while floor > max(0.1, 2 * (band.floor + band.width)):
            start = yield from _newton(
                replace(yardstick, tol=0.3), start, band._replace(floor=floor), max_passes, watch
            )
            floor /= _NARROWING
    return (yield from _newton(yardstick, start, band, max_passes, watch))


def _has_many_rows(yardstick: Yardstick) -> bool:
    """Whether the start is usually close enough to do without blurring, which is then kept for when Newton stalls."""
    return yardstick.n >= 50 * yardstick.term.size


def _newton(yardstick: Yardstick, start: Smooth, band: Band, max_passes: int, watch: Watch) -> Search[Smooth]:
    """Solve under one band, until UᵀπZ and the points' masses are within the yardstick's tolerance."""
    term, shape, size = yardstick.term, start.solution.slopes.shape, start.solution.slopes.size
    metric = start.hessian + 0.5 * start.metric
    # Shifting all prices changes nothing, so that direction gets a curvature of its own.
    gauge = float(np.mean(np.diag(metric)[size:])) / term.size

    def look(point: Floats) -> Search[Local]:
        prices = point[size:]
        sums: PriceSums = yield PriceQuery(term, point[:size].reshape(shape), prices, band)
        bend = sums.curvature
        hessian = np.empty((len(point), len(point)))
        hessian[:size, :size], hessian[size:, size:] = bend.slopes, bend.prices + gauge
        hessian[:size, size:], hessian[size:, :size] = bend.cross, bend.cross.T
        total = sums.mass.sum()  # 1, unless the rows were reweighted
        gradient = np.concatenate([-sums.moment.ravel(), total / term.size - sums.mass])
        return Local(point, sums.value + total * prices.mean(), gradient, hessian, sums)

    def done(here: Local) -> bool:
        residual = yardstick.moment(here.sums.moment, here.sums.variance)
        if size:
            watch(residual)
        return max(residual, yardstick.imbalance(here.sums.mass / here.sums.mass.sum())) <= yardstick.tol

    point = np.concatenate([start.solution.slopes.ravel(), start.solution.prices])
    end, converged = yield from minimise(look, point, metric, done, max_passes)
    sums, prices = end.sums, end.point[size:]
    # The unsmoothed dual objective: an upper bound on the loss at these slopes, whatever the prices.
    loss = sums.gain + sums.slack + float(end.gradient[size:] @ prices)
    certificate = Certificate(
        yardstick.moment(sums.moment, sums.variance), yardstick.marginal(sums.mass), max(sums.slack, 0.0)
    )
    solution = Solution(end.point[:size].reshape(shape), prices, loss, certificate, converged)
    return Smooth(solution, band, yardstick.tol, end.hessian, metric, sums.curvature.squares)


def narrow(yardstick: Yardstick, start: Smooth, band: Band, max_passes: int, watch: Watch) -> Search[Smooth]:
    """Go from the start's band down to `band`, in steps small enough for Newton's method."""
    ratio = (start.band.width + band.floor) / (band.width + band.floor)
    steps = max(1, int(np.ceil(np.log(ratio) / np.log(_NARROWING))))
    rough = replace(yardstick, tol=max(yardstick.tol, 0.05))
    step = share_prices if _has_many_rows(yardstick) else _newton
    for left in range(steps - 1, 0, -1):
        width = (band.width + band.floor) * ratio ** (left / steps) - band.floor
        start = yield from step(rough, start, band._replace(width=width), max_passes, watch)
        if not start.solution.converged:
            return start
    return (yield from step(yardstick, start, band, max_passes, watch))
