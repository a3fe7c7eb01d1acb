"""Rising functions of one variable, as tables over fixed knots.

The knots are evenly spaced in v = t/√(t² + SPAN²), which covers the whole line and is finest over the bulk of whitened
residuals. A profile is linear in v between them. They do not depend on the data, so neither can the order of its rows.
"""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel

BINS, SPAN = 64, 2.5
KNOTS, MIDDLE = BINS + 1, BINS // 2
_LEVELS = np.linspace(-1, 1, KNOTS)
_FINITE = np.clip(_LEVELS, -0.99, 0.99)  # the outer knots lie at infinity, and take the values of these
PLACES = SPAN * _FINITE / np.sqrt(1 - _FINITE**2)


@kernel
def look_up(profile: Floats, at: Floats) -> Floats:
    """The profile's values (n,) at the places (n,)."""
    values = np.empty(len(at))
    for i in range(len(at)):  # a loop of its own can use vectors
        values[i] = (at[i] / np.sqrt(at[i] ** 2 + SPAN**2) + 1) * MIDDLE
    for i in range(len(at)):
        knot = np.uint32(min(values[i], BINS - 1))
        values[i] = profile[knot] + (values[i] - knot) * (profile[knot + 1] - profile[knot])
    return values


def slope_and_integral(profile: Floats, at: Floats) -> tuple[Floats, Floats]:
    """The profile's derivative at places t ≥ 0, and its integral from 0 to there."""
    rises = np.diff(profile[MIDDLE:]) * MIDDLE
    heights, roots = profile[MIDDLE:-1] - rises * _LEVELS[MIDDLE:-1], np.hypot(PLACES[MIDDLE:-1], SPAN)
    # In a bin the profile is height + rise·v, whose integral is height·t + rise·√(t² + SPAN²) and a constant.
    constants = -np.cumsum(np.diff(heights, prepend=0) * PLACES[MIDDLE:-1] + np.diff(rises, prepend=0) * roots)
    root = np.sqrt(at**2 + SPAN**2)
    bins = np.minimum((at / root * MIDDLE).astype(np.intp), MIDDLE - 1)
    rise = rises.take(bins)
    return rise * SPAN**2 / (root * root * root), heights.take(bins) * at + rise * root + constants.take(bins)
