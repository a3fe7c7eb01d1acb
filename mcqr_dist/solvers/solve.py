"""Solving a problem: start from samples, then finish by shared prices or by exact blocks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Passes, Search, Stepper, together
from mcqr_dist.model.pilot import CLIP, Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.smoothing import Smoothing, for_errors, for_estimate
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.solvers.bundle import BlockQuery, match_blocks
from mcqr_dist.solvers.continuation import continuation
from mcqr_dist.solvers.intercept import Follower, find_centre
from mcqr_dist.solvers.semidual import PriceQuery, SmoothedSolution
from mcqr_dist.solvers.stopping import Status, StoppingRule, TermSolution, worst
from mcqr_dist.transport.radial import radial_prices

PRICES, BLOCKS = "shared prices", "exact blocks"

# These set the time that a fit takes (benchmarks/grid.py), and not where it ends.
_PILOT_ROWS = 512  # the most in the first exact block
_RUNG_RATIO = 8  # between the sizes of successive subsamples
_RUNG_PASSES = 50
_ROWS_PER_POINT = 3  # in the smallest subsample
_ROWS_PER_COVARIATE = 300  # a smaller subsample would only add noise to the pilot's slopes, so it moves prices alone
_UNEVEN = 1.2  # standard errors of a mass; chance gives 1
_MOST_NEIGHBOURS = 30  # caps the first guess at a price's curvature
# The curvature is taken within n/_ROUGH_ROWS standard errors of the optimum, between these bounds: the fewer the
# rows, the more it depends on just where it is taken.
_ROUGH_ROWS, _ROUGH_TOLS = 1e5, (0.001, 1.0)
# With this many rows and values, a read costs more than the work on it, and other searches share the slopes' passes.
_MANY_ROWS, _MANY_VALUES = 1e6, 3e7
_NEAR = 3.0  # times the sample's standard errors: where the first pass over all rows should find the sample's solution
# With few rows in a narrow band the loss has flat stretches, so a small gradient leaves the slopes this much further
# from the optimum (measured against exact fits of 400 rows).
_FEW_ROWS_PER_POINT, _FLATTER = 10, 3
_FINER = 0.05  # but no closer than this times tol. At 200 rows, stopping at tol itself moved an error by 2%.


@dataclass(frozen=True)
class Solution:
    """The minimiser of a problem's loss, as a move away from its pilot in whitened units."""

    terms: list[TermSolution]
    smoothings: list[Smoothing]  # that the estimate is under; all zero for exact blocks
    wide: list[SmoothedSolution]  # under the smoothing that the standard errors use
    centre: Floats  # (d,)
    status: Status
    passes: int  # over all rows, the intercept's aside
    history: list[Progress]

    @property
    def slopes(self) -> Floats:
        """Of all terms (d, p)."""
        return np.vstack([term.slopes for term in self.terms])


