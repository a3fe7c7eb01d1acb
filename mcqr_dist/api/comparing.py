"""`compare`."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from mcqr_dist.api.fitting import announced, fit_dataset, opened
from mcqr_dist.errors import InputError
from mcqr_dist.model.problem import prepare
from mcqr_dist.options import FitOptions, fit_options, require_between
from mcqr_dist.progress import Listener, silent
from mcqr_dist.results.comparison import Comparison
from mcqr_dist.solvers.rivals import coordinatewise_cqr, spatial_quantile


def compare(
    data: Any,
    formula: str | None = None,
    *,
    spatial_level: float = 0.0,
    direction: Sequence[float] | None = None,
    progress: Listener = silent,
    **options: Unpack[FitOptions],
) -> Comparison:
    """Fit MCQR, coordinate-wise composite quantile regression, spatial quantile regression and least squares.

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
        towards = np.ones(d) if direction is None else np.asarray(direction, float)
        if towards.shape != (d,) or not 0 < np.linalg.norm(towards) < np.inf:
            raise InputError(f"The direction needs {d} numbers, one for each response and not all zero.")
        fit, problem, _ = fit_dataset(dataset, model)
        if problem.kept_weight < 1:  # the rivals are as published, on all rows
            problem = prepare(dataset, model | {"keep_all_rows": True})
        composite, first = coordinatewise_cqr(problem, dataset.report)
        spatial, second = spatial_quantile(problem, spatial_level * towards / np.linalg.norm(towards), dataset.report)
    rivals = {"coordinatewise_cqr": composite, "spatial_quantile": spatial, "least_squares": fit.least_squares[:, 1:]}
    return Comparison(announced(fit), {"mcqr": fit.coef, **rivals}, fit.converged and first == second == "converged")
