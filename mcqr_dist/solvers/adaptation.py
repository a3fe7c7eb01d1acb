"""Learning the reference from a first fit's residuals, and solving again.

The loss is consistent under any reference, and its score is the transport map onto it. So the values of the best convex
score make the best reference: each point becomes that score's mean over the point's cell. Both steps are sums over all
the rows. Separate terms cannot see a scale that many responses share, so one round reference competes with them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.passes import Search, ask, in_slabs, together
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import Problem
from mcqr_dist.model.smoothing import Smoothing, for_errors
from mcqr_dist.model.terms import COARSE_STEP, MAX_JOINT, Term
from mcqr_dist.progress import Listener, Progress
from mcqr_dist.solvers.semidual import PriceQuery, SmoothedSolution
from mcqr_dist.solvers.solve import Solution, solve
from mcqr_dist.solvers.stopping import TermSolution
from mcqr_dist.transport.binning import binned, nodes
from mcqr_dist.transport.norms import simplex
from mcqr_dist.transport.references import mirror_images
from mcqr_dist.transport.score_matching import Score, ScoreMoments, best_score, score_moments, softened_norm

# These were set on benchmarks/adaptive.py.
_ANGLES = 6  # evenly spaced directions in a pair of responses, beside the responses' own axes
_MOST_AXES = 16  # a joint term of more responses learns only a radial score, since the sums grow as the square of this
_KEPT, _KEPT_ROWS = 0.03, 5.0  # a point keeps _KEPT + _KEPT_ROWS/n of its first place, so that no two coincide
# Cells overlap by this band times m/n². A point that is the score of a row or two holds those rows in the middle of its
# cell, where they show no curvature, and the standard errors come out too large.
_CELL_BLUR = 375.0
_ROUND_FROM = 3  # responses; fewer lose too little to a reference of points
_POINTS_LOSE = {1: 0.02, 2: 0.06}, 0.16  # of a score's information, by a term's dimension, and beyond those

journalled(ScoreMoments)


class Adaptation(NamedTuple):
    problem: Problem  # under the learnt terms
    solution: Solution
    asymmetry: list[float | None]  # of each term, from 0 for a mirrored reference to 1; None if it learnt nothing


@dataclass(frozen=True)
class Lesson:
    """What one term learns from: the first fit's residuals, and its cells unless the reference is to be round."""

    term: Term
    slopes: Floats
    centre: Floats
    directions: Floats
    cells: PriceQuery | None

    @property
    def unit(self) -> float:
        return np.sqrt(self.term.dim) if self.cells is None else 1.0

    def residuals(self, rows: Residuals) -> Floats:
        residuals = -self.slopes @ rows.z
        residuals += rows.y[self.term.columns]
        residuals -= self.centre[:, None]
        residuals *= 1 / self.unit
        return residuals


@dataclass(frozen=True)
class GridQuery:
    lesson: Lesson

    def __call__(self, rows: Residuals) -> Floats:
        return binned(self.lesson.residuals(rows), rows.weights)


@dataclass(frozen=True)
class MomentQuery:
    lesson: Lesson

    def __call__(self, rows: Residuals) -> ScoreMoments:
        return score_moments(self.lesson.residuals(rows), rows.weights, self.lesson.directions)


@dataclass(frozen=True)
class CellQuery:
    """The sums of the weights and of the weighted score over each cell (m, 1 + k)."""

    lesson: Lesson
    cells: PriceQuery
    score: Score

    def __call__(self, rows: Residuals) -> Floats:
        return in_slabs(self._sums, rows, self.cells.term.size)

    def _sums(self, rows: Residuals) -> Floats:
        starts, targets, shares = self.cells.couple(rows)[0]
        coupling = csr_array((shares, targets, starts), (len(rows), self.cells.term.size))
        values = np.vstack([rows.weights, self.score(self.lesson.residuals(rows)) * rows.weights])
        return np.column_stack([coupling.T @ line for line in values])


def adapt(problem: Problem, first: Solution, listener: Listener) -> Adaptation:
    """Learn a reference for each term from the `first` solution, and solve under those. Coarse terms stay."""
    listener(Progress("learning the reference"))
    n, exact = problem.n_distinct, problem.options["method"] == "blocks"
    lessons = [
        Lesson(term, wide.solution.slopes, first.centre[term.columns], _directions(problem, term), wide.query(term))
        for term, wide in zip(problem.terms, map(SmoothedSolution.stepped, first.wide), strict=True)
        if not _is_coarse(problem, term)
    ]
    if not lessons:
        return Adaptation(problem, first, [None] * len(problem.terms))
    shared = _round_lesson(problem, lessons)
    scores = problem.rows.run([_score(lesson, n) for lesson in lessons + shared])
    if shared and _information(shared, scores[-1:]) > _information(lessons, scores[:-1]):
        lessons, scores = shared, scores[-1:]
    scores = scores[: len(lessons)]
    learnt = problem.rows.run([_reference(*pair, n, exact) for pair in zip(lessons, scores, strict=True)])
    coarse = [term for term in problem.terms if _is_coarse(problem, term)]
    terms = _in_order(learnt + coarse)
    relearn = partial(_relearn, lessons, coarse, n, exact)
    adapted = replace(problem, terms=terms, blocks=problem.blocks if exact else None, relearn=relearn)
    # New points need new prices, and samples are the quickest way to those. A round reference has none to find.
    start = _round_start(first, lessons[0], len(coarse)) if lessons is shared else None
    asymmetry = {term.columns.start: score.asymmetry for term, score in zip(learnt, scores, strict=True)}
    return Adaptation(adapted, solve(adapted, start, listener), [asymmetry.get(term.columns.start) for term in terms])


