"""Minimising the smoothed semi-dual of one term over absorbed effects too.

The residuals of semidual.py become r_i = y_i - b·z_i - (the effects of row i's levels), under one band for all rows.
A pass minimises over each local level's effects, and returns the derivatives with those profiled out, so the slopes and
prices take exact Newton steps. The shared effects step along the regression of the matched points on the factors,
corrected by their last few steps (L-BFGS; Nocedal and Wright, Numerical Optimization).
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Search, ask, slab_rows
from mcqr_dist.model.panel import starts_of, whole_levels
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.smoothing import Smoothing
from mcqr_dist.model.sweeping import LevelWeights, shared_effects
from mcqr_dist.products import less_product
from mcqr_dist.solvers.newton import Evaluation, minimise, solve_positive
from mcqr_dist.solvers.semidual import (
    Effects,
    PriceQuery,
    PriceSums,
    SmoothedSolution,
    ending,
    evaluation_of,
    is_solved,
)
from mcqr_dist.solvers.stopping import StoppingRule
from mcqr_dist.transport.levels import RowParts, add_shared_scores, crossed, row_parts, solve_each
from mcqr_dist.transport.shared import Coupling, assign
from mcqr_dist.transport.sums import tally

RIDGE = 0.01  # times a typical row's curvature: stands in for that of a level whose rows are all far out

# These set the time that a fit takes (benchmarks/panels.py), and move it by less than its tolerance.
# A local level's score over its noise, before the Newton step that ends each pass: in times `tol`, and at most.
_LOCAL_TOL, _LOOSEST = 10.0, 0.06
_SHARED_TOL = 5.0  # times `tol`: how close the shared effects get, in their own standard errors
_FIRST_DAMPING, _RELAXING, _TIGHTENING = 0.02, 4, 10
_MAX_LOCAL_STEPS = 60
_MOSTLY = 0.4  # with more of a slab's levels unsettled, all are evaluated again
_REGRESSION_TOL = 1e-3
_ROUNDING = 1e-22  # a factor that the local one determines has scores of no more than this, squared
_REMEMBERED = 8


@journalled
class EffectSums(NamedTuple):
    prices: PriceSums
    local: Floats  # (local levels, k): the minimising effects; each level has one partition, so they add
    scores: Floats  # (shared levels, k): weighted sums of the matched points
    hessian: Floats  # (k, k): of the rows' residuals


@dataclass(frozen=True)
class EffectQuery:
    """Minimise over the local effects from these, until each level's score is within `tol` of its noise."""

    prices: PriceQuery
    effects: Effects
    tol: float

    @property
    def curvature(self) -> float:
        """About that of a typical row."""
        return min(1.0, self.prices.term.size / self.prices.smoothing.floor)

    def __call__(self, rows: Residuals) -> EffectSums:
        assert rows.levels is not None
        term, totals = self.prices.term, Effects(*map(np.zeros_like, self.effects))
        width = term.dim * (self.prices.slopes.size + term.size)
        sums = []
        for run in whole_levels(starts_of(rows.levels), slab_rows(4 * width)):
            y = rows.y[:, run].copy()
            y[term.columns] -= self.effects.of(rows.levels[:, run])
            here = self.evaluate(replace(rows[run], y=y))
            unsettled = self._unsettled(here.sums.score, here.noise)
            if np.mean(unsettled) > _MOSTLY:
                sums.append(self._sums(self._settled(here, np.ones_like(unsettled)), totals))
                continue
            sums.append(self._sums(here.without(unsettled), totals))
            if unsettled.any():
                sums.append(self._sums(self._settled(here, unsettled), totals))
        prices, hessian = add_all(*sums)
        return EffectSums(prices, *totals, hessian)

    def parts(self, residuals: Floats, weights: Floats) -> tuple[Coupling, RowParts]:
        points, prices, band = self.prices.term.points, self.prices.prices, self.prices.smoothing.floor
        coupling = assign(residuals, np.full(len(weights), band), points, prices)
        return coupling, row_parts(coupling, residuals, band, weights, points, prices)

    def evaluate(self, rows: Residuals) -> _Levels:
        """For rows whose `y` is net of the effects."""
        assert rows.levels is not None
        starts, residuals = (
            starts_of(rows.levels),
            less_product(rows.y[self.prices.term.columns], self.prices.slopes, rows.z),
        )
        coupling, parts = self.parts(residuals, rows.weights)
        noise, effects = np.add.reduceat(rows.weights**2, starts[:-1]), self.effects.local[rows.levels[0, starts[:-1]]]
        return _Levels(rows, starts, residuals, coupling, parts, parts.by_level(starts), noise, effects)

    def _unsettled(self, score: Floats, noise: Floats) -> np.ndarray:
        return np.einsum("ij,ij->i", score, score) > (self.tol * self.curvature) ** 2 * noise

    def _settled(self, here: _Levels, chosen: np.ndarray) -> _Levels:
        """The chosen levels at their minima, by Newton steps with a damping for each. Settled levels drop out."""
        sizes, weights = np.diff(here.starts), here.rows.weights
        totals = np.add.reduceat(weights, here.starts[:-1]) * self.curvature
        value, score, hessians = (part.copy() for part in here.sums)
        moves, damping, at = np.zeros(score.shape), np.full(len(sizes), _FIRST_DAMPING), np.flatnonzero(chosen)
        for _ in range(_MAX_LOCAL_STEPS):
            if len(at := at[self._unsettled(score[at], here.noise[at])]) == 0:
                break
            trial = moves[at] + solve_each(hessians[at], (damping * totals)[at], score[at, :, None], True)[:, :, 0]
            bounds = np.concatenate([[0], np.cumsum(sizes[at])])
            rows = np.arange(bounds[-1]) + np.repeat(here.starts[at] - bounds[:-1], sizes[at])
            shifted = here.residuals.take(rows, axis=1) - np.repeat(trial.T, sizes[at], axis=1)
            found = self.parts(shifted, weights[rows])[1].by_level(bounds)
            better = found.value <= value[at]
            for kept, new in zip((moves, value, score, hessians), (trial, *found), strict=True):
                kept[at[better]] = new[better]
            damping[at] *= np.where(better, 1 / _RELAXING, _TIGHTENING)
        moved = replace(here.rows, y=here.rows.y.copy())
        moved.y[self.prices.term.columns] -= np.repeat(moves.T, sizes, axis=1)
        there = self.evaluate(moved if chosen.all() else moved.where(np.repeat(chosen, sizes)))
        return there._replace(effects=there.effects + moves[chosen])

    def _sums(self, here: _Levels, totals: Effects) -> tuple[PriceSums, Floats]:
        """Also adds the local effects and the shared levels' scores to `totals`.

        One more Newton step for the local effects is taken on paper, which profiles them out of the Hessian.
        """
        (rows, starts, residuals, coupling, parts), (_, score, hessians) = here[:5], here.sums
        assert rows.levels is not None
        query, points, bands = self.prices, self.prices.term.points, np.full(len(rows), self.prices.smoothing.floor)
        sums = query.sums(rows, coupling, tally(coupling, residuals, bands, rows.weights, points, query.prices), bands)
        ridges = RIDGE * self.curvature * rows.weights
        ridge = np.add.reduceat(ridges, starts[:-1])
        steps = solve_each(hessians, ridge, score[:, :, None].copy(), True)[:, :, 0]
        cross = crossed(coupling, parts.hessian, rows.weights / bands, rows.z, points, starts)
        change = steps.ravel() @ cross.reshape(steps.size, -1)
        root = solve_each(hessians, ridge, cross, False).reshape(steps.size, -1)
        totals.local[rows.levels[0, starts[:-1]]] += here.effects + steps
        add_shared_scores(parts, ridges, steps, starts, np.ascontiguousarray(rows.levels), totals.shared)
        return _profiled(sums, float(np.vdot(score, steps)) / 2, change, np.dot(root.T, root)), hessians.sum(axis=0)


