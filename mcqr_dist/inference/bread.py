"""The sandwich's bread: how a sum of scores moves the slopes and the intercept, to first order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import in_slabs
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.pilot_steps import SCALE_KNEE
from mcqr_dist.model.problem import Problem
from mcqr_dist.products import gram, inner
from mcqr_dist.solvers.intercept import LocationQuery
from mcqr_dist.solvers.newton import solve_positive
from mcqr_dist.solvers.semidual import PriceQuery
from mcqr_dist.solvers.solve import Solution

_BANDWIDTH = 0.7  # times n^(-1/3): the window of the density in the spatial median's Hessian (benchmarks/coverage.py)
_MOST_BLOCK_NOISE = 1.25  # blocks of 32 rows, the fewest allowed, stay under this
_FEW_FADING = 4  # a lone row's weight soon stops changing, so the feedback of this many rows counts half
_MOST_FEEDBACK = 0.5  # it may at most double a standard error
_LEAST_RESCALING = 0.02  # times a part, whose spread is at most a half: a hundredth of a score
_LEAST_SCALE_SLOPE = 0.1  # of the scale's equation; it is about 0.35 for Gaussian noise, and nothing in an exact fit


class _Feedback(NamedTuple):
    matrix: Floats  # (d·p, d·p): how the slopes' equation changes through the weights that are fading
    squares: float  # of the rows' parts of its trace
    n_rows: int


class BreadSums(NamedTuple):
    location: Floats  # (d, d, 1 + p): the spatial medians' Hessian times (1, z)
    feedback: _Feedback | None


@dataclass(frozen=True)
class BreadQuery:
    """What the bread needs beyond the solver's own Hessian. It shares a pass with the scores."""

    prices: list[PriceQuery]  # each term's solution under the smoothing for errors
    locations: list[LocationQuery]
    bandwidth: float

    @classmethod
    def of(cls, problem: Problem, solution: Solution) -> BreadQuery:
        return cls(
            [wide.query(term) for term, wide in zip(problem.terms, solution.wide, strict=True)],
            [LocationQuery(at, solution.slopes[at.columns], solution.centre[at.columns]) for at in problem.locations],
            _BANDWIDTH * problem.n_distinct ** (-1 / 3),
        )

    def __call__(self, rows: Residuals) -> BreadSums:
        return BreadSums(in_slabs(self._location, rows, len(rows.y)), self._feedback(rows))

    def _location(self, rows: Residuals) -> Floats:
        d = len(rows.y)
        curvature, line = np.zeros((d, d, 1 + len(rows.z))), np.empty((d, len(rows)))
        for query in self.locations:
            softer = query.location._replace(softening=float(np.hypot(query.location.softening, self.bandwidth)))
            signs, distances = replace(query, location=softer).signs(rows)
            own, stiffness = curvature[softer.columns, softer.columns], rows.weights / distances
            for a in range(len(signs)):
                totals = _hessian_line(signs, stiffness, a, line)
                own[a, : a + 1] = own[: a + 1, a] = np.column_stack([totals, inner(line[: a + 1], rows.z)])
        return curvature

    def _feedback(self, rows: Residuals) -> _Feedback | None:
        """The pilot moves with the slopes. A row that it leaves behind loses weight, and so pulls it back less."""
        if rows.fading is None or not rows.fading.any():
            return None
        fading, rows = rows.fading[rows.fading != 0], rows.where(rows.fading != 0)
        matched = np.vstack([query.couple(rows)[1].matched for query in self.prices])
        outwards = -rows.y * (rows.weights * fading / np.maximum(np.sum(rows.y**2, axis=0), 1.0))
        scores, moves = ((part[:, None] * rows.z).reshape(-1, len(rows)) for part in (matched, outwards))
        return _Feedback(scores @ moves.T, float(np.sum(np.sum(scores * moves, axis=0) ** 2)), len(rows))


class Rescaling(NamedTuple):
    """Rows are screened by their residuals over the pilot's scale, so whatever raises the scale gives them weight."""

    effect: Floats  # (d·p,): on the slopes' equation, of a unit rise in the scale's equation
    level: float  # the mean of the rows' parts of that

    @classmethod
    def of(cls, sample: Residuals, prices: list[PriceQuery]) -> Rescaling | None:
        """None if it would add too little to a score to matter, as when the errors are symmetric."""
        if sample.fading is None or not sample.fading.any():
            return None
        parts, rows = _scale_parts(sample), sample.where(sample.fading != 0)
        matched = np.vstack([query.couple(rows)[1].matched for query in prices])
        gained = inner(matched * (-rows.weights * sample.fading[sample.fading != 0]), rows.z).ravel()
        effect = gained / max(2 * float(sample.weights @ (parts * (1 - parts))), _LEAST_SCALE_SLOPE)
        return cls(effect, float(sample.weights @ parts)) if np.any(np.abs(effect) > _LEAST_RESCALING) else None

    def scores(self, rows: Residuals, weights: Floats) -> Floats:
        return np.outer(self.effect, (_scale_parts(rows) - self.level) * weights)


