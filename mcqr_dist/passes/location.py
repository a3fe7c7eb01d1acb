"""The pass behind the intercept: the spatial median of the whitened residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.passes.frame import Residuals


class LocationSums(NamedTuple):
    value: float
    gradient: Floats
    hessian: Floats


@dataclass(frozen=True)
class LocationQuery:
    """The mean of √(‖r - centre‖² + softening²), and its derivatives in the centre (d,)."""

    slopes: Floats  # (d, p)
    centre: Floats
    softening: float

    def signs(self, rows: Residuals) -> tuple[Floats, Floats]:
        """Each row's direction from the centre (d, n), and its softened distance."""
        residuals = rows.y - self.centre[:, None]
        residuals -= self.slopes @ rows.z
        distances = np.sqrt(np.einsum("ij,ij->j", residuals, residuals) + self.softening**2)
        residuals /= distances
        return residuals, distances

    def __call__(self, rows: Residuals) -> LocationSums:
        signs, distances = self.signs(rows)
        stiffness = rows.weights / distances
        hessian = stiffness.sum() * np.eye(len(signs)) - (signs * stiffness) @ signs.T
        return LocationSums(float(rows.weights @ distances), -(signs @ rows.weights), hessian)
