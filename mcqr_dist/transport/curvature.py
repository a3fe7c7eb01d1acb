"""The Hessian of the smoothed dual objective, to which only rows that share their mass contribute."""

from functools import cache
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.products import gram, gram_precision
from mcqr_dist.randomness import mix
from mcqr_dist.transport.shared import Coupling

_RUN = 512
_FEW_COVARIATES = 20  # up to here, a plain loop is faster than BLAS


class Curvature(NamedTuple):
    hessian: Floats  # in the k·p slopes and then the m prices
    squares: float  # of the rows' parts of the slopes' block, z aside: the fewer rows it rests on, the larger
    links: float  # the shares beyond each row's first; it takes m - 1 to tie the prices together


def curvature(coupling: Coupling, bands: Floats, weights: Floats, z: Floats, points: Floats) -> Curvature:
    """The Hessian in (slopes, prices) of the tallied value, for covariates z (p, n).

    A row's part depends on which points share it and not on their shares, so rows are first added up by that set.
    """
    hessian, rows, spread, squares = _curvature(*coupling[:2], bands, weights, z, points, _labels(len(points)))
    (_slopes_by_loop if len(z) <= _FEW_COVARIATES else _slopes_by_blas)(rows, spread, hessian)
    return Curvature(hessian, squares, len(coupling.shares) - len(bands))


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


def _slopes_by_blas(rows: Floats, spread: Floats, hessian: Floats) -> None:
    """Block (a, b) of the slopes' part is the sum of spread[a, b]·z·zᵀ over the rows' covariates z."""
    k, p = len(spread), len(rows)
    rows = rows.astype(gram_precision(p, rows.shape[1] // k), copy=False)
    own = [slice(a * p, a * p + p) for a in range(k)]

    def block(weights: Floats) -> Floats:
        return gram(rows * np.sqrt(np.maximum(weights, 0), dtype=rows.dtype))

    # A symmetric product takes half the time of a general one, and each block is made of those.
    for a, one in enumerate(own):
        hessian[one, one] = block(spread[a, a])
        for b, two in enumerate(own[:a]):
            both = block(spread[a, a] + spread[b, b] + 2 * spread[a, b])
            hessian[one, two] = hessian[two, one] = (both - hessian[one, one] - hessian[two, two]) / 2


@kernel
def _slopes_by_loop(rows: Floats, spread: Floats, hessian: Floats) -> None:
    k, p, scaled = len(spread), len(rows), np.empty(_RUN)
    for start in range(0, rows.shape[1], _RUN):
        for a in range(k):
            for b in range(a + 1):
                weights = line_of(spread[a], b, start, _RUN)
                for c in range(p):
                    line = line_of(rows, c, start, _RUN)
                    for i in range(len(line)):
                        scaled[i] = weights[i] * line[i]
                    for e in range(c + 1):
                        line, total = line_of(rows, e, start, _RUN), hessian[a * p + c, b * p + e]
                        for i in range(len(line)):
                            total += scaled[i] * line[i]
                        hessian[a * p + c, b * p + e] = hessian[a * p + e, b * p + c] = total
                        hessian[b * p + c, a * p + e] = hessian[b * p + e, a * p + c] = total


@kernel
def _curvature(
    starts: Integers, targets: Integers, bands: Floats, weights: Floats, z: Floats, points: Floats, labels: Integers
) -> tuple[Floats, Floats, Floats, float]:
    """The Hessian without the slopes' block.

    Also the shared rows' covariates, the weighted scatter (k, k, rows) of each one's points, and the scatters' sum of
    squares.
    """
    (p, n), (m, k) = z.shape, points.shape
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
        i = chosen[place]
        key = labels[targets[starts[i]]] + labels[targets[starts[i] + np.uint32(1)]]
        if starts[i + 1] - starts[i] < m:  # the set of all points is common under ties, and needs no sum
            for at in range(starts[i] + np.uint64(2), np.uint64(starts[i + 1])):
                key += labels[targets[at]]
        else:
            key = np.uint64(0)
        slot = np.int64(key) & mask
        while table[slot] and keys[table[slot]] != key:
            slot = (slot + 1) & mask
        if not table[slot]:
            count += 1
            table[slot], keys[count], example[count] = count, key, i
        sets[place], stiffness[place] = table[slot], weights[i] / bands[i]

    rows, totals, scatters = np.empty((p, shared)), np.zeros((count + 1, p + 1)), np.zeros((k, k, count + 1))
    for c in range(p):
        for place in range(shared):
            rows[c, place] = z[c, chosen[place]]
    for place in range(shared):
        totals[sets[place], p] += stiffness[place]
        for c in range(p):
            totals[sets[place], c] += stiffness[place] * rows[c, place]

    size = np.uint64(k * p)
    hessian, mean = np.zeros((k * p + m, k * p + m)), np.empty(k)
    for number in range(1, count + 1):
        start, stop, weight = starts[example[number]], starts[example[number] + 1], totals[number, p]
        part = weight / (stop - start)
        for a in range(k):
            total = 0.0
            for at in range(start, stop):
                total += points[targets[at], a]
            mean[a] = total / (stop - start)
        for at in range(start, stop):
            j = targets[at]
            hessian[size + j, size + j] += weight
            for other in range(start, stop):
                hessian[size + j, size + targets[other]] -= part
            for a in range(k):
                offset, first = points[j, a] - mean[a], np.uint64(a * p)
                for c in range(p):
                    hessian[size + j, first + np.uint64(c)] += offset * totals[number, c]
                for b in range(a + 1):
                    scatters[a, b, number] += offset * (points[j, b] - mean[b])
    for slope in range(k * p):
        for j in range(k * p, k * p + m):
            hessian[slope, j] = hessian[j, slope]

    spread, squares = np.empty((k, k, shared)), 0.0
    for a in range(k):
        for b in range(a + 1):
            for place in range(shared):
                spread[a, b, place] = part = stiffness[place] * scatters[a, b, sets[place]]
                squares += (1 + (a != b)) * part * part
    return hessian, rows, spread, squares