class _Levels(NamedTuple):
    """Whole local levels, evaluated at some effects."""

    rows: Residuals  # net of all effects
    starts: Integers
    residuals: Floats
    coupling: Coupling
    parts: RowParts
    sums: RowParts  # by level
    noise: Floats  # each level's sum of squared weights
    effects: Floats  # (levels, k)

    def without(self, levels: np.ndarray) -> _Levels:
        """The same, but these levels add nothing to any sum."""
        if not levels.any():
            return self
        gone = np.repeat(levels, np.diff(self.starts))
        parts, sums = (RowParts(*(part.copy() for part in whole)) for whole in (self.parts, self.sums))
        for part, own in zip(parts, sums, strict=True):
            part[gone], own[levels] = 0, 0
        rows = replace(self.rows, weights=self.rows.weights * ~gone)
        return self._replace(rows=rows, parts=parts, sums=sums, effects=self.effects * ~levels[:, None])


def _profiled(sums: PriceSums, fall: float, change: Floats, explained: Floats) -> PriceSums:
    """The sums after a step of the effects, which lowers the value by `fall` and adds `change` to the gradient."""
    size, parts = sums.moment.size, sums.curvature
    return sums._replace(
        value=sums.value - fall,
        moment=sums.moment - change[:size].reshape(sums.moment.shape),
        mass=sums.mass - change[size:],
        curvature=parts._replace(hessian=parts.hessian - explained),
    )


