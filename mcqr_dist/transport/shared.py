"""Assignment under shared prices.

Row i scores point j as u_j·r_i - ψ_j and shares its mass by projecting scores / h_i onto the simplex,
so it goes whole to its best point unless another comes within its band h_i.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from mcqr_dist import lanes
from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.lanes import WIDTH
from mcqr_dist.transport.shortlists import shortlists

_TILE = 256
_ROUNDING = 2.0**-22  # of a score in single precision, for each of its parts
# Candidates for each row, and their share of the points. These set the time, and never the coupling.
_MIXED, _MANY, _NEARLY_ALL = 1.25, 2.0, 0.9


class Coupling(NamedTuple):
    """A sparse (n, m) matrix in compressed-row form. Each row sums to 1. Unsigned indices need no sign checks."""

    starts: Integers
    targets: Integers
    shares: Floats


def assign(residuals: Floats, bands: Floats, points: Floats, prices: Floats) -> Coupling:
    """Share each of the residuals (k, n) among the points (m, k), given bands (n,) and prices (m,)."""
    # A tuple's length is known when the kernel is compiled, so its loops over the responses are unrolled.
    given, axes = (residuals, bands, np.ascontiguousarray(points), prices), (0,) * len(residuals)
    return Coupling(*_assign(*given, *shortlists(*given, axes), axes))


@kernel
def _assign(
    residuals: Floats,
    bands: Floats,
    points: Floats,
    prices: Floats,
    cells: Integers,
    firsts: Integers,
    names: Integers,
    table: Floats,
    axes: tuple[int, ...],
) -> tuple[Integers, Integers, Floats]:
    """Single precision finds the candidates on each row's shortlist. Only those are scored exactly."""
    k, n, m = len(axes), len(bands), len(prices)
    reach, extent, runs = 0.0, 1e-20, -(-m // WIDTH)
    for j in range(m):
        extent = max(extent, abs(prices[j]))
        for a in range(k):
            reach = max(reach, abs(points[j, a]))
    tile, scores = np.empty((k + 2, _TILE), np.float32), np.empty(runs * WIDTH, np.float32)
    masks, found = np.empty((runs, _TILE), np.uint16), np.empty((4, _TILE), np.uint32)
    starts, targets, shares = np.zeros(n + 1, np.uint32), np.empty(0, np.uint32), np.empty(0)
    many, depths = True, np.full(len(firsts), np.inf, np.float32)
    for base in range(0, n, _TILE):
        own, places = np.ascontiguousarray(bands[base : base + _TILE]), cells[base:]
        for i in range(len(own)):
            tile[k, i], tile[k + 1, i] = own[i], (extent + own[i]) * _ROUNDING * (k + 2)
        for a in range(k):
            line = line_of(residuals, a, base, _TILE)
            for i in range(len(own)):
                tile[a, i] = line[i]
                tile[k + 1, i] += abs(line[i]) * (reach * _ROUNDING * (k + 2))
        candidates = _find_candidates(k, tile, len(own), places, firsts, table, scores, masks, found, many, depths)
        many = _MANY < candidates / len(own) < _NEARLY_ALL * m
        filled, mixed = starts[base], candidates > _MIXED * len(own)
        if filled + candidates + 2 * _TILE >= len(shares):
            room = (filled + candidates) * (n + n // 4) // (base + len(own)) + 2 * _TILE + 1
            targets, shares = _longer(targets, filled, room), _longer(shares, filled, room)
        _share(k, residuals, own, base, points, prices, names, masks, found, mixed, starts, targets, shares)
    return starts, targets[: starts[n]], shares[: starts[n]]


@njit(inline="always")
def _longer(values: np.ndarray, filled: int, room: int) -> np.ndarray:
    longer = np.empty(room, values.dtype)
    for at in range(filled):
        longer[at] = values[at]
    return longer


@njit(inline="always")
def _find_candidates(
    k: int,
    tile: Floats,
    n: int,
    cells: Integers,
    firsts: Integers,
    table: Floats,
    scores: Floats,
    masks: Integers,
    found: Integers,
    many: bool,
    depths: Floats,
) -> int:
    """Set a bit for each listed point that may get a share of a row. Returns how many there are in all.

    `tile` holds the rows' residuals, their bands and their scores' rounding errors. `found` gets each row's number of
    candidates, the places of its first and last, and its list's first run. That run stays out of the loops, since most
    lists have no other. With `many` candidates, the cuts are raised, and `depths` keeps each cell's last.
    """
    candidates = 0
    for i in range(n):
        first, band, error = np.intp(firsts[cells[i]]), tile[k, i], tile[k + 1, i]
        runs = firsts[cells[i] + np.uint32(1)] - first
        best = head = _scores(k, table, first, tile, i)
        for run in range(1, runs):
            score = _scores(k, table, first + run, tile, i)
            lanes.store(scores, run, score)
            best = lanes.larger(best, score)
        top = lanes.largest(best)
        cut = top - band - error
        if many:  # A step of Michelot's method gives a safe cut from any guess, and the cell's last row a good guess.
            guess = top - min(band, depths[cells[i]]) - error
            excess, count = lanes.plus_excess(lanes.spread(0), head, guess), lanes.count_bits(lanes.above(head, guess))
            for run in range(1, runs):
                score = lanes.load(scores, run)
                excess = lanes.plus_excess(excess, score, guess)
                count += lanes.count_bits(lanes.above(score, guess))
            total = lanes.total(excess)
            cut = max(cut, guess + (total - band) / np.float32(count) - error - np.float32(_ROUNDING) * total)
            depths[cells[i]] = top - cut
        masks[0, i] = bits = lanes.above(head, cut)
        count, low, high = lanes.count_bits(bits), lanes.lowest_bit(bits) % WIDTH, lanes.highest_bit(bits)
        for run in range(1, runs):
            masks[run, i] = bits = lanes.above(lanes.load(scores, run), cut)
            low = low if count else WIDTH * run + lanes.lowest_bit(bits) % WIDTH
            count, high = count + lanes.count_bits(bits), WIDTH * run + lanes.highest_bit(bits) if bits else high
        found[0, i], found[1, i], found[2, i] = count, WIDTH * first + low, WIDTH * first + max(low, high)
        found[3, i], candidates = first, candidates + count
    return candidates


@njit(inline="always")
def _scores(k: int, table: Floats, run: np.intp, tile: Floats, i: int) -> object:
    scores = lanes.load(table, run * (k + 1) + k)
    for a in range(k):
        scores = lanes.plus_times(scores, lanes.load(table, run * (k + 1) + a), tile[a, i])
    return scores


@njit(inline="always")
def _share(
    k: int,
    residuals: Floats,
    bands: Floats,
    base: int,
    points: Floats,
    prices: Floats,
    names: Integers,
    masks: Integers,
    found: Integers,
    mixed: bool,
    starts: Integers,
    targets: Integers,
    shares: Floats,
) -> None:
    """Append the projections of a tile's exact scores, over their bands, onto the simplex.

    If rows with one candidate are `mixed` with many others, they count as pairs, which spares a hard branch.
    """
    one, start = np.uint64(1), np.uint64(starts[base])
    for i in range(len(bands)):
        row, count, first = np.uint64(base + i), found[0, i], names[found[1, i]]
        if count <= 1 - mixed:
            targets[start], shares[start] = first, 1.0
            start += one
        elif count <= 2:
            last = names[found[2, i]]
            lead = _lead(k, residuals, row, points, prices, first, last) / bands[i] + (count < 2)
            targets[start], targets[start + one] = first, last
            shares[start], shares[start + one] = 0.5 + 0.5 * lead, 0.5 - 0.5 * lead
            if (count - 1) * abs(lead) < 1:
                start += np.uint64(max(count, 1))
            else:  # only rounding made it a pair
                targets[start], shares[start] = first if lead > 0 else last, 1.0
                start += one
        else:
            stop, scale, total, least, most = start, 1 / bands[i], 0.0, 0.0, 0.0
            for run in range(found[1, i] // WIDTH, found[2, i] // WIDTH + 1):
                bits = np.int64(masks[run - found[3, i], i])
                while bits:
                    targets[stop] = j = names[np.uint64(WIDTH * run + lanes.lowest_bit(bits))]
                    shares[stop] = score = _lead(k, residuals, row, points, prices, j, first) * scale
                    total, least, most = total + score, min(least, score), max(most, score)
                    stop, bits = stop + one, bits & (bits - 1)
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
