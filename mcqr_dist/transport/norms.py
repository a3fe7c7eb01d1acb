"""Transport onto a round reference, which is known in closed form: a residual r goes to g(‖r‖/√k)·r/‖r‖.

A few hundred points cannot fill a sphere in many dimensions, so such a reference is kept as its rising profile g. The
corners of a simplex stand in for its points: their prices hold the centre that r is measured from, and a row's shares,
which may be negative, are its image's barycentric coordinates. Solvers and scores then treat it like any other.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert

from mcqr_dist.arrays import Floats
from mcqr_dist.products import gram, gram_precision
from mcqr_dist.transport.curvature import Curvature
from mcqr_dist.transport.profiles import look_up, slope_and_integral
from mcqr_dist.transport.shared import Coupling
from mcqr_dist.transport.sums import Tally


@cache
def simplex(k: int) -> Floats:
    """Corners (k + 1, k) with mean zero and unit covariance."""
    return np.ascontiguousarray(helmert(k + 1).T * np.sqrt(k + 1))


def norm_hessian(signs: Floats, z: Floats, across: Floats, along: Floats) -> Floats:
    """The Hessian of a sum of functions of ‖r‖ in the centre and slopes (k, 1 + p).

    `signs` (k, n) are the directions of r. `across` and `along` (n,) are each function's curvature beside and in
    that direction, times its weight.
    """
    precision = gram_precision(len(signs) * (1 + len(z)), len(across))
    design, excess = np.vstack([np.ones(len(across)), z]), along - across
    hessian = np.kron(np.eye(len(signs)), gram(design * np.sqrt(across)))
    signs, design = (signs * np.sqrt(np.abs(excess))).astype(precision), design.astype(precision)
    for sign in (-1, 1):
        if (chosen := sign * excess > 0).any():
            lines = signs.compress(chosen, axis=1)[:, None] * design.compress(chosen, axis=1)
            hessian += sign * gram(lines.reshape(len(hessian), -1))
    return hessian


class RoundMatching(NamedTuple):
    coupling: Coupling
    tally: Tally
    signs: Floats  # (k, n)
    across: Floats  # (n,): the map's derivative beside the residual's direction
    along: Floats  # (n,): and in it

    def curvature(self, weights: Floats, z: Floats) -> Curvature:
        (k, _), p = self.signs.shape, len(z)
        hessian = norm_hessian(self.signs, z, weights * self.across, weights * self.along).reshape(k, 1 + p, k, 1 + p)
        centre = simplex(k) / (k + 1)
        cross = hessian[:, 1:, :, 0].reshape(k * p, k) @ centre.T
        slopes, prices = hessian[:, 1:, :, 1:].reshape(k * p, k * p), centre @ hessian[:, 0, :, 0] @ centre.T
        squares = float(weights**2 @ ((k - 1) * self.across**2 + self.along**2))
        return Curvature(np.block([[slopes, cross], [cross.T, prices]]), squares, k * len(weights))


def match_round(residuals: Floats, weights: Floats, profile: Floats, prices: Floats) -> RoundMatching:
    """Send residuals (k, n) to the round reference with this profile, under the corners' prices (k + 1,)."""
    k, n = residuals.shape
    corners, unit = simplex(k), np.sqrt(k)
    signs = residuals - (prices @ corners / (k + 1))[:, None]
    lengths = np.sqrt(np.einsum("ij,ij->j", signs, signs)) + 1e-9
    signs /= lengths
    reach, (slope, integral) = look_up(profile, lengths / unit), slope_and_integral(profile, lengths / unit)
    matched = signs * reach
    weighted, shares = matched * weights, (matched.T @ corners.T + 1) / (k + 1)
    value = unit * (weights @ integral) - weights.sum() * prices.mean()
    gain = float(np.vdot(weighted, residuals))
    tally = Tally(matched, weighted, weights @ shares, value, 0.0, gain, float(weights @ reach**2))
    starts, targets = np.arange(n + 1, dtype=np.uint32) * (k + 1), np.tile(np.arange(k + 1, dtype=np.uint32), n)
    return RoundMatching(Coupling(starts, targets, shares.ravel()), tally, signs, reach / lengths, slope / unit)
