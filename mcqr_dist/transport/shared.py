"""Assignment under shared prices.

Row i scores point j as u_j·r_i - ψ_j and shares its mass by projecting scores / h_i onto the simplex,
so it goes whole to its best point unless another comes within its band h_i.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel, line_of

_TILE = 256
_ROUNDING = 2.0**-22  # of a score in single precision, for each of its parts
_NEVER = -1e30  # the score of the points that fill the table up to a multiple of four
_MANY = 3  # with more candidates for each row, raising the cuts is faster than scoring them all exactly


class Coupling(NamedTuple):
    """A sparse (n, m) matrix in compressed-row form. Each row sums to 1. Unsigned indices need no sign checks."""

    starts: Integers
    targets: Integers
    shares: Floats


def assign(residuals: Floats, bands: Floats, points: Floats, prices: Floats) -> Coupling:
    """Share each of the residuals (k, n) among the points (m, k), given bands (n,) and prices (m,)."""
    # A tuple's length is known when the kernel is compiled, so its loops over the responses are unrolled.
    return Coupling(*_assign(residuals, bands, np.ascontiguousarray(points), prices, (0,) * len(residuals)))


def _instruction(emit: Callable[..., object]) -> Any:
    """A function of a word's bits that processors have and Numba lacks."""

    def typed(context: object, word: types.Integer) -> object:
        return word(word), lambda context, builder, _, given: emit(builder, *given, context.get_constant(types.b1, 0))

    return intrinsic(typed)


_trailing_zeros = _instruction(lambda builder, word, flag: builder.cttz(word, flag))
_leading_zeros = _instruction(lambda builder, word, flag: builder.ctlz(word, flag))
_count_bits = _instruction(lambda builder, word, _: builder.ctpop(word))


