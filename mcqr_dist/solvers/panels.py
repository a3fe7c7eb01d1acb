"""Solving a problem with absorbed effects, and turning it into one without them for the standard errors."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Passes, Search, ask, slabs
from mcqr_dist.model.dataset import Dataset
from mcqr_dist.model.design import Basis, design_gram
from mcqr_dist.model.effects import Absorption, regress
from mcqr_dist.model.panel import Valued
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.smoothing import for_effects
from mcqr_dist.model.sweeping import swept
from mcqr_dist.products import whiten
from mcqr_dist.progress import Progress
from mcqr_dist.solvers.absorbed import RIDGE, EffectQuery
from mcqr_dist.solvers.continuation import continuation
from mcqr_dist.solvers.intercept import find_centre
from mcqr_dist.solvers.semidual import Effects, SmoothedSolution, solve_smoothed
from mcqr_dist.solvers.solve import PRICES, Solution, Stages
from mcqr_dist.solvers.stopping import StoppingRule, TermSolution, worst

_ANY = 1e9  # a tolerance that moves no effect
_START_ROWS, _START_PASSES = 8192, 50
_NEGLIGIBLE = 0.005  # a projection that takes no more of a covariate's variance moves its error by about as much
_PROJECTION_TOL = 1e-4  # the curvature is out by about this share


class AbsorbedSolution(NamedTuple):
    problem: Problem  # its residuals are net of the effects, which are projected out of its covariates too
    solution: Solution
    effects: Effects  # whitened, beyond those that the sweep took out


def solve_with_effects(absorption: Absorption, problem: Problem) -> AbsorbedSolution:
    dataset, census, options = absorption.dataset, absorption.census, problem.options
    stages, n = Stages(dataset.report), problem.n_effective
    tol = options["tol"] / np.sqrt(len(problem.terms))
    rules = [StoppingRule(term, n, tol, options["max_passes"]) for term in problem.terms]
    bare = replace(problem.sample, z=problem.sample.z[:0], squares=np.zeros(len(problem.sample)))
    bare = bare.thinned(_START_ROWS, options["seed"])
    prices = Passes(bare).run([_first_prices(replace(rule, n=len(bare))) for rule in rules])
    search = partial(_search, len(problem.sample.z), census.n_local, int(census.edges[-1]))
    ends = stages.run(PRICES, problem.rows, search, rules, prices)

    queries = [_query(rule, end) for rule, end in zip(rules, ends, strict=True)]
    effects = Effects(*map(np.hstack, zip(*(query.effects for query in queries), strict=True)))
    slopes = np.vstack([end.solution.slopes for end in ends])
    rows = problem.rows.map(partial(_net, effects))
    shared = _projection(dataset, rows, queries, slopes.shape[1])
    rows = dataset.held_passes(rows.map(partial(_swept, shared, slopes)))
    turn = Basis.of(rows.total(_gram), problem.basis.mean, 1.0).whitener
    whitened, root = partial(_whitened, turn), np.linalg.inv(turn)
    rows = dataset.held_passes(rows.map(whitened))
    problem = replace(
        problem,
        basis=problem.basis._replace(whitener=turn @ problem.basis.whitener),
        rows=rows,
        sample=whitened(_net(effects, problem.sample)),
        unscreened=_with_leverage(absorption, whitened(_net(effects, problem.unscreened)), n),
        blocks=None,
        crossing_share=absorption.crossing_share,
    )
    ends, slopes = [_restated(end, turn, root) for end in ends], slopes @ root
    counts = np.concatenate([census.counts[at] for at in census.order])[census.n_local :]
    if np.max(counts @ (shared @ turn.T) ** 2) > _NEGLIGIBLE * census.n_rows:
        ends = rows.run([_with_hessian(rule, end) for rule, end in zip(rules, ends, strict=True)])

    dataset.report(Progress("intercept"))
    [(centre, centred)] = rows.run([find_centre(problem.locations, slopes, np.zeros(len(slopes)), n, options["tol"])])
    terms, smoothings = [end.solution for end in ends], [end.smoothing for end in ends]
    status = worst(*(term.status for term in terms), centred)
    solution = Solution(terms, smoothings, ends, centre, status, stages.passes[PRICES], stages.history)
    return AbsorbedSolution(problem, solution, effects)


def _first_prices(rule: StoppingRule) -> Search[SmoothedSolution]:
    """Those of a sample's swept residuals, from those of Gaussian noise."""
    term, smoothing = rule.term, for_effects(rule.term)
    guess = TermSolution(np.zeros((term.dim, 0)), np.sum(term.points**2, axis=1) / 2)
    metric = np.eye(term.size) / term.size / max(1.0, smoothing.floor)
    start = SmoothedSolution(guess, smoothing, np.inf, metric, metric)
    return solve_smoothed(replace(rule, tol=1.0, max_passes=_START_PASSES), start, smoothing)


