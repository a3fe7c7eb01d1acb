"""A fitted classifier: its fields, its summary, and plain JSON in both directions."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.data.rows import column_names, label_of
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, plain, read_json
from mcqr_dist.minimax.cuts import Point
from mcqr_dist.minimax.features import Features, Linear, Patterns, Thresholds, imputed
from mcqr_dist.minimax.options import ClassifierOptions
from mcqr_dist.minimax.program import Intervals
from mcqr_dist.minimax.rules import probabilities
from mcqr_dist.text import aligned, printable

FORMAT_VERSION = 1
_KIND = "minimax risk classifier"
_BOUNDS = ("lower_bound", "upper_bound", "argmax_lower_bound", "argmax_upper_bound")


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """docs/formats.md describes each field."""

    label: str
    classes: Any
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
    encoding: dict[str, Any] | None
    options: dict[str, Any]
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
            self.assumptions(),
        ]
        return "\n".join(lines + ["Not converged: the bounds hold, but could be tighter."] * (not self.converged))

    def to_dict(self) -> dict[str, Any]:
        saved = {item.name: getattr(self, item.name) for item in fields(self)}
        saved["features"] = {item.name: getattr(self.features, item.name) for item in fields(self.features)}
        saved |= {"point": self.point._asdict(), "intervals": self.intervals._asdict()}
        return plain({"format_version": FORMAT_VERSION, "kind": _KIND, **saved, "assumptions": self.assumptions()})

    @classmethod
    def read(cls, path: PathLike) -> "Model":
        saved = read_json(path, "a saved classifier", FORMAT_VERSION)
        if saved.get("kind") != _KIND:
            raise InputError(f"{path} is not a saved classifier, such as `mcqr-dist classify fit --out` writes.")
        try:
            return cls(**{item.name: saved[item.name] for item in fields(cls)} | _parsed(saved))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"The classifier in {path} is damaged: {cause}.") from error


def _parsed(saved: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not plain JSON, checked against each other."""
    options, classes = ClassifierOptions(**saved["options"]), np.array(saved["classes"])
    covariates = column_names(saved["covariates"], p := len(saved["covariates"]), "the model")
    if classes.ndim != 1 or classes.dtype.kind not in "biufU" or not 2 <= len({*classes.tolist()}) == len(classes):
        raise ValueError("its classes are not a list of different labels")
    if saved["encoding"] is not None and [item["name"] for item in saved["encoding"]["covariates"]] != covariates:
        raise ValueError("its formula does not make its covariates")
    features: Features
    if options.features == "linear":
        features = Linear(*(_numbers(saved["features"], name, p) for name in ("centre", "scale")))
        if (features.scale <= 0).any():
            raise ValueError("a scale is not positive")
    else:
        features = Thresholds(
            [_numbers({"thresholds": t}, "thresholds", len(t)) for t in saved["features"]["thresholds"]]
        )
        if len(features.thresholds) != p or any((np.diff(cuts) <= 0).any() for cuts in features.thresholds):
            raise ValueError("it needs one rising list of thresholds for each covariate")
    shape = (len(classes), features.size)
    return {name: float(_numbers(saved, name)) for name in _BOUNDS} | {
        "classes": classes,
        "class_counts": _numbers(saved, "class_counts", len(classes)).astype(int).tolist(),
        "medians": _numbers(saved, "medians", p),
        "features": features,
        "point": Point(_numbers(saved["point"], "mu", *shape), float(_numbers(saved["point"], "nu"))),
        "intervals": Intervals(*(_numbers(saved["intervals"], name, *shape) for name in Intervals._fields)),
        "options": vars(options),
    }


def _numbers(saved: dict[str, Any], name: str, *shape: int) -> Floats:
    values = np.array(saved[name], float)
    if values.shape != shape or not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, with shape {shape}")
    return values
