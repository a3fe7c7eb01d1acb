"""The Hessian of the smoothed dual objective, to which only rows that share their mass contribute."""

from functools import cache
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel
from mcqr_dist.products import gram, gram_precision
from mcqr_dist.randomness import mix
from mcqr_dist.transport.shared import Coupling

_TILE = 256
_FEW_COVARIATES = 20  # up to here, a plain loop is faster than BLAS


class Curvature(NamedTuple):
    prices: Floats  # (m, m)
    cross: Floats  # (k·p, m)
    slopes: Floats  # (k·p, k·p)
    squares: float  # of the rows' parts of `slopes`, z aside: the fewer rows it rests on, the larger


def curvature(coupling: Coupling, bands: Floats, weights: Floats, z: Floats, points: Floats) -> Curvature:
    """The Hessian in (slopes, prices) of the tallied value, for covariates z (p, n).

    A row's part depends on which points share it and not on their shares, so rows are first added up by that set.
    """
    (m, k), p = points.shape, len(z)
    prices, cross, slopes = np.zeros((m, m)), np.zeros((m, k, p)), np.zeros((k, p, k, p))
    chosen, spread, squares = _curvature(*coupling[:2], bands, weights, z, points, _labels(m), prices, cross)
    (_slopes_by_loop if p <= _FEW_COVARIATES else _slopes_by_blas)(z, chosen, spread, slopes)
    return Curvature(prices, cross.reshape(m, k * p).T, slopes.reshape(k * p, k * p), squares)


def evened_bands(coupling: Coupling, bands: Floats, residuals: Floats, points: Floats, prices: Floats) -> Floats:
    """For residuals (n,) and points (m,) on a line, the bands under which `curvature` changes continuously.

    A row's curvature jumps when a point enters its band, and tied rows all jump together. So the points on either
    side of a band's edge count in part, by where the edge lies between them.
    """
    order = np.argsort(points)
    return _evened(*coupling, bands, residuals, np.argsort(order), points[order], prices[order])


@kernel
def _evened(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    bands: Floats,
    residuals: Floats,
    places: Integers,
    points: Floats,
    prices: Floats,
) -> Floats:
    evened = bands.copy()
    for i in range(len(bands)):
        count, total, squares, low, high = float(starts[i + 1] - starts[i]), 0.0, 0.0, len(points), 0
        if count < 3:
            continue
        for at in range(starts[i], starts[i + 1]):
            j = places[targets[at]]
            total, squares, low, high = total + points[j], squares + points[j] ** 2, min(low, j), max(high, j)
        scatter, level = squares - total**2 / count, points[j] * residuals[i] - prices[j] - bands[i] * shares[at]
        for inside, outside in ((low, low - 1), (high, high + 1)):
            if 0 <= outside < len(points):
                above = points[inside] * residuals[i] - prices[inside] - level
                below = level - (points[outside] * residuals[i] - prices[outside])
                part = min(max(above / max(above + below, 1e-300), 0.0), 1.0) - 0.5
                point = points[outside if part > 0 else inside]
                count, total, squares = count + part, total + part * point, squares + part * point**2
        evened[i] *= scatter / max(squares - total**2 / count, scatter / 4, 1e-300)
    return evened


@cache
def _labels(m: int) -> Integers:
    """Random 64-bit numbers for the points, whose sum tells sets of points apart."""
    return mix(np.arange(m))


def _slopes_by_blas(z: Floats, chosen: Integers, spread: Floats, slopes: Floats) -> None:
    """Block (a, b) of `slopes` is the sum of spread[a, b]·z·zᵀ over the chosen rows."""
    k = len(spread)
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
                rows[c, i] = z[c, chosen[base + i]]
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
    points: Floats,
    labels: Integers,
    prices: Floats,
    cross: Floats,
) -> tuple[Integers, Floats, float]:
    """Fill `prices` and `cross`.

    Returns the shared rows, the weighted scatter (k, k, rows) of each one's points, and the scatters' sum of squares.
    """
    (p, n), k = z.shape, points.shape[1]
    chosen, shared = np.empty(n + 1, np.uint32), 0
    for i in range(n):  # listed without a branch, which would be as hard to predict as a coin
        chosen[shared] = i
        shared += starts[i + 1] - starts[i] > 1

    # An open-addressed table numbers the sets from 1 as they appear.
    mask = 1
    while mask < 2 * shared:
        mask = 2 * mask + 1
    table, keys = np.zeros(mask + 1, np.uint32), np.empty(shared + 1, np.uint64)
    sets, example, stiffness = np.empty(shared, np.uint32), np.empty(shared + 1, np.uint32), np.empty(shared)
    count = 0
    for place in range(shared):
        i, key = chosen[place], np.uint64(0)
        for at in range(starts[i], starts[i + 1]):
            key += labels[targets[at]]
        slot = np.int64(key) & mask
        while table[slot] and keys[table[slot]] != key:
            slot = (slot + 1) & mask
        if not table[slot]:
            count += 1
            table[slot], keys[count], example[count] = count, key, i
        sets[place], stiffness[place] = table[slot], weights[i] / bands[i]

    totals, scatters = np.zeros((p + 1, count + 1)), np.zeros((k, k, count + 1))
    for place in range(shared):
        totals[p, sets[place]] += stiffness[place]
        for c in range(p):
            totals[c, sets[place]] += stiffness[place] * z[c, chosen[place]]

    mean, moment = np.empty(k), np.empty(p)
    for number in range(1, count + 1):
        start, stop, weight = starts[example[number]], starts[example[number] + 1], totals[p, number]
        part = weight / (stop - start)
        for c in range(p):
            moment[c] = totals[c, number]
        for a in range(k):
            total = 0.0
            for at in range(start, stop):
                total += points[targets[at], a]
            mean[a] = total / (stop - start)
        for at in range(start, stop):
            j = targets[at]
            prices[j, j] += weight
            for other in range(start, stop):
                prices[j, targets[other]] -= part
            for a in range(k):
                offset = points[j, a] - mean[a]
                for c in range(p):
                    cross[j, a, c] += offset * moment[c]
                for b in range(a + 1):
                    scatters[a, b, number] += offset * (points[j, b] - mean[b])

    spread, squares = np.empty((k, k, shared)), 0.0
    for a in range(k):
        for b in range(a + 1):
            for place in range(shared):
                spread[a, b, place] = part = stiffness[place] * scatters[a, b, sets[place]]
                squares += (1 + (a != b)) * part * part
    return chosen[:shared], spread, squares
