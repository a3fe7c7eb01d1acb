"""The Hessian of the smoothed dual objective, to which only rows that share their mass contribute."""

from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers, gram, gram_precision
from mcqr_dist.kernels import kernel
from mcqr_dist.transport.shared import Coupling

_TILE = 256
_FEW_COVARIATES = 20  # up to here, a plain loop is faster than BLAS


class Curvature(NamedTuple):
    prices: Floats  # (m, m)
    cross: Floats  # (k·p, m)
    slopes: Floats  # (k·p, k·p)


def curvature(
    coupling: Coupling, bands: Floats, weights: Floats, z: Floats, points: Floats, effort: float
) -> Curvature:
    """The Hessian in (slopes, prices) of the tallied value, for covariates z (p, n).

    A row shared by s points costs s² operations. Beyond `effort`, such rows are thinned and reweighted.
    """
    (m, k), p = points.shape, len(z)
    prices, cross, slopes = np.zeros((m, m)), np.zeros((m, k, p + -p % 4)), np.zeros((k, p, k, p))
    most = min(len(bands), len(coupling.targets) - len(bands)) + 1
    chosen, spread = np.empty(most, np.intp), np.empty((k, k, most))
    axes = np.ascontiguousarray(points.T)
    used = _curvature(*coupling[:2], bands, weights, z, axes, effort, prices, cross, chosen, spread)
    (_slopes_by_loop if p <= _FEW_COVARIATES else _slopes_by_blas)(z, chosen[:used], spread, slopes)
    return Curvature(prices, cross[:, :, :p].reshape(m, k * p).T, slopes.reshape(k * p, k * p))


def _slopes_by_blas(z: Floats, chosen: Integers, spread: Floats, slopes: Floats) -> None:
    """Block (a, b) of `slopes` is the sum of spread[a, b]·z·zᵀ over the chosen rows."""
    k, spread = len(spread), spread[:, :, : len(chosen)]
    rows = z.take(chosen, axis=1).astype(gram_precision(len(z), len(chosen) // k), copy=False)

    def block(weights: Floats) -> Floats:
        return gram(rows * np.sqrt(np.maximum(weights, 0), dtype=rows.dtype))

    # A symmetric product takes half the time of a general one, and each block is made of those.
    for a in range(k):
        slopes[a, :, a] = block(spread[a, a])
        for b in range(a):
            both = block(spread[a, a] + spread[b, b] + 2 * spread[a, b])
            slopes[a, :, b] = slopes[b, :, a] = (both - slopes[a, :, a] - slopes[b, :, b]) / 2


@kernel
def _slopes_by_loop(z: Floats, chosen: Integers, spread: Floats, slopes: Floats) -> None:
    k, p = len(spread), len(z)
    rows, scaled = np.empty((p, _TILE)), np.empty(_TILE)
    for base in range(0, len(chosen), _TILE):
        count = min(_TILE, len(chosen) - base)
        for c in range(p):
            for i in range(count):
                rows[c, i] = z[c, np.uint64(chosen[base + i])]
        for a in range(k):
            for b in range(a + 1):
                weights = spread[a, b, base:]
                for c in range(p):
                    for i in range(count):
                        scaled[i] = weights[i] * rows[c, i]
                    for e in range(c + 1):
                        total = slopes[a, c, b, e]
                        for i in range(count):
                            total += scaled[i] * rows[e, i]
                        slopes[a, c, b, e] = slopes[a, e, b, c] = slopes[b, c, a, e] = slopes[b, e, a, c] = total


@kernel
def _curvature(
    starts: Integers,
    targets: Integers,
    bands: Floats,
    weights: Floats,
    z: Floats,
    axes: Floats,
    effort: float,
    prices: Floats,
    cross: Floats,
    chosen: Integers,
    spread: Floats,
) -> int:
    (p, n), (k, m) = z.shape, axes.shape
    row, offsets = np.zeros(cross.shape[2]), np.empty((k, m))
    shared = 0
    for i in range(n):  # listed without a branch, which would be as hard to predict as a coin
        chosen[shared] = i
        shared += starts[i + 1] - starts[i] > 1

    def add_row(size: int, i: int, weight: float, used: int) -> None:
        start = starts[i]
        for c in range(p):
            row[c] = z[c, i]
        part = weight / size
        for at in range(size):
            j = targets[np.uint64(start + at)]
            prices[j, j] += weight
            for other in range(size):
                prices[j, targets[np.uint64(start + other)]] -= part
        for a in range(k):
            total = 0.0
            for at in range(size):
                total += axes[a, targets[np.uint64(start + at)]]
            for at in range(size):
                j = targets[np.uint64(start + at)]
                offsets[a, at] = axes[a, j] - total / size
                pull = weight * offsets[a, at]
                for quad in range(len(row) // 4):  # a short loop of unknown length would cost more than its work
                    for c in range(4 * quad, 4 * quad + 4):
                        cross[j, a, c] += pull * row[c]
            for b in range(a + 1):
                total = 0.0
                for at in range(size):
                    total += offsets[a, at] * offsets[b, at]
                spread[a, b, used] = weight * total

    used, credit = 0, 0.5
    for place in range(shared):
        i: Any = np.uint64(chosen[place])
        size, weight = int(starts[i + np.uint64(1)] - starts[i]), weights[i] / bands[i]
        if size * size > effort:
            chance = effort / (size * size)
            credit += chance
            if credit < 1:
                continue
            credit -= 1
            weight /= chance
        if size == 2:  # by far the most common, and the compiler unrolls it
            add_row(2, i, weight, used)
        else:
            add_row(np.int64(size), i, weight, used)
        chosen[used] = i
        used += 1
    return used
