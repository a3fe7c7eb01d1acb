"""The saved fit: its fields, and plain JSON in both directions."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike, json_text, plain, read_json, write_text

FORMAT_VERSION = 1


def _array(*shape: str, **keywords: Any) -> Any:
    """A field that holds an array, with d, p and k = d·(1 + p) standing for its lengths and * for any length."""
    return field(metadata={"shape": shape}, **keywords)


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
    level: float
    n_rows: int
    n_dropped: int
    dropped: list[dict[str, Any]]
    converged: bool
    passes: int
    loss: float
    certificate: dict[str, float]
    stage: str
    notes: list[str]
    correlation: Floats = _array("k", "k")
    errors: dict[str, Any]
    least_squares: Floats = _array("d", "1 + p")
    transport: dict[str, Any]
    encoding: dict[str, Any] | None
    history: list[dict[str, Any]]
    options: dict[str, Any]
    digest: str
    design: dict[str, Any]
    versions: dict[str, str]
    replicates: int | None = None
    bootstrap: dict[str, Any] | None = None
    draws: Floats | None = _array("*", "d", "p", default=None)
    intercept_draws: Floats | None = _array("*", "d", default=None)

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
        """Of the standard errors, which a bootstrap estimates from finitely many replicates."""
        freedom: float = self.errors["degrees_of_freedom"]
        return freedom if self.replicates is None else 1 / (1 / freedom + 1 / (self.replicates - 1))

    def to_dict(self) -> dict[str, Any]:
        """The fit as plain lists, numbers and text. A number that is not finite becomes None."""
        return {item.name: plain(getattr(self, item.name)) for item in fields(self)}

    def to_json(self) -> str:
        return json_text(self.to_dict()) + "\n"

    def save(self, path: PathLike) -> None:
        """Write the fit as JSON. The file appears whole or not at all."""
        write_text(path, self.to_json())

    @classmethod
    def read(cls, path: PathLike) -> Self:
        saved = read_json(path, "a saved fit", FORMAT_VERSION)
        try:
            d, p = len(saved["responses"]), len(saved["covariates"])
            sizes, values = {"d": d, "p": p, "1 + p": 1 + p, "k": d * (1 + p)}, {}
            for item in fields(cls):
                value = saved[item.name] if item.default is MISSING else saved.get(item.name, item.default)
                if (shape := item.metadata.get("shape")) and not (value is None and item.default is None):
                    value = np.array(value, float)
                    if value.shape != tuple(sizes.get(name, len(value)) for name in shape):
                        raise ValueError(f"{item.name} has shape {value.shape}")
                values[item.name] = value
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not a saved fit: {cause}.") from error
        return cls(**values)
