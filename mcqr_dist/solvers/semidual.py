"""Newton's method on the smoothed semi-dual of one term, and the pass that evaluates it.

With slopes b, a price ψ_j (a dual potential) for each reference point u_j, and r_i = y_i - b·z_i, it minimises

    F(b, ψ) = mean_j ψ_j + Σ_i w_i · max over shares q of [Σ_j q_j·(u_j·r_i - ψ_j) + h_i/2·(1 - ‖q‖²)]

where q runs over the simplex and h_i is row i's band. As the bands go to 0, the minimum over ψ is the MCQR loss.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.passes import Search, ask, in_slabs
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.model.terms import COARSE_STEP, LINEAR_STEP, Term
from mcqr_dist.products import inner, less_product
from mcqr_dist.solvers.newton import Evaluation, minimise, solve_positive
from mcqr_dist.solvers.stopping import Certificate, Status, StoppingRule, TermSolution
from mcqr_dist.transport.curvature import Curvature, curvature, evened_bands
from mcqr_dist.transport.norms import RoundMatching, match_round
from mcqr_dist.transport.shared import Coupling, assign
from mcqr_dist.transport.sums import Tally, tally

_FAR_IN_X = 10.0  # times the mean ‖z‖²; Gaussian covariates hardly ever get there
# Such a row's band grows as its squared residual, up to this factor. Two distant rows would else have no curvature.
_MOST_GROWTH = 200.0
_MEMORY = 0.5  # the share of the earlier Hessians that stays in the damping metric
# The metric counts as much as a Hessian with this many links for each price. These set only the number of passes.
_PRIOR_LINKS, _LEAST_DOUBT = 0.5, 0.002
_WORTH_A_STEP = 0.1  # a tolerance, in standard errors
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
        return in_slabs(self._sums, rows, max(self.term.size, self.term.dim**2))  # a row's shares, or their scatter

    def _sums(self, rows: Residuals) -> PriceSums:
        (coupling, sums, residuals, bands), term = self._couple(rows), self.term
        if term.dim == 1 and COARSE_STEP < term.step <= LINEAR_STEP:
            bands = evened_bands(coupling, bands, residuals[0], term.points[:, 0], self.prices)
        return self.sums(rows, coupling, sums, bands)

    def couple(self, rows: Residuals) -> tuple[Coupling, Tally]:
        return self._couple(rows)[:2]

    def _couple(self, rows: Residuals) -> tuple[Coupling, Tally, Floats, Floats]:
        pilot, points = rows.y[self.term.columns], self.term.points
        residuals = less_product(pilot, self.slopes, rows.z)
        bands = _bands(pilot, rows.squares, rows.weights, _FAR_IN_X * len(rows.z), *self.smoothing)
        coupling = assign(residuals, bands, points, self.prices)
        return coupling, tally(coupling, residuals, bands, rows.weights, points, self.prices), residuals, bands

    def sums(self, rows: Residuals, coupling: Coupling, sums: Tally, bands: Floats) -> PriceSums:
        return self._with(rows, sums, curvature(coupling, bands, rows.weights, rows.z, self.term.points))

    def _with(self, rows: Residuals, sums: Tally, hessian: Curvature) -> PriceSums:
        gain = sums.gain + rows.clipped_gain(sums.weighted, self.term.columns)
        moment = inner(sums.weighted, rows.z)
        return PriceSums(sums.value, sums.slack, gain, moment, sums.squares / self.term.dim, sums.mass, hessian)


class RoundQuery(PriceQuery):
    """The same for a round reference, whose map is smooth and known in closed form."""

    def __call__(self, rows: Residuals) -> PriceSums:
        return in_slabs(self._sums, rows, min(32 * self.term.dim * (1 + len(rows.z)), 4096))

    def couple(self, rows: Residuals) -> tuple[Coupling, Tally]:
        return self._match(rows)[:2]

    def _sums(self, rows: Residuals) -> PriceSums:
        matching = self._match(rows)
        return self._with(rows, matching.tally, matching.curvature(rows.weights, rows.z))

    def _match(self, rows: Residuals) -> RoundMatching:
        assert self.term.profile is not None
        residuals = less_product(rows.y[self.term.columns], self.slopes, rows.z)
        return match_round(residuals, rows.weights, self.term.profile, self.prices)


def price_query(term: Term, slopes: Floats, prices: Floats, smoothing: Smoothing) -> PriceQuery:
    return (PriceQuery if term.profile is None else RoundQuery)(term, slopes, prices, smoothing)


@kernel
def _bands(
    pilot: Floats, squares: Floats, weights: Floats, far: float, width: float, floor: float, rare: float
) -> Floats:
    k, n = pilot.shape
    bands = np.zeros(n)
    for a in range(k):
        line = line_of(pilot, a, 0, n)
        for i in range(n):
            bands[i] += line[i] * line[i]
    for i in range(n):
        size, leverage = np.sqrt(bands[i] / k), weights[i] * max(squares[i] - far, 0.0)
        bands[i] = width * (1 + size) / 2 + floor + rare * leverage * min(max(size * size, 1.0), _MOST_GROWTH)
    return bands


class Effects(NamedTuple):
    """Absorbed effects (levels, k), of the factors that model/panel.py calls local and shared."""

    local: Floats
    shared: Floats

    def of(self, levels: Integers) -> Floats:
        """The sum (k, n) of each row's."""
        return sum((self.shared.take(own, axis=0) for own in levels[1:]), self.local.take(levels[0], axis=0)).T