def _is_coarse(problem: Problem, term: Term) -> bool:
    return term.step > COARSE_STEP or term.columns.start >= np.sum(~problem.standardisation.coarse)


def _directions(problem: Problem, term: Term) -> Floats:
    """Where to look for edges and kinks: along the whitened axes, between them, and along the responses' own."""
    k, colour = term.dim, problem.pilot.colour()
    if k == 1:
        return np.ones((1, 1))
    if k > _MOST_AXES:
        return np.zeros((0, k))
    own = (colour / np.hypot.reduce(colour, axis=1)[:, None])[:, term.columns]
    own = own[np.argsort(-np.sum(own**2, axis=1), kind="stable")[:k]]
    angles = np.arange(_ANGLES) * np.pi / _ANGLES
    even = np.column_stack([np.cos(angles), np.sin(angles)]) if k == 2 else np.eye(k * (k <= MAX_JOINT), k)
    return np.vstack([even, own / np.linalg.norm(own, axis=1, keepdims=True)])


def _round_lesson(problem: Problem, lessons: list[Lesson]) -> list[Lesson]:
    """The one lesson that could replace all these, if the options allow a term that has no points."""
    k, options = sum(lesson.term.dim for lesson in lessons), problem.options
    pointed = options["method"] == "blocks" or options["coupling"] == "pairs" or options["reference_size"] is not None
    if k < _ROUND_FROM or pointed or lessons[-1].term.columns.stop != k:
        return []
    term = Term(slice(0, k), simplex(k), max(lesson.term.step for lesson in lessons))
    slopes, centre = np.vstack([at.slopes for at in lessons]), np.concatenate([at.centre for at in lessons])
    return [Lesson(term, slopes, centre, np.zeros((0, k)), None)]


def _information(lessons: Sequence[Lesson], scores: Sequence[Score]) -> float:
    by_dimension, beyond = _POINTS_LOSE
    return sum(
        score.information / lesson.unit**2 * (1 - by_dimension.get(lesson.term.dim, beyond) * bool(lesson.cells))
        for lesson, score in zip(lessons, scores, strict=True)
    )


def _score(lesson: Lesson, n: float) -> Search[Score]:
    if (k := lesson.term.dim) <= 2:  # binning a row is ten times as fast as adding its moments
        grid = yield from ask(GridQuery(lesson))
        moments = score_moments(*nodes(grid, k), lesson.directions)
    else:
        moments = yield from ask(MomentQuery(lesson))
    return best_score(moments, lesson.directions, n, lesson.term.step / lesson.unit)


def _reference(lesson: Lesson, score: Score, n: float, exact: bool) -> Search[Term]:
    """A sharp score leaves gaps between the points. Smoothing the estimate as its errors are fills them in."""
    term, kept = lesson.term, min(_KEPT + _KEPT_ROWS / n, 1.0)
    term = replace(term, band=0.0 if exact else for_errors(term, n).width)
    if lesson.cells is None:
        profile = score.profiles[0] / (np.sqrt(score.information) or 1.0)
        return replace(term, profile=np.sqrt(term.dim) * ((1 - kept) * profile + kept * softened_norm(1.0)))
    smoothing = lesson.cells.smoothing
    cells = replace(lesson.cells, smoothing=smoothing._replace(floor=smoothing.floor + _CELL_BLUR * term.size / n**2))
    sums = yield from ask(CellQuery(lesson, cells, score))
    points = sums[:, 1:] / np.maximum(sums[:, :1], 1e-300)
    points -= points.mean(axis=0)
    points -= (1 - score.asymmetry) * (points + points[mirror_images(term.size)]) / 2
    points = (1 - kept) * points / (np.sqrt(np.mean(points**2)) or 1.0) + kept * term.points
    return replace(term, points=points / np.sqrt(np.mean(points**2)))


def _relearn(lessons: list[Lesson], coarse: list[Term], n: float, exact: bool) -> Search[list[Term]]:
    scores = yield from together([_score(lesson, n) for lesson in lessons])
    learnt = yield from together([_reference(*pair, n, exact) for pair in zip(lessons, scores, strict=True)])
    return _in_order(learnt + coarse)


def _in_order(terms: list[Term]) -> list[Term]:
    return sorted(terms, key=lambda term: term.columns.start)


def _round_start(first: Solution, lesson: Lesson, n_coarse: int) -> Solution:
    """The first solution, with one term in place of those that the round reference replaces."""
    corners = lesson.term.points
    metric = np.diag(np.repeat([1, 1 / len(corners)], [lesson.slopes.size, len(corners)]))
    start = SmoothedSolution(
        TermSolution(lesson.slopes, corners @ lesson.centre), Smoothing(0.0), np.inf, metric, metric
    )
    return replace(first, wide=[start, *first.wide[len(first.wide) - n_coarse :]])
