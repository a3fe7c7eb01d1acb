"""`MinimaxRiskClassifier`."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from mcqr_dist.arrays import Floats
from mcqr_dist.data.pairs import labels
from mcqr_dist.data.rows import as_floats, label_of
from mcqr_dist.data.streams import Columns
from mcqr_dist.errors import InputError, MCQRWarning
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.placement import runner_at
from mcqr_dist.files import PathLike, json_text, write_text
from mcqr_dist.minimax.cuts import Support
from mcqr_dist.minimax.learning import Programs, learn
from mcqr_dist.minimax.model import Model
from mcqr_dist.minimax.opening import Runs, new_rows, open_labelled
from mcqr_dist.minimax.options import ClassifierOptions
from mcqr_dist.minimax.rules import as_rule, draw
from mcqr_dist.minimax.sources import Source, open_arrays, require_labels
from mcqr_dist.options import WhereOptions, declared, require_count, where_options
from mcqr_dist.progress import Listener, Progress, silent

_CHECKS: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": False}  # NaN is imputed, and infinity named later


class MinimaxRiskClassifier(ClassifierMixin, BaseEstimator):
    """The rule with the least worst-case error among distributions whose feature expectations lie in [a, b].

    With features Φ(x, y), it minimises bᵀμ_b - aᵀμ_a - ν over μ_a, μ_b ≥ 0 and ν, subject to
    Σ_y (Φ(x, y)ᵀμ + ν + 1)₊ ≤ 1 for every training row x, where μ = μ_a - μ_b (Mazuelas, Zanoni and Pérez,
    "Minimax Classification with 0-1 Loss and Performance Guarantees", NeurIPS 2020).

    `features` is "thresholds" (at most `max_features` of them) or "linear". The intervals are the sample means
    ± `width`/√n, or ± Hoeffding's width if `confidence` is given. Missing covariates take the training medians.

    `lower_bound_` and `upper_bound_` bound the error of drawing a class from `predict_proba`, and
    `argmax_lower_bound_` and `argmax_upper_bound_` that of `predict`. They assume that the patterns seen in
    training are the only ones, and only Hoeffding's width carries a stated confidence.
    """

    def __init__(
        self,
        *,
        features: str = ClassifierOptions.features,
        max_features: int = ClassifierOptions.max_features,
        width: float = ClassifierOptions.width,
        confidence: float | None = ClassifierOptions.confidence,
        seed: int = ClassifierOptions.seed,
        max_passes: int = ClassifierOptions.max_passes,
        allow_missing_chunks: bool = ClassifierOptions.allow_missing_chunks,
    ) -> None:
        self.features = features
        self.max_features = max_features
        self.width = width
        self.confidence = confidence
        self.seed = seed
        self.max_passes = max_passes
        self.allow_missing_chunks = allow_missing_chunks

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: Any, y: Any = None, *, formula: str | None = None, progress: Listener = silent, **where: Any
    ) -> Self:
        """Learn from covariates X (n, p) and labels y (n,), as NumPy or Dask arrays, or from X alone.

        Alone, X is a path or URL, a zarr group, a DataFrame or an xarray Dataset. A table takes a `formula` such as
        "kind ~ x + C(g)", which is "label ~ ." by default. `client`, `workers`, `cluster` or `scheduler` says where
        to run, as for `mcqr_dist.fit`.
        """
        options, place = ClassifierOptions(**self.get_params()), where_options(where)
        if unknown := where.keys() - declared(WhereOptions):
            raise InputError(f"fit takes no option {min(unknown)!r}. The model's options go to the constructor.")
        if y is not None and (formula is not None or _is_stored(X) or isinstance(y, str)):
            raise InputError('Give arrays X and y, or give the data alone and name its label with formula="kind ~ .".')
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        with ExitStack() as cleanup:
            if y is None and (_is_stored(X) or isinstance(X, tuple) or hasattr(X, "columns") or formula is not None):
                source = open_labelled(X, formula, options.allow_missing_chunks, cleanup, progress)
            else:
                source = self._open_arrays(X, y)
            options.require_size(len(source.covariates), 2 if source.classes is None else len(source.classes))
            model = learn(source, cleanup.enter_context(runner_at(place)), options, progress)
        _warn_unless(model.converged)
        return self._adopt(model)

    def predict_proba(self, X: Any) -> Floats:
        """The rule h(y|x) (n, classes) that `lower_bound_` and `upper_bound_` bound. X is any data that `fit` takes.

        These are the chances of giving each answer, and not estimates of the chances that it is right.
        """
        runs = [self.model_.probabilities(x) for _, x in self._runs(X)]
        return np.concatenate([np.empty((0, len(self.classes_))), *runs])

    def predict(self, X: Any) -> Any:
        """The most probable class of each row, or the first of those that tie."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_randomized(self, X: Any, seed: int = 0) -> Any:
        """A class drawn from `predict_proba` for each row. The draw depends on the seed and the row's position."""
        return np.concatenate([self.classes_[:0], *(run["prediction"] for run in self.predict_batches(X, seed=seed))])

    def predict_batches(self, X: Any, *, seed: int | None = None) -> Iterator[Columns]:
        """Runs of the columns `row`, `prediction` and `probability_CLASS`. With a seed, predictions are drawn."""
        if seed is not None:
            require_count("seed", seed, 0, 2**63 - 1)
        for index, x in self._runs(X):
            rule = self.model_.probabilities(x)
            chosen = rule.argmax(axis=1) if seed is None else draw(rule, index, seed)
            names = (f"probability_{label_of(name)}" for name in self.classes_.tolist())
            yield {"row": index, "prediction": self.classes_[chosen], **dict(zip(names, rule.T, strict=True))}

    def write_predictions(self, X: Any, path: PathLike, *, seed: int | None = None, progress: Listener = silent) -> int:
        """Stream `predict_batches` to a .csv, .parquet or .zarr path, and return the number of rows."""
        from mcqr_dist.data.outputs import write_table

        def announced() -> Iterator[Columns]:
            done = 0
            for run in self.predict_batches(X, seed=seed):
                progress(Progress("predicting", done := done + len(run["row"]), unit="row"))
                yield run

        return write_table(path, announced())

    def error_bounds(self, X: Any, rule: Any) -> tuple[float, float]:
        """The lower and upper bound on the error of any rule, under this classifier's features and intervals.

        X is the training data. `rule` holds a class (n,) or the probabilities of `classes_` (n, classes) for each
        of its rows, or is a function from X to those, such as another model's `predict`.
        """
        patterns = [self.model_.patterns(x) for _, x in self._runs(X)]
        ends = np.cumsum([0, *(run.shape[1] for run in patterns)])
        if ends[-1] == 0:
            raise InputError("The data has no rows.")
        chances = np.split(as_rule(rule(X) if callable(rule) else rule, self.classes_, ends[-1]), ends[1:-1])
        pieces = [(partial(Support.of, *run), ()) for run in zip(patterns, chances, strict=True)]
        programs = Programs(self.model_.features, self.model_.intervals, self.max_passes, silent)
        with runner_at(where_options({})) as runner:
            support = Partitions[Support].of(runner, pieces).kept()
            lower, upper = (programs.bound(support, sign, "bounds") for sign in (1, -1))
        _warn_unless(programs.converged)
        return min(lower, upper), upper

    def summary(self) -> str:
        """The bounds, with the facts needed to read them."""
        check_is_fitted(self)
        return self.model_.summary()

    def to_json(self) -> str:
        check_is_fitted(self)
        return json_text(self.model_.to_dict()) + "\n"

    def save(self, path: PathLike) -> None:
        """Write the classifier as JSON. The file appears whole or not at all."""
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved classifier. Nothing in the file is ever run as code."""
        model = Model.read(path)
        return cls(**model.options)._adopt(model)

    def _adopt(self, model: Model) -> Self:
        self.model_, self.classes_, self.n_features_in_ = model, model.classes, len(model.covariates)
        self.lower_bound_, self.upper_bound_ = model.lower_bound, model.upper_bound
        self.argmax_lower_bound_, self.argmax_upper_bound_ = model.argmax_lower_bound, model.argmax_upper_bound
        self.converged_, self.n_passes_ = model.converged, model.passes
        if model.is_named and model.encoding is None:
            self.feature_names_in_ = np.array(model.covariates, object)
        return self

    def _open_arrays(self, X: Any, y: Any) -> Source:
        if y is not None and (dask.is_dask_collection(X) or dask.is_dask_collection(y)):
            return open_arrays(X, y)
        [label, *_] = labels(y) or ["y"]
        if y is not None:
            missing = pd.isna(np.asarray(y, object if isinstance(y, list) else None))
            require_labels(np.atleast_1d(missing | (y.mask if np.ma.isMA(y) else False)), label)
        with _as_input_error():
            x, y = validate_data(self, _unmasked(X), y, **_CHECKS)
            check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        named = pd.DataFrame(x, columns=self.feature_names_in_, copy=False) if hasattr(self, "feature_names_in_") else x
        return replace(open_arrays(named, codes), label=label, classes=classes)

    def _runs(self, X: Any) -> Runs:
        check_is_fitted(self)
        if not (_is_stored(X) or dask.is_dask_collection(X) or (hasattr(X, "columns") and self.model_.encoding)):
            with _as_input_error():
                X = validate_data(self, _unmasked(X), reset=False, **_CHECKS)
        return new_rows(X, self.model_, self.allow_missing_chunks)


def _is_stored(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) or hasattr(data, "array_keys") or hasattr(data, "data_vars")


def _unmasked(x: Any) -> Any:
    """scikit-learn would drop a mask and use the values under it."""
    return as_floats(x) if np.ma.isMA(x) else x


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        advice = ' For categories, fit a table with a formula such as "kind ~ x + C(g)".'
        raise InputError(str(error) + f".{advice}" * ("could not convert" in str(error))) from error


def _warn_unless(converged: bool) -> None:
    if not converged:
        message = "Constraint generation stopped early. The bounds hold, but a larger max_passes may tighten them."
        warnings.warn(message, MCQRWarning, stacklevel=3)
