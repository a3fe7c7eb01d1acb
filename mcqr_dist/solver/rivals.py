"""The paper's robust rivals, on an MCQR fit's partitions. Each returns slopes (d, p) and whether it converged."""

from functools import partial

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.options import ModelOptions, completed
from mcqr_dist.passes.frame import rescaled, scales_of
from mcqr_dist.passes.spatial import SpatialQuery
from mcqr_dist.passes.sweeps import Search
from mcqr_dist.passes.terms import make_terms
from mcqr_dist.solver.newton import Local, minimise
from mcqr_dist.solver.solve import Solved, descend, in_data_units, stacked
from mcqr_dist.solver.stages import Stages, Watch

QUANTILES = 19  # as Zou and Yuan recommend


def coordinatewise_cqr(solved: Solved, options: ModelOptions, stages: Stages) -> tuple[Floats, bool]:
    """Composite quantile regression of each response at the levels k/20.

    Minimised over its quantiles, that loss is the transport loss to 20 equally spaced points, so this is
    MCQR with one such term for each response.
    """
    d = len(solved.centre)
    frame, move = rescaled(solved.standard.frame, scales_of(solved.standard.frame.whitener))
    sample, rows = move(solved.sample), solved.residuals.map(move)
    terms = make_terms(
        completed(ModelOptions, {"reference": "cube", "reference_size": QUANTILES + 1}), np.zeros((d, d)), separate=True
    )
    _, solutions = descend(sample, rows, None, terms, solved.moments.n_rows, solved.n, solved.n, options, stages)
    slopes = stacked(solutions)
    return in_data_units(frame, solved.basis, slopes, np.zeros(d))[:, 1:], all(s.converged for s in solutions)


def spatial_quantile(solved: Solved, tilt: Floats, options: ModelOptions, stages: Stages) -> tuple[Floats, bool]:
    """Minimise the mean of ‖r‖ + tilt·r in the responses' own units. With no tilt it is the spatial median."""
    d, p = solved.slopes.shape
    frame, move = rescaled(solved.standard.frame, np.full(d, np.linalg.norm(solved.standard.frame.colour(), 2)))
    rows = solved.residuals.map(move)

    def search(watch: Watch) -> Search[tuple[Floats, bool]]:
        def look(softening: float, point: Floats) -> Search[Local]:
            sums = yield SpatialQuery(point.reshape(d, 1 + p), tilt, softening)
            return Local(point, sums.value, sums.gradient, sums.hessian, sums)

        def done(tol: float, here: Local) -> bool:
            watch(size := float(np.sqrt(solved.n * d) * np.linalg.norm(here.gradient)))
            return size <= tol

        # Rounding the cone's tip over ε moves the solution by about √ε standard errors at most.
        point, metric, final = np.zeros(d * (1 + p)), np.eye(d * (1 + p)), min(options["tol"] ** 2, 1e-3)
        for softening in np.geomspace(0.3, final, 1 + int(np.log10(0.3 / final))):
            tol = options["tol"] if softening == final else max(options["tol"], 0.1)
            end, converged = yield from minimise(
                partial(look, softening), point, metric, partial(done, tol), options["max_passes"]
            )
            point, metric = end.point, metric / 2 + end.hessian
        return point.reshape(d, 1 + p), converged

    [(coefficients, converged)] = stages.run("spatial quantile", rows, lambda _, watch: search(watch), [None])
    return in_data_units(frame, solved.basis, coefficients[:, 1:], coefficients[:, 0])[:, 1:], converged
