"""The paper's robust rivals, on an MCQR fit's partitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.passes import Search, ask, in_slabs
from mcqr_dist.model.pilot import Residuals, scales_of
from mcqr_dist.model.problem import InterceptTerm, Problem
from mcqr_dist.model.terms import make_terms
from mcqr_dist.options import ModelOptions, completed
from mcqr_dist.products import gram
from mcqr_dist.progress import Listener, Progress
from mcqr_dist.solvers.intercept import LocationQuery, LocationSums
from mcqr_dist.solvers.newton import Evaluation, minimise
from mcqr_dist.solvers.solve import Solution, solve
from mcqr_dist.solvers.stopping import Status
from mcqr_dist.transport.norms import norm_hessian

QUANTILES = 19  # as Zou and Yuan recommend

_FIRST_SOFTENING, _MOST_LAST_SOFTENING = 0.3, 1e-3  # whitened; it falls tenfold at each stage
_ROUGH_TOL = 0.1  # for the stages before the last
_BANDWIDTH = 2.0  # times n^(-1/3): the Hessian's softening, about the window of Hall and Sheather (1988) for a median


class MEstimate(NamedTuple):
    """A root of Σ w·score ⊗ (1, z) over the problem's rows, with what its standard errors need."""

    estimates: Floats  # (d, 1 + p), in the data's units
    problem: Problem
    score: Callable[[Residuals], Floats]  # (d, n)
    hessian: Floats  # in the whitened centre and slopes
    status: Status


@dataclass(frozen=True)
class SpatialQuery:
    """The mean of ‖r‖ + tilt·r, softened, and its derivatives in the centre and slopes (d, 1 + p)."""

    coefficients: Floats
    tilt: Floats
    softening: float

    def __call__(self, rows: Residuals) -> LocationSums:
        return in_slabs(self._sums, rows, self.coefficients.size)

    def score(self, rows: Residuals) -> Floats:
        return self._signs(rows)[0] + self.tilt[:, None]

    def _signs(self, rows: Residuals) -> tuple[Floats, Floats]:
        location = InterceptTerm(slice(None), self.softening)
        return LocationQuery(location, self.coefficients[:, 1:], self.coefficients[:, 0]).signs(rows)

    def _sums(self, rows: Residuals) -> LocationSums:
        signs, distances = self._signs(rows)
        value = (rows.weights * distances) @ (1 + self.tilt @ signs)
        gradient = -((signs + self.tilt[:, None]) * rows.weights) @ np.vstack([np.ones(len(rows)), rows.z]).T
        hessian = norm_hessian(signs, rows.z, rows.weights / distances, np.zeros(len(rows)))
        return LocationSums(float(value), gradient.ravel(), hessian)


def coordinatewise_cqr(problem: Problem, listener: Listener) -> tuple[Problem, Solution]:
    """Composite quantile regression of each response at the levels k/20.

    Minimised over its quantiles, that loss is the transport loss to 20 equally spaced points, so this is
    MCQR with one such term for each response.
    """
    d = len(problem.pilot.centre)
    levels = completed(ModelOptions, {"reference": "cube", "reference_size": QUANTILES + 1})
    terms = make_terms(levels, np.zeros((d, d)), n_fine=0)
    scaled = problem.scaled_by(scales_of(problem.pilot.whitener), terms)
    scaled = replace(scaled, options=problem.options | {"method": "auto"})
    return scaled, solve(scaled, None, listener)


def least_squares(problem: Problem) -> MEstimate:
    """The problem must have all its rows, over which (1, z) is orthonormal."""
    estimates, pilot = problem.moments.least_squares(problem.covariates.columns), problem.pilot
    centre = pilot.whitener @ (estimates[:, 0] + estimates[:, 1:] @ problem.basis.mean - pilot.centre)
    slopes = np.linalg.solve(problem.basis.whitener.T, (pilot.whitener @ (estimates[:, 1:] - pilot.slopes)).T).T
    unit = np.abs(np.column_stack([centre, slopes])).max(initial=1.0)  # residuals of 1e300 cannot be squared
    score = partial(_residuals, centre, slopes, unit)
    return MEstimate(estimates, problem, score, np.eye(estimates.size) / unit, "converged")


def _residuals(centre: Floats, slopes: Floats, unit: float, rows: Residuals) -> Floats:
    return rows.y * ((1 + rows.stretch) / unit) - (centre[:, None] + slopes @ rows.z) / unit


def spatial_quantile(problem: Problem, tilt: Floats, listener: Listener) -> MEstimate:
    """Minimise the mean of ‖r‖ + tilt·r in the responses' own units. With no tilt it is the spatial median."""
    (d, p), options, passes = problem.pilot.slopes.shape, problem.options, count(1)
    axes, scales, _ = np.linalg.svd(problem.pilot.colour())
    scaled = problem.scaled_by(np.full(d, scales[0]), [])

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
    bandwidths = _bandwidths(scales / scales[0], 1 + p, problem.n_distinct, last)
    sums = partial(_smoothed_hessian, coefficients, axes, bandwidths)
    hessian = scaled.rows.total(partial(in_slabs, sums, width=coefficients.size))
    estimates = scaled.in_data_units(coefficients[:, 1:], coefficients[:, 0])
    return MEstimate(estimates, scaled, SpatialQuery(coefficients, tilt, last).score, hessian, status)


def _bandwidths(scales: Floats, n_terms: int, n: float, softening: float) -> Floats:
    """Each axis's bandwidth follows the noise's scale along it, of which the largest is 1.

    The fit passes through about `n_terms` rows. Under a bandwidth below their share they would pass for curvature.
    """
    widest = _BANDWIDTH * n ** (-1 / 3)
    return np.minimum(np.maximum(widest * scales, max(n_terms / n, softening)), widest)


def _smoothed_hessian(coefficients: Floats, axes: Floats, bandwidths: Floats, rows: Residuals) -> Floats:
    """The Hessian of the mean of ‖r‖, softened by its own bandwidth along each column of `axes` (d, d).

    In those axes a row adds diag(1/ρ) - v·vᵀ, where ρ_a² = ‖r‖² + bandwidth_a² and v_a = r_a/ρ_a^1.5.
    """
    design = np.vstack([np.ones(len(rows)), rows.z])
    residuals, design = axes.T @ (rows.y - coefficients @ design), design * np.sqrt(rows.weights)
    distances = np.sqrt(np.sum(residuals**2, axis=0) + bandwidths[:, None] ** 2)
    lines = (residuals / distances**1.5)[:, None] * design
    hessian = block_diag(*(gram(design / np.sqrt(own)) for own in distances)) - gram(lines.reshape(-1, len(rows)))
    turn = np.kron(axes, np.eye(len(design)))
    return turn @ hessian @ turn.T