def _scale_parts(rows: Residuals) -> Floats:
    squares = np.mean(rows.y**2, axis=0)
    return squares / (squares + SCALE_KNEE)


@kernel
def _hessian_line(signs: Floats, stiffness: Floats, a: int, out: Floats) -> Floats:
    """Write line `a` of each row's Hessian, up to its diagonal, and return the sums over the rows."""
    totals = np.empty(a + 1)
    for b in range(a + 1):
        total = 0.0
        for i in range(len(stiffness)):
            out[b, i] = value = stiffness[i] * ((a == b) - signs[a, i] * signs[b, i])
            total += value
        totals[b] = total
    return totals


def sensitivity(problem: Problem, solution: Solution, sums: BreadSums, curvatures: Sequence[Floats]) -> Floats:
    """How far a sum of scores moves the slopes (d·p). Under fixed weights it would be the curvature's inverse.

    Screening feeds each move back through the weights, and random blocks add noise of their own.
    """
    inverses = [*map(_inverse, curvatures)]
    moves = block_diag(*inverses)
    if sums.feedback is not None:
        (matrix, squares, n_rows), roots = sums.feedback, [*map(np.linalg.cholesky, inverses)]
        count = np.trace(matrix) ** 2 / max(squares, 1e-300) * problem.n_distinct / problem.n_effective
        transposed = [root.T for root in roots]
        white = _by_blocks(transposed, _by_blocks(transposed, matrix + matrix.T).T)
        values, vectors = _spectrum(white, 2 * n_rows)
        shares = np.clip(values / 2 * count / (count + _FEW_FADING), 0, _MOST_FEEDBACK)
        moves += gram(_by_blocks(roots, vectors) * np.sqrt(shares / (1 - shares)))
    return np.repeat(_block_noise(problem, solution), [len(inverse) for inverse in inverses])[:, None] * moves


def _by_blocks(blocks: list[Floats], matrix: Floats) -> Floats:
    """The product with a block-diagonal matrix on the left."""
    edges = np.cumsum([0, *map(len, blocks)])
    return np.vstack([block @ matrix[start : start + len(block)] for block, start in zip(blocks, edges, strict=False)])


def _spectrum(matrix: Floats, rank: int) -> tuple[Floats, Floats]:
    """Eigenvalues and eigenvectors of a symmetric matrix of at most this rank. Those of zero may be left out."""
    if 2 * rank > len(matrix):
        return np.linalg.eigh(matrix)
    span = np.linalg.qr(matrix @ np.random.default_rng(0).standard_normal((len(matrix), rank)))[0]
    values, vectors = np.linalg.eigh(span.T @ matrix @ span)
    return values, span @ vectors


def bread(problem: Problem, solution: Solution, sums: BreadSums, curvatures: Sequence[Floats]) -> Floats:
    """From the scores of the slopes (d·p) and the spatial signs (d), to whitened moves (d, 1 + p), centres first."""
    d, p = solution.slopes.shape
    inverse = sensitivity(problem, solution, sums, curvatures)
    moves = np.zeros((d, 1 + p, d * p + d))
    moves[:, 1:, : d * p] = inverse.reshape(d, p, d * p)
    drag = sums.location[:, :, 1:].reshape(d, d * p) @ moves[:, 1:].reshape(d * p, d * p + d)
    moves[:, 0] = solve_positive(sums.location[:, :, 0], np.eye(d, d * p + d, d * p) - drag)
    return moves


def curvature_noise(problem: Problem, solution: Solution, curvatures: Sequence[Floats]) -> float:
    """The relative variance of an entry of the slopes' curvature, which rests on the rows in the band alone."""
    d, noise = len(solution.slopes), 0.0
    for term, wide, curvature in zip(problem.terms, solution.wide, curvatures, strict=True):
        if size := len(curvature):
            mean = np.trace(wide.hessian[:size, :size]) / size
            variance = max(wide.squares * problem.n_effective - term.dim * mean**2, 0.0) / problem.n_distinct
            noise += variance / (d * np.trace(curvature) / size) ** 2
    return float(noise)


def _inverse(curvature: Floats) -> Floats:
    inverse = solve_positive(curvature, np.eye(len(curvature)))
    return (inverse + inverse.T) / 2


def _block_noise(problem: Problem, solution: Solution) -> list[float]:
    """How much noisier the sum of block losses is than the full-sample loss whose scores are used.

    A block ranks its rows less well, which lowers its loss by the same factor, and dither adds its variance.
    """
    return [
        float(
            np.clip(wide.solution.loss / max(end.loss, 1e-300), 1, _MOST_BLOCK_NOISE) * np.sqrt(1 + term.step**2 / 12)
        )
        if problem.options["method"] == "blocks" and problem.is_exact(term)
        else 1.0
        for term, wide, end in zip(problem.terms, solution.wide, solution.terms, strict=True)
    ]
