"""Newton's method on the smoothed semi-dual of one term, and the pass that evaluates it.

With slopes b, a price ψ_j (a dual potential) for each reference point u_j, and r_i = y_i - b·z_i, it minimises

    F(b, ψ) = mean_j ψ_j + Σ_i w_i · max over shares q of [Σ_j q_j·(u_j·r_i - ψ_j) + h_i/2·(1 - ‖q‖²)]

where q runs over the simplex and h_i is row i's band. As the bands go to 0, the minimum over ψ is the MCQR loss.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Search, ask, slabs
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.model.terms import COARSE_STEP, LINEAR_STEP, Term
from mcqr_dist.products import inner
from mcqr_dist.solvers.newton import Evaluation, minimise, solve_positive
from mcqr_dist.solvers.stopping import Certificate, Status, StoppingRule, TermSolution
from mcqr_dist.transport.curvature import Curvature, curvature, evened_bands
from mcqr_dist.transport.norms import RoundMatching, match_round
from mcqr_dist.transport.shared import Coupling, assign
from mcqr_dist.transport.sums import Tally, tally

_FAR_IN_X = 10.0  # times the mean ‖z‖²; Gaussian covariates hardly ever get there
_MEMORY = 0.5  # the share of the earlier Hessians that stays in the damping metric
_RIDGE = 1e-4  # times the metric: fills in prices that no shared row touches, and moves a curvature by 0.01%

journalled(Curvature)


@journalled
class PriceSums(NamedTuple):
    value: float  # F, less the mean price
    slack: float  # the coupling's duality gap
    gain: float  # the coupling's mean of u·r, with far residuals at their true size
    moment: Floats  # (k, p): UᵀπZ
    variance: float  # of the rows' reference points, which a wide band draws towards the centre
    mass: Floats  # (m,)
    curvature: Curvature


@dataclass(frozen=True)
class PriceQuery:
    """Assign every row under these slopes (k, p) and prices (m,)."""

    term: Term
    slopes: Floats
    prices: Floats
    smoothing: Smoothing

    def __call__(self, rows: Residuals) -> PriceSums:
        width = max(self.term.size, self.term.dim**2)  # a row's shares, or the scatter of its points
        return add_all(*map(self._sums, slabs(rows, width)))

    def _sums(self, rows: Residuals) -> PriceSums:
        (coupling, sums, bands), term = self.couple(rows), self.term
        if term.dim == 1 and COARSE_STEP < term.step <= LINEAR_STEP:
            residuals = (rows.y[term.columns] - self.slopes @ rows.z)[0]
            bands = evened_bands(coupling, bands, residuals, term.points[:, 0], self.prices)
        return self.sums(rows, coupling, sums, bands)

    def couple(self, rows: Residuals) -> tuple[Coupling, Tally, Floats]:
        """The rows' coupling, its tally, and their bands."""
        pilot, points, residuals = rows.y[self.term.columns], self.term.points, self.slopes @ rows.z
        bands = _place(pilot, residuals, rows.squares, rows.weights, _FAR_IN_X * len(rows.z), *self.smoothing)
        coupling = assign(residuals, bands, points, self.prices)
        return coupling, tally(coupling, residuals, bands, rows.weights, points, self.prices), bands

    def sums(self, rows: Residuals, coupling: Coupling, sums: Tally, bands: Floats) -> PriceSums:
        return self._with(rows, sums, curvature(coupling, bands, rows.weights, rows.z, self.term.points))

    def _with(self, rows: Residuals, sums: Tally, hessian: Curvature) -> PriceSums:
        gain = sums.gain + rows.clipped_gain(sums.weighted, self.term.columns)
        moment = inner(sums.weighted, rows.z)
        return PriceSums(sums.value, sums.slack, gain, moment, sums.squares / self.term.dim, sums.mass, hessian)


class RoundQuery(PriceQuery):
    """The same for a round reference, whose map is smooth and known in closed form."""

    def __call__(self, rows: Residuals) -> PriceSums:
        return add_all(*map(self._sums, slabs(rows, min(32 * self.term.dim * (1 + len(rows.z)), 4096))))

    def couple(self, rows: Residuals) -> tuple[Coupling, Tally, Floats]:
        matching = self._match(rows)
        return matching.coupling, matching.tally, matching.bands

    def _sums(self, rows: Residuals) -> PriceSums:
        matching = self._match(rows)
        return self._with(rows, matching.tally, matching.curvature(rows.weights, rows.z))

    def _match(self, rows: Residuals) -> RoundMatching:
        assert self.term.profile is not None
        residuals = rows.y[self.term.columns] - self.slopes @ rows.z
        return match_round(residuals, rows.weights, self.term.profile, self.prices)


def price_query(term: Term, slopes: Floats, prices: Floats, smoothing: Smoothing) -> PriceQuery:
    return (PriceQuery if term.profile is None else RoundQuery)(term, slopes, prices, smoothing)


