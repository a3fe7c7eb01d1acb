"""Putting each column of a wide matrix, dense or sparse, on a scale that gross errors do not set."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel
from mcqr_dist.randomness import generic_direction

type Matrix = Floats | csr_array

_TRIM = 3.0  # standard deviations; a code such as -9999 lies beyond this while it is in under a tenth of the rows
_CLIP = 4.0  # Gaussian values lose nothing here, and 5% of codes no more than double a column's variance
_CONSTANT = 1e-12  # of the mean: a smaller deviation is rounding error


@dataclass(frozen=True)
class ColumnMoments:
    """Each column's weighted moments, over the values that were not trimmed."""

    weight: Floats
    mean: Floats
    scatter: Floats

    @classmethod
    def of(cls, x: Matrix, weights: Floats, near: Scaling | None = None) -> ColumnMoments:
        """With `near`, only values near its centres count."""
        p = x.shape[1]
        low, high = (np.full(p, -np.inf), np.full(p, np.inf)) if near is None else near.bounds(_TRIM)
        if isinstance(x, np.ndarray):
            return cls(*_dense_moments(x, weights, low, high))
        stored = np.repeat(weights, np.diff(x.indptr))
        zeros = np.maximum(weights.sum() - np.bincount(x.indices, stored, p), 0) * (low <= 0) * (high >= 0)
        stored *= (low[x.indices] <= x.data) & (x.data <= high[x.indices])
        weight = np.bincount(x.indices, stored, p) + zeros
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.bincount(x.indices, stored * x.data, p) / np.maximum(weight, 1e-300)
            scatter = np.bincount(x.indices, stored * (x.data - mean[x.indices]) ** 2, p) + zeros * mean**2
        return cls(weight, mean, scatter)

    def __add__(self, other: ColumnMoments) -> ColumnMoments:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.maximum(weight, 1e-300)
        with np.errstate(over="ignore", invalid="ignore"):
            return ColumnMoments(
                weight, self.mean + share * gap, self.scatter + other.scatter + self.weight * share * gap**2
            )

    def scaling(self) -> Scaling:
        deviation = np.sqrt(self.scatter / np.maximum(self.weight, 1e-300))
        return Scaling(self.mean, np.where(deviation <= _CONSTANT * np.abs(self.mean), 0.0, deviation))


@kernel
def _dense_moments(x: Floats, weights: Floats, low: Floats, high: Floats) -> Floats:
    n, p = x.shape
    out = np.zeros((3, p))
    weight, mean, scatter = out[0], out[1], out[2]
    for i in range(n):
        for j in range(p):
            share = weights[i] * ((low[j] <= x[i, j]) & (x[i, j] <= high[j]))
            weight[j] += share
            mean[j] += share * x[i, j]
    for j in range(p):
        mean[j] /= max(weight[j], 1e-300)
    for i in range(n):
        for j in range(p):
            scatter[j] += weights[i] * ((low[j] <= x[i, j]) & (x[i, j] <= high[j])) * (x[i, j] - mean[j]) ** 2
    return out


class Scaling(NamedTuple):
    centres: Floats
    scales: Floats  # 0 for a constant column

    def bounds(self, deviations: float) -> tuple[Floats, Floats]:
        return self.centres - deviations * self.scales, self.centres + deviations * self.scales

    def inverse_scales(self) -> Floats:
        return 1 / np.where(self.scales > 0, self.scales, np.inf)

    def refined(self, trimmed: Scaling) -> Scaling:
        """A column that trimming leaves constant, as it does a rare dummy, keeps the scale that it has."""
        return Scaling(*np.where(trimmed.scales > 0, trimmed, self))

    def marks(self, x: Matrix) -> Floats:
        """One number for each row, free of the columns' units, that tells different rows apart."""
        direction = generic_direction(x.shape[1]) * self.inverse_scales()
        return x @ direction - self.centres @ direction

    def clipped(self, x: Matrix) -> Matrix:
        """The columns standardised and clipped, in single precision. Sparse ones are shifted to keep their zeros."""
        if isinstance(x, np.ndarray):
            return _dense_clipped(x, self.centres, self.inverse_scales())
        centres, inverse = self.centres[x.indices], self.inverse_scales()[x.indices]
        values = np.clip((x.data - centres) * inverse, -_CLIP, _CLIP) - np.clip(-centres * inverse, -_CLIP, _CLIP)
        return csr_array((values.astype(np.float32), x.indices, x.indptr), x.shape)

    def of(self, columns: list[int]) -> Scaling:
        return Scaling(self.centres[columns], self.scales[columns])


@kernel
def _dense_clipped(x: Floats, centres: Floats, inverse_scales: Floats) -> Floats:
    out = np.empty(x.shape, np.float32)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = min(max((x[i, j] - centres[j]) * inverse_scales[j], -_CLIP), _CLIP)
    return out


def dense(x: Matrix) -> Floats:
    return x if isinstance(x, np.ndarray) else x.toarray()
