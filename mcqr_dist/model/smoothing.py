"""How much the loss is smoothed: the band within which a row shares its mass among reference points."""

from dataclasses import replace
from math import gamma
from typing import NamedTuple

import numpy as np

from mcqr_dist.model.terms import Term

# The band for errors is this times m·n^(-2/3), which blurs a residual over the n^(-1/3) of a density estimate's
# window (Hall and Sheather 1988). The factor is set on benchmarks/coverage.py.
_ERROR_BAND = 0.12
_LEAST_POINTS = 32  # for each response: a smaller reference has so few boundaries that it needs the band of this one
# Bands, over tol²/curvature, that move the slopes by under tol from the exact optimum (tests/test_exactness.py).
_FINAL_BAND, _FINAL_BAND_ABOVE_TWO = 2.5, 4.0
# A band blurs a residual by its width over the points' spacing. Where the noise's shape depends on x, that shifts the
# slopes by the square of the blur, and this blur times n^(-1/4) keeps the shift near 0.01 standard errors.
_UNSEEN_BLUR = 2.2
_CURVATURES = (0.5, 100)  # Cauchy and Pareto noise lie within these
_LEVERAGE_BAND = 3.0  # the whole range of a residual, for a row that decides a coefficient by itself
_DEFAULT_TOL = 0.02
# Ties spread a row over the reference points within step·(0.8 + 1.5·step) of it: about a step on a fine grid, and so
# far on a coarse one that the score is linear over the bulk. Set on the ties of benchmarks/gross_errors.py.
_REACH, _REACH_GROWTH = 0.8, 1.5
_MOST_REACH, _MOST_JOINT_REACH = 6.0, 2.0  # in a joint term, the finer responses must stay resistant
_EFFECTS_STEP = 0.6  # absorbed effects smooth as ties of this step do; set on benchmarks/panels.py
_LEAST_SOFTENING = 1e-3  # whitened; gives the median of one response a second derivative


class Smoothing(NamedTuple):
    """How close another point's score must come for a row to share its mass."""

    width: float  # for a typical row; it grows with the row's pilot residual, or heavy tails starve the outer cells
    floor: float = 0.0  # for every row, to smooth over ties
    rare: float = 0.0  # times the leverage of a row far out in x, whose kinks no other row fills in

    def is_close_to(self, narrower: Smoothing) -> bool:
        return self.width + self.floor < 2 * (narrower.width + narrower.floor)


def for_errors(term: Term, n: float) -> Smoothing:
    """Wide enough for the rows inside the band to estimate the loss's curvature."""
    width = _ERROR_BAND * max(term.size, _LEAST_POINTS * term.dim) * n ** (-2 / 3)
    return Smoothing(width, _floor(term), _LEVERAGE_BAND)


def for_estimate(term: Term, n: float, curvature: float, tol: float) -> Smoothing:
    """Narrow enough that smoothing moves a slope by less than `tol` standard errors.

    It blurs a row's reference point by a variance of about width times curvature, and the slopes by as much. On
    millions of rows it may be wider than the errors need, which saves passes.
    """
    factor = _FINAL_BAND if term.dim <= 2 else _FINAL_BAND_ABOVE_TWO
    widest = max(for_errors(term, n).width, _UNSEEN_BLUR * n**-0.25 * term.size ** (-1 / term.dim))
    width = min(factor * tol**2 / float(np.clip(curvature, *_CURVATURES)), widest)
    rare = _LEVERAGE_BAND * min(1.0, tol / _DEFAULT_TOL) ** 2
    return Smoothing(max(width, min(_floor(term), 1.0) / 10), _floor(term), rare)


def for_effects(term: Term) -> Smoothing:
    """On the scale of the noise, so that a level with a few rows has a curvature. It serves estimate and errors."""
    return Smoothing(0.0, _floor(replace(term, step=max(term.step, _EFFECTS_STEP))))


def softening(step: float) -> float:
    """How far the tip of the intercept's loss is rounded. For two values it is so far that the median is a mean."""
    return float(np.linalg.norm([_LEAST_SOFTENING, step / 2, 12 * step**4]))


def smooths_rounding(term: Term, tol: float) -> bool:
    return _floor(term) > tol**2


def _floor(term: Term) -> float:
    """Ranks of tied responses pin the slopes to the rounding grid unless a row's share spreads over a step.

    A fine grid does little harm, so it is spread less and the fit stays closer to the unsmoothed one.
    """
    k = term.dim
    reach = min(term.step * (_REACH + _REACH_GROWTH * term.step), _MOST_REACH if k == 1 else _MOST_JOINT_REACH)
    # Shares fall off as a paraboloid over the points within `reach`, and this band makes them add up to 1.
    points_within = term.size * (reach / 2) ** k / gamma(k / 2 + 1)
    return max(term.band, 0.2 * term.step**2, points_within * reach**2 / (k + 2))