def _search(
    p: int, n_local: int, n_shared: int, rule: StoppingRule, bare: SmoothedSolution
) -> Search[SmoothedSolution]:
    k, curvature = rule.term.dim, min(1.0, rule.term.size / bare.smoothing.floor)
    effects = Effects(np.zeros((n_local, k)), np.zeros((n_shared, k)))
    start = replace(bare.with_slopes(np.zeros((k, p)), curvature), effects=effects)
    return continuation(rule, start, start.smoothing, other_rows=True)


def _query(rule: StoppingRule, end: SmoothedSolution) -> EffectQuery:
    assert end.effects is not None
    return EffectQuery(end.query(rule.term), end.effects, _ANY)


def _restated(end: SmoothedSolution, turn: Floats, root: Floats) -> SmoothedSolution:
    """The same solution for rows that are net of its effects, and have covariates turn·z. `root` is the inverse."""
    assert end.effects is not None
    slopes, prices = end.solution[:2]
    both = block_diag(*[turn] * len(slopes), np.eye(len(prices)))
    return replace(
        end,
        solution=end.solution._replace(slopes=slopes @ root),
        hessian=both @ end.hessian @ both.T,
        metric=both @ end.metric @ both.T,
        effects=Effects(*map(np.zeros_like, end.effects)),
    )


def _with_hessian(rule: StoppingRule, end: SmoothedSolution) -> Search[SmoothedSolution]:
    """Take the Hessian again."""
    sums = yield from ask(_query(rule, end))
    return replace(end, hessian=sums.prices.curvature.hessian)


def _net(effects: Effects, rows: Residuals) -> Residuals:
    assert rows.levels is not None
    return replace(rows, y=rows.y - effects.of(rows.levels))


def _projection(dataset: Dataset, rows: Passes[Residuals], queries: list[EffectQuery], p: int) -> Floats:
    """The covariates' regression on the shared factors, whose effects would follow that part of a slope's move.

    The Hessian has only the local effects profiled out. To do so for the others, each row is weighted by its curvature.
    """
    none = np.zeros((len(queries[0].effects.shared), p))
    if len(none) == 0:
        return none
    return regress(dataset, dataset.held_passes(rows.map(partial(_by_curvature, queries))), none, _PROJECTION_TOL)


def _by_curvature(queries: list[EffectQuery], rows: Residuals) -> Valued:
    def curvature(query: EffectQuery, slab: Residuals) -> Floats:
        residuals = slab.y[query.prices.term.columns] - query.prices.slopes @ slab.z
        return np.einsum("iaa->i", query.parts(residuals, slab.weights)[1].hessian) / query.curvature

    assert rows.levels is not None
    width = max(query.prices.term.size for query in queries)
    total = np.concatenate([sum(curvature(query, slab) for query in queries) for slab in slabs(rows, width)])
    return Valued(rows.levels, total / len(rows.y) + RIDGE * rows.weights, np.ascontiguousarray(rows.z.T))


def _swept(shared: Floats, slopes: Floats, rows: Residuals) -> Residuals:
    """The responses change too, so that the residuals under `slopes` stay."""
    z = swept(rows, np.ascontiguousarray(rows.z.T), shared).T * (rows.weights > 0)
    return replace(rows, z=z, y=rows.y + slopes @ (z - rows.z))


def _with_leverage(absorption: Absorption, sample: Residuals, n: float) -> Residuals:
    """Add to ‖z‖² what stands for the effects' leverage, which is about one over the rows of each level."""
    assert sample.levels is not None
    local, *shared = (absorption.census.counts[at] for at in absorption.census.order)
    leverage = 1 / local[sample.levels[0]]
    if shared:
        leverage += (1 - leverage) * np.sum(1 / np.concatenate(shared)[sample.levels[1:]], axis=0)
    shares = sample.weights if len(sample) == absorption.census.n_rows else 1 / n
    return replace(sample, squares=sample.squares + leverage / shares)


def _gram(rows: Residuals) -> Floats:
    return design_gram(rows.z, rows.weights)


def _whitened(turn: Floats, rows: Residuals) -> Residuals:
    z, squares = whiten(turn, rows.z)
    return replace(rows, z=z, squares=squares)
