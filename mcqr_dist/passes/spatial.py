"""The pass of spatial quantile regression."""

from dataclasses import dataclass

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.location import LocationQuery, LocationSums
from mcqr_dist.passes.prices import slabs


@dataclass(frozen=True)
class SpatialQuery:
    """The mean of ‖r‖ + tilt·r, softened, and its derivatives in the centre and slopes (d, 1 + p)."""

    coefficients: Floats
    tilt: Floats
    softening: float

    def __call__(self, rows: Residuals) -> LocationSums:
        return add_all(*(self._sums(slab) for slab in slabs(rows, self.coefficients.size)))

    def _sums(self, rows: Residuals) -> LocationSums:
        signs, distances = LocationQuery(self.coefficients[:, 1:], self.coefficients[:, 0], self.softening).signs(rows)
        design = np.vstack([np.ones(len(rows)), rows.z])
        value = (rows.weights * distances) @ (1 + self.tilt @ signs)
        gradient = -((signs + self.tilt[:, None]) * rows.weights) @ design.T
        design *= np.sqrt(rows.weights / distances)
        radial = (signs[:, None] * design).reshape(-1, len(rows))
        return LocationSums(
            float(value), gradient.ravel(), np.kron(np.eye(len(signs)), design @ design.T) - radial @ radial.T
        )
