"""What a coupling under shared prices adds up to, and each row's score."""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel, line_of
from mcqr_dist.transport.shared import Coupling

_TILE = 256


class Tally(NamedTuple):
    matched: Floats  # (k, n): the mean reference point that each row is sent to
    weighted: Floats  # the same, times the row's weight
    mass: Floats  # (m,): the weight that each point receives
    value: float  # the weighted sum of the rows' smoothed best scores
    slack: float  # how far the coupling's scores fall short of each row's best
    gain: float  # the weighted sum of matched·residual
    squares: float  # the weighted sum of ‖matched‖²


def tally(
    coupling: Coupling, residuals: Floats, bands: Floats, weights: Floats, points: Floats, prices: Floats
) -> Tally:
    """Add up a coupling that `assign` made from the same arguments."""
    return Tally(*_tally(*coupling, residuals, bands, weights, points, prices, (0,) * len(residuals)))


@kernel
def _tally(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    residuals: Floats,
    bands: Floats,
    weights: Floats,
    points: Floats,
    prices: Floats,
    axes: tuple[int, ...],
) -> tuple[Floats, Floats, Floats, float, float, float, float]:
    """`axes` has an item for each response, so that their number is known when the kernel is compiled."""
    k, n = len(axes), len(bands)
    matched, weighted, mass = np.empty((k, n)), np.empty((k, n)), np.zeros(len(prices))
    chosen, shared = np.empty(n + 1, np.uint32), 0
    for i in range(n):  # each row's first share, and a list of those with more, without a branch
        j, share = targets[starts[i]], shares[starts[i]]
        mass[j] += weights[i] * share
        for a in range(k):
            matched[a, i] = points[j, a] * share
        chosen[shared] = i
        shared += starts[i + 1] - starts[i] > 1
    value = slack = 0.0
    for place in range(shared):
        i = chosen[place]
        start, stop, weight = starts[i] + np.uint64(1), np.uint64(starts[i + np.uint32(1)]), weights[i]
        largest = shares[starts[i]]
        squares, first, last = largest * largest, 0.0, 0.0
        for at in range(start, stop):
            j, share = targets[at], shares[at]
            mass[j] += weight * share
            squares, largest = squares + share * share, max(largest, share)
            first, last = first + share * points[j, 0], last + share * points[j, k - 1]
            for a in range(1, k - 1):
                matched[a, i] += share * points[j, a]
        matched[0, i] += first
        if k > 1:
            matched[k - 1, i] += last
        value += weight * bands[i] * (1 - squares) / 2
        slack += weight * bands[i] * (largest - squares)  # scores differ as band times shares do
    gain = spread = 0.0
    for a in range(k):
        line = line_of(residuals, a, 0, n)
        for i in range(n):
            weighted[a, i] = part = weights[i] * matched[a, i]
            gain += part * line[i]
            spread += part * matched[a, i]
    for j in range(len(prices)):
        value -= mass[j] * prices[j]
    return matched, weighted, mass, value + gain, slack, gain, spread


def fill_scores(
    coupling: Coupling, matched: Floats, z: Floats, projection: Floats, weights: Floats, out: Floats
) -> None:
    """Write w_i·(matched_i ⊗ z_i - K·q_i) into the columns of `out` (k·p, n), for the projection K (k·p, m)."""
    table = np.zeros((projection.shape[1] + _TILE, len(projection) + -len(projection) % 4))
    table[: projection.shape[1], : len(projection)] = projection.T
    _fill_scores(*coupling, matched, z, table, weights, out)


@kernel
def _fill_scores(
    starts: Integers,
    targets: Integers,
    shares: Floats,
    matched: Floats,
    z: Floats,
    table: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    """`table` has each point's column of K, and then room for the mixtures of a tile's shared rows."""
    (k, n), p, width = matched.shape, len(z), table.shape[1]
    places, chosen, nuisance = np.empty(_TILE, np.uint32), np.empty(_TILE + 1, np.uint32), np.empty((4, _TILE))
    for base in range(0, n, _TILE):
        count, shared, own = min(_TILE, n - base), 0, starts[base:]
        for i in range(count):
            places[i], chosen[shared] = targets[own[i]], i
            shared += own[i + 1] - own[i] > 1
        for number in range(shared):
            i, place = chosen[number], np.uint32(len(table) - _TILE + number)
            places[i] = place
            for quad in range(width // 4):  # four sums at a time stay in registers
                c, s0, s1, s2, s3 = 4 * quad, 0.0, 0.0, 0.0, 0.0
                for at in range(own[i], own[i + np.uint32(1)]):
                    j, share = targets[at], shares[at]
                    s0, s1 = s0 + share * table[j, c], s1 + share * table[j, c + 1]
                    s2, s3 = s2 + share * table[j, c + 2], s3 + share * table[j, c + 3]
                table[place, c], table[place, c + 1], table[place, c + 2], table[place, c + 3] = s0, s1, s2, s3
        scale = np.ascontiguousarray(weights[base : base + _TILE])
        for quad in range(width // 4):
            for i in range(count):
                for c in range(4):
                    nuisance[c, i] = table[places[i], 4 * quad + c]
            for c in range(min(4, k * p - 4 * quad)):
                a, e = divmod(4 * quad + c, p)
                line, point, values = (
                    out[4 * quad + c, base:],
                    line_of(matched, a, base, _TILE),
                    line_of(z, e, base, _TILE),
                )
                for i in range(count):
                    line[i] = (point[i] * values[i] - nuisance[c, i]) * scale[i]
