"""The classifier's options, declared once for the command line and the estimator, and its stated limits."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypedDict

from mcqr_dist.errors import InputError
from mcqr_dist.options import Option, completed, declared, require_between, require_count, require_seed

MAX_FEATURES = 2048  # over all classes; the linear program has a row for each


class ClassifierOptions(TypedDict, total=False):
    """Everything that defines a classifier apart from the data. docs/classifier.md describes each key."""

    features: Annotated[
        Literal["thresholds", "linear", "gaussian"],
        Option("thresholds", "Splits of one covariate at a time, the covariates, or a Gaussian kernel's features."),
    ]
    max_features: Annotated[int, Option(400, "The most threshold or Gaussian features, over all classes.")]
    width: Annotated[float, Option(0.25, "Expectations lie within this over √n of the means; 0 takes them as exact.")]
    confidence: Annotated[float | None, Option(None, "Use Hoeffding's width at this confidence.", "P")]
    seed: Annotated[int, Option(0, "Seed for the rows that the features are chosen on.")]
    max_passes: Annotated[int, Option(2000, "Give up after this many passes for one bound.")]
    allow_missing_chunks: Annotated[bool, Option(False)]  # the default for the reading option of that name


def classifier_options(given: Mapping[str, object]) -> ClassifierOptions:
    """Check a classifier's options, and fill in the defaults."""
    options = completed(ClassifierOptions, given)
    require_count("max_features", options["max_features"], 4, MAX_FEATURES)
    require_between("width", options["width"], 0, 1e6)
    require_seed(options["seed"])
    require_count("max_passes", options["max_passes"], 1)
    if options["confidence"] is not None:
        require_between("confidence", options["confidence"], 1e-6, 0.999999)
        if options["width"] != declared(ClassifierOptions)["width"].default:
            raise InputError("width and confidence each set the intervals. Give one of them.")
    return options


def require_size(options: ClassifierOptions, covariates: int, classes: int) -> None:
    """Refuse a model that the options or the limits have no room for."""
    if options["features"] == "linear" and (count := classes * (covariates + 1)) > MAX_FEATURES:
        raise InputError(
            f"{covariates:,} covariates and {classes} classes make {count:,} linear features, and the limit is "
            f"{MAX_FEATURES:,}. Use threshold or Gaussian features, or fewer covariates."
        )
    if options["features"] != "linear" and (most := options["max_features"]) < 2 * classes:
        raise InputError(f"{classes} classes need max_features of at least {2 * classes}, not {most}.")
