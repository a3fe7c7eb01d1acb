"""`MCQRRegressor`: the same fit, for scikit-learn."""

from typing import TYPE_CHECKING, Literal, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from mcqr_dist.api.fitting import fit
from mcqr_dist.arrays import Floats
from mcqr_dist.data import pairs, scikit
from mcqr_dist.data.rows import column_names
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.options import ModelOptions
from mcqr_dist.results.fit import Fit

_LEAST_SPREAD = 1e-5  # of a direction in the standardised features; ten times what `fit` takes for collinear


class MCQRRegressor(scikit.PairedScore, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Multiple-output composite quantile regression.

    Parameters
    ----------
    **options
        The model's options, as for `mcqr_dist.fit`: `reference`, `coupling`, `tol`, `seed` and so on. With
        `select=True`, `coef_` is zero but for a few chosen features, and X may be sparse or wider than long.

    Attributes
    ----------
    coef_ : ndarray (d, p), or (p,) for a flat y
    intercept_ : ndarray (d,), or float for a flat y
    result_ : Fit or None
        The full fit. Collinear features, as one-hot encoding makes, get the solution of least norm; this is then
        None, since no single coefficient has a standard error.
    """

    coef_: Floats
    intercept_: Floats | float
    result_: Fit | None

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[ModelOptions]) -> None: ...

    else:
        __init__ = scikit.constructor("MCQRRegressor", ModelOptions)

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit arrays that have no missing values.

        Parameters
        ----------
        X : array or frame (n, p), or a sparse matrix with `select`
        y : array or frame (n,) or (n, d)
        sample_weight : array (n,), optional
            Sampling weights. A row of weight zero is left out.

        Returns
        -------
        self
        """
        pairs.require_same_order({"X": X, "y": y, "sample_weight": sample_weight})
        X, y, weights = (scikit.held(values) for values in (X, y, sample_weight))
        with scikit.as_input_error():
            x, flat = validate_data(
                self,
                X,
                y,
                multi_output=True,
                y_numeric=True,
                dtype=np.float64,
                ensure_min_samples=2,
                accept_sparse=self._sparse,
            )
            weights = None if weights is None else _check_sample_weight(weights, x, ensure_non_negative=True)
        if weights is not None and not weights.any():
            raise InputError("Sample weights must contain at least one non-zero number.")
        responses = np.asarray(flat, float).reshape(x.shape[0], -1)
        self._covariates = column_names(pairs.labels(X), x.shape[1], "X")
        data = (scikit.named(x, pairs.labels(X)), scikit.named(responses, pairs.labels(y)))
        try:
            self.result_ = fit(data, weights=weights, **self.get_params())
            coef, intercept = self.result_.coef, self.result_.intercept
        except RankError:
            if self.get_params()["select"]:  # it never chooses collinear features, so the fault lies in `always`
                raise
            self.result_ = None
            coef, intercept = self._least_norm(x, responses, np.ones(len(x)) if weights is None else weights)
        self.coef_, self.intercept_ = (coef[0], float(intercept[0])) if flat.ndim == 1 else (coef, intercept)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """intercept + coef·x for each row of X (n, p): (n, d), or (n,) for a flat y."""
        check_is_fitted(self)
        x = scikit.new_covariates(self, X, self._covariates, allow_nan=False, sparse=self._sparse)
        return x @ self.coef_.T + self.intercept_

    @property
    def _sparse(self) -> Literal["csr", False]:
        return "csr" if self.get_params()["select"] is True else False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = bool(self._sparse)
        return tags

    def _least_norm(self, x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Fit on the directions in which the standardised features vary."""
        x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        mean = x[0] + np.average(x - x[0], axis=0, weights=weights)
        centred = (x - mean) * np.sqrt(weights / weights.sum())[:, None]
        scale = np.where((spread := np.linalg.norm(centred, axis=0)) > 0, spread, 1.0)
        _, singular, directions = np.linalg.svd(centred / scale, full_matrices=False)
        basis = directions[singular > _LEAST_SPREAD] / scale
        z = (x - mean) @ basis.T
        if len(basis) and len(np.unique(np.column_stack([x, y]), axis=0)) > len(basis) + 1:
            reduced = fit((z, y), weights=weights, **self.get_params()).estimates
        elif len(basis):  # the rows can be fitted exactly, and no loss is lower
            reduced = np.linalg.lstsq(np.column_stack([np.ones(len(z)), z]), y)[0].T
        else:
            reduced = np.quantile(y, 0.5, axis=0, weights=weights, method="inverted_cdf")[:, None]
        coef = reduced[:, 1:] @ basis
        return coef, reduced[:, 0] - coef @ mean