def solve(
    problem: Problem,
    start: Solution | None = None,
    listener: Listener = silent,
    board: Callable[[Solution], Stepper[Any]] | None = None,
) -> Solution:
    """Minimise each term of the loss, and then find the intercept.

    `start` is the solution of a problem with the same pilot and shapes, such as one with other row weights or
    reference points. Without it, the search starts from samples. On very many rows, `board` is given a solution that
    is near the final one, and the search that it returns shares the passes that remain.
    """
    stages, options, n, rows = Stages(listener), problem.options, problem.n_effective, problem.rows
    tol = options["tol"] / np.sqrt(len(problem.terms))
    rules = [StoppingRule(term, n, tol, options["max_passes"]) for term in problem.terms]
    starts = _from_samples(problem, rules, stages) if start is None else start.wide
    if board is not None and _is_huge(problem):
        stages.follower = Follower(problem, _slopes_of(starts))
        starts = [end.stepped() for end in stages.run(PRICES, rows, partial(_nearly, problem), rules, starts)]
        centre = stages.follower.centre(_slopes_of(starts))
        near = Solution([end.solution for end in starts], [], starts, centre, "out of passes", 0, [])
        rows = replace(rows, passenger=board(near))
    wide = stages.run(PRICES, rows, partial(_widely, problem), rules, starts)
    shared = [at for at, term in enumerate(problem.terms) if not problem.is_exact(term)]
    ends = dict(zip(shared, stages.run(PRICES, rows, partial(_narrowly, problem), rules, wide, shared), strict=True))
    smoothings = [ends[at].smoothing if at in ends else Smoothing(0.0) for at in range(len(rules))]
    finished = {at: end.solution for at, end in ends.items()}
    if problem.blocks is not None:
        exact, search = [at for at in range(len(rules)) if at not in ends], partial(match_blocks, options["block_size"])
        finished.update(zip(exact, stages.run(BLOCKS, problem.blocks, search, rules, wide, exact), strict=True))
    terms = [finished[at] for at in range(len(rules))]

    listener(Progress("intercept"))
    slopes = np.vstack([term.slopes for term in terms])
    if stages.follower is not None:
        centring = stages.follower.finish(slopes)
    else:
        guess = np.zeros(len(slopes)) if start is None else start.centre
        centring = find_centre(problem.locations, slopes, guess, n, options["tol"])
    [(centre, centred)] = rows.run([centring])
    # Far residuals were clipped around the pilot, which is harmless only while the fit stays near it.
    harmless = np.abs(slopes).max(initial=0.0) < CLIP / 100 or not problem.sample.stretch.any()
    status = worst(*(term.status for term in terms), centred, "converged" if harmless else "far from the pilot")
    return Solution(
        terms, smoothings, wide, centre, status, stages.passes[PRICES] + stages.passes[BLOCKS], stages.history
    )


@dataclass
class Stages:
    """Runs one search for each term side by side, and reports and counts their passes."""

    listener: Listener
    history: list[Progress] = field(default_factory=list)
    passes: Counter[str] = field(default_factory=Counter)
    follower: Follower | None = None

    def run[S, R](
        self,
        name: str,
        rows: Passes[Residuals],
        search: Callable[[StoppingRule, S], Search[R]],
        rules: Sequence[StoppingRule],
        starts: Sequence[S],
        only: Sequence[int] | None = None,
    ) -> list[R]:
        moments: dict[int, float] = {}

        def report() -> None:
            self.passes[name] += 1
            progress = Progress(name, self.passes[name], None, math.hypot(*moments.values()) if moments else None)
            if moments:
                self.history.append(progress)
            self.listener(progress)

        chosen = range(len(rules)) if only is None else only
        searches = [search(replace(rules[at], callback=partial(moments.__setitem__, at)), starts[at]) for at in chosen]
        if self.follower is None:
            return rows.run(searches, report)
        return rows.run([self.follower.behind(together(searches, report))])[0]


def _is_huge(problem: Problem) -> bool:
    n, (d, p) = problem.moments.n_rows, problem.pilot.slopes.shape
    return problem.blocks is None and n >= _MANY_ROWS and n * (d + p) >= _MANY_VALUES


def _slopes_of(solutions: list[SmoothedSolution]) -> Floats:
    return np.vstack([found.solution.slopes for found in solutions])


