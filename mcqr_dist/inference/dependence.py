"""Adding scores within independent units (rows, groups or serial windows) before squaring them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.partitions import add
from mcqr_dist.model.design import Columns
from mcqr_dist.products import gram


class Squares(NamedTuple):
    meat: Floats  # the sum over units of score times score
    blind: Floats  # (p, p): directions that a unit fits by itself, where its score hides its noise
    units: int
    leverage: float  # of all units together


def row_inflation(leverage: Floats) -> Floats:
    """A fit leans towards each row, and shrinks its score. This goes from between HC2 and HC3 to HC3."""
    capped = np.minimum(leverage, 0.5)
    return 1 + capped * (0.75 + 2.5 * capped)


def square(scores: Floats, leverage: Floats, z: Floats, squared_weights: Floats) -> Squares:
    alone = np.flatnonzero(leverage > 0.5)
    hidden = z[:, alone] * np.sqrt(squared_weights[alone] * (2 * leverage[alone] - 1))
    return Squares(gram(scores), gram(hidden), len(leverage), float(leverage.sum()))


@dataclass(frozen=True)
class GroupScores:
    """Sums for units that may go on in another partition, and the squares of those that are complete."""

    ids: Integers
    sums: Floats  # (units, scores + d + p + 3): scores, matched, z, then 1, leverage and w, all weighted
    shape: tuple[int, int]  # d, p
    length: int | None  # of a serial window
    span: tuple[int, int]  # the first and last row numbers seen
    closed: Squares | None = None

    @classmethod
    def of(cls, scores: Floats, matched: Floats, rows: Columns, length: int | None) -> "GroupScores":
        """`scores` (d·p + d, n) and `matched` (d, n) are already weighted."""
        features = np.vstack(
            [scores, matched, rows.z * rows.weights, rows.weights * [np.ones(len(rows)), rows.leverage, rows.weights]]
        ).T
        shape, span = (len(matched), len(rows.z)), (int(rows.index[0]), int(rows.index[-1]))
        if length is None:
            assert rows.groups is not None
            return cls(*_sum_by(rows.groups, features), shape, None, span)
        # Squaring every window of `length` rows gives Bartlett's weights, as in the Newey-West estimator.
        running = np.vstack([np.zeros(features.shape[1]), np.cumsum(features, axis=0)])
        ids = np.arange(span[0] - length + 1, span[1] + 1)
        first, last = np.searchsorted(rows.index, ids), np.searchsorted(rows.index, ids + length)
        used = last > first
        return cls(ids[used], running[last[used]] - running[first[used]], shape, length, span)._close_inner()

    def __add__(self, other: "GroupScores") -> "GroupScores":
        ids, sums = _sum_by(np.concatenate([self.ids, other.ids]), np.vstack([self.sums, other.sums]))
        span = (self.span[0], other.span[1])
        return GroupScores(ids, sums, self.shape, self.length, span, add(self.closed, other.closed))._close_inner()

    def squares(self) -> Squares:
        total = add(self.closed, self._square(self.sums))
        return total._replace(meat=total.meat / (self.length or 1), blind=total.blind / (self.length or 1))

    def _close_inner(self) -> "GroupScores":
        if self.length is None:
            return self
        inner = (self.ids >= self.span[0]) & (self.ids + self.length - 1 <= self.span[1])
        closed = add(self.closed, self._square(self.sums[inner]))
        return GroupScores(self.ids[~inner], self.sums[~inner], self.shape, self.length, self.span, closed)

    def _square(self, sums: Floats) -> Squares:
        """The fit also leans towards a whole unit, along its mean z, so that part of its score is inflated too."""
        d, p = self.shape
        scores, matched, z, (weight, row_leverage, squared_weight) = np.split(sums.T, np.cumsum([d * p + d, d, p]))
        weight = np.maximum(weight, 1e-300)
        z = z / weight
        leverage = weight * (1 + np.sum(z**2, axis=0))
        extra = row_inflation(leverage) / row_inflation(row_leverage / weight) - 1
        lean = np.vstack([(matched[:, None] * z).reshape(d * p, -1), scores[d * p :]])
        return square(scores + extra * lean, leverage, z, squared_weight)


def _sum_by(keys: Integers, values: Floats) -> tuple[Integers, Floats]:
    ids, positions = np.unique(keys, return_inverse=True)
    return ids, csr_array((np.ones(len(keys)), (positions, np.arange(len(keys))))) @ values
