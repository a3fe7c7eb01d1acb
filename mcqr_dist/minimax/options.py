"""The classifier's options, declared once for the command line and the estimator, and its stated limits."""

from dataclasses import dataclass

from mcqr_dist.errors import InputError
from mcqr_dist.options import documented, require_between, require_count

MAX_CLASSES = 50
MAX_FEATURES = 2048  # over all classes; the linear program has a row for each

FEATURES = ("thresholds", "linear")


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    """Everything that defines a classifier apart from the data. docs/classifier.md describes each field."""

    features: str = documented("thresholds", "Splits of one covariate at a time, or the covariates.", choices=FEATURES)
    max_features: int = documented(400, "The most threshold features, over all classes.")
    width: float = documented(0.25, "Expectations lie within this over √n of the means; 0 takes the means as exact.")
    confidence: float | None = documented(None, "Use Hoeffding's width at this confidence.", metavar="P", type=float)
    seed: int = documented(0, "Seed for the sample that places the thresholds on large data.")
    max_passes: int = documented(2000, "Give up after this many passes for one bound.")
    allow_missing_chunks: bool = documented(False, "Read absent zarr chunks as the fill value.")

    def __post_init__(self) -> None:
        if self.features not in FEATURES:
            raise InputError(f"features must be {' or '.join(FEATURES)}, not {self.features!r}.")
        require_count("max_features", self.max_features, 4, MAX_FEATURES)
        require_between("width", self.width, 0, 1e6)
        require_count("seed", self.seed, 0, 2**63 - 1)
        require_count("max_passes", self.max_passes, 1)
        if self.confidence is not None:
            require_between("confidence", self.confidence, 1e-6, 0.999999)
            if self.width != ClassifierOptions.width:
                raise InputError("width and confidence each set the intervals. Give one of them.")

    def require_size(self, covariates: int, classes: int) -> None:
        """Refuse a model that the options or the limits have no room for."""
        if self.features == "linear" and (count := classes * (covariates + 1)) > MAX_FEATURES:
            raise InputError(
                f"{covariates:,} covariates and {classes} classes make {count:,} linear features, and the limit is "
                f"{MAX_FEATURES:,}. Use threshold features or fewer covariates."
            )
        if self.features == "thresholds" and self.max_features < 2 * classes:
            raise InputError(f"{classes} classes need max_features of at least {2 * classes}, not {self.max_features}.")


def require_few_classes(count: int, label: str) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{label} has at least {count:,} different values, and the limit is {MAX_CLASSES} classes. "
            "If it is a measurement, fit a regression; otherwise merge its classes."
        )
