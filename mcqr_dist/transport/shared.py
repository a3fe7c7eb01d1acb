"""Assignment under shared prices.

Row i scores point j as u_j·r_i - ψ_j and shares its mass by projecting scores / h_i onto the simplex,
so it goes whole to its best point unless another comes within its band h_i.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mcqr_dist.arrays import Floats, Integers, gram, gram_precision
from mcqr_dist.kernels import kernel

_TILE = 256
_UNIT = 2.0**30  # scores are screened as 32-bit integers of this size at most


class Coupling(NamedTuple):
    """A sparse (n, m) matrix in compressed-row form. Each row sums to 1. Unsigned indices need no sign checks."""

    starts: Integers
    targets: Integers
    shares: Floats


class Tally(NamedTuple):
    matched: Floats  # (k, n): the mean reference point that each row is sent to
    mass: Floats  # (m,): the weight that each point receives
    value: float  # the weighted sum of the rows' smoothed best scores
    slack: float  # how far the coupling's scores fall short of each row's best


class Curvature(NamedTuple):
    prices: Floats  # (m, m)
    cross: Floats  # (k·p, m)
    slopes: Floats  # (k·p, k·p)


def assign(residuals: Floats, bands: Floats, points: Floats, prices: Floats) -> Coupling:
    """Share each of the residuals (k, n) among the points (m, k), given bands (n,) and prices (m,)."""
    n, m = len(bands), len(prices)
    coupling = Coupling(np.empty(n + 1, np.uint32), np.empty(n * m + 1, np.uint32), np.empty(n * m + 1))
    _assign(residuals, bands, np.ascontiguousarray(points.T), prices, *coupling)
    return Coupling(coupling.starts, *(part[: coupling.starts[-1]] for part in coupling[1:]))  # type: ignore[arg-type]


def tally(
    coupling: Coupling, residuals: Floats, bands: Floats, weights: Floats, points: Floats, prices: Floats
) -> Tally:
    """Add up a coupling that `assign` made from the same arguments."""
    matched, mass = np.empty_like(residuals), np.zeros(len(prices))
    value, slack = _tally(*coupling, residuals, bands, weights, np.ascontiguousarray(points.T), prices, matched, mass)
    return Tally(matched, mass, value, slack)


def curvature(coupling: Coupling, stiffness: Floats, z: Floats, points: Floats, effort: float) -> Curvature:
    """The Hessian in (slopes, prices) of the tallied value, for covariates z (p, n) and stiffness w_i / h_i.

    A row shared by s points costs s² operations. Beyond `effort`, such rows are thinned and reweighted.
    """
    (m, k), p = points.shape, len(z)
    prices, cross = np.zeros((m, m)), np.zeros((m, k, p))
    shared = int(np.count_nonzero(np.diff(coupling.starts) > 1))
    chosen, spread = np.empty(shared, np.intp), np.empty((k, k, shared))
    axes = np.ascontiguousarray(points.T)
    used = _curvature(coupling.starts, coupling.targets, stiffness, z, axes, effort, prices, cross, chosen, spread)
    rows = z.take(chosen[:used], axis=1).astype(gram_precision(p, used // k), copy=False)
    spread = spread[:, :, :used]

    def block(weights: Floats) -> Floats:
        return gram(rows * np.sqrt(np.maximum(weights, 0), dtype=rows.dtype))

    # A symmetric product takes half the time of a general one, and each block is made of those.
    slopes = np.empty((k, p, k, p))
    for a in range(k):
        slopes[a, :, a] = block(spread[a, a])
        for b in range(a):
            both = block(spread[a, a] + spread[b, b] + 2 * spread[a, b])
            slopes[a, :, b] = slopes[b, :, a] = (both - slopes[a, :, a] - slopes[b, :, b]) / 2
    return Curvature(prices, cross.reshape(m, k * p).T, slopes.reshape(k * p, k * p))


@njit(inline="always")
def _screen(dim: int, tile: Floats, table: Floats, labels: Integers, top: Integers) -> None:
    """Keep each row's three best scores, with the point's number in the low bits. Vectorises over rows."""
    high = labels[-1]
    for j in range(0, len(table), 2):
        even, odd = labels[j], labels[j + 1]
        for i in range(_TILE):
            one, two = table[j, dim] * tile[dim, i], table[j + 1, dim] * tile[dim, i]
            for a in range(dim):
                one += table[j, a] * tile[a, i]
                two += table[j + 1, a] * tile[a, i]
            left = np.int32(np.int32(one) & high | even)
            right = np.int32(np.int32(two) & high | odd)
            larger, smaller = max(left, right), min(left, right)
            first, second = top[i], top[_TILE + i]
            loser, runner = min(first, larger), max(second, smaller)
            top[i] = max(first, larger)
            top[_TILE + i] = max(loser, runner)
            top[2 * _TILE + i] = max(top[2 * _TILE + i], min(loser, runner))


@kernel
def _assign(
    residuals: Floats,
    bands: Floats,
    axes: Floats,
    prices: Floats,
    starts: Integers,
    targets: Integers,
    shares: Floats,
) -> None:
    # Single precision only screens: a row whose margins are within its rounding error is scored in full.
    (k, n), m = residuals.shape, len(prices)
    dim = 2 if k <= 2 else max(k, 4)
    table = np.zeros((m + m % 2, dim + 1), np.float32)
    reach = extent = 0.0
    for j in range(m):
        table[j, dim] = -prices[j]
        extent = max(extent, abs(prices[j]))
        for a in range(k):
            table[j, a] = axes[a, j]
            reach = max(reach, abs(axes[a, j]))
    if m % 2:
        for a in range(dim + 1):
            table[m, a] = table[m - 1, a]  # ties with the last point, which sends its rows to the full scoring
    mask = 1
    while mask < m - 1:
        mask = 2 * mask + 1
    # The point numbers and then the mask come from memory, or the compiler widens the screen to 64 bits.
    labels = np.empty(len(table) + 1, np.int32)
    for j in range(len(table)):
        labels[j] = j
    labels[-1] = ~mask
    rounding = 2.0 * mask + 256.0 * (dim + 3)
    tile, top = np.zeros((dim + 1, _TILE), np.float32), np.empty(3 * _TILE, np.int32)
    gain, scores = np.empty(_TILE), np.empty(m)
    filled, depth = 0, -0.5  # how far below its best score a shared row is usually cut, in bands
    for base in range(0, n, _TILE):
        count = min(_TILE, n - base)
        for i in range(count):
            gain[i] = extent + 1e-20
        for a in range(k):
            for i in range(count):
                gain[i] += reach * abs(residuals[a, base + i])
        for i in range(count):
            gain[i] = _UNIT / gain[i]
            tile[dim, i] = gain[i]
        for a in range(k):
            for i in range(count):
                tile[a, i] = residuals[a, base + i] * gain[i]
        for i in range(3 * _TILE):
            top[i] = -(2**31)
        if dim == 2:
            _screen(2, tile, table, labels, top)
        elif dim == 4:
            _screen(4, tile, table, labels, top)
        else:
            _screen(dim, tile, table, labels, top)
        for i in range(count):
            row = base + i
            band = bands[row]
            starts[row] = filled
            cut = top[i] - band * gain[i] - rounding
            first, second = top[i] & mask, top[_TILE + i] & mask
            if top[_TILE + i] < cut:
                targets[filled], shares[filled] = first, 1.0
                filled += 1
            elif top[2 * _TILE + i] < cut and max(first, second) < m:
                lead = prices[second] - prices[first]
                for a in range(k):
                    lead += (axes[a, first] - axes[a, second]) * residuals[a, row]
                share = min(1.0, max(0.0, 0.5 + 0.5 * lead / band))
                targets[filled], shares[filled] = first, share
                filled += share > 0
                targets[filled], shares[filled] = second, 1 - share
                filled += share < 1
            else:
                for j in range(m):
                    scores[j] = -prices[j]
                for a in range(k):
                    for j in range(m):
                        scores[j] += axes[a, j] * residuals[a, row]
                pivot = scores[min(first, m - 1)]
                for j in range(m):
                    scores[j] -= pivot
                filled, level = _project(scores, band, depth * band, targets, shares, filled)
                depth = min(-1e-3, 0.9 * depth + 0.1 * level / band)
    starts[n] = filled


@njit(inline="always")
def _project(scores: Floats, band: float, guess: float, targets: Integers, shares: Floats, start: int) -> Any:
    """Append the projection of scores / band onto the simplex, and return its end and the level that it cuts at.

    Any set of scores gives a lower bound on that level, and Michelot's method raises it from there. The set is
    that of the scores above `guess`, which must not be empty.
    """
    total, count = 0.0, 0
    for j in range(len(scores)):
        total += scores[j] * (scores[j] > guess)
        count += scores[j] > guess
    level = max((total - band) / count, -band)
    first = stop = np.uint32(start)
    for j in range(len(scores)):
        targets[stop] = j
        stop = np.uint32(stop + (scores[j] > level))
    while True:
        total, least = 0.0, np.inf
        for at in range(first, stop):
            total += scores[targets[at]]
            least = min(least, scores[targets[at]])
        level = (total - band) / (stop - first)
        if least > level or stop - first == 1:
            break
        stop, previous = first, stop
        for at in range(first, previous):
            targets[stop] = targets[at]
            stop = np.uint32(stop + (scores[targets[at]] > level))
    for at in range(first, stop):
        shares[at] = (scores[targets[at]] - level) / band
    return int(stop), level


@kernel
def _tally(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    residuals: Floats,
    bands: Floats,
    weights: Floats,
    axes: Floats,
    prices: Floats,
    matched: Floats,
    mass: Floats,
) -> tuple[float, float]:
    k, n = residuals.shape
    value = slack = 0.0
    for i in range(n):
        start, stop, weight = starts[i], starts[i + 1], weights[i]
        if stop - start == 1:
            mass[targets[start]] += weight
            for a in range(k):
                matched[a, i] = axes[a, targets[start]]
            continue
        squares = largest = first = 0.0
        for at in range(start, stop):
            j, share = targets[at], shares[at]
            mass[j] += weight * share
            squares += share * share
            largest = max(largest, share)
            first += share * axes[0, j]
        matched[0, i] = first
        for a in range(1, k):
            total = 0.0
            for at in range(start, stop):
                total += shares[at] * axes[a, targets[at]]
            matched[a, i] = total
        value += weight * bands[i] * (1 - squares) / 2
        slack += weight * bands[i] * (largest - squares)  # scores differ as band times shares do
    for a in range(k):
        for i in range(n):
            value += weights[i] * matched[a, i] * residuals[a, i]
    for j in range(len(prices)):
        value -= mass[j] * prices[j]
    return value, slack


@kernel
def _curvature(
    starts: Integers,
    targets: Integers,
    stiffness: Floats,
    z: Floats,
    axes: Floats,
    effort: float,
    prices: Floats,
    cross: Floats,
    chosen: Integers,
    spread: Floats,
) -> int:
    (p, n), (k, m) = z.shape, axes.shape
    row, offsets = np.empty(p), np.empty((k, m))
    used, credit = 0, 0.5
    for i in range(n):
        start, size = starts[i], np.uint32(starts[i + 1] - starts[i])
        if size == 1:
            continue
        weight = stiffness[i]
        if size * size > effort:
            chance = effort / (size * size)
            credit += chance
            if credit < 1:
                continue
            credit -= 1
            weight /= chance
        for c in range(p):
            row[c] = z[c, i]
        part = weight / size
        for at in range(size):
            j = targets[start + at]
            prices[j, j] += weight
            for other in range(size):
                prices[j, targets[start + other]] -= part
        for a in range(k):
            total = 0.0
            for at in range(size):
                total += axes[a, targets[start + at]]
            for at in range(size):
                j = targets[start + at]
                offsets[a, at] = axes[a, j] - total / size
                pull = weight * offsets[a, at]
                for c in range(p):
                    cross[j, a, c] += pull * row[c]
            for b in range(a + 1):
                total = 0.0
                for at in range(size):
                    total += offsets[a, at] * offsets[b, at]
                spread[a, b, used] = weight * total
        chosen[used] = i
        used += 1
    return used


def fill_scores(coupling: Coupling, matched: Floats, z: Floats, pull: Floats, weights: Floats, out: Floats) -> None:
    """Write w_i·(matched_i ⊗ z_i - pull·q_i) into the columns of `out` (k·p, n), for pull (k·p, m)."""
    _fill_scores(*coupling, matched, z, np.ascontiguousarray(pull.T), weights, out)


@kernel
def _fill_scores(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    matched: Floats,
    z: Floats,
    pull: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    (k, n), p = matched.shape, len(z)
    pulled = np.empty((_TILE, k * p))
    for base in range(0, n, _TILE):
        count = min(_TILE, n - base)
        pulled[:] = 0.0
        for i in range(count):
            for at in range(starts[base + i], starts[base + i + 1]):
                j, share = targets[at], shares[at]
                for c in range(k * p):
                    pulled[i, c] += share * pull[j, c]
        for a in range(k):
            for c in range(p):
                line, own, values, scale = out[a * p + c, base:], matched[a, base:], z[c, base:], weights[base:]
                for i in range(count):
                    line[i] = (own[i] * values[i] - pulled[i, a * p + c]) * scale[i]
