"""The sandwich covariance of the intercepts and slopes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.execution.passes import Search, ask, in_slabs, together
from mcqr_dist.inference.bread import BreadQuery, BreadSums, Rescaling, bread, curvature_noise
from mcqr_dist.inference.dependence import GroupCounts, Grouping, WhitenedTerms, squares_by
from mcqr_dist.inference.jackknife import Correction, correction
from mcqr_dist.inference.scores import Largest, PlainScorer, RowQuery, Scorer, TransportScorer
from mcqr_dist.inference.wald import CovarianceNoise
from mcqr_dist.model.design import design_gram
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.solvers.solve import Solution

_MOST_GROUPS = 0.95  # for each row; with more, nine groups in ten or so are single rows


class Sandwich(NamedTuple):
    """An error that a single unit decides is NaN, as are its correlations."""

    std_error: Floats  # (d, 1 + p): each response's intercept, then its slopes
    correlation: Floats  # of those, row by row; unlike a covariance it cannot overflow
    noise: CovarianceNoise
    degrees_of_freedom: float  # the most that an error can have
    withheld: np.ndarray  # (1 + p,)
    group_counts: list[int]  # one for each way of grouping
    serial_correlation: float  # of neighbouring independent rows' scores, if it is beyond doubt
    leverage: Largest
    excess: float  # the largest share by which the jackknife overstated a variance

    @property
    def n_groups(self) -> int | None:
        return self.group_counts[0] if self.group_counts else None


class _Meats(NamedTuple):
    """A meat and its correction for each grouping: one, or A, B and their cells."""

    meats: list[Floats]
    corrections: list[Correction]
    group_counts: list[int]
    serial_correlation: float
    leverage: Largest


class ScoreSums(NamedTuple):
    meats: _Meats
    bread: BreadSums


def infer(problem: Problem, solution: Solution, *, jackknife: bool = True) -> Sandwich:
    """Without `jackknife` the scores are squared as they are under a fixed scale, which is how refits scatter."""
    [found] = problem.rows.unrecorded().run([square_scores(problem, solution, jackknife=jackknife)])
    return sandwich(problem, solution, found, jackknife=jackknife)


def square_scores(problem: Problem, solution: Solution, *, jackknife: bool = True) -> Search[ScoreSums]:
    query, projections = BreadQuery.of(problem, solution), [wide.schur_complement[0] for wide in solution.wide]
    rescaling = Rescaling.of(problem.sample, query.prices) if jackknife else None
    searches: list[Search[Any]] = [
        _meats(problem, TransportScorer(query, projections, rescaling), jackknife),
        ask(query),
    ]
    return ScoreSums(*(yield from together(searches)))


def sandwich(problem: Problem, solution: Solution, found: ScoreSums, *, jackknife: bool = True) -> Sandwich:
    curvatures = [wide.schur_complement[1] for wide in solution.wide]
    errors = _sandwich(problem, found.meats, bread(problem, solution, found.bread, curvatures), jackknife)
    # In an exact fit, what is left is floating-point error, which does not average out.
    rounding = np.outer(problem.standardisation.resolution.spread, np.hypot.reduce(_terms(problem), axis=1)) * 1e-13
    left = 1 - problem.crossing_share * jackknife  # of the residuals' variance, by absorbed effects
    return errors._replace(
        std_error=np.hypot(errors.std_error / np.sqrt(left), rounding),
        noise=errors.noise._replace(curvature=curvature_noise(problem, solution, curvatures)),
    )


def m_estimate_errors(problem: Problem, score: Callable[[Residuals], Floats], hessian: Floats) -> Floats:
    """The standard errors (d, 1 + p) of the root of Σ w·score ⊗ (1, z), whose derivative is `hessian`."""
    [found] = problem.rows.unrecorded().run([_meats(problem, PlainScorer(score), True)])
    n_terms = 1 + len(problem.basis.mean)
    inverse = np.linalg.inv(hessian).reshape(len(hessian), -1, n_terms)
    moves = np.hstack([inverse[:, :, 1:].reshape(len(hessian), -1), inverse[:, :, 0]])
    return _sandwich(problem, found, moves.reshape(-1, n_terms, len(hessian)), True).std_error


def _terms(problem: Problem) -> Floats:
    """Each line takes a whitened move (centre, slopes) to the intercept or to one covariate's slope."""
    terms = np.eye(1 + len(problem.basis.mean))
    terms[0, 1:], terms[1:, 1:] = -problem.basis.whitener @ problem.basis.mean, problem.basis.whitener.T
    return terms


class _Survey(NamedTuple):
    leverage: Largest
    products: Floats  # Σ w·(1, z)·(1, z)ᵀ
    counts: list[GroupCounts]  # for each grouping


@dataclass(frozen=True)
class _SurveyQuery:
    groupings: list[Grouping]

    def __call__(self, rows: Residuals) -> _Survey:
        products = in_slabs(lambda run: design_gram(run.z, run.weights), rows, 32 * len(rows.z))
        counts = [GroupCounts.of(way, rows) for way in self.groupings]
        return _Survey(Largest.of(rows.leverage, rows), products, counts)


def groupings(problem: Problem) -> list[Grouping]:
    """None for independent rows. Two-way groups have three: each way, and their cells."""
    if problem.options["serial"] is not None:
        return [Grouping(serial=problem.options["serial"])]
    if problem.sample.crossed is not None:
        return [Grouping((0,)), Grouping((1,)), Grouping((0, 1))]
    return [] if problem.sample.groups is None else [Grouping((0,))]


