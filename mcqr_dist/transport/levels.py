"""What a coupling adds up to within each level, for rows that are sorted by level, and Newton steps for their effects.

An effect is a slope on a covariate that is 1 in its level, so its derivatives are those of curvature.py with z = 1.
"""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.shared import Coupling


class RowParts(NamedTuple):
    """Each row's weighted part of the smoothed objective, as a function of its residual."""

    value: Floats  # (n,)
    score: Floats  # (n, k): the gradient, which is the matched point
    hessian: Floats  # (n, k, k)

    def by_level(self, starts: Integers) -> RowParts:
        """The sums over the runs of rows between `starts`."""
        return RowParts(*(_run_sums(part.reshape(len(part), -1), starts).reshape(-1, *part.shape[1:]) for part in self))


def row_parts(
    coupling: Coupling, residuals: Floats, band: float, weights: Floats, points: Floats, prices: Floats
) -> RowParts:
    """For a coupling that `assign` made from residuals (k, n) under one band."""
    k, n = residuals.shape
    parts = RowParts(np.empty(n), np.empty((n, k)), np.empty((n, k, k)))
    _row_parts(*coupling, residuals, band, weights, np.ascontiguousarray(points.T), prices, *parts)
    return parts


def crossed(
    coupling: Coupling, hessians: Floats, stiffness: Floats, z: Floats, points: Floats, starts: Integers
) -> Floats:
    """The Hessian (levels, k, k·p + m) between each level's effects and the slopes and prices.

    `hessians` are the rows' own, and `stiffness` is their weight over their band.
    """
    m, k = points.shape
    out = np.zeros((len(starts) - 1, k, k * len(z) + m))
    _crossed(*coupling[:2], hessians, stiffness, z, np.ascontiguousarray(points.T), starts, out)
    return out


def add_shared_scores(
    parts: RowParts, ridges: Floats, steps: Floats, starts: Integers, levels: Integers, out: Floats
) -> None:
    """Add to each shared level its rows' scores after the local `steps`. With `ridges`, a local level's sum to zero."""
    if len(levels) > 1:
        _add_shared_scores(parts.score, parts.hessian, ridges, steps, starts, levels, out)


@kernel
def _add_shared_scores(
    score: Floats, hessian: Floats, ridges: Floats, steps: Floats, starts: Integers, levels: Integers, out: Floats
) -> None:
    k = score.shape[1]
    for level in range(len(steps)):
        for i in range(starts[level], starts[level + 1]):
            for a in range(k):
                value = score[i, a] - ridges[i] * steps[level, a]
                for b in range(k):
                    value -= hessian[i, a, b] * steps[level, b]
                for factor in range(1, len(levels)):
                    out[levels[factor, i], a] += value


@kernel
def solve_each(hessians: Floats, ridges: Floats, right: Floats, backwards: bool) -> Floats:
    """With hessian + ridge = L·Lᵀ in each level, L⁻¹·right (levels, k, c) in place; `backwards` then applies L⁻ᵀ."""
    count, k, width = right.shape
    factor = np.empty((k, k))
    for level in range(count):
        for a in range(k):
            for b in range(a + 1):
                value = hessians[level, a, b]
                for c in range(b):
                    value -= factor[a, c] * factor[b, c]
                # The diagonal is kept as its reciprocal.
                factor[a, b] = value * factor[b, b] if b < a else (max(value, 0.0) + ridges[level] + 1e-300) ** -0.5
            for b in range(a):
                for c in range(width):
                    right[level, a, c] -= factor[a, b] * right[level, b, c]
            for c in range(width):
                right[level, a, c] *= factor[a, a]
        for a in range(k - 1 if backwards else -1, -1, -1):
            for c in range(width):
                for b in range(a + 1, k):
                    right[level, a, c] -= factor[b, a] * right[level, b, c]
                right[level, a, c] *= factor[a, a]
    return right


@kernel
def _run_sums(values: Floats, starts: Integers) -> Floats:
    out = np.empty((len(starts) - 1, values.shape[1]))
    for level in range(len(out)):
        for c in range(values.shape[1]):
            total = 0.0
            for i in range(starts[level], starts[level + 1]):
                total += values[i, c]
            out[level, c] = total
    return out


@kernel
def _row_parts(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    residuals: Floats,
    band: float,
    weights: Floats,
    axes: Floats,
    prices: Floats,
    value: Floats,
    score: Floats,
    hessian: Floats,
) -> None:
    k, n = residuals.shape
    for i in range(n):
        start, stop, weight = starts[i], starts[i + 1], weights[i]
        # Every point that shares a row has the same gain, less the band times its share.
        first, squares = targets[start], 0.0
        level = -prices[first] - band * shares[start]
        for a in range(k):
            level += axes[a, first] * residuals[a, i]
        for a in range(k):
            for b in range(a if k > 1 else 1):  # one loop serves a pair of axes, or the only one
                one = two = ones = twos = both = along = across = squares = 0.0
                for at in range(start, stop):
                    u, v, share = axes[a, targets[at]], axes[b, targets[at]], shares[at]
                    one, two, ones, twos, both = one + u, two + v, ones + u * u, twos + v * v, both + u * v
                    along, across, squares = along + share * u, across + share * v, squares + share * share
                part, stiffness = 1 / (stop - start), weight / band
                score[i, a], score[i, b] = weight * along, weight * across
                hessian[i, a, a] = stiffness * (ones - part * one * one)
                hessian[i, b, b] = stiffness * (twos - part * two * two)
                hessian[i, a, b] = hessian[i, b, a] = stiffness * (both - part * one * two)
        value[i] = weight * (level + band * (1 + squares) / 2)


@kernel
def _crossed(
    starts: Integers,
    targets: Integers,
    hessians: Floats,
    stiffness: Floats,
    z: Floats,
    axes: Floats,
    bounds: Integers,
    out: Floats,
) -> None:
    k, p = len(axes), len(z)
    for level in range(len(out)):
        for i in range(bounds[level], bounds[level + 1]):
            start, stop = starts[i], starts[i + 1]
            for a in range(k):
                line, mean = out[level, a], 0.0
                for at in range(start, stop):
                    mean += axes[a, targets[at]]
                mean /= stop - start
                for at in range(start, stop):
                    line[k * p + targets[at]] += stiffness[i] * (axes[a, targets[at]] - mean)
                for b in range(k):
                    for c in range(p):
                        line[b * p + c] += hessians[i, a, b] * z[c, i]
