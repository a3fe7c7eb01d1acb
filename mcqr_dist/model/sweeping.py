"""Weighted least squares on absorbed factors, from sums by level.

A pass takes out the local levels' means. Conjugate gradients on what is left find the shared effects, with the
diagonal as the preconditioner.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.execution.passes import Search, ask
from mcqr_dist.kernels import kernel

_MAX_STEPS = 20_000  # a chain of firms that only neighbours link needs about one for each firm
_ROUNDING = 1e-12  # in the share of a local level's weight that lies elsewhere
_ABSORBED = 1e-6  # of a column's sum of squares: with less left, it is solved no more closely than with this much


class Linked(Protocol):
    """Rows sorted by their local level."""

    @property
    def levels(self) -> Integers | None: ...

    @property
    def weights(self) -> Floats: ...


def swept(rows: Linked, values: Floats, shared: Floats) -> Floats:
    """The values (n, q) less the shared effects (levels, q), and then less their local levels' weighted means."""
    out = np.empty(values.shape)
    _sweep(_levels(rows), rows.weights, values, shared, out)
    return out


def level_sums(rows: Linked, values: Floats, shared: Floats) -> tuple[Floats, Floats]:
    """The weighted sums of `swept` by shared level, and of its squares. Values with no rows stand for zeros."""
    return _sweep(_levels(rows), rows.weights, values, shared, values[:0])


def _levels(rows: Linked) -> Integers:
    assert rows.levels is not None
    return np.ascontiguousarray(rows.levels)


@dataclass(frozen=True)
class LevelWeights:
    """The diagonal of the normal equations: the weight of each shared level that the local levels' means leave."""

    count: int

    def __call__(self, rows: Linked) -> Floats:
        return _diagonal(_levels(rows), rows.weights, self.count)


@dataclass(frozen=True)
class _Product:
    """The normal equations' matrix times shared effects."""

    shared: Floats

    def __call__(self, rows: Linked) -> Floats:
        return -level_sums(rows, self.shared[:0], self.shared)[0]


def shared_effects(sums: Floats, squares: Floats, weights: Floats, tolerance: float) -> Search[Floats]:
    """Regress q columns on the factors, given their `level_sums` under no effects and the `LevelWeights`.

    It stops when a step could remove only `tolerance` of the sum of squares that each column has left.
    """
    scaling = np.divide(1, weights, out=np.zeros(len(weights)), where=weights > 0)[:, None]
    sums = np.where(np.isfinite(squares), sums, 0)  # least squares may meet a response too large to square
    effects, direction, left = np.zeros(sums.shape), scaling * sums, squares
    size = np.einsum("ij,ij->j", sums, direction)
    for _ in range(_MAX_STEPS):
        if not (active := size > tolerance * np.maximum(left, _ABSORBED * squares)).any():
            break
        direction = np.where(active, direction, 0)
        product = yield from ask(_Product(direction))
        curvature = np.einsum("ij,ij->j", direction, product)
        active &= curvature > 0
        length = np.divide(size, curvature, out=np.zeros(len(size)), where=active)
        effects, sums, left = effects + length * direction, sums - length * product, left - length * size
        before, size = size, np.where(active, np.einsum("ij,ij->j", sums, scaling * sums), 0)
        direction = scaling * sums + np.divide(size, before, out=np.zeros(len(size)), where=active) * direction
    return effects


@kernel
def _sweep(levels: Integers, weights: Floats, values: Floats, shared: Floats, out: Floats) -> tuple[Floats, Floats]:
    """Fill `out` if it has rows, and otherwise return the sums."""
    (factors, n), q = levels.shape, shared.shape[1]
    sums, squares, mean, run = np.zeros((0 if len(out) else len(shared), q)), np.zeros(q), np.empty(q), np.empty((0, q))
    start = 0
    while start < n:
        stop, heaviest, moves = start + 1, start, False
        while stop < n and levels[0, stop] == levels[0, start]:
            heaviest = stop if weights[stop] > weights[heaviest] else heaviest
            for factor in range(1, factors):
                moves |= levels[factor, stop] != levels[factor, start]
            stop += 1
        if len(values) == 0 and not moves:  # the mean takes all of a worker who stays with one firm
            start = stop
            continue
        if stop - start > len(run):
            run = np.empty((stop - start, q))
        # Measured from a row that counts, a column that is constant within the level comes out as exactly zero.
        for i in range(start, stop):
            for c in range(q):
                run[i - start, c] = values[i, c] - values[heaviest, c] if len(values) else 0.0
        total = 1e-300
        mean[:] = 0
        for i in range(start, stop):
            for factor in range(1, factors):
                level = levels[factor, i]
                for c in range(q):
                    run[i - start, c] -= shared[level, c]
            total += weights[i]
            for c in range(q):
                mean[c] += weights[i] * run[i - start, c]
        for c in range(q):
            mean[c] /= total
        for i in range(start, stop):
            if len(out):
                for c in range(q):
                    out[i, c] = run[i - start, c] - mean[c]
                continue
            for c in range(q):
                value = run[i - start, c] - mean[c]
                run[i - start, c] = part = weights[i] * value
                squares[c] += part * value
            for factor in range(1, factors):
                level = levels[factor, i]
                for c in range(q):
                    sums[level, c] += run[i - start, c]
        start = stop
    return sums, squares


@kernel
def _diagonal(levels: Integers, weights: Floats, count: int) -> Floats:
    factors, n = levels.shape
    out, together, start = np.zeros(count), np.zeros(count), 0
    while start < n:
        stop, total = start, 1e-300
        while stop < n and levels[0, stop] == levels[0, start]:
            total += weights[stop]
            for factor in range(1, factors):
                together[levels[factor, stop]] += weights[stop]
            stop += 1
        for factor in range(1, factors):
            for level in levels[factor, start:stop]:
                left = 1 - together[level] / total
                if left > _ROUNDING:
                    out[level] += together[level] * left
                together[level] = 0
        start = stop
    return out