def _meats(problem: Problem, scorer: Scorer, jackknife: bool) -> Search[_Meats]:
    terms, ways, n = _terms(problem), groupings(problem), problem.moments.n_rows
    terms /= np.hypot.reduce(terms, axis=1, keepdims=True)
    if not ways:
        (meat, light, heavy), neighbours, leverage = yield from ask(RowQuery(scorer, terms, jackknife))
        return _Meats([meat], [correction(light, heavy, len(terms))], [], _serial(neighbours), leverage)
    survey = yield from ask(_SurveyQuery(ways))
    design = WhitenedTerms.of(survey.products, terms, problem.crossing_share > 0)
    found = _Meats([], [], [], 0.0, survey.leverage)
    for way, counts in zip(ways, survey.counts, strict=True):
        (meat, light, heavy), count = yield from squares_by(way, scorer, design, problem.rows, counts, jackknife)
        if len(way.ways) == 1:
            _require_groups(count, n)
            found.group_counts.append(count)
        found.meats.append(meat)
        found.corrections.append(correction(light, heavy, len(terms), way.copies))
    return found


def _require_groups(count: int, n_rows: int) -> None:
    if count < 2:
        raise InputError("All rows are in one group, and standard errors need at least two groups.")
    if count > _MOST_GROUPS * n_rows:
        raise InputError(
            f"The {n_rows:,} rows fall into {count:,} groups, so nearly every group is one row, and the errors would "
            "allow for no dependence. A,B groups by the combination of two columns: for rows that are dependent when "
            "they share either, write --groups A+B, as in firm+year. For independent rows, leave out --groups."
        )


def _sandwich(problem: Problem, found: _Meats, moves: Floats, jackknife: bool) -> Sandwich:
    """`moves` (d, 1 + p, d·p + d) takes a sum of scores to the whitened centres and slopes."""
    d, n_terms, size = moves.shape
    influence = np.tensordot(problem.pilot.colour(), _terms(problem) @ moves, 1).reshape(size, size)
    units = np.abs(influence).max(axis=1)
    influence /= units[:, None]
    withheld = np.isnan(np.sum([part.scale for part in found.corrections], axis=0))
    covariances = []
    for meat, part in zip(found.meats, found.corrections, strict=True):
        scaled = influence * np.tile(np.where(withheld, 0, part.scale if jackknife else 1), d)[:, None]
        covariances.append(scaled @ meat @ scaled.T)
    degrees = np.array([np.tile(part.degrees, d) for part in found.corrections])
    if len(covariances) == 1:
        covariance, own = covariances[0], degrees[0]
    elif jackknife:
        covariance, own = _two_way(covariances, degrees)
    else:
        covariance, own = (covariances[0] + covariances[1]) / 2, degrees[0]
    spread = np.where(np.tile(withheld, d), np.nan, np.sqrt(np.maximum(np.diag(covariance), 1e-300)))

    most = max(problem.n_effective - n_terms, 1.0)
    if problem.options["serial"] is not None:
        most = min(most, 1.5 * problem.moments.n_rows / problem.options["serial"])
    most = min(most, max(found.group_counts, default=np.inf) - 1)
    overlaps = [part.overlap for part in found.corrections[:2] if part.overlap is not None]
    overlap = np.maximum.reduce(overlaps) if overlaps else np.array(1 / most)
    # A row's scores for two terms of one response share their noise, which doubles the variance of their product.
    shape = 0.0 if groupings(problem) else 1 / d / most
    return Sandwich(
        (spread * units).reshape(d, n_terms),
        (covariance + covariance.T) / 2 / np.outer(spread, spread),
        CovarianceNoise(np.minimum(own, most).reshape(d, n_terms), overlap, 0.0, shape),
        float(most),
        withheld,
        found.group_counts,
        found.serial_correlation,
        found.leverage,
        max(part.excess for part in found.corrections),
    )


def _two_way(covariances: list[Floats], degrees: Floats) -> tuple[Floats, Floats]:
    """Add both ways and subtract their cells (Cameron, Gelbach and Miller), with Satterthwaite's degrees of freedom.

    The difference need not be positive. So no variance falls below that of either way (MacKinnon, Nielsen and Webb),
    and the correlations are those of the matrix that does so in no direction.
    """
    first, second, cells = covariances
    units = np.sqrt(np.maximum(np.diag(first + second), 1e-300))
    values, vectors = np.linalg.eigh((first + second) / units / units[:, None])
    kept = values > 1e-13 * max(values[-1], 1)
    root, inverse = (vectors[:, kept] * values[kept] ** power * units[:, None] ** (2 * power) for power in (0.5, -0.5))
    # In these axes the two ways add up to the identity, and `smaller` is the lesser of them.
    shares, axes = np.linalg.eigh(inverse.T @ first @ inverse)
    smaller = (axes * np.minimum(shares, 1 - shares)) @ axes.T
    gains, turns = np.linalg.eigh(smaller - inverse.T @ cells @ inverse)
    covariance = root @ (np.eye(len(shares)) - smaller + (turns * np.maximum(gains, 0)) @ turns.T) @ root.T
    ways = np.array([np.diag(first), np.diag(second)]) / units**2
    variances = np.maximum(ways.sum(axis=0) - np.diag(cells) / units**2, ways.max(axis=0))
    scales = units * np.sqrt(variances / np.maximum(np.diag(covariance), 1e-300))
    own = variances**2 / np.maximum(np.sum(ways**2 / degrees[:2], axis=0), 1e-300)
    return covariance * scales * scales[:, None], np.maximum(own, degrees[:2].min(axis=0))


def _serial(neighbours: Floats) -> float:
    products, squared_products, squares = neighbours
    clear = products > 4.5 * np.sqrt(squared_products)
    return float(np.max(products[clear] / squares[clear], initial=0.0))
