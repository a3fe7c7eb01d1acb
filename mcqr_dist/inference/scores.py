"""Each row's score, and the pass that squares the scores of independent rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import in_slabs
from mcqr_dist.inference.bread import BreadQuery, Rescaling
from mcqr_dist.inference.jackknife import REAL_LEVERAGE, Heavy, Light, heavy_sums, inverse_gap
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.products import gram, gram_precision
from mcqr_dist.transport.sums import fill_scores

_NEIGHBOURS = 512  # rows of each slab that are checked for correlation with the next row
_KURTOSIS = 3.0  # of a light row's direction, as for Gaussian covariates


class Scorer(Protocol):
    """The estimating equations: d·p of the slopes, which are about Σ w·u ⊗ z, and d of the centre, Σ w·s."""

    def in_slabs[R](self, query: Callable[[Residuals], R], rows: Residuals) -> R: ...

    def fill(self, rows: Residuals, weights: Floats, out: Floats) -> list[Floats]:
        """Write the rows' scores times `weights` into `out` (d·p + d, n). Returns the lines of u and then of s."""


@dataclass(frozen=True)
class TransportScorer:
    """Row i's score is Uᵀq_i ⊗ z_i - K·(q_i - 1/m) for each term, followed by its spatial sign."""

    query: BreadQuery
    projections: list[Floats]  # each term's nuisance projection K (k·p, m)
    rescaling: Rescaling | None

    def in_slabs[R](self, query: Callable[[Residuals], R], rows: Residuals) -> R:
        width = max(16 * len(rows.y) * len(rows.z), *(query.term.size for query in self.query.prices))
        return in_slabs(query, rows, min(width, 4096))

    def fill(self, rows: Residuals, weights: Floats, out: Floats) -> list[Floats]:
        d, p, matched = len(rows.y), len(rows.z), []
        for query, projection in zip(self.query.prices, self.projections, strict=True):
            coupling, tally = query.couple(rows)
            matched.append(tally.matched)
            own = out[query.term.columns.start * p : query.term.columns.stop * p]
            centred = projection - projection.mean(axis=1, keepdims=True)
            fill_scores(coupling, tally.matched, rows.z, centred, weights, own)
        if self.rescaling is not None:
            out[: d * p] += self.rescaling.scores(rows, weights)
        signs = np.vstack([query.signs(rows)[0] for query in self.query.locations])
        np.multiply(signs, weights, out=out[d * p :])
        return [*matched, signs]


@dataclass(frozen=True)
class PlainScorer:
    """For an M-estimate, whose u and s are both `score` (d, n) of the rows."""

    score: Callable[[Residuals], Floats]

    def in_slabs[R](self, query: Callable[[Residuals], R], rows: Residuals) -> R:
        return in_slabs(query, rows, 8 * len(rows.y) * (1 + len(rows.z)))

    def fill(self, rows: Residuals, weights: Floats, out: Floats) -> list[Floats]:
        weighted = (score := self.score(rows)) * weights
        out[: -len(score)], out[-len(score) :] = (weighted[:, None] * rows.z).reshape(-1, len(rows)), weighted
        return [score, score]


class Squares(NamedTuple):
    meat: Floats  # the sum over units of score times score
    light: Light
    heavy: Heavy | None


@dataclass(frozen=True, order=True)
class Largest:
    value: float
    row: int

    @classmethod
    def of(cls, values: Floats, rows: Residuals) -> Largest:
        return cls(float(values.max()), int(rows.index[values.argmax()]))

    def __add__(self, other: Largest) -> Largest:
        return max(self, other)


class RowSums(NamedTuple):
    squares: Squares
    neighbours: Floats  # (3, scores): sums of s_i·s_i+1, of its square and of s_i²
    leverage: Largest


@dataclass(frozen=True)
class RowQuery:
    """A row is a unit of one, whose leverage is a number."""

    scorer: Scorer
    terms: Floats  # each term's direction in (1, z)
    jackknife: bool

    def __call__(self, rows: Residuals) -> RowSums:
        return self.scorer.in_slabs(self._sums, rows)

    def _sums(self, rows: Residuals) -> RowSums:
        (d, n), p, leverage = rows.y.shape, len(rows.z), rows.leverage
        largest = Largest.of(leverage, rows)
        inflation, heavy = 1 + leverage / 2, None
        if largest.value > REAL_LEVERAGE:
            at = np.flatnonzero(leverage > REAL_LEVERAGE)
            axes = np.vstack([np.ones(len(at)), rows.z[:, at]]) * np.sqrt(rows.weights[at])
            heavy = heavy_sums(axes.T[:, None], leverage[at, None], rows.weights[at], self.terms)
            inflation[at], leverage[at] = np.maximum(inverse_gap(leverage[at]), 1), 0
        parts = leverage * rows.weights
        overlap = float(parts @ parts)
        light = Light(np.array(leverage.sum()), np.array(parts.sum()), np.array(_KURTOSIS * overlap), overlap)

        scores = np.empty((d * p + d, n), gram_precision(d * p + d, n))
        self.scorer.fill(rows, rows.weights * inflation if self.jackknife else rows.weights, scores)
        head = scores[:, :_NEIGHBOURS].astype(float)
        products = head[:, 1:] * head[:, :-1]
        neighbours = np.array([products.sum(axis=1), (products**2).sum(axis=1), (head**2).sum(axis=1)])
        return RowSums(Squares(gram(scores), light, heavy), neighbours, largest)
