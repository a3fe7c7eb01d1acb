"""Assignment under shared prices.

Row i scores point j as u_j·r_i - ψ_j and shares its mass by projecting scores / h_i onto the simplex,
so it goes whole to its best point unless another comes within its band h_i.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel

_TILE = 256
_UNIT = 2.0**30  # scores are screened as 32-bit integers of this size at most


class Coupling(NamedTuple):
    """A sparse (n, m) matrix in compressed-row form. Each row sums to 1. Unsigned indices need no sign checks."""

    starts: Integers
    targets: Integers
    shares: Floats


def assign(residuals: Floats, bands: Floats, points: Floats, prices: Floats) -> Coupling:
    """Share each of the residuals (k, n) among the points (m, k), given bands (n,) and prices (m,)."""
    n, m = len(bands), len(prices)
    coupling = Coupling(np.empty(n + 1, np.uint32), np.empty(n * m + 1, np.uint32), np.empty(n * m + 1))
    _assign(residuals, bands, np.ascontiguousarray(points.T), prices, *coupling)
    return Coupling(coupling.starts, *(part[: coupling.starts[-1]] for part in coupling[1:]))  # type: ignore[arg-type]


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
    level, before, steps = guess, -1, 0
    while True:
        total, count = 0.0, 0
        for j in range(len(scores)):
            total += scores[j] * (scores[j] > level)
            count += scores[j] > level
        if count == before or count == 0 or (steps > 1 and count > before):  # only rounding makes a later set grow
            break
        level, before, steps = max((total - band) / count, -band), count, steps + 1
    stop, scale = np.uint32(start), 1 / band
    for j in range(len(scores)):
        targets[stop], shares[stop] = j, (scores[j] - level) * scale
        stop = np.uint32(stop + (scores[j] > level))
    return int(stop), level