def _from_samples(problem: Problem, rules: list[StoppingRule], stages: Stages) -> list[SmoothedSolution]:
    """First prices, and then rough fits on growing subsamples."""
    sample, seed = problem.sample, problem.options["seed"]
    p, m = len(sample.z), max(term.size for term in problem.terms)
    bare = replace(sample, z=sample.z[:0], squares=np.zeros(len(sample)))
    starts = [_first_prices(rule, bare, seed) for rule in rules]
    sizes, size = [len(sample)] if len(problem.unscreened) < problem.moments.n_rows else [], len(sample)
    while (size := size // _RUNG_RATIO) >= _ROWS_PER_POINT * m:
        sizes.insert(0, size)
    for size in sizes:
        rung = (sample if size >= _ROWS_PER_COVARIATE * p else bare).thinned(size, seed)
        starts = stages.run("subsamples", Passes(rung), partial(_roughly, len(rung), len(rung.z)), rules, starts)
    return [_with_covariates(start, p) for start in starts]


def _first_prices(rule: StoppingRule, sample: Residuals, seed: int) -> SmoothedSolution:
    """Those of round noise if they share the sample out about evenly, and else those of one exact block."""
    term, m, slopes = rule.term, rule.term.size, np.zeros((rule.term.dim, 0))
    rows = sample.thinned(_ROWS_PER_POINT * m, seed)
    prices = radial_prices(rows.y[term.columns], rows.weights, term.points)
    if term.dim > 1:
        mass = PriceQuery(term, slopes, prices, for_errors(term, len(rows))).couple(rows)[1].mass
        if replace(rule, n=1 / float(rows.weights @ rows.weights)).imbalance(mass) > _UNEVEN:
            prices = BlockQuery(term, slopes, prices, 4 * _PILOT_ROWS)(rows.thinned(min(m, _PILOT_ROWS), seed)).prices
    metric = np.eye(m) * (min(m ** (2 / term.dim), _MOST_NEIGHBOURS) / m)  # roughly the curvature of Gaussian noise
    return SmoothedSolution(TermSolution(slopes, prices), Smoothing(np.inf), np.inf, metric, metric)


def _with_covariates(start: SmoothedSolution, p: int) -> SmoothedSolution:
    """Give a start that has only prices the pilot's slopes on `p` covariates."""
    k, known = start.solution.slopes.shape
    return start if known == p else start.stepped().with_slopes(np.zeros((k, p)))


def _roughly(n: int, p: int, rule: StoppingRule, start: SmoothedSolution) -> Search[SmoothedSolution]:
    """Solve a subsample of `n` rows to within its own standard errors."""
    rough = replace(rule, n=n, tol=1.0, max_passes=_RUNG_PASSES)
    return continuation(rough, _with_covariates(start, p), for_errors(rule.term, n), other_rows=True)


def _nearly(problem: Problem, rule: StoppingRule, start: SmoothedSolution) -> Search[SmoothedSolution]:
    """Usually one pass, after which a Newton step comes within about a standard error."""
    tol = _NEAR * math.sqrt(rule.n / len(problem.sample) * max(start.solution.slopes.size, 1))
    return continuation(replace(rule, tol=tol), start, _first_smoothing(problem, rule, start)[0], other_rows=True)


def _widely(problem: Problem, rule: StoppingRule, start: SmoothedSolution) -> Search[SmoothedSolution]:
    """Solve under the smoothing that the standard errors need, roughly unless it is the estimate's too."""
    smoothing, is_last = _first_smoothing(problem, rule, start)
    rough = max(rule.tol * _FINER, float(np.clip(problem.n_distinct / _ROUGH_ROWS, *_ROUGH_TOLS)))
    return continuation(rule if is_last else replace(rule, tol=rough), start, smoothing, other_rows=True)


def _narrowly(problem: Problem, rule: StoppingRule, wide: SmoothedSolution) -> Search[SmoothedSolution]:
    """Narrow the band until smoothing moves the slopes by less than `tol`, unless it is that narrow already."""
    last = _last_smoothing(problem, rule, wide)
    if wide.tol <= rule.tol and wide.smoothing.is_close_to(last):
        rule.callback(wide.solution.certificate.moment_residual)
        return wide
    if rule.n < _FEW_ROWS_PER_POINT * rule.term.size:
        rule = replace(rule, tol=rule.tol / _FLATTER)
    return (yield from continuation(rule, wide, last, other_rows=False))


def _first_smoothing(problem: Problem, rule: StoppingRule, near: SmoothedSolution) -> tuple[Smoothing, bool]:
    """That of the standard errors, and whether it is also the last, as on large data."""
    wide, last = for_errors(rule.term, problem.n_distinct), _last_smoothing(problem, rule, near)
    return (last, True) if not problem.is_exact(rule.term) and wide.is_close_to(last) else (wide, False)


def _last_smoothing(problem: Problem, rule: StoppingRule, near: SmoothedSolution) -> Smoothing:
    curvature = near.schur_complement[1]
    return for_estimate(rule.term, rule.n, np.trace(curvature) / max(len(curvature), 1), problem.options["tol"])
