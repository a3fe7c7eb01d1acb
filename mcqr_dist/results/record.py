"""The saved fit: its fields, and plain JSON in both directions.

To add a field, declare it here. Its default is what files of earlier formats get.
"""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Annotated, Any, NotRequired, Self, TypedDict

import numpy as np
from msgspec import Meta

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, guard_output, json_text, plain, write_text
from mcqr_dist.loading import read_saved
from mcqr_dist.options import fit_options
from mcqr_dist.saved import Count, LeftOut, Number, SavedEncoding, SavedFactor, SavedScreen, SavedTransport, Vector

FORMAT_VERSION = 2

Setting = str | bool | Count | float | list[str | list[float]] | None


class Outlier(TypedDict):
    """A row that a fit explains badly."""

    row: int  # its position in the data, from 0
    rank: float
    distance: float  # the length of its standardised residual
    set_aside: bool  # the fit gave it under half its weight, or would have
    response: str  # the one furthest from the fit
    covariate: str | None  # the one at fault, if it is far from those of the other rows
    residuals: dict[str, float]
    values: dict[str, str | float | None]


class SavedCertificate(TypedDict):
    """How close the fit is to the optimum."""

    moment_residual: Number
    marginal_residual: Number
    duality_gap: Number


class SavedErrors(TypedDict):
    """How the standard errors and intervals were made."""

    method: str
    description: str
    dependence: str
    degrees_of_freedom: Number
    shape_noise: Number
    n_groups: Count | None
    inflation: NotRequired[Number]  # of format 1
    interval: str
    term_degrees_of_freedom: NotRequired[list[list[Annotated[float, Meta(gt=0)]]]]  # (d, 1 + p)
    withheld: NotRequired[list[str | None]]  # (1 + p,): why a term has no standard error
    overlap: NotRequired[list[list[Annotated[float, Meta(ge=0)]]]]  # (1 + p, 1 + p), for joint tests
    curvature_noise: NotRequired[Annotated[float, Meta(ge=0)]]


class SavedPass(TypedDict):
    stage: str
    moment_residual: float | None


class SavedBootstrap(TypedDict):
    kind: str
    seed: Count
    numbers: list[Count]
    failed: list[Count]
    interval: str | None


class SavedDesign(TypedDict):
    """What centres and whitens the covariates."""

    mean: list[float]
    whitener: list[Vector]


class SavedTerm(TypedDict):
    """One term of the loss. Its resolution and the bands of its smoothings are in whitened units."""

    responses: list[str]
    points: Count
    resolution: Number
    smoothing: Number
    error_smoothing: Number


class SavedReference(TypedDict):
    """One term's reference in an adaptive fit, in whitened units. A round one has a profile in place of points."""

    points: list[Vector] | None
    profile: list[Vector] | None  # pairs: the length of a residual, and that of its image
    asymmetry: Number | None  # None if the term was too coarse to learn one


class SavedAdaptive(TypedDict):
    """What an adaptive fit learnt, and the test that it agrees with the fit under the Gaussian reference."""

    references: list[SavedReference]
    gaussian_coef: list[list[float]]
    gaussian_std_error: list[list[float | None]]
    p_value: Number


def _since(version: int, default: object) -> Any:
    """A field that files of earlier formats lack. They get the default, and are saved again without it."""
    return field(metadata={"since": version}, default=default)


