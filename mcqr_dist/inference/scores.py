"""The pass behind the standard errors: each row's influence on the slopes and the intercept."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import slabs
from mcqr_dist.inference.bread import BreadQuery, BreadSums
from mcqr_dist.inference.dependence import GroupScores, Squares, row_inflation, square
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.products import gram_precision
from mcqr_dist.transport.sums import fill_scores

_NEIGHBOURS = 512  # rows of each slab that are checked for correlation with the next row


@dataclass(frozen=True, order=True)
class Largest:
    value: float
    row: int

    def __add__(self, other: "Largest") -> "Largest":
        return max(self, other)


class ScoreSums(NamedTuple):
    squares: Squares | None  # for independent rows
    units: GroupScores | None  # for dependent ones
    bread: BreadSums
    neighbours: Floats  # (3, scores): sums of s_i·s_i+1, of its square and of s_i²
    leverage: Largest


@dataclass(frozen=True)
class ScoreQuery:
    """Row i's score is z_i ⊗ Uᵀq_i - K·(q_i - 1/m) for each term, followed by its spatial sign."""

    bread: BreadQuery
    pulls: list[Floats]  # each term's K (k·p, m)
    serial: int | None

    def __call__(self, rows: Residuals) -> ScoreSums:
        width = max(32 * len(rows.y) * len(rows.z), *(query.term.size for query in self.bread.prices))
        return add_all(*(self._sums(slab) for slab in slabs(rows, min(width, 4096))))

    def _sums(self, rows: Residuals) -> ScoreSums:
        (d, n), p, leverage = rows.y.shape, len(rows.z), rows.leverage
        weights = rows.weights * row_inflation(leverage)
        independent = rows.groups is None and self.serial is None
        scores = np.empty((d * p + d, n), gram_precision(d * p + d, n) if independent else float)
        matched = []
        for query, pull in zip(self.bread.prices, self.pulls, strict=True):
            coupling, tally, _ = query.couple(rows)
            matched.append(tally.matched)
            own = scores[query.term.columns.start * p : query.term.columns.stop * p]
            fill_scores(coupling, tally.matched, rows.z, pull - pull.mean(axis=1, keepdims=True), weights, own)
        np.multiply(np.vstack([query.signs(rows)[0] for query in self.bread.locations]), weights, out=scores[d * p :])
        curvature = self.bread(rows)

        head = scores[:, :_NEIGHBOURS].astype(float)
        products = head[:, 1:] * head[:, :-1]
        neighbours = np.array([products.sum(axis=1), (products**2).sum(axis=1), (head**2).sum(axis=1)])
        largest = Largest(float(leverage.max()), int(rows.index[leverage.argmax()]))
        if independent:
            return ScoreSums(square(scores, leverage, rows.z, rows.weights**2), None, curvature, neighbours, largest)
        return ScoreSums(
            None,
            GroupScores.of(scores, np.vstack(matched) * weights, rows, self.serial),
            curvature,
            neighbours,
            largest,
        )
