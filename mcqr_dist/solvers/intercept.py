"""The intercept: the loss ignores shifts, so it is a separate spatial median of the whitened residuals."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.passes import Search, ask, in_slabs, together
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import InterceptTerm
from mcqr_dist.products import gram, less_product
from mcqr_dist.solvers.newton import Evaluation, minimise
from mcqr_dist.solvers.stopping import Status, worst

_LEAST_TOL = 1e-7  # the gradient is lost in rounding error below this
_MAX_PASSES = 200  # it takes under twenty, and `max_passes` is for the slopes


@journalled
class LocationSums(NamedTuple):
    value: float
    gradient: Floats
    hessian: Floats


@dataclass(frozen=True)
class LocationQuery:
    """The mean of √(‖r - centre‖² + softening²), and its derivatives in the centre."""

    location: InterceptTerm
    slopes: Floats  # (k, p), of the location's responses
    centre: Floats  # (k,)

    def signs(self, rows: Residuals) -> tuple[Floats, Floats]:
        """Each row's direction from the centre (d, n), and its softened distance."""
        signs = less_product(rows.y[self.location.columns], self.slopes, rows.z)
        return signs, _point(signs, self.centre, self.location.softening)

    def __call__(self, rows: Residuals) -> LocationSums:
        return in_slabs(self._sums, rows, len(self.centre))

    def _sums(self, rows: Residuals) -> LocationSums:
        signs, distances = self.signs(rows)
        value, gradient, stiffness = _add_up(signs, distances, rows.weights)
        return LocationSums(value, gradient, stiffness * np.eye(len(signs)) - gram(signs))


@kernel
def _point(residuals: Floats, centre: Floats, softening: float) -> Floats:
    """Turn the residuals (d, n) into their directions from the centre, and return the distances."""
    d, n = residuals.shape
    distances, inverses = np.zeros(n), np.empty(n)
    for a in range(d):
        for i in range(n):
            distances[i] += (residuals[a, i] - centre[a]) ** 2
    for i in range(n):
        distances[i] = np.sqrt(distances[i] + softening**2)
        inverses[i] = 1 / distances[i]
    for a in range(d):
        for i in range(n):
            residuals[a, i] = (residuals[a, i] - centre[a]) * inverses[i]
    return distances


@kernel
def _add_up(signs: Floats, distances: Floats, weights: Floats) -> tuple[float, Floats, float]:
    """The value, the gradient and the sum of the rows' stiffnesses, by whose roots the signs are then multiplied."""
    (d, n), value, stiffness = signs.shape, 0.0, 0.0
    gradient, roots = np.empty(d), np.empty(n)
    for i in range(n):
        own = weights[i] / distances[i]
        value, stiffness, roots[i] = value + weights[i] * distances[i], stiffness + own, np.sqrt(own)
    for a in range(d):
        total = 0.0
        for i in range(n):
            total -= weights[i] * signs[a, i]
            signs[a, i] *= roots[i]
        gradient[a] = total
    return value, gradient, stiffness


def find_centre(
    locations: list[InterceptTerm], slopes: Floats, start: Floats, n: float, tol: float
) -> Search[tuple[Floats, Status]]:
    """The spatial medians (d,) of the residuals under these slopes (d, p), and why the search stopped."""
    searches = [_median(place, slopes[place.columns], start[place.columns], n, tol) for place in locations]
    centres, statuses = zip(*(yield from together(searches)), strict=True)
    return np.concatenate(centres), worst(*statuses)


def _median(
    location: InterceptTerm, slopes: Floats, start: Floats, n: float, tol: float
) -> Search[tuple[Floats, Status]]:
    k, unit = len(start), max(1.0, location.softening)  # a wide softening shrinks the signs by as much

    def evaluate(centre: Floats) -> Search[Evaluation[None]]:
        sums = yield from ask(LocationQuery(location, slopes, centre))
        return Evaluation(centre, sums.value / unit, sums.gradient / unit, sums.hessian / unit, None)

    def done(here: Evaluation[None]) -> bool:
        return float(np.sqrt(n * k) * unit**2 * np.linalg.norm(here.gradient)) <= max(tol, _LEAST_TOL)

    end, status = yield from minimise(evaluate, start, np.eye(k) / np.sqrt(k) / unit**2, done, _MAX_PASSES)
    return end.point, status
