"""The pass behind the standard errors: each row's influence on the slopes and the intercept."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import slabs
from mcqr_dist.inference.dependence import GroupScores, Squares, row_inflation, square
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.products import gram_precision, inner
from mcqr_dist.solvers.intercept import LocationQuery
from mcqr_dist.solvers.semidual import PriceQuery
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
    location_curvature: Floats  # (d, d, 1 + p): the spatial median's Hessian times (1, z)
    neighbours: Floats  # (3, scores): sums of s_i·s_i+1, of its square and of s_i²
    leverage: Largest


@dataclass(frozen=True)
class ScoreQuery:
    """Row i's score is z_i ⊗ Uᵀq_i - K·(q_i - 1/m) for each term, followed by its spatial sign."""

    prices: list[PriceQuery]
    pulls: list[Floats]  # each term's K (k·p, m)
    location: LocationQuery
    bandwidth: float  # softens the spatial median's Hessian further
    serial: int | None

    def __call__(self, rows: Residuals) -> ScoreSums:
        width = max(32 * len(rows.y) * len(rows.z), *(query.term.size for query in self.prices))
        return add_all(*(self._sums(slab) for slab in slabs(rows, min(width, 4096))))

    def _sums(self, rows: Residuals) -> ScoreSums:
        (d, n), p, leverage = rows.y.shape, len(rows.z), rows.leverage
        weights = rows.weights * row_inflation(leverage)
        independent = rows.groups is None and self.serial is None
        scores = np.empty((d * p + d, n), gram_precision(d * p + d, n) if independent else float)
        matched = []
        for query, pull in zip(self.prices, self.pulls, strict=True):
            coupling, tally, _ = query.couple(rows)
            matched.append(tally.matched)
            own = scores[query.term.columns.start * p : query.term.columns.stop * p]
            fill_scores(coupling, tally.matched, rows.z, pull - pull.mean(axis=1, keepdims=True), weights, own)
        np.multiply(self.location.signs(rows)[0], weights, out=scores[d * p :])

        curvature, bend = np.empty((d, d, 1 + p)), np.empty((d, n))
        softer = replace(self.location, softening=float(np.hypot(self.location.softening, self.bandwidth)))
        signs, distances = softer.signs(rows)
        stiffness = rows.weights / distances
        for a in range(d):
            totals = _bend(signs, stiffness, a, bend)
            curvature[a, : a + 1] = curvature[: a + 1, a] = np.column_stack([totals, inner(bend[: a + 1], rows.z)])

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


@kernel
def _bend(signs: Floats, stiffness: Floats, a: int, out: Floats) -> Floats:
    """Write line `a` of each row's Hessian, up to its diagonal, and return the sums over the rows."""
    totals = np.empty(a + 1)
    for b in range(a + 1):
        total = 0.0
        for i in range(len(stiffness)):
            out[b, i] = value = stiffness[i] * ((a == b) - signs[a, i] * signs[b, i])
            total += value
        totals[b] = total
    return totals