@dataclass(frozen=True)
class SmoothedSolution:
    """A solution under one smoothing, with the curvature that the next one and the standard errors start from."""

    solution: TermSolution
    smoothing: Smoothing
    tol: float
    hessian: Floats  # in (slopes, prices)
    metric: Floats  # positive definite: the Hessians under the wider bands so far
    squares: float = 0.0  # of the rows' parts of the curvature
    effects: Effects | None = None  # if there are any, they are profiled out of the Hessian
    end: Evaluation[PriceSums] | None = None  # if the tolerance left a step worth taking

    @cached_property
    def schur_complement(self) -> tuple[Floats, Floats]:
        """The nuisance projection K = H_bψ·H_ψψ⁺, and the slopes' curvature J = H_bb - K·H_ψb with prices free."""
        size = self.solution.slopes.size
        slopes = self.hessian[:, :size] + _RIDGE * self.metric[:, :size]
        projection = solve_positive(self.hessian[size:, size:], slopes[size:], self.metric[size:, size:], _RIDGE).T
        return projection, slopes[:size] - projection @ slopes[size:]

    def query(self, term: Term) -> PriceQuery:
        return price_query(term, self.solution.slopes, self.solution.prices, self.smoothing)

    @property
    def point(self) -> Floats:
        return np.concatenate([self.solution.slopes.ravel(), self.solution.prices])

    def at(self, point: Floats) -> SmoothedSolution:
        """As a start for another search, from this point."""
        shape = self.solution.slopes.shape
        slopes, prices = point[: shape[0] * shape[1]].reshape(shape), point[shape[0] * shape[1] :]
        return replace(self, solution=TermSolution(slopes, prices), end=None)

    def with_slopes(self, slopes: Floats, curvature: float = 1.0) -> SmoothedSolution:
        """From a solution for prices alone, a start that has these slopes too."""
        size, m = slopes.size, len(self.solution.prices)
        hessian, metric = both = np.zeros((2, size + m, size + m))
        both[:, range(size), range(size)] = curvature
        hessian[size:, size:], metric[size:, size:] = self.hessian, self.metric
        return SmoothedSolution(TermSolution(slopes, self.solution.prices), self.smoothing, self.tol, hessian, metric)

    def stepped(self) -> SmoothedSolution:
        """One Newton step further, which costs no pass."""
        if self.end is None:
            return self
        return self.at(self.end.point + self.end.step(self.end.doubt, self.metric)[0])

    @property
    def next_metric(self) -> Floats:
        """Shifting all prices changes nothing, so in that direction the metric alone gives steps a curvature."""
        return self.hessian + _MEMORY * self.metric


def evaluate_semidual(term: Term, smoothing: Smoothing, point: Floats) -> Search[Evaluation[PriceSums]]:
    """F at a point that holds the slopes and then the prices."""
    size = len(point) - term.size
    sums = yield from ask(price_query(term, point[:size].reshape(term.dim, -1), point[size:], smoothing))
    return evaluation_of(point, sums)


def evaluation_of(point: Floats, sums: PriceSums) -> Evaluation[PriceSums]:
    m, (hessian, _, links) = len(sums.mass), sums.curvature
    mean = sums.mass.sum() / m  # 1/m, unless the rows were reweighted
    gradient = np.concatenate([-sums.moment.ravel(), mean - sums.mass])
    doubt = max(_PRIOR_LINKS * m / max(links, m), _LEAST_DOUBT)
    return Evaluation(point, float(sums.value + mean * point[-m:].sum()), gradient, hessian, sums, doubt=doubt)


def solve_smoothed(rule: StoppingRule, start: SmoothedSolution, smoothing: Smoothing) -> Search[SmoothedSolution]:
    """Minimise F until UᵀπZ and the points' masses are within the rule's tolerance."""
    evaluate, metric = partial(evaluate_semidual, rule.term, smoothing), start.next_metric
    end, status = yield from minimise(evaluate, start.point, metric, partial(is_solved, rule), rule.max_passes)
    solution = ending(rule, end, status, smoothing, metric)
    return replace(solution, end=end) if rule.tol > _WORTH_A_STEP and status == "converged" else solution


def is_solved(rule: StoppingRule, here: Evaluation[PriceSums]) -> bool:
    residual = rule.moment(here.sums.moment, here.sums.variance)
    if here.sums.moment.size:
        rule.callback(residual)
    return residual <= rule.tol and rule.imbalance(here.sums.mass / here.sums.mass.sum()) <= rule.tol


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
