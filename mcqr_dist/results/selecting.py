"""The refit of the chosen covariates, as the result of a selection."""

from dataclasses import replace

import numpy as np

from mcqr_dist.data.rows import Source
from mcqr_dist.results.fit import Fit
from mcqr_dist.results.uncertainty import uncertainty_fields

_REASON = "it was chosen by selection"


def as_selected(refit: Fit, among: Source, always: set[str]) -> Fit:
    """The refit's errors ignore the choice, so only the covariates in `always` keep theirs."""
    valid = np.array([False, *(name in always for name in refit.covariates)])
    lower = np.column_stack([refit.intercept_ci_lower, refit.ci_lower])
    upper = np.column_stack([refit.intercept_ci_upper, refit.ci_upper])
    fields = uncertainty_fields(*(np.where(valid, values, np.nan) for values in (refit.all_std_errors, lower, upper)))
    known, earlier = np.tile(valid, len(refit.responses)), refit.errors["withheld"]
    return replace(
        refit,
        selected=refit.covariates,
        correlation=np.where(np.outer(known, known), refit.correlation, np.nan),
        errors=refit.errors | {"withheld": [why if ok else _REASON for why, ok in zip(earlier, valid, strict=True)]},
        **fields,
    ).widened(among.covariates, among.origin.encoding)
