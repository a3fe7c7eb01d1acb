"""What the two scikit-learn estimators share. Their arrays mean what a pair's do, and then pass its checks too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field, make_dataclass

import dask
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from mcqr_dist.arrays import Floats
from mcqr_dist.data import pairs
from mcqr_dist.data.pairs import Foreign
from mcqr_dist.data.rows import as_floats
from mcqr_dist.errors import InputError
from mcqr_dist.options import declared

_ADVICE = {
    "could not convert": 'For categories, fit a table with a formula, such as "y ~ x + C(g)".',
    "contains NaN": "A masked value is one too. Impute them, or use mcqr_dist.fit, which leaves such rows out.",
}


def constructor(owner: str, kind: type) -> Callable[..., None]:
    """An `__init__` with a keyword for each declared option. scikit-learn reads the parameters from its signature."""
    parameters = [(name, object, field(default=option.default)) for name, option in declared(kind).items()]
    return vars(make_dataclass(owner, parameters, kw_only=True))["__init__"]


class PairedScore:
    """Goes before scikit-learn's mixin, whose `score` would ignore an index and a mask."""

    def score(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R² for a regressor and accuracy for a classifier, as in scikit-learn."""
        pairs.require_same_order({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, held(y), held(sample_weight))  # type: ignore[misc]


def held(values: object) -> Foreign:
    """An array as scikit-learn should see it: read with our checks, named, and with NaN for what is masked."""
    array = pairs.adopted(dask.compute(values)[0] if dask.is_dask_collection(values) else values)
    names = pairs.labels(array)
    if pairs.is_stored(array):
        array = array[0 : array.shape[0]]
    if np.ma.is_masked(array) and isinstance(array, np.ma.MaskedArray):
        array = as_floats(array) if array.dtype.kind in "fiub" else np.where(array.mask, np.nan, array.astype(object))
    if names is None or hasattr(array, "iloc") or array.ndim != 2:
        return array
    return pd.DataFrame(np.asarray(array), columns=names, copy=False)


def named(x: np.ndarray, names: list[str] | None) -> object:
    """A checked array, with the names that it had before."""
    return x if names is None else pd.DataFrame(x, columns=names, copy=False)


def new_covariates(
    estimator: BaseEstimator, X: object, covariates: list[str], allow_nan: bool, sparse: str | bool = False
) -> Floats:
    """New rows for a fitted estimator. scikit-learn checks names that are all text, and would ignore any others."""
    x = held(X)
    if isinstance(x, pd.DataFrame):
        is_checked = hasattr(estimator, "feature_names_in_") and all(isinstance(name, str) for name in x.columns)
        x = x if is_checked else x.iloc[:, pairs.column_order(pairs.labels(x), x.shape[1], covariates, "X")]
    with as_input_error():
        return validate_data(
            estimator, x, reset=False, dtype=np.float64, ensure_all_finite=not allow_nan, accept_sparse=sparse
        )


@contextmanager
def as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        for cause, advice in _ADVICE.items():
            if cause in str(error):
                raise InputError(f"{str(error).splitlines()[0].rstrip('.')}. {advice}") from error
        raise InputError(str(error)) from error
