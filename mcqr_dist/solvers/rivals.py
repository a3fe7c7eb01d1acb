"""The paper's robust rivals, on an MCQR fit's partitions. Each returns slopes (d, p) and why it stopped."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.execution.passes import Search, ask, slabs
from mcqr_dist.model.pilot import Residuals, scales_of
from mcqr_dist.model.problem import Location, Problem
from mcqr_dist.model.terms import make_terms
from mcqr_dist.options import ModelOptions, completed
from mcqr_dist.progress import Listener, Progress
from mcqr_dist.solvers.intercept import LocationQuery, LocationSums
from mcqr_dist.solvers.newton import Evaluation, minimise
from mcqr_dist.solvers.solve import solve
from mcqr_dist.solvers.stopping import Status

QUANTILES = 19  # as Zou and Yuan recommend

_FIRST_SOFTENING, _MOST_LAST_SOFTENING = 0.3, 1e-3  # whitened; it falls tenfold at each stage
_ROUGH_TOL = 0.1  # for the stages before the last


@dataclass(frozen=True)
class SpatialQuery:
    """The mean of ‖r‖ + tilt·r, softened, and its derivatives in the centre and slopes (d, 1 + p)."""

    coefficients: Floats
    tilt: Floats
    softening: float

    def __call__(self, rows: Residuals) -> LocationSums:
        return add_all(*(self._sums(slab) for slab in slabs(rows, self.coefficients.size)))

    def _sums(self, rows: Residuals) -> LocationSums:
        signs, distances = LocationQuery(
            Location(slice(None), self.softening), self.coefficients[:, 1:], self.coefficients[:, 0]
        ).signs(rows)
        design = np.vstack([np.ones(len(rows)), rows.z])
        value = (rows.weights * distances) @ (1 + self.tilt @ signs)
        gradient = -((signs + self.tilt[:, None]) * rows.weights) @ design.T
        design *= np.sqrt(rows.weights / distances)
        radial = (signs[:, None] * design).reshape(-1, len(rows))
        return LocationSums(
            float(value), gradient.ravel(), np.kron(np.eye(len(signs)), design @ design.T) - radial @ radial.T
        )


def coordinatewise_cqr(problem: Problem, listener: Listener) -> tuple[Floats, Status]:
    """Composite quantile regression of each response at the levels k/20.

    Minimised over its quantiles, that loss is the transport loss to 20 equally spaced points, so this is
    MCQR with one such term for each response.
    """
    d = len(problem.pilot.centre)
    levels = completed(ModelOptions, {"reference": "cube", "reference_size": QUANTILES + 1})
    terms = make_terms(levels, np.zeros((d, d)), n_fine=0)
    scaled = problem.scaled_by(scales_of(problem.pilot.whitener), terms)
    solution = solve(replace(scaled, n_distinct=problem.n_effective), None, listener)
    return scaled.in_data_units(solution.slopes, solution.centre)[:, 1:], solution.status


def spatial_quantile(problem: Problem, tilt: Floats, listener: Listener) -> tuple[Floats, Status]:
    """Minimise the mean of ‖r‖ + tilt·r in the responses' own units. With no tilt it is the spatial median."""
    (d, p), options, passes = problem.pilot.slopes.shape, problem.options, count(1)
    scaled = problem.scaled_by(np.full(d, np.linalg.norm(problem.pilot.colour(), 2)), [])

    def evaluate(softening: float, point: Floats) -> Search[Evaluation[None]]:
        sums = yield from ask(SpatialQuery(point.reshape(d, 1 + p), tilt, softening))
        listener(Progress("spatial quantile", next(passes)))
        return Evaluation(point, sums.value, sums.gradient, sums.hessian, None)

    def done(tol: float, here: Evaluation[None]) -> bool:
        return bool(np.sqrt(problem.n_effective * d) * np.linalg.norm(here.gradient) <= tol)

    # Rounding the cone's tip over ε moves the solution by about √ε standard errors at most.
    point, metric, last = np.zeros(d * (1 + p)), np.eye(d * (1 + p)), min(options["tol"] ** 2, _MOST_LAST_SOFTENING)
    for softening in np.geomspace(_FIRST_SOFTENING, last, 1 + int(np.log10(_FIRST_SOFTENING / last))):
        tol = options["tol"] if softening == last else max(options["tol"], _ROUGH_TOL)
        search = minimise(partial(evaluate, softening), point, metric, partial(done, tol), options["max_passes"])
        [(end, status)] = scaled.rows.run([search])
        point, metric = end.point, metric / 2 + end.hessian
    coefficients = point.reshape(d, 1 + p)
    return scaled.in_data_units(coefficients[:, 1:], coefficients[:, 0])[:, 1:], status
