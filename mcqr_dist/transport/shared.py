"""Assignment under shared prices.

Row i scores point j as u_j·r_i - ψ_j and shares its mass by projecting scores / h_i onto the simplex,
so it goes whole to its best point unless another comes within its band h_i.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mcqr_dist.arrays import Floats, Integers

_TILE = 256
_UNIT = 2.0**30  # scores are screened as 32-bit integers of this size at most
_kernel = njit(cache=True, nogil=True, fastmath={"contract", "reassoc", "nsz", "arcp"}, error_model="numpy")


class Coupling(NamedTuple):
    """A sparse (n, m) matrix in compressed-row form. Each row sums to 1."""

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
    coupling = Coupling(np.empty(n + 1, np.int64), np.empty(n * m + 1, np.int32), np.empty(n * m + 1))
    _assign(residuals, bands, np.ascontiguousarray(points.T), prices, *coupling)
    return Coupling(coupling.starts, *(part[: coupling.starts[-1]] for part in coupling[1:]))  # type: ignore[arg-type]


def tally(
    coupling: Coupling, residuals: Floats, bands: Floats, weights: Floats, points: Floats, prices: Floats
) -> Tally:
    """Add up a coupling that `assign` made from the same arguments."""
    matched, mass = np.empty_like(residuals), np.zeros(len(prices))
    value, slack = _tally(*coupling, residuals, bands, weights, points, prices, matched, mass)
    return Tally(matched, mass, value, slack)


def curvature(coupling: Coupling, stiffness: Floats, z: Floats, points: Floats, effort: float) -> Curvature:
    """The Hessian in (slopes, prices) of the tallied value, for covariates z (p, n) and stiffness w_i / h_i.

    A row shared by s points costs s² operations. Beyond `effort`, such rows are thinned and reweighted.
    """
    (m, k), p = points.shape, len(z)
    prices, cross = np.zeros((m, m)), np.zeros((m, k, p))
    shared = int(np.count_nonzero(np.diff(coupling.starts) > 1))
    rows, spread = np.empty((shared, p)), np.zeros((k, k, shared))
    used = _curvature(coupling.starts, coupling.targets, stiffness, z, points, effort, prices, cross, rows, spread)
    rows = rows[:used]
    slopes = np.empty((k, p, k, p))
    for a in range(k):
        for b in range(a + 1):
            slopes[a, :, b] = slopes[b, :, a] = (rows.T * spread[a, b, :used]) @ rows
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


@_kernel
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
    filled = 0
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
                filled = _project(scores, scores[min(first, m - 1)], band, targets, shares, filled)
    starts[n] = filled


@njit(inline="always")
def _project(scores: Floats, pivot: float, band: float, targets: Integers, shares: Floats, start: int) -> int:
    """Append the projection of scores / band onto the simplex (Michelot's method); `pivot` is any score."""
    stop = start
    for j in range(len(scores)):
        targets[stop] = j
        stop += scores[j] - pivot > -band
    total = 0.0
    for at in range(start, stop):
        shares[at] = (scores[targets[at]] - pivot) / band
        total += shares[at]
    while True:
        level = (total - 1) / (stop - start)
        kept, total = start, 0.0
        for at in range(start, stop):
            share = shares[at]
            targets[kept], shares[kept] = targets[at], share
            kept += share > level
            total += share * (share > level)
        if kept == stop:
            break
        stop = kept
    for at in range(start, stop):
        shares[at] -= level
    return stop


@_kernel
def _tally(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    residuals: Floats,
    bands: Floats,
    weights: Floats,
    points: Floats,
    prices: Floats,
    matched: Floats,
    mass: Floats,
) -> tuple[float, float]:
    k, n = residuals.shape
    value = slack = 0.0
    for i in range(n):
        start, stop = starts[i], starts[i + 1]
        squares = largest = 0.0
        for a in range(k):
            matched[a, i] = 0.0
        for at in range(start, stop):
            j, share = targets[at], shares[at]
            mass[j] += weights[i] * share
            squares += share * share
            largest = max(largest, share)
            for a in range(k):
                matched[a, i] += share * points[j, a]
        value += weights[i] * bands[i] * (1 - squares) / 2
        slack += weights[i] * bands[i] * (largest - squares)  # scores differ as band times shares do
    for a in range(k):
        for i in range(n):
            value += weights[i] * matched[a, i] * residuals[a, i]
    for j in range(len(prices)):
        value -= mass[j] * prices[j]
    return value, slack


@_kernel
def _curvature(
    starts: Integers,
    targets: Integers,
    stiffness: Floats,
    z: Floats,
    points: Floats,
    effort: float,
    prices: Floats,
    cross: Floats,
    rows: Floats,
    spread: Floats,
) -> int:
    (p, n), k = z.shape, points.shape[1]
    centre = np.empty(k)
    used, credit = 0, 0.5
    for i in range(n):
        start, stop = starts[i], starts[i + 1]
        size = stop - start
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
            rows[used, c] = z[c, i]
        for a in range(k):
            total = 0.0
            for at in range(start, stop):
                total += points[targets[at], a]
            centre[a] = total / size
        for at in range(start, stop):
            j = targets[at]
            prices[j, j] += weight
            for other in range(start, stop):
                prices[j, targets[other]] -= weight / size
            for a in range(k):
                pull = weight * (points[j, a] - centre[a])
                for b in range(a + 1):
                    spread[a, b, used] += pull * (points[j, b] - centre[b])
                for c in range(p):
                    cross[j, a, c] += pull * rows[used, c]
        used += 1
    return used


def fill_scores(coupling: Coupling, matched: Floats, z: Floats, pull: Floats, weights: Floats, out: Floats) -> None:
    """Write w_i·(matched_i ⊗ z_i - pull·q_i) into the columns of `out` (k·p, n), for pull (k·p, m)."""
    _fill_scores(*coupling, matched, np.ascontiguousarray(z), np.ascontiguousarray(pull), weights, out)


@_kernel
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
    rows = np.empty(len(shares), np.uint32)
    for i in range(n):
        rows[starts[i] : starts[i + 1]] = i
    for a in range(k):
        for c in range(p):
            line, pulls = out[a * p + c], pull[a * p + c]
            for i in range(n):
                line[i] = matched[a, i] * z[c, i]
            for at in range(len(shares)):
                line[rows[at]] -= shares[at] * pulls[np.uint32(targets[at])]
            for i in range(n):
                line[i] *= weights[i]
