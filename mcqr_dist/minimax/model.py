"""A fitted classifier: its fields, its summary, and plain JSON in both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, TypedDict

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import column_names, label_of
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, plain
from mcqr_dist.loading import read_saved
from mcqr_dist.minimax.cuts import Point
from mcqr_dist.minimax.features import Features, Gaussian, Linear, Patterns, Thresholds, imputed
from mcqr_dist.minimax.options import ClassifierOptions, classifier_options
from mcqr_dist.minimax.program import Intervals
from mcqr_dist.minimax.rules import probabilities
from mcqr_dist.saved import Count, SavedEncoding
from mcqr_dist.text import aligned, printable

FORMAT_VERSION = 2  # which adds Gaussian features. Other classifiers are still saved as 1, for earlier releases.
_KIND = "minimax risk classifier"
_BOUNDS = ("lower_bound", "upper_bound", "argmax_lower_bound", "argmax_upper_bound")


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """docs/formats.md describes each field."""

    label: str
    classes: np.ndarray
    class_counts: list[int]
    covariates: list[str]
    lower_bound: float
    upper_bound: float
    argmax_lower_bound: float
    argmax_upper_bound: float
    n_rows: int
    n_imputed: int
    converged: bool
    passes: int
    medians: Floats
    features: Features
    point: Point
    intervals: Intervals
    encoding: SavedEncoding | None
    options: ClassifierOptions
    versions: dict[str, str]

    @property
    def is_named(self) -> bool:
        """Whether the covariates have names of their own, and not just numbers."""
        return self.covariates != column_names(None, len(self.covariates), "X")

    def patterns(self, x: Floats) -> Patterns:
        return self.features.patterns(imputed(x, self.medians))

    def probabilities(self, x: Floats) -> Floats:
        return probabilities(self.features, self.point, self.patterns(x))

    def assumptions(self) -> str:
        """What the bounds rest on."""
        width, confidence = self.options["width"], self.options["confidence"]
        if confidence is not None:
            means = f"lie within Hoeffding's width of the sample means, as they do with confidence {confidence:g}"
        elif width:
            means = f"lie within {width:g}/√n of the sample means, a width that carries no stated confidence"
        else:
            means = "equal the sample means, which carries no stated confidence"
        return f"The bounds hold for distributions on the patterns seen in training whose feature expectations {means}."

    def summary(self) -> str:
        counts = zip(self.classes.tolist(), self.class_counts, strict=True)
        bounds = [f"{getattr(self, name):.4f}" for name in _BOUNDS]
        table = [
            ["Error rate of", "lower bound", "upper bound"],
            ["the randomised rule (probabilities)", *bounds[:2]],
            ["the most probable class (predictions)", *bounds[2:]],
        ]
        lines = [
            printable(f"Minimax risk classifier for {self.label}"),
            printable("Classes: " + ", ".join(f"{label_of(name)} ({rows:,} rows)" for name, rows in counts)),
            f"Rows: {self.n_rows:,}"
            + f", with {self.n_imputed:,} missing values set to medians" * bool(self.n_imputed),
            f"Features: {self.point.mu.size:,} ({self.options['features']}) from {len(self.covariates):,} covariates",
            "",
            aligned(table, 1),
            "",
            self.assumptions().replace("√n", "sqrt(n)"),  # so that it prints in any code page
        ]
        return "\n".join(lines + ["Not converged: the bounds hold, but could be tighter."] * (not self.converged))

    def to_dict(self) -> dict[str, object]:
        saved = {item.name: getattr(self, item.name) for item in fields(self)}
        saved["features"] = {item.name: getattr(self.features, item.name) for item in fields(self.features)}
        saved |= {"point": self.point._asdict(), "intervals": self.intervals._asdict()}
        version = FORMAT_VERSION if isinstance(self.features, Gaussian) else 1
        return plain({"format_version": version, "kind": _KIND, **saved, "assumptions": self.assumptions()})

    @classmethod
    def read(cls, path: PathLike) -> Model:
        saved = read_saved(path, _SavedClassifier, "a saved classifier", FORMAT_VERSION)
        try:
            return cls(**{item.name: dict(saved)[item.name] for item in fields(cls)} | _parsed(saved))  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"The classifier in {path} is damaged: {str(error).rstrip('.')}.") from error


class _SavedFeatures(TypedDict, total=False):
    thresholds: list[Floats]
    centre: Floats
    scale: Floats
    landmarks: Floats
    bandwidth: float
    components: Floats
    gains: Floats


class _SavedPoint(TypedDict):
    mu: Floats
    nu: float


class _SavedIntervals(TypedDict):
    low: Floats
    high: Floats


class _SavedClassifier(TypedDict):
    kind: Literal["minimax risk classifier"]
    label: str
    classes: list[str | bool | int | float]
    class_counts: list[Count]
    covariates: list[str]
    lower_bound: float
    upper_bound: float
    argmax_lower_bound: float
    argmax_upper_bound: float
    n_rows: Count
    n_imputed: Count
    converged: bool
    passes: Count
    medians: Floats
    features: _SavedFeatures
    point: _SavedPoint
    intervals: _SavedIntervals
    encoding: SavedEncoding | None
    options: ClassifierOptions
    versions: dict[str, str]
    assumptions: str


def _parsed(saved: _SavedClassifier) -> dict[str, object]:
    """The fields that are not plain JSON, checked against each other."""
    classes, p = np.array(saved["classes"]), len(saved["covariates"])
    covariates = column_names(saved["covariates"], p, "the model")
    n_distinct = len({*saved["classes"]})
    if classes.tolist() != saved["classes"] or not 2 <= n_distinct == len(classes) == len(saved["class_counts"]):
        raise ValueError("its classes are not a list of different labels, each with a count")
    if saved["encoding"] is not None and [item["name"] for item in saved["encoding"]["covariates"]] != covariates:
        raise ValueError("its formula does not make its covariates")
    options = classifier_options(saved["options"])
    features = _features(saved["features"], options["features"], p)
    shape = (len(classes), features.size)
    return {
        "classes": classes,
        "medians": _finite(saved, "medians", p),
        "features": features,
        "point": Point(_finite(saved["point"], "mu", *shape), saved["point"]["nu"]),
        "intervals": Intervals(*(_finite(saved["intervals"], name, *shape) for name in Intervals._fields)),
        "options": options,
    }


def _features(saved: _SavedFeatures, kind: str, p: int) -> Features:
    if kind == "thresholds":
        cuts = saved.get("thresholds", [])
        if len(cuts) != p or not all(t.ndim == 1 and (np.diff(t, prepend=-np.inf) > 0).all() for t in cuts):
            raise ValueError("it needs one rising list of thresholds for each covariate")
        return Thresholds(cuts)
    centre, scale = (_finite(saved, name, p) for name in ("centre", "scale"))
    if (scale <= 0).any():
        raise ValueError("a scale is not positive")
    if kind == "linear":
        return Linear(centre, scale)
    m, k = np.size(saved.get("landmarks", ())) // max(p, 1), np.size(saved.get("gains", ()))
    if not 0 < (bandwidth := saved.get("bandwidth", 0.0)) < 1e100:
        raise ValueError("its bandwidth is not a positive number")
    landmarks, components = _finite(saved, "landmarks", m, p), _finite(saved, "components", m, k)
    return Gaussian(centre, scale, landmarks, bandwidth, components, _finite(saved, "gains", k))


def _finite(saved: Mapping[str, object], name: str, *shape: int) -> Floats:
    values = np.asarray(saved.get(name), float)
    if values.shape != shape or not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, with shape {shape}")
    return values