@kernel
def _assign(
    residuals: Floats, bands: Floats, points: Floats, prices: Floats, axes: tuple[int, ...]
) -> tuple[Integers, Integers, Floats]:
    """Single precision, on many rows at once, finds the candidates for each row. Only those are scored exactly."""
    k, n, m = len(axes), len(bands), len(prices)
    table, reach, extent = np.zeros((m + -m % 4, k + 1), np.float32), 0.0, 1e-20
    for j in range(len(table)):
        table[j, k] = -prices[j] if j < m else _NEVER
    for j in range(m):
        extent = max(extent, abs(prices[j]))
        for a in range(k):
            table[j, a], reach = points[j, a], max(reach, abs(points[j, a]))
    tile, work = np.zeros((k, _TILE), np.float32), np.zeros((6, _TILE), np.float32)
    best, cuts, widths, errors, totals, counts = work[0], work[1], work[2], work[3], work[4], work[5]
    masks, found = np.zeros((2 * -(-m // 64), _TILE), np.uint32), np.empty((3, _TILE), np.uint32)
    starts, targets, shares = np.zeros(n + 1, np.uint32), np.empty(0, np.uint32), np.empty(0)
    many = True
    for base in range(0, n, _TILE):
        count, own = min(_TILE, n - base), np.ascontiguousarray(bands[base : base + _TILE])
        for i in range(count):
            best[i], widths[i], errors[i] = _NEVER, own[i], extent + own[i]
        for a in range(k):
            line = line_of(residuals, a, base, _TILE)
            for i in range(count):
                tile[a, i] = line[i]
                errors[i] += reach * abs(line[i])
        _find_best(k, tile, table, best)
        for i in range(count):
            errors[i] *= _ROUNDING * (k + 2)
            cuts[i] = best[i] - widths[i] - errors[i]
        before = np.inf
        while many:
            left = _raise_cuts(k, tile, table, best, cuts, widths, errors, totals, counts, count)
            many = left > _MANY * count if before == np.inf else many
            if not many or before - left < count * m / 32:
                break
            before = left
        candidates, filled = _find_candidates(k, tile, table, cuts, masks, found, count), starts[base]
        many = many or candidates > _MANY * count
        if filled + candidates >= len(shares):
            room = (filled + candidates) * (n + n // 4) // (base + count) + 1
            targets, shares = _longer(targets, filled, room), _longer(shares, filled, room)
        _share(k, residuals, own, base, points, prices, masks, found, starts, targets, shares)
    return starts, targets[: starts[n]], shares[: starts[n]]


@njit(inline="always")
def _longer(values: np.ndarray, filled: int, room: int) -> np.ndarray:
    longer = np.empty(room, values.dtype)
    for at in range(filled):
        longer[at] = values[at]
    return longer


@njit(inline="always")
def _four_scores(k: int, tile: Floats, table: Floats, j: int, i: int) -> tuple[float, float, float, float]:
    s0, s1, s2, s3 = table[j, k], table[j + 1, k], table[j + 2, k], table[j + 3, k]
    for a in range(k):
        r = tile[a, i]
        s0, s1, s2, s3 = (
            s0 + table[j, a] * r,
            s1 + table[j + 1, a] * r,
            s2 + table[j + 2, a] * r,
            s3 + table[j + 3, a] * r,
        )
    return s0, s1, s2, s3


@njit(inline="always")
def _find_best(k: int, tile: Floats, table: Floats, best: Floats) -> None:
    for quad in range(len(table) // 4):
        for i in range(_TILE):
            s0, s1, s2, s3 = _four_scores(k, tile, table, 4 * quad, i)
            best[i] = max(best[i], max(max(s0, s1), max(s2, s3)))


@njit(inline="always")
def _raise_cuts(
    k: int,
    tile: Floats,
    table: Floats,
    best: Floats,
    cuts: Floats,
    widths: Floats,
    errors: Floats,
    totals: Floats,
    counts: Floats,
    count: int,
) -> float:
    """A step of Michelot's method, less its rounding error. Returns how many candidates there were before it."""
    zero, one, left = np.float32(0), np.float32(1), 0.0
    for i in range(_TILE):
        totals[i] = counts[i] = zero
    for quad in range(len(table) // 4):
        for i in range(_TILE):
            s0, s1, s2, s3 = _four_scores(k, tile, table, 4 * quad, i)
            g0, g1, g2, g3 = s0 - cuts[i], s1 - cuts[i], s2 - cuts[i], s3 - cuts[i]
            totals[i] += max(g0, zero) + max(g1, zero) + max(g2, zero) + max(g3, zero)
            counts[i] += (one if g0 > 0 else zero) + (one if g1 > 0 else zero)
            counts[i] += (one if g2 > 0 else zero) + (one if g3 > 0 else zero)
    for i in range(count):
        cuts[i] += max((totals[i] - widths[i]) / counts[i] - errors[i] - _ROUNDING * totals[i], 0.0)
        left += counts[i]
    return left


@njit(inline="always")
def _find_candidates(
    k: int, tile: Floats, table: Floats, cuts: Floats, masks: Integers, found: Integers, count: int
) -> int:
    """Set a bit for each point above a row's cut. `found` gets their number, first and last. Returns the total."""
    zero, total = np.uint32(0), 0
    for i in range(_TILE):
        found[0, i] = found[1, i] = found[2, i] = 0
    for word in range((len(table) + 31) // 32):
        low = np.uint32(32 * word)
        for i in range(_TILE):
            masks[word, i] = 0
        for quad in range(8 * word, min(8 * word + 8, len(table) // 4)):
            bit = 1 << 4 * (quad & 7)
            b0, b1, b2, b3 = np.uint32(bit), np.uint32(2 * bit), np.uint32(4 * bit), np.uint32(8 * bit)
            for i in range(_TILE):
                (s0, s1, s2, s3), cut = _four_scores(k, tile, table, 4 * quad, i), cuts[i]
                two = (b0 if s0 > cut else zero) | (b1 if s1 > cut else zero)
                masks[word, i] |= two | (b2 if s2 > cut else zero) | (b3 if s3 > cut else zero)
        for i in range(_TILE):
            bits = masks[word, i]
            found[1, i] = np.uint32(low + _trailing_zeros(bits)) if bits and not found[0, i] else found[1, i]
            found[2, i] = np.uint32(low + np.uint32(31) - _leading_zeros(bits)) if bits else found[2, i]
            found[0, i] += _count_bits(bits)
    for i in range(count):
        total += found[0, i]
    return total


@njit(inline="always")
def _share(
    k: int,
    residuals: Floats,
    bands: Floats,
    base: int,
    points: Floats,
    prices: Floats,
    masks: Integers,
    found: Integers,
    starts: Integers,
    targets: Integers,
    shares: Floats,
) -> None:
    """Append the projections of a tile's exact scores, over their bands, onto the simplex."""
    one, start = np.uint64(1), np.uint64(starts[base])
    for i in range(len(bands)):
        row, count, first, last = np.uint64(base + i), found[0, i], found[1, i], found[2, i]
        if count <= 1:
            targets[start], shares[start] = first, 1.0
            start += one
        elif count == 2:
            share = min(1.0, max(0.0, 0.5 + 0.5 * _lead(k, residuals, row, points, prices, first, last) / bands[i]))
            targets[start], shares[start] = first, share
            start += np.uint64(share > 0)
            targets[start], shares[start] = last, 1 - share
            start += np.uint64(share < 1)
        else:
            stop, scale, total, least, most = start, 1 / bands[i], 0.0, 0.0, 0.0
            for word in range(0, len(masks), 2):
                bits = np.uint64(masks[word, i]) | np.uint64(masks[word + 1, i]) << np.uint64(32)
                while bits:
                    targets[stop] = j = np.uint64(32 * word) + _trailing_zeros(bits)
                    shares[stop] = score = _lead(k, residuals, row, points, prices, j, first) * scale
                    total, least, most = total + score, min(least, score), max(most, score)
                    stop, bits = stop + one, bits & (bits - one)
            # Michelot's method: share among all that are left, and drop those that get nothing. The best never goes.
            level = (total - 1) / (stop - start)
            while least <= level < most:
                kept, total, least = start, 0.0, most
                for at in range(start, stop):
                    targets[kept], shares[kept] = targets[at], (score := shares[at])
                    kept += np.uint64(score > level)
                    total, least = total + score * (score > level), min(least, score if score > level else most)
                stop, level = kept, (total - 1) / (kept - start)
            for at in range(start, stop):
                shares[at] -= level
            start = stop
        starts[row + one] = start


@njit(inline="always")
def _lead(k: int, residuals: Floats, row: np.uint64, points: Floats, prices: Floats, j: int, other: int) -> float:
    lead = prices[other] - prices[j]
    for a in range(k):
        lead += (points[j, a] - points[other, a]) * residuals[a, row]
    return lead
