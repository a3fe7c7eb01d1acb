"""How wide the band is, within which a row shares its mass among reference points."""

from math import gamma

import numpy as np

from mcqr_dist.passes.prices import Band
from mcqr_dist.passes.terms import Term
from mcqr_dist.solver.certificate import Yardstick
from mcqr_dist.solver.prices import Smooth

DEFAULT_TOL = 0.02


def for_errors(term: Term, n: float) -> Band:
    """Wide enough for the rows inside it to estimate the loss's curvature."""
    return Band(0.12 * max(term.size, 32 * term.dim) * n ** (-2 / 3), _floor(term), 3.0)


def final(yardstick: Yardstick, smooth: Smooth, tol: float) -> Band:
    """Narrow enough that smoothing moves a slope by less than `tol` standard errors.

    It blurs a row's reference point by a variance of about width times curvature, and the slopes by as much.
    """
    term, curvature = yardstick.term, smooth.profile()[1]
    stiffness = float(np.clip(np.trace(curvature) / len(curvature), 0.5, 100))
    width = min((2.5 if term.dim <= 2 else 4.0) * tol**2 / stiffness, for_errors(term, yardstick.n).width)
    return Band(max(width, min(_floor(term), 1.0) / 10), _floor(term), 3.0 * min(1.0, tol / DEFAULT_TOL) ** 2)


def smooths_rounding(term: Term, tol: float) -> bool:
    return _floor(term) > tol**2


def _floor(term: Term) -> float:
    """Ranks of rounded responses pin the slopes to the rounding grid unless a row's share spreads over a step.

    A fine grid does little harm, so it is spread less and the fit stays closer to the unsmoothed one.
    """
    k, reach = term.dim, min(2.0, term.step * (0.8 + 0.7 * min(term.step, 1.0)))
    # Shares fall off as a paraboloid over the points within `reach`, and this band makes them add up to 1.
    points_within = term.size * (reach / 2) ** k / gamma(k / 2 + 1)
    return max(0.2 * term.step**2, points_within * reach**2 / (k + 2))
