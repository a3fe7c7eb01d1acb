"""Checking that the covariates can be fitted, and whitening them."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from mcqr_dist.errors import InputError, RankError
from mcqr_dist.passes.design import Basis, Moments

_COLLINEAR = 1e-12  # the share of a covariate's variance that the earlier ones must leave unexplained


def make_basis(moments: Moments, covariates: list[str]) -> Basis:
    p = len(covariates)
    spread = np.sqrt(np.diag(moments.x_scatter) / moments.weight)
    if huge := [name for name, ok in zip(covariates, np.isfinite(spread), strict=True) if not ok]:
        raise InputError(f"The values of {', '.join(huge)} are too large to square. Rescale, or look for a sentinel.")
    flat = spread <= 4 * np.finfo(float).eps * np.abs(moments.x_mean)
    if constant := [name for name, is_flat in zip(covariates, flat, strict=True) if is_flat]:
        raise RankError(
            f"Constant covariates: {', '.join(constant)}. The intercept is always fitted, so leave them out."
        )
    correlation = moments.x_scatter / moments.weight / np.outer(spread, spread)
    factor, failed = lapack.dpotrf(correlation, lower=True)
    weak = np.flatnonzero(np.diag(factor)[: failed - 1 if failed else p] ** 2 < _COLLINEAR)
    if failed or len(weak):
        last = weak[0] if len(weak) else failed - 1
        mixture = np.abs(np.linalg.solve(correlation[:last, :last], correlation[:last, last]))
        others = ", ".join(covariates[j] for j in np.flatnonzero(mixture > 1e-5 * mixture.max()))
        raise RankError(
            f"Collinear covariates: {covariates[last]} is a linear function of {others} and the intercept. "
            "Leave one of them out."
        )
    return Basis(moments.x_mean, solve_triangular(factor, np.diag(1 / spread), lower=True), moments.weight)