@dataclass(frozen=True)
class _WithShared(Evaluation[PriceSums]):
    """The point and the gradient end with the shared effects, and the Hessian is that of the rest."""

    rounding: ClassVar[float] = 1e-5  # the local effects are not exact, and the gradient suffers less from that

    effects: Effects
    shared_step: Floats
    shared_error: float  # the root-mean-square change that the step would make to the matched points

    def step(self, damping: float, metric: Floats) -> tuple[Floats, float]:
        size = len(self.hessian)
        step = -solve_positive(self.hessian, self.gradient[:size], metric, damping)
        curvature = step @ self.hessian @ step - self.gradient[size:] @ self.shared_step.ravel()
        return np.concatenate([step, self.shared_step.ravel()]), float(curvature)


def solve_absorbed(rule: StoppingRule, start: SmoothedSolution, smoothing: Smoothing) -> Search[SmoothedSolution]:
    """As `solve_smoothed`, from a start that has effects, for a smoothing that is only a floor."""
    assert start.effects is not None
    term, (local, shared), size = rule.term, start.effects, len(start.hessian)
    metric = start.next_metric
    weights = yield from ask(LevelWeights(len(shared)))
    history = deque[tuple[Floats, Floats]](maxlen=_REMEMBERED + 1)
    shared_tol = rule.tol * min(1.0, _SHARED_TOL * np.sqrt(shared.size / rule.n))

    def evaluate(point: Floats) -> Search[Evaluation[PriceSums]]:
        nonlocal local
        slopes, prices, rest = np.split(point, [size - term.size, size])
        query = PriceQuery(term, slopes.reshape(term.dim, -1), prices, smoothing)
        tol, effects = min(_LOCAL_TOL * rule.tol / np.sqrt(len(slopes)), _LOOSEST), rest.reshape(shared.shape)
        sums = yield from ask(asked := EffectQuery(query, Effects(local, effects), tol))
        local, here = sums.local, evaluation_of(point[:size], sums.prices)
        history.append((effects, sums.scores))
        hessian = sums.hessian + RIDGE * asked.curvature * np.eye(term.dim)
        step = yield from _shared_step(list(history), weights, hessian)
        error = np.sqrt(abs(np.vdot(step @ hessian, sums.scores)) / max(sums.prices.variance, 1e-14))
        gradient = np.concatenate([here.gradient, -sums.scores.ravel()])
        return _WithShared(point, here.value, gradient, here.hessian, here.sums, Effects(local, effects), step, error)

    def done(here: Evaluation[PriceSums]) -> bool:
        assert isinstance(here, _WithShared)
        return is_solved(rule, here) and here.shared_error <= shared_tol

    point = np.concatenate([start.point, shared.ravel()])
    end, status = yield from minimise(evaluate, point, metric, done, rule.max_passes)
    assert isinstance(end, _WithShared)
    rest = Evaluation(end.point[:size], end.value, end.gradient[:size], end.hessian, end.sums)
    return replace(ending(rule, rest, status, smoothing, metric), effects=end.effects)


def _shared_step(history: list[tuple[Floats, Floats]], weights: Floats, hessian: Floats) -> Search[Floats]:
    """`history` has the shared effects and their scores at each point so far."""
    scores, used = history[-1][1], []
    if scores.size == 0:
        return scores
    for (after, weaker), (before, stronger) in zip(history[:0:-1], history[-2::-1], strict=True):
        move, change = after - before, stronger - weaker
        # The slopes and prices change the scores too, and a pair that they dominate says nothing of the curvature.
        if (curvature := np.vdot(move, change)) > RIDGE * np.vdot(move * weights[:, None] @ hessian, move):
            used.append((move, change / curvature, share := np.vdot(move, scores) / curvature))
            scores = scores - share * change
    size = float(np.sum(scores**2 / np.where(weights > 0, weights, np.inf)[:, None])) / len(hessian)
    fitted = yield from shared_effects(scores, np.ones(len(hessian)), weights, max(_REGRESSION_TOL * size, _ROUNDING))
    step = np.linalg.solve(hessian, fitted.T).T
    for move, change, share in reversed(used):
        step += (share - np.vdot(change, step)) * move
    return step
