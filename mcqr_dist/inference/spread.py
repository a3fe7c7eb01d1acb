"""How the centre and the scales of the residuals follow x.

Each response has three curves: its residuals' centre, and the logarithms of their scales below and above that centre.
A curve is a sum of ramps in covariates and fitted values. A ramp is flat beyond its ends, so no value of x, however
wrong, makes a region wider than the data has shown.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import plain
from mcqr_dist.saved import SavedSpread


class LocationScale(NamedTuple):
    """The centre and the scales (d, n) of shear·residual at each of some rows."""

    centre: Floats
    below: Floats
    above: Floats
    shear: Floats  # (d, d), with a unit diagonal and zeros above it

    def standardised(self, residuals: Floats) -> Floats:
        """Residuals (d, n) as they would be at a typical row."""
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = self.shear @ residuals - self.centre
            return self._unsheared(offsets / np.where(offsets < 0, self.below, self.above))

    def restored(self, standardised: Floats) -> Floats:
        offsets = self.shear @ standardised
        return self._unsheared(self.centre + offsets * np.where(offsets < 0, self.below, self.above))

    def _unsheared(self, values: Floats) -> Floats:
        return solve_triangular(self.shear, np.eye(len(self.shear)), lower=True, unit_diagonal=True) @ values


class Ramp(NamedTuple):
    response: int
    variable: int  # a position among the covariates, followed by the fitted values
    low: float
    high: float
    heights: Floats  # (3,): what the centre and the two log scales gain from `low` to `high`


def ramp(values: Floats, low: Floats | float, high: Floats | float) -> Floats:
    """From 0 at `low` straight to 1 at `high`."""
    return (np.clip(values, low, high) - low) / (high - low)


@dataclass(frozen=True)
class Spread:
    shear: Floats
    start: Floats  # (d, 3)
    ramps: list[Ramp]

    def at(self, x: Floats, fitted: Floats) -> LocationScale:
        """For covariates (p, n) and fitted values (d, n)."""
        curves = np.repeat(self.start.T[:, :, None], fitted.shape[1], axis=2)
        for response, variable, low, high, heights in self.ramps:
            rise = ramp(x[variable] if variable < len(x) else fitted[variable - len(x)], low, high)
            for curve in np.flatnonzero(heights):
                curves[curve, response] += heights[curve] * rise
        return LocationScale(curves[0], np.exp(curves[1]), np.exp(curves[2]), self.shear)

    def to_dict(self, covariates: list[str]) -> SavedSpread:
        variables = [*covariates, *range(len(self.start))]
        ramps = [
            {"response": response, "variable": variables[variable], "low": low, "high": high}
            | dict(zip(("centre", "below", "above"), heights, strict=True))
            for response, variable, low, high, heights in self.ramps
        ]
        saved: SavedSpread = plain({"shear": self.shear, "start": self.start, "ramps": ramps})
        return saved

    @classmethod
    def from_dict(cls, saved: SavedSpread, d: int, covariates: list[str]) -> Spread:
        positions = {variable: at for at, variable in enumerate([*covariates, *range(d)])}
        if [[*map(len, saved[name])] for name in ("shear", "start")] != [[d] * d, [3] * d] or not all(
            item["response"] < d and item["variable"] in positions and item["low"] < item["high"]
            for item in saved["ramps"]
        ):
            raise InputError("The saved transport is damaged: its spread does not match the model.")
        ramps = [
            Ramp(
                item["response"],
                positions[item["variable"]],
                item["low"],
                item["high"],
                np.array([item["centre"], item["below"], item["above"]]),
            )
            for item in saved["ramps"]
        ]
        return cls(np.array(saved["shear"]), np.array(saved["start"]), ramps)
