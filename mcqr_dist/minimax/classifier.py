"""`MinimaxRiskClassifier`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

import dask
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data import pairs, scikit
from mcqr_dist.data.blocks import Block, ModelColumns, open_blocks
from mcqr_dist.data.kinds import is_collection, is_frame
from mcqr_dist.data.open import open_data
from mcqr_dist.data.rows import CLASSIFICATION, Source, label_of, require_labels, require_moderate
from mcqr_dist.data.streams import NamedArrays, ahead
from mcqr_dist.errors import InputError, MCQRWarning
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.placement import runner_at
from mcqr_dist.files import PathLike, guard_output, json_text, write_text
from mcqr_dist.minimax.cuts import Support
from mcqr_dist.minimax.learning import Programs, learn
from mcqr_dist.minimax.model import Model
from mcqr_dist.minimax.options import ClassifierOptions, classifier_options, require_size
from mcqr_dist.minimax.rules import as_rule, draw
from mcqr_dist.options import (
    ReadOptions,
    WhereOptions,
    fit_options,
    read_options,
    require_known,
    require_seed,
    where_options,
)
from mcqr_dist.progress import Listener, Progress, silent


class TrainingOptions(ReadOptions, WhereOptions, total=False):
    """How to read the training data, and where to run."""


class MinimaxRiskClassifier(scikit.PairedScore, ClassifierMixin, BaseEstimator):
    """The rule with the least worst-case error among distributions whose feature expectations lie in [a, b].

    With features Φ(x, y), it minimises bᵀμ_b - aᵀμ_a - ν over μ_a, μ_b ≥ 0 and ν, subject to
    Σ_y (Φ(x, y)ᵀμ + ν + 1)₊ ≤ 1 for every training row x, where μ = μ_a - μ_b (Mazuelas, Zanoni and Pérez,
    "Minimax Classification with 0-1 Loss and Performance Guarantees", NeurIPS 2020). Missing covariates take the
    training medians.

    Parameters
    ----------
    features : {"thresholds", "linear", "gaussian"}
        Splits of one covariate at a time, the standardised covariates, or the leading features of a Gaussian kernel.
        Those suit smooth measurements that tell the classes apart only together.
    max_features : int
        The most threshold or Gaussian features, over all classes.
    width : float
        The intervals are the sample means ± `width`/√n.
    confidence : float, optional
        Use Hoeffding's width at this confidence instead.
    seed : int
        For the sample that places the thresholds and medians on large data, and for the kernel's landmarks.
    max_passes : int
        Give up after this many passes for one bound.
    allow_missing_chunks : bool
        The default for the reading option of that name.

    Attributes
    ----------
    classes_ : ndarray (classes,)
    lower_bound_, upper_bound_ : float
        Bounds on the error of drawing a class from `predict_proba`.
    argmax_lower_bound_, argmax_upper_bound_ : float
        Bounds on the error of `predict`.
    converged_ : bool
    n_passes_ : int

    Notes
    -----
    The bounds assume that the patterns seen in training are the only ones, and only Hoeffding's width carries a
    stated confidence.
    """

    if TYPE_CHECKING:

        def __init__(self, **options: Unpack[ClassifierOptions]) -> None: ...

    else:
        __init__ = scikit.constructor("MinimaxRiskClassifier", ClassifierOptions)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self,
        X: object,
        y: ArrayLike | None = None,
        *,
        formula: str | None = None,
        progress: Listener = silent,
        **options: Unpack[TrainingOptions],
    ) -> Self:
        """Learn the rule and its bounds.

        Parameters
        ----------
        X : array (n, p), or any data that `mcqr_dist.fit` takes
            The covariates or, without `y`, data that holds the labels too.
        y : array (n,), optional
            The labels. None may be missing.
        formula : str, optional
            For a table, such as "kind ~ x + C(g)". The default is "label ~ .".
        progress : callable
            Called with a `Progress` after each pass.
        **options
            How to read a file (`separator`, `decimal`, `encoding`, `missing`, `columns`, `sheet`) and where to run
            (`client`, `workers`, `cluster`, `scheduler`), as for `mcqr_dist.fit`.

        Returns
        -------
        self
        """
        require_known(TrainingOptions, options, "The model's options go to the constructor, and fit's")
        model_options = classifier_options(self.get_params())
        settings = fit_options({"allow_missing_chunks": model_options["allow_missing_chunks"], **options})
        if y is not None and (formula is not None or is_collection(X) or isinstance(y, str)):
            raise InputError('Give arrays X and y, or give the data alone and name its label with formula="kind ~ .".')
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        with ExitStack() as cleanup:
            open_ = partial(
                open_data, formula=formula, options=settings, cleanup=cleanup, listener=progress, policy=CLASSIFICATION
            )
            if y is None and (formula is not None or is_collection(X) or is_frame(X) or isinstance(X, tuple)):
                source = open_(X)
            elif y is not None and (_is_lazy(X) or _is_lazy(y)):
                source = open_((X, y))
            else:
                source = self._open_checked(X, y, open_)
            if source.n_rows == 0:
                raise InputError(f"There are no rows in {source.name}.")
            if source.origin.weights:
                raise InputError(f"{source.name} was converted with --weights, and the classifier takes none.")
            require_size(model_options, len(source.covariates), 2 if source.classes is None else len(source.classes))
            model = learn(source, cleanup.enter_context(runner_at(source.place(settings))), model_options, progress)
        _warn_unless(model.converged)
        return self._adopt(model)

    def predict_proba(self, X: object, **reading: Unpack[ReadOptions]) -> Floats:
        """The rule h(y|x) that `lower_bound_` and `upper_bound_` bound.

        Parameters
        ----------
        X : any data that `fit` takes
        **reading
            How to read a file, as for `fit`. The other methods that take X accept these too.

        Returns
        -------
        ndarray (n, classes)
            The chances of giving each answer, which are not estimates of the chances that it is right.
        """
        runs = [self.model_.probabilities(x) for _, x in self._runs(X, reading)]
        return np.concatenate([np.empty((0, len(self.classes_))), *runs])

    def predict(self, X: object, **reading: Unpack[ReadOptions]) -> np.ndarray:
        """The most probable class of each row (n,), or the first of those that tie."""
        best = self.predict_proba(X, **reading).argmax(axis=1)
        return self.classes_[best]

    def predict_randomized(self, X: object, seed: int = 0, **reading: Unpack[ReadOptions]) -> np.ndarray:
        """A class drawn from `predict_proba` for each row. The draw depends on the seed and the row's position."""
        runs = [run["prediction"] for run in self.predict_batches(X, seed=seed, **reading)]
        return np.concatenate([self.classes_[:0], *runs])

    def predict_batches(
        self, X: object, *, seed: int | None = None, **reading: Unpack[ReadOptions]
    ) -> Iterator[NamedArrays]:
        """Runs of the columns `row`, `prediction` and `probability_CLASS`. With a seed, predictions are drawn."""
        if seed is not None:
            require_seed(seed)
        for index, x in self._runs(X, reading):
            rule = self.model_.probabilities(x)
            chosen = rule.argmax(axis=1) if seed is None else draw(rule, index, seed)
            names = (f"probability_{label_of(name)}" for name in self.classes_.tolist())
            yield {"row": index, "prediction": self.classes_[chosen], **dict(zip(names, rule.T, strict=True))}

    def write_predictions(
        self,
        X: object,
        path: PathLike,
        *,
        seed: int | None = None,
        progress: Listener = silent,
        **reading: Unpack[ReadOptions],
    ) -> int:
        """Stream `predict_batches` to a .csv, .parquet or .zarr path, and return the number of rows."""
        from mcqr_dist.data.outputs import write_table

        def announced() -> Iterator[NamedArrays]:
            done = 0
            for run in self.predict_batches(X, seed=seed, **reading):
                progress(Progress("predicting", done := done + len(run["row"]), unit="row"))
                yield run

        return write_table(path, announced(), X)

    def error_bounds(
        self, X: object, rule: ArrayLike | Callable[..., ArrayLike], **reading: Unpack[ReadOptions]
    ) -> tuple[float, float]:
        """Bound the error of any rule, under this classifier's features and intervals.

        Parameters
        ----------
        X : any data that `fit` takes
            The training data.
        rule : array (n,) or (n, classes), or callable
            A class or the probabilities of `classes_` for each row, or a function from X to those, such as another
            model's `predict`.

        Returns
        -------
        lower, upper : float
        """
        patterns = [self.model_.patterns(x) for _, x in self._runs(X, reading)]
        ends = np.cumsum([0, *(run.shape[1] for run in patterns)])
        if ends[-1] == 0:
            raise InputError("The data has no rows.")
        answers = rule(X) if callable(rule) else rule
        pairs.require_same_order({"X": X, "rule": answers})
        chances = np.split(as_rule(scikit.held(answers), self.classes_, ends[-1]), ends[1:-1])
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
        """The text that `save` writes."""
        check_is_fitted(self)
        return json_text(self.model_.to_dict()) + "\n"

    def save(self, path: PathLike) -> None:
        """Write the classifier as JSON. The file appears whole or not at all."""
        write_text(guard_output(path, "classifier"), self.to_json())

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
        # To scikit-learn, numbers are not names.
        if model.is_named and model.encoding is None and not all(map(str.isdecimal, model.covariates)):
            self.feature_names_in_ = np.array(model.covariates, object)
        return self

    def _open_checked(self, X: object, y: object, open_: Callable[[object], Source]) -> Source:
        """Arrays in memory go through scikit-learn's checks first, and their labels keep their type."""
        pairs.require_same_order({"X": X, "y": y})
        X, y = scikit.held(X), scikit.held(y)
        [label, *_] = pairs.labels(y) or ["y"]
        if y is not None:
            require_labels(np.atleast_1d(pd.isna(np.asarray(y, object if isinstance(y, list) else None))), label)
        with scikit.as_input_error():  # NaN is imputed, and infinity is named later
            x, answers = validate_data(self, X, y, dtype=np.float64, ensure_all_finite=False)
            check_classification_targets(answers)
        classes, codes = np.unique(answers, return_inverse=True)
        return replace(open_((scikit.named(x, pairs.labels(X)), codes)), responses=[label], classes=classes)

    def _runs(self, X: object, reading: ReadOptions) -> Iterator[tuple[Integers, Floats]]:
        """Runs of new rows: their positions, and their covariates."""
        check_is_fitted(self)
        require_known(ReadOptions, reading, "The reading")
        covariates, encoding = self.model_.covariates, self.model_.encoding
        if isinstance(X, tuple) and len(X) == 2 and np.ndim(X[0]) == 2:
            X = X[0]
        if not (is_collection(X) or _is_lazy(X) or (is_frame(X) and encoding)):
            X = scikit.new_covariates(self, X, covariates, allow_nan=True)

        def read(load: Callable[[], Block]) -> tuple[Integers, Floats]:
            block = load()
            require_moderate(covariates, block.index, block.x)
            return block.index, block.x

        reading = read_options({"allow_missing_chunks": self.allow_missing_chunks, **reading})
        return ahead(read, open_blocks(X, ModelColumns(covariates, [], encoding), False, reading))


def _is_lazy(values: object) -> bool:
    """Whether this is a Dask collection or a zarr array, which scikit-learn would load whole."""
    return dask.is_dask_collection(values) or pairs.is_zarr_array(values)


def _warn_unless(converged: bool) -> None:
    if not converged:
        message = "Constraint generation stopped early. The bounds hold, but a larger max_passes may tighten them."
        warnings.warn(message, MCQRWarning, stacklevel=3)
