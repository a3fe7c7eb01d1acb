"""The model's options, declared once for the command line, `fit` and the estimator, and the stated limits."""

import math
import numbers
import os
from dataclasses import dataclass, field, fields
from typing import Any

from mcqr_dist.errors import InputError

MAX_COVARIATES = 1000
MAX_RESPONSES = 64
MAX_COEFFICIENTS = 4096  # the covariance holds the square of this
MAX_REFERENCE_SIZE = 4096
MAX_BLOCK_CELLS = 2**24  # block rows times reference points; emd needs 41 bytes a cell
MAX_DRAWN_VALUES = 50_000_000  # replicates times estimates
MAX_SERIAL = 100_000
MAX_WORKERS = 512  # local processes
BLOCK_SIZES = (32, 16384)

BOOTSTRAPS = ("refit", "multiplier")
FORMATS = ("table", "csv", "markdown", "latex")
INTERVALS = ("percentile", "normal", "simultaneous")
NOISES = ("gaussian", "t2", "pareto", "banana", "pareto-mix", "gaussian-mix")
REFERENCES = ("gaussian", "iid-gaussian", "cube", "spherical", "ball")


def documented(default: Any, text: str, **details: Any) -> Any:
    """A field that the command line turns into an option."""
    return field(default=default, metadata={"help": text, **details})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that defines a fit apart from the data. docs/reference.md describes each field."""

    weights: Any = documented(None, "Column of sampling weights.", metavar="COL")
    groups: Any = documented(None, "Columns whose combination marks dependent rows.", metavar="COL[,COL]")
    serial: int | None = documented(
        None, "Rows fewer than this many apart may be dependent.", metavar="LENGTH", type=int
    )
    seed: int = documented(0, "Seed for subsamples, random blocks, iid-gaussian and the bootstrap.")
    tol: float = documented(0.02, "How close to the optimum to stop, in standard errors.")
    level: float = documented(0.95, "Confidence level of the intervals.")
    method: str = documented("auto", "blocks minimises the sum of exact block losses.", choices=("auto", "blocks"))
    block_size: int = documented(1024, "Rows in a transport block.")
    reference: Any = documented(
        None,
        f"{', '.join(REFERENCES)} or an m×d FILE.npy.  [default: gaussian; ball for pairs]",
        metavar="NAME",
    )
    reference_size: int | None = documented(None, "Points in the reference.", metavar="M", type=int)
    coupling: str = documented("auto", "Match all responses at once, or in pairs.", choices=("auto", "joint", "pairs"))
    standardize: bool = documented(True, "Whiten the residuals and smooth over rounded responses.")
    max_passes: int = documented(2000, "Give up after this many passes in one stage.")
    allow_missing_chunks: bool = documented(False, "Read absent zarr chunks as the fill value.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices:
                require_choice(option.name, value, choices)
            if isinstance(option.default, bool) and value not in (True, False):
                raise InputError(f"{option.name} must be True or False, not {value!r}.")
        require_between("tol", self.tol, 1e-8, 10)
        require_level(self.level)
        require_count("seed", self.seed, 0, 2**63 - 1)
        require_count("max_passes", self.max_passes, 1)
        require_count("block_size", self.block_size, *BLOCK_SIZES)
        if self.serial is not None:
            require_count("serial", self.serial, 1, MAX_SERIAL)
            if self.groups is not None:
                raise InputError("groups and serial are two models of dependence. Give one of them.")
        is_path = isinstance(self.reference, str | os.PathLike) and not self.named_reference
        if is_path and not os.fspath(self.reference).lower().endswith(".npy"):
            raise InputError(f"reference must be {', '.join(REFERENCES)} or a .npy file, not {self.reference!r}.")
        if self.reference_size is not None:
            require_count("reference_size", self.reference_size, 2, MAX_REFERENCE_SIZE)
        if not self.named_reference and (self.reference_size is not None or self.coupling == "pairs"):
            raise InputError("Your own reference is used whole, as one joint term: drop reference_size and coupling.")

    @property
    def named_reference(self) -> bool:
        return self.reference is None or (isinstance(self.reference, str) and self.reference in REFERENCES)

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        """Build from keyword arguments, naming any that is unknown."""
        require_known(cls, given, "The model's")
        return cls(**given)


@dataclass(frozen=True, kw_only=True)
class Where:
    """Where the work runs. With nothing set, it runs on this machine's cores."""

    client: Any = None
    workers: int | None = documented(None, "Start this many local Dask processes.", metavar="N", type=int)
    cluster: str | None = documented(None, "Use this cluster from `mcqr-dist cluster up`.", metavar="NAME")
    scheduler: str | None = documented(None, "Use the Dask scheduler at this address.", metavar="ADDRESS")
    wait: float = documented(60.0, "Seconds to wait while a cluster has no workers.")

    def __post_init__(self) -> None:
        places = [name for name in ("client", "workers", "cluster", "scheduler") if getattr(self, name) is not None]
        if len(places) > 1:
            raise InputError(f"{' and '.join(places)} each say where to run. Give one of them.")
        if self.workers is not None:
            require_count("workers", self.workers, 1, MAX_WORKERS)
        require_between("wait", self.wait, 0, 1e7)


def split_where(given: dict[str, Any]) -> tuple[Where, dict[str, Any]]:
    """Take the keyword arguments that say where to run from among the rest."""
    names = {option.name for option in fields(Where)}
    rest = {name: value for name, value in given.items() if name not in names}
    return Where(**{name: given[name] for name in names & given.keys()}), rest


def require_known(declared: type, given: dict[str, Any], whose: str) -> None:
    known = [option.name for option in fields(declared)]
    if unknown := sorted(given.keys() - known):
        raise InputError(f"Unknown option {unknown[0]!r}. {whose} options are {', '.join(known)}.")


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_between(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_level(level: Any) -> None:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie strictly between 0 and 1, such as 0.95, not {level!r}.")


def require_count(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        span = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def require_shape(covariates: int, responses: int) -> None:
    """Refuse a model past the stated limits."""
    for count, limit, what in (
        (covariates, MAX_COVARIATES, "covariates"),
        (responses, MAX_RESPONSES, "responses"),
        (covariates * responses, MAX_COEFFICIENTS, "coefficients (responses × covariates)"),
    ):
        if count < 1:
            raise InputError(f"The model has no {what}; it needs at least one.")
        if count > limit:
            raise InputError(f"The model has {count:,} {what}, and the limit is {limit:,}.")


def column_list(option: str, value: Any) -> list[str]:
    """The column names in `weights` or `groups`."""
    if value is None:
        return []
    if isinstance(value, str):
        return [value] if option == "weights" else [name.strip() for name in value.split(",")]
    if option == "groups" and isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return list(value)
    raise InputError(
        f"With a table or a store, {option} must name a column. An array goes with a pair (X, Y) of arrays."
    )