@kernel
def _place(
    pilot: Floats, moves: Floats, squares: Floats, weights: Floats, far: float, width: float, floor: float, rare: float
) -> Floats:
    """Turn `moves` (k, n) into the residuals that they leave, and return each row's band."""
    k, n = moves.shape
    bands, growth = np.zeros(n), width / (2 * np.sqrt(k))
    for a in range(k):
        for i in range(n):
            bands[i] += pilot[a, i] * pilot[a, i]
            moves[a, i] = pilot[a, i] - moves[a, i]
    for i in range(n):
        bands[i] = growth * np.sqrt(bands[i]) + width / 2 + floor + rare * weights[i] * max(squares[i] - far, 0.0)
    return bands


class Effects(NamedTuple):
    """Absorbed effects (levels, k), of the factors that model/panel.py calls local and shared."""

    local: Floats
    shared: Floats

    def of(self, levels: Integers) -> Floats:
        """The sum (k, n) of each row's."""
        return sum((self.shared.take(own, axis=0) for own in levels[1:]), self.local.take(levels[0], axis=0)).T


class SmoothedSolution(NamedTuple):
    """A solution under one smoothing, with the curvature that the next one and the standard errors start from."""

    solution: TermSolution
    smoothing: Smoothing
    tol: float
    hessian: Floats  # in (slopes, prices)
    metric: Floats  # positive definite: the Hessians under the wider bands so far
    squares: float = 0.0  # of the rows' parts of the curvature
    effects: Effects | None = None  # if there are any, they are profiled out of the Hessian

    def schur_complement(self) -> tuple[Floats, Floats]:
        """The nuisance projection K = H_bψ·H_ψψ⁺, and the slopes' curvature J = H_bb - K·H_ψb with prices free."""
        size = self.solution.slopes.size
        hessian = self.hessian + _RIDGE * self.metric
        projection = solve_positive(hessian[size:, size:], hessian[size:, :size]).T
        return projection, hessian[:size, :size] - projection @ hessian[size:, :size]

    def query(self, term: Term) -> PriceQuery:
        return price_query(term, self.solution.slopes, self.solution.prices, self.smoothing)


def evaluate_semidual(term: Term, smoothing: Smoothing, gauge: float, point: Floats) -> Search[Evaluation[PriceSums]]:
    """F at a point that holds the slopes and then the prices. `gauge` is added to the prices' Hessian."""
    size = len(point) - term.size
    sums = yield from ask(price_query(term, point[:size].reshape(term.dim, -1), point[size:], smoothing))
    return evaluation_of(point, sums, gauge)


def evaluation_of(point: Floats, sums: PriceSums, gauge: float) -> Evaluation[PriceSums]:
    size, parts, hessian = sums.moment.size, sums.curvature, np.empty((len(point), len(point)))
    hessian[:size, :size], hessian[size:, size:] = parts.slopes, parts.prices + gauge
    hessian[:size, size:], hessian[size:, :size] = parts.cross, parts.cross.T
    total = sums.mass.sum()  # 1, unless the rows were reweighted
    gradient = np.concatenate([-sums.moment.ravel(), total / len(sums.mass) - sums.mass])
    return Evaluation(point, sums.value + total * point[size:].mean(), gradient, hessian, sums)


def solve_smoothed(rule: StoppingRule, start: SmoothedSolution, smoothing: Smoothing) -> Search[SmoothedSolution]:
    """Minimise F until UᵀπZ and the points' masses are within the rule's tolerance."""
    metric, gauge = damping_metric(start)
    point = np.concatenate([start.solution.slopes.ravel(), start.solution.prices])
    evaluate = partial(evaluate_semidual, rule.term, smoothing, gauge)
    end, status = yield from minimise(evaluate, point, metric, partial(is_solved, rule), rule.max_passes)
    return ending(rule, end, status, smoothing, metric)


def damping_metric(start: SmoothedSolution) -> tuple[Floats, float]:
    """And the gauge: shifting all prices changes nothing, so that direction gets a curvature of its own."""
    metric, m = start.hessian + _MEMORY * start.metric, len(start.solution.prices)
    return metric, float(np.mean(np.diag(metric)[-m:])) / m


def is_solved(rule: StoppingRule, here: Evaluation[PriceSums]) -> bool:
    residual = rule.moment(here.sums.moment, here.sums.variance)
    if here.sums.moment.size:
        rule.callback(residual)
    return max(residual, rule.imbalance(here.sums.mass / here.sums.mass.sum())) <= rule.tol


def ending(
    rule: StoppingRule, end: Evaluation[PriceSums], status: Status, smoothing: Smoothing, metric: Floats
) -> SmoothedSolution:
    sums, size = end.sums, end.sums.moment.size
    slopes, prices = end.point[:size].reshape(sums.moment.shape), end.point[size:]
    # The unsmoothed dual objective: an upper bound on the loss at these slopes, whatever the prices.
    loss = sums.gain + sums.slack + float(end.gradient[size:] @ prices)
    certificate = Certificate(rule.moment(sums.moment, sums.variance), rule.marginal(sums.mass), max(sums.slack, 0.0))
    solution = TermSolution(slopes, prices, loss, certificate, status)
    return SmoothedSolution(solution, smoothing, rule.tol, end.hessian, metric, sums.curvature.squares)
