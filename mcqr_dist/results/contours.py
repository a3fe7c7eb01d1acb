"""The outline of a prediction region."""

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.inference.regions import Region
from mcqr_dist.inference.spread import LocationScale

_GRID = 160


def contour(region: Region, limit: float, pair: tuple[int, int], local: LocationScale | None = None) -> list[Floats]:
    """Closed curves (points, 2) around two responses' residuals of radius up to `limit`, the others being central.

    They are standardised residuals, unless `local` gives one row's centre and scales.
    """
    from contourpy import contour_generator

    d = len(region.whitener)
    units = 1 / np.abs(region.whitener).max(axis=0)[list(pair)]

    def radii(low: Floats, high: Floats, size: int) -> tuple[Floats, Floats, Floats]:
        first, second = np.meshgrid(*np.linspace(low, high, size).T)
        residuals = np.repeat(centre, first.size, axis=1)
        residuals[list(pair)] += first.ravel(), second.ravel()
        standardised = residuals if local is None else local.standardised(residuals)
        return first, second, region.measure(standardised)[0].reshape(first.shape)

    centre = np.zeros((d, 1)) if local is None else local.restored(np.zeros((d, 1)))
    low, high = -units / 4, units / 4
    for _ in range(80):  # push out each side of the box that still cuts the region
        inside = radii(low, high, _GRID // 2)[2] <= limit
        cut_low = np.array([inside[:, :2].any(), inside[:2].any()])
        cut_high = np.array([inside[:, -2:].any(), inside[-2:].any()])
        if not (cut_low.any() or cut_high.any()):
            break
        low, high = low * (1 + 0.5 * cut_low), high * (1 + 0.5 * cut_high)
    margin = (high - low) / 20
    lines = contour_generator(*radii(low - margin, high + margin, _GRID), line_type="Separate").lines(limit)
    return sorted((np.asarray(line) + centre[pair, 0] for line in lines), key=len, reverse=True)
