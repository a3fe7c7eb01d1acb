"""`MCQRRegressor`: the same fit, for scikit-learn."""

from dataclasses import field, make_dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from mcqr_dist.api.fitting import fit
from mcqr_dist.arrays import Floats
from mcqr_dist.errors import RankError
from mcqr_dist.options import ModelOptions, declared

# scikit-learn reads an estimator's parameters from the signature of its __init__.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [(name, object, field(default=option.default)) for name, option in declared(ModelOptions).items()],
    kw_only=True,
    eq=False,
    repr=False,
)


class MCQRRegressor(_Parameters, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Multiple-output composite quantile regression. The parameters are the options of `mcqr_dist.fit`.

    After fitting, `coef_` is (d, p), or (p,) for a flat y, and `result_` is the full `Fit`. Collinear features,
    as one-hot encoding makes, get the solution of least norm; `result_` is then None, since no single
    coefficient has a standard error.
    """

    coef_: Floats
    intercept_: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64, ensure_min_samples=2)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        if weights is not None and not weights.any():
            raise ValueError("Sample weights must contain at least one non-zero number.")
        named, responses = X, np.asarray(y, float).reshape(len(y), -1)
        if hasattr(self, "feature_names_in_"):
            import pandas as pd

            named = pd.DataFrame(X, columns=self.feature_names_in_, copy=False)
        try:
            self.result_: Any = fit((named, responses), weights=weights, **self.get_params())
            coef, intercept = self.result_.coef, self.result_.intercept
        except RankError:
            self.result_ = None
            coef, intercept = self._least_norm(X, responses, np.ones(len(X)) if weights is None else weights)
        self.coef_, self.intercept_ = (coef[0], float(intercept[0])) if y.ndim == 1 else (coef, intercept)
        return self

    def predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float64) @ self.coef_.T + self.intercept_

    def _least_norm(self, x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Fit on the directions in which the standardised features vary."""
        x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        mean = x[0] + np.average(x - x[0], axis=0, weights=weights)
        centred = (x - mean) * np.sqrt(weights / weights.sum())[:, None]
        scale = np.where((spread := np.linalg.norm(centred, axis=0)) > 0, spread, 1.0)
        _, singular, directions = np.linalg.svd(centred / scale, full_matrices=False)
        basis = directions[singular > 1e-5] / scale
        z = (x - mean) @ basis.T
        if len(basis) and len(np.unique(np.column_stack([x, y]), axis=0)) > len(basis) + 1:
            reduced = fit((z, y), weights=weights, **self.get_params()).estimates
        elif len(basis):  # the rows can be fitted exactly, and no loss is lower
            reduced = np.linalg.lstsq(np.column_stack([np.ones(len(z)), z]), y)[0].T
        else:
            reduced = np.quantile(y, 0.5, axis=0, weights=weights, method="inverted_cdf")[:, None]
        coef = reduced[:, 1:] @ basis
        return coef, reduced[:, 0] - coef @ mean
