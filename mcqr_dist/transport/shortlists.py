"""The few reference points that a row could go to, from where it lies on a grid.

The grid cuts each axis at quantiles of the residuals, since every point takes an equal share of them. A point is left
off a cell's list if, throughout the cell, it trails one other point by more than the widest band there.
"""

import numpy as np
from numba import njit

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.lanes import WIDTH

_NEVER = -1e30  # the score of what fills a list up to whole runs
_ENDLESS = 1e100

# These set the time, and never the coupling.
_ROWS_PER_CELL = 48  # at least; making a list costs as much as scoring a few rows against all points
_SAMPLED = 6  # rows for each half of a bin
_TILE = 1024


@kernel
def shortlists(
    residuals: Floats, bands: Floats, points: Floats, prices: Floats, axes: tuple[int, ...]
) -> tuple[Integers, Integers, Integers, Floats]:
    """Each row's cell, and where each cell's list starts, in runs of `WIDTH` points.

    Also the listed points' numbers, and a table (runs, k + 1, WIDTH) of their coordinates and negated prices.
    """
    k, n, m = len(axes), len(bands), len(prices)
    bins = max(int((min(n / _ROWS_PER_CELL, m * 4.0 ** (k - 2)) + 0.5) ** (1 / k)), 1)
    marks = _marks(residuals, bins)
    cells, widest = _cells(residuals, marks), np.full(bins**k, -1.0)
    for i in range(n):
        widest[cells[i]] = max(bands[i], widest[cells[i]])

    room, lines = len(widest) * -(-m // WIDTH), np.empty((k, m))
    firsts, names = np.zeros(len(widest) + 1, np.uint32), np.empty(room * WIDTH + 1, np.uint32)
    table, leads, places = np.empty((room, k + 1, WIDTH), np.float32), np.empty(m), np.empty(k, np.intp)
    for j in range(m):
        for a in range(k):
            lines[a, j] = points[j, a]
    for cell in range(len(widest)):
        start, count, rest = WIDTH * np.intp(firsts[cell]), 0, cell
        if widest[cell] >= 0:
            for a in range(k):
                rest, places[a] = rest // bins, 2 * (rest % bins)
            _greatest_leads(k, lines, prices, marks, places, leads)
            for j in range(m):
                names[start + count] = j
                count += not leads[j] < -widest[cell]
        firsts[cell + 1] = firsts[cell] + -(-count // WIDTH)
        for at in range(start, WIDTH * firsts[cell + 1]):
            listed = at < start + count
            names[at] = j = names[at if listed else start]
            for a in range(k):
                table[at // WIDTH, a, at % WIDTH] = points[j, a]
            table[at // WIDTH, k, at % WIDTH] = -prices[j] if listed else _NEVER
    return cells, firsts, names, table


@njit(inline="always")
def _marks(residuals: Floats, bins: int) -> Floats:
    """The edges and the middles of each axis's bins in turn (k, 2·bins + 1), from a few rows."""
    k, n = residuals.shape
    marks, drawn = np.zeros((k, 2 * bins + 1)), np.empty(2 * bins * _SAMPLED)
    for a in range(k):
        for count in range(len(drawn) if bins > 1 else 0):  # sorted by insertion: Numba's sort is slow to compile
            value, at = residuals[a, count * n // len(drawn)], count
            value = value if abs(value) < _ENDLESS else 0.0
            while at and drawn[at - 1] > value:
                drawn[at], at = drawn[at - 1], at - 1
            drawn[at] = value
        for at in range(1, 2 * bins if bins > 1 else 0):
            marks[a, at] = drawn[at * _SAMPLED]
        marks[a, 0], marks[a, -1] = -_ENDLESS, _ENDLESS
    return marks


@njit(inline="always")
def _cells(residuals: Floats, marks: Floats) -> Integers:
    (k, n), bins = residuals.shape, marks.shape[1] // 2
    cells, numbers = np.empty(n, np.uint32), np.empty(_TILE, np.int64)
    for base in range(0, n, _TILE):
        own = cells[base : base + _TILE]
        for i in range(len(own)):
            numbers[i] = 0
        for a in range(k):
            line, stride = line_of(residuals, a, base, _TILE), bins**a
            for edge in range(1, bins):
                mark = marks[a, 2 * edge]
                for i in range(len(line)):
                    numbers[i] += stride if line[i] > mark else 0
        for i in range(len(own)):
            own[i] = numbers[i]
    return cells


@njit(inline="always")
def _greatest_leads(k: int, lines: Floats, prices: Floats, marks: Floats, places: Integers, leads: Floats) -> None:
    """The most by which each point outscores, anywhere in a cell, the one that is best in its middle."""
    for j in range(len(prices)):
        leads[j] = -prices[j]
    for a in range(k):
        middle = marks[a, places[a] + 1]
        for j in range(len(prices)):
            leads[j] += lines[a, j] * middle
    best, most = 0, leads[0]
    for j in range(len(prices)):
        if leads[j] > most:
            best, most = j, leads[j]
    price = prices[best]
    for j in range(len(prices)):
        leads[j] = price - prices[j]
    for a in range(k):
        low, high, own = marks[a, places[a]], marks[a, places[a] + 2], lines[a, best]
        for j in range(len(prices)):
            leads[j] += (lines[a, j] - own) * (high if lines[a, j] > own else low)
