"""What a coupling under shared prices adds up to, and each row's score."""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel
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
    sums = np.empty_like(residuals), np.empty_like(residuals), np.zeros(len(prices))
    return Tally(*sums, *_tally(*coupling, residuals, bands, weights, np.ascontiguousarray(points.T), prices, *sums))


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
    weighted: Floats,
    mass: Floats,
) -> tuple[float, float, float, float]:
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
    gain = spread = 0.0
    for a in range(k):
        for i in range(n):
            weighted[a, i] = part = weights[i] * matched[a, i]
            gain += part * residuals[a, i]
            spread += part * matched[a, i]
    for j in range(len(prices)):
        value -= mass[j] * prices[j]
    return value + gain, slack, gain, spread


def fill_scores(coupling: Coupling, matched: Floats, z: Floats, pull: Floats, weights: Floats, out: Floats) -> None:
    """Write w_i·(matched_i ⊗ z_i - pull·q_i) into the columns of `out` (k·p, n), for pull (k·p, m)."""
    padded = np.zeros((pull.shape[1], len(pull) + -len(pull) % 4))
    padded[:, : len(pull)] = pull.T
    _fill_scores(*coupling, matched, z, padded, weights, out)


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
    pulled = np.empty((_TILE, pull.shape[1]))
    for base in range(0, n, _TILE):
        count = min(_TILE, n - base)
        for i in range(count):
            for quad in range(pull.shape[1] // 4):  # four sums at a time stay in registers
                c = 4 * quad
                s0 = s1 = s2 = s3 = 0.0
                for at in range(starts[base + i], starts[base + i + 1]):
                    j, share = targets[at], shares[at]
                    s0, s1 = s0 + share * pull[j, c], s1 + share * pull[j, c + 1]
                    s2, s3 = s2 + share * pull[j, c + 2], s3 + share * pull[j, c + 3]
                pulled[i, c], pulled[i, c + 1], pulled[i, c + 2], pulled[i, c + 3] = s0, s1, s2, s3
        for a in range(k):
            for c in range(p):
                line, own, values, scale = out[a * p + c, base:], matched[a, base:], z[c, base:], weights[base:]
                for i in range(count):
                    line[i] = (own[i] * values[i] - pulled[i, a * p + c]) * scale[i]
