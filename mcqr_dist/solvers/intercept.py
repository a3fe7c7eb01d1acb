"""The intercept: the loss ignores shifts, so it is a separate spatial median of the whitened residuals."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.journal import journalled
from mcqr_dist.execution.passes import Search, Several, Stepper, ask, in_slabs, together
from mcqr_dist.kernels import kernel
from mcqr_dist.model.pilot import Residuals
from mcqr_dist.model.problem import InterceptTerm, Problem
from mcqr_dist.products import gram, less_product
from mcqr_dist.solvers.newton import Evaluation, minimise, solve_positive
from mcqr_dist.solvers.semidual import PriceQuery
from mcqr_dist.solvers.stopping import Status, worst

_SAMPLE_SOFTENING = 0.1  # whitened; under less, a sample would say little of how the slopes drag a median
_LONGEST_STEP = 1.0  # whitened, for steps with no line search: in a gap between clusters there is no curvature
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
        return _is_centred(location, here.gradient * unit, n, tol)

    end, status = yield from minimise(evaluate, start, np.eye(k) / np.sqrt(k) / unit**2, done, _MAX_PASSES)
    return end.point, status


def _is_centred(location: InterceptTerm, gradient: Floats, n: float, tol: float) -> bool:
    size = np.sqrt(n * len(gradient)) * max(1.0, location.softening) * np.linalg.norm(gradient)
    return bool(size <= max(tol, _LEAST_TOL))


class Follower:
    """Takes a Newton step for the intercept on each pass of the slopes, so that it seldom needs one of its own."""

    def __init__(self, problem: Problem, slopes: Floats) -> None:
        self._problem, self._slopes = problem, slopes.copy()
        self._last: list[tuple[LocationQuery, LocationSums]] = []

    def behind[R](self, search: Search[R]) -> Search[R]:
        """The same search of several terms' prices, with the intercept's query added to each pass."""
        stepper = Stepper(search)
        while stepper.query is not None:
            prices = cast(Several, stepper.query)
            for query in cast(list[PriceQuery], prices.queries):
                self._slopes[query.term.columns] = query.slopes
            slopes, centre = self._slopes.copy(), self.centre(self._slopes)
            queries = [LocationQuery(at, slopes[at.columns], centre[at.columns]) for at in self._problem.locations]
            answer, sums = yield Several([prices, Several(queries)])
            self._last = list(zip(queries, sums, strict=True))
            stepper.take(answer)
        return stepper.result

    def centre(self, slopes: Floats) -> Floats:
        """Where the intercept should be under these slopes."""
        if not self._last:
            return np.zeros(len(slopes))
        centres, sample = [], self._problem.sample
        for query, sums in self._last:
            softer = query.location._replace(softening=max(query.location.softening, _SAMPLE_SOFTENING))
            before = replace(query, location=softer)(sample)
            after = LocationQuery(softer, slopes[softer.columns], query.centre)(sample)
            drag = solve_positive(before.hessian, after.gradient - before.gradient)
            step = solve_positive(sums.hessian, sums.gradient) + drag
            centres.append(query.centre - step / max(1.0, float(np.linalg.norm(step)) / _LONGEST_STEP))
        return np.concatenate(centres)

    def finish(self, slopes: Floats) -> Search[tuple[Floats, Status]]:
        """As `find_centre`, under the final slopes."""
        locations, n, tol = self._problem.locations, self._problem.n_effective, self._problem.options["tol"]
        if all(
            np.array_equal(query.slopes, slopes[query.location.columns])
            and _is_centred(query.location, sums.gradient, n, tol)
            for query, sums in self._last
        ):
            return np.concatenate([query.centre for query, _ in self._last]), "converged"
        return (yield from find_centre(locations, slopes, self.centre(slopes), n, tol))
