"""`compare`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Unpack

import numpy as np

from mcqr_dist.api.fitting import announced, fit_dataset, opened
from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.inference.sandwich import infer, m_estimate_errors
from mcqr_dist.model.problem import prepare
from mcqr_dist.options import MAX_ADAPTIVE_COEFFICIENTS, FitOptions, fit_options, is_adaptive, require_between
from mcqr_dist.progress import Listener, Progress, silent
from mcqr_dist.results.comparison import Comparison
from mcqr_dist.solvers.rivals import coordinatewise_cqr, least_squares, spatial_quantile


def compare(
    data: object,
    formula: str | None = None,
    *,
    spatial_level: float = 0.0,
    direction: Sequence[float] | None = None,
    progress: Listener = silent,
    **options: Unpack[FitOptions],
) -> Comparison:
    """Fit MCQR as given and under a learnt reference, and its three rivals, each with standard errors.

    They are coordinate-wise composite quantile regression, spatial quantile regression and least squares.
    The spatial quantile lies `spatial_level` (0 for the median, below 1) out along `direction` (d,).
    Everything else is as for `fit`.
    """
    require_between("spatial_level", spatial_level, 0, 0.999)
    if (direction is None) != (spatial_level == 0):
        raise InputError("A spatial quantile other than the median needs both a direction and a level above 0.")
    model = fit_options(options)
    if model["select"]:
        raise InputError("The other methods cannot select. Run `fit --select`, and compare on the chosen covariates.")
    with opened(data, formula, model, progress) as dataset:
        if dataset.source.origin.factors:
            raise InputError("The rival estimators cannot absorb effects. Write each factor as C(g), before the |.")
        d = len(dataset.source.responses)
        tilt = np.zeros(d) if direction is None else spatial_level * _unit_vector(direction, d)
        fit, problem, _ = fit_dataset(dataset, model | {"reference": None} if is_adaptive(model) else model)
        adaptive = None
        if d * len(dataset.source.covariates) <= MAX_ADAPTIVE_COEFFICIENTS:
            adaptive = fit_dataset(dataset, model | {"reference": "adaptive", "standardize": True})[0]
        if problem.screen is not None and fit.kept_weight != 1:  # the rivals are as published, on all rows
            problem = prepare(dataset, problem.options | {"keep_all_rows": True})
        scaled, composite = coordinatewise_cqr(problem, dataset.report)
        spatial = spatial_quantile(problem, tilt, dataset.report)
        linear = least_squares(problem)
        dataset.report(Progress("standard errors"))
        rivals = {
            "coordinatewise_cqr": (
                scaled.in_data_units(composite.slopes, composite.centre),
                infer(scaled, composite).std_error,
            ),
            "spatial_quantile": (spatial.estimates, m_estimate_errors(spatial.problem, spatial.score, spatial.hessian)),
            "least_squares": (linear.estimates, m_estimate_errors(linear.problem, linear.score, linear.hessian)),
        }
    found = {"mcqr": (fit.estimates, fit.all_std_errors), **rivals}
    converged = fit.converged and composite.status == spatial.status == "converged"
    if adaptive is not None:
        found["adaptive"], converged = (adaptive.estimates, adaptive.all_std_errors), converged and adaptive.converged
    coef, errors = ({name: pair[part][:, 1:] for name, pair in found.items()} for part in (0, 1))
    return Comparison(announced(fit), adaptive, coef, errors, converged)


def _unit_vector(direction: Sequence[float], d: int) -> Floats:
    with suppress(TypeError, ValueError):
        if (vector := np.asarray(direction, float)).shape == (d,) and 0 < (length := math.hypot(*vector)) < np.inf:
            return vector / length
    raise InputError(f"The direction needs {d} numbers, one for each response and not all zero.")