def _array(*shape: str, default: object = MISSING) -> Any:
    """A field that holds an array, with d, p, k = d·(1 + p) and B replicates standing for its lengths."""
    return field(metadata={"shape": shape}, default=default)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Record:
    """docs/formats.md describes each field."""

    format_version: int = FORMAT_VERSION
    responses: list[str]
    covariates: list[str]
    coef: Floats = _array("d", "p")
    std_error: Floats = _array("d", "p")
    ci_lower: Floats = _array("d", "p")
    ci_upper: Floats = _array("d", "p")
    intercept: Floats = _array("d")
    intercept_std_error: Floats = _array("d")
    intercept_ci_lower: Floats = _array("d")
    intercept_ci_upper: Floats = _array("d")
    level: Annotated[float, Meta(gt=0, lt=1)]
    n_rows: Count
    n_dropped: Count
    dropped: list[LeftOut]
    converged: bool
    passes: Count
    loss: Number
    certificate: SavedCertificate
    stage: str
    notes: list[str]
    correlation: Floats = _array("k", "k")
    errors: SavedErrors
    least_squares: Floats = _array("d", "1 + p")
    transport: SavedTransport
    encoding: SavedEncoding | None
    history: list[SavedPass]
    options: dict[str, Setting]
    digest: str
    design: SavedDesign
    versions: dict[str, str]
    status: str | None = _since(2, None)
    n_set_aside: Count = _since(2, 0)
    kept_weight: float = _since(2, 1.0)
    terms: list[SavedTerm] | None = _since(2, None)
    screen: SavedScreen | None = _since(2, None)
    absorbed: list[SavedFactor] | None = _since(2, None)
    selected: list[str] | None = _since(2, None)
    r_squared: Floats | None = field(metadata={"since": 2, "shape": ("d",)}, default=None)
    adaptive: SavedAdaptive | None = _since(2, None)
    replicates: Count | None = None
    bootstrap: SavedBootstrap | None = None
    draws: Floats | None = _array("B", "d", "p", default=None)
    intercept_draws: Floats | None = _array("B", "d", default=None)

    @property
    def estimates(self) -> Floats:
        """Each response's intercept and then its slopes (d, 1 + p)."""
        return np.column_stack([self.intercept, self.coef])

    @property
    def all_std_errors(self) -> Floats:
        """The standard errors of `estimates`."""
        return np.column_stack([self.intercept_std_error, self.std_error])

    @property
    def degrees_of_freedom(self) -> float:
        """The most that a standard error can have. Each one's own are in `all_degrees_of_freedom`."""
        return float(self._less_for_replicates(np.array(self.errors["degrees_of_freedom"])))

    @property
    def all_degrees_of_freedom(self) -> Floats:
        """Of each of `all_std_errors`, for its t quantile and p-value."""
        own = self.errors.get("term_degrees_of_freedom", self.errors["degrees_of_freedom"])
        degrees = np.full(self.estimates.shape, self.errors["degrees_of_freedom"], float)
        degrees[:, slice(None) if self.selected is None else self._places(self.covariates)["1 + p"]] = own
        return self._less_for_replicates(degrees)

    def _less_for_replicates(self, degrees: Floats) -> Floats:
        return degrees if self.replicates is None else 1 / (1 / degrees + 1 / (self.replicates - 1))

    def narrowed(self) -> Self:
        """A selected fit on its chosen covariates alone. Any other fit is returned as it is."""
        if self.selected is None or self.selected == self.covariates:
            return self
        places = self._places(self.covariates)
        at = places["p"]
        arrays = {name: values[..., places[length]] for name, length, values in self._by_covariate()}
        encoding = self.encoding and self.encoding | {"covariates": [self.encoding["covariates"][j] for j in at]}
        return replace(self, covariates=self.selected, encoding=encoding, **arrays)  # type: ignore[arg-type]

    def widened(self, covariates: list[str], encoding: SavedEncoding | None) -> Self:
        """The reverse of `narrowed`. A covariate that was not chosen has a slope of zero, and no error."""
        if self.selected is None:
            return self
        places, arrays = self._places(covariates), {}
        for name, length, values in self._by_covariate():
            shape = (*values.shape[:-1], len(covariates) + (length != "p"))
            arrays[name] = np.full(shape, 0.0 if name in ("coef", "least_squares") else np.nan)
            arrays[name][..., places[length]] = values
        return replace(self, covariates=covariates, encoding=encoding, **arrays)  # type: ignore[arg-type]

    def _places(self, covariates: list[str]) -> dict[str, Integers]:
        chosen = set(self.selected or ())
        at = np.array([column for column, name in enumerate(covariates) if name in chosen], int)
        return {"p": at, "1 + p": np.r_[0, 1 + at]}

    def _by_covariate(self) -> Iterator[tuple[str, str, Floats]]:
        """Each array whose last axis runs over the covariates: its name, "p" or "1 + p", and its values."""
        for item in fields(self):
            length, values = item.metadata.get("shape", [""])[-1], getattr(self, item.name)
            if length in ("p", "1 + p") and values is not None:
                yield item.name, length, values

    def to_dict(self) -> dict[str, Any]:
        """The fit as plain lists, numbers and text. A number that is not finite becomes None."""
        return {
            item.name: plain(getattr(self, item.name))
            for item in fields(self)
            if item.metadata.get("since", 1) <= self.format_version
        }

    def to_json(self) -> str:
        """The text that `save` writes."""
        return json_text(self.to_dict()) + "\n"

    def save(self, path: PathLike) -> None:
        """Write the fit as JSON. The file appears whole or not at all, and replaces only another fit."""
        write_text(guard_output(path, "fit"), self.to_json())

    @classmethod
    def read(cls, path: PathLike) -> Self:
        fit = read_saved(path, cls, "a saved fit", FORMAT_VERSION)
        if fault := next(fit._disagreements(), None):
            raise InputError(f"{path} is not a saved fit, or is damaged: {fault}.")
        return fit

    def _disagreements(self) -> Iterator[str]:
        """What is wrong between fields that each have the right type."""
        d, p = len(self.responses), len(self.covariates)
        fitted = self.covariates if self.selected is None else self.selected
        if fitted != [*filter(set(fitted).__contains__, self.covariates)]:
            yield "its selected covariates are not among its covariates"
        sizes = {"d": d, "p": p, "1 + p": 1 + p, "k": d * (1 + len(fitted)), "B": self.replicates}
        for item in fields(self):
            value, shape = getattr(self, item.name), tuple(sizes[name] for name in item.metadata.get("shape", ()))
            if shape and value is not None and value.shape != shape:
                yield f"{item.name} has shape {value.shape}"
        if {len(self.design["mean"]), len(self.design["whitener"]), *map(len, self.design["whitener"])} != {
            len(fitted)
        }:
            yield "its design does not match its covariates"
        if self.encoding and (
            [item["name"] for item in self.encoding["covariates"]] != self.covariates
            or len(self.encoding["responses"]) != d
        ):
            yield "its formula does not make its responses and covariates"
        parts = (self.replicates, self.bootstrap, self.draws, self.intercept_draws)
        if len({part is None for part in parts}) > 1 or (
            self.bootstrap and not 2 <= len(self.bootstrap["numbers"]) == self.replicates
        ):
            yield "its replicates do not match its draws"
        for name, count in (("term_degrees_of_freedom", d), ("overlap", 1 + len(fitted))):
            if isinstance(lines := self.errors.get(name), list) and [*map(len, lines)] != [1 + len(fitted)] * count:
                yield f"its {name} does not match its covariates"
        if "withheld" in self.errors and len(self.errors["withheld"]) != 1 + len(fitted):
            yield "its reasons for withheld errors do not match its covariates"
        if self.n_rows == 0 or self.errors["degrees_of_freedom"] <= 0:
            yield "it has no rows or no degrees of freedom"
        try:
            fit_options(self.options | {"tol": self.options.get("tol")})
        except InputError as error:
            yield f"among its options, {str(error).rstrip('.')}"
