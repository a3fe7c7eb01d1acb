"""The options, each declared once for the command line, the functions and the estimators, and the stated limits."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Literal,
    NamedTuple,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
)

from mcqr_dist.errors import InputError

if TYPE_CHECKING:  # the command line starts without these
    from distributed import Client
    from numpy.typing import ArrayLike
else:
    Client = ArrayLike = object

MAX_COVARIATES = 1000
MAX_CANDIDATES, MAX_CANDIDATE_SLOPES = 100_000, 1_000_000  # covariates to select from, and those times the responses
MAX_RESPONSES = 64
MAX_COEFFICIENTS = 4096  # the covariance holds the square of this
_MANY_COVARIATES = 256  # with more, each Newton step costs so much that only half as many coefficients are allowed
MAX_ADAPTIVE_COEFFICIENTS = 2048  # its test holds the covariance of twice as many
MAX_REFERENCE_SIZE = 4096
MAX_BLOCK_CELLS = 2**24  # block rows times reference points; matching needs about 40 bytes a cell
MAX_DRAWN_VALUES = 50_000_000  # replicates times estimates
MAX_SERIAL = 100_000
MAX_WORKERS = 512  # local processes
BLOCK_SIZES = (32, 16384)
WAIT_SECONDS = 60.0
SELECT_ADVICE = f"`fit --select` chooses a few covariates from up to {MAX_CANDIDATES:,}, even with few rows."

BootstrapKind = Literal["refit", "multiplier"]
TableFormat = Literal["table", "csv", "markdown", "latex"]
IntervalKind = Literal["percentile", "normal", "simultaneous"]
Noise = Literal["gaussian", "t2", "pareto", "banana", "pareto-mix", "gaussian-mix"]
ReferenceName = Literal["gaussian", "iid-gaussian", "cube", "spherical", "ball", "adaptive"]
BOOTSTRAPS, FORMATS, INTERVALS, NOISES, REFERENCES = map(
    get_args, (BootstrapKind, TableFormat, IntervalKind, Noise, ReferenceName)
)


class Option(NamedTuple):
    """Annotates a key of a TypedDict of options. One without `help` is not on the command line."""

    default: object
    help: str = ""
    metavar: str | None = None
    repeatable: bool = False
    types: tuple[object, ...] = ()  # filled in by `declared`: the members of the key's type, a Literal's values too

    @property
    def choices(self) -> tuple[str, ...]:
        """The values allowed, if the type is a Literal."""
        words = tuple(member for member in self.types if isinstance(member, str))
        return words if len(words) == len(self.types) else ()


class ReadOptions(TypedDict, total=False):
    """How to read a file or store."""

    separator: Annotated[str | None, Option(None, "The character between a text file's cells.", "CHAR")]
    decimal: Annotated[Literal[".", ","] | None, Option(None, "The decimal mark of a text file.")]
    encoding: Annotated[str | None, Option(None, "A text file's encoding, such as latin-1.  [default: utf-8]", "NAME")]
    missing: Annotated[Sequence[str], Option((), "Another mark for a missing value. Repeatable.", "MARK", True)]
    columns: Annotated[Sequence[str] | None, Option(None, "Column names for a file with no header.", "A,B,C")]
    sheet: Annotated[str | None, Option(None, "The worksheet of an .xlsx file.", "NAME")]
    allow_missing_chunks: Annotated[bool, Option(False, "Read absent zarr chunks as the fill value.")]


class DataOptions(ReadOptions, total=False):
    """How to read the data, and what goes with each row."""

    weights: Annotated[str | ArrayLike | None, Option(None, "Column of sampling weights.", "COL")]
    groups: Annotated[
        str | Sequence[str] | ArrayLike | None,
        Option(None, "Columns that mark dependent rows: A,B is their combination, and A+B is two-way.", "COLS"),
    ]


class ModelOptions(TypedDict, total=False):
    """Everything that defines a fit apart from the data."""

    serial: Annotated[int | None, Option(None, "Rows fewer than this many apart may be dependent.", "LENGTH")]
    seed: Annotated[int, Option(0, "Seed for subsamples, random blocks, iid-gaussian and the bootstrap.")]
    tol: Annotated[float, Option(0.02, "How close to the optimum to stop, in standard errors.")]
    level: Annotated[float, Option(0.95, "Confidence level of the intervals.")]
    method: Annotated[Literal["auto", "blocks"], Option("auto", "blocks minimises the sum of exact block losses.")]
    block_size: Annotated[int, Option(1024, "Rows in a transport block.")]
    reference: Annotated[
        ReferenceName | str | os.PathLike[str] | ArrayLike | None,
        Option(None, f"{', '.join(REFERENCES)} or an m×d FILE.npy.  [default: gaussian; ball for pairs]", "NAME"),
    ]
    reference_size: Annotated[int | None, Option(None, "Points in the reference.", "M")]
    coupling: Annotated[Literal["auto", "joint", "pairs"], Option("auto", "Match all responses at once, or in pairs.")]
    standardize: Annotated[bool, Option(True, "Whiten the residuals and smooth over tied responses.")]
    keep_all_rows: Annotated[bool, Option(False, "Set no row aside as a gross error. --no-standardize implies it.")]
    select: Annotated[bool, Option(False, "Choose a few covariates from many, by a lasso that needs no tuning.")]
    penalty: Annotated[float, Option(1.0, "With --select, a multiple of the simulated penalty.", "X")]
    always: Annotated[
        Sequence[str], Option((), "With --select, keep this term and give it intervals. Repeatable.", "TERM", True)
    ]
    max_passes: Annotated[int, Option(2000, "Give up after this many passes in one stage.")]


class WhereOptions(TypedDict, total=False):
    """Where the work runs. With nothing set, it runs on this machine's cores."""

    client: Annotated[Client | None, Option(None)]
    workers: Annotated[int | None, Option(None, "Start this many local Dask processes.", "N")]
    cluster: Annotated[str | None, Option(None, "Use this cluster from `mcqr-dist cluster up`.", "NAME")]
    scheduler: Annotated[str | None, Option(None, "Use the Dask scheduler at this address.", "ADDRESS")]
    wait: Annotated[float, Option(WAIT_SECONDS, "Seconds to wait while a cluster has no workers.")]


class FitOptions(DataOptions, ModelOptions, WhereOptions, total=False):
    """The keywords of `fit`, `compare` and `bootstrap`. docs/reference.md describes each."""


@cache
def declared(kind: type) -> dict[str, Option]:
    """The options of a TypedDict whose keys are annotated with an `Option`."""

    def members(hint: object) -> tuple[object, ...]:
        if get_origin(hint) in (Union, UnionType, Literal):
            return tuple(member for part in get_args(hint) for member in members(part))
        return () if hint is NoneType else (hint,)

    hints = {name: get_args(hint) for name, hint in kind.__annotations__.items()}
    return {name: option._replace(types=members(hint)) for name, (hint, option) in hints.items()}


def completed[Declared: Mapping[str, object]](kind: type[Declared], given: Mapping[str, object]) -> Declared:
    """Those of the given options that `kind` declares, with defaults for the rest. Choices and flags are checked."""
    values = {name: given.get(name, option.default) for name, option in declared(kind).items()}
    for name in values.keys() & given.keys():
        option, value = declared(kind)[name], values[name]
        if option.choices and not (value is None and option.default is None):
            require_choice(name, value, option.choices)
        if isinstance(option.default, bool) and value not in (True, False):
            raise InputError(f"{name} must be True or False, not {value!r}.")
    return cast(Declared, values)


def _texts(given: object) -> list[str]:
    """One value or several, such as -999 or ["?", "-"], as a list of text."""
    if given is None:
        return []
    return [*map(str, given)] if isinstance(given, Iterable) and not isinstance(given, str) else [str(given)]


def read_options(given: Mapping[str, object]) -> ReadOptions:
    """The reading options among those given, with `missing` and `columns` as lists."""
    options = completed(ReadOptions, given)
    options["missing"] = _texts(options["missing"])
    if (columns := options["columns"]) is not None:
        options["columns"] = [
            name.strip() for name in _texts(columns.split(",") if isinstance(columns, str) else columns)
        ]
    return options


def where_options(given: Mapping[str, object]) -> WhereOptions:
    """The options among those given that say where to run."""
    where = completed(WhereOptions, given)
    if len(places := [name for name, value in where.items() if name != "wait" and value is not None]) > 1:
        raise InputError(f"{' and '.join(places)} each say where to run. Give one of them.")
    if where["workers"] is not None:
        require_count("workers", where["workers"], 1, MAX_WORKERS)
    require_wait(where["wait"])
    return where


def fit_options(given: Mapping[str, object]) -> FitOptions:
    """Check the keywords of a fit, and fill in the defaults."""
    require_known(FitOptions, given, "The model's")
    options = completed(FitOptions, {**given, **read_options(given), **where_options(given)})
    require_between("tol", options["tol"], 1e-8, 10)
    require_level(options["level"])
    require_seed(options["seed"])
    require_count("max_passes", options["max_passes"], 1)
    require_count("block_size", options["block_size"], *BLOCK_SIZES)
    require_between("penalty", options["penalty"], 0.01, 1000)
    options["always"] = _texts(options["always"])
    if not options["select"] and (options["always"] or options["penalty"] != 1):
        raise InputError("--penalty and --always say how to select covariates. Add --select, or leave them out.")
    if options["serial"] is not None:
        require_count("serial", options["serial"], 1, MAX_SERIAL)
        if options["groups"] is not None:
            raise InputError("groups and serial are two models of dependence. Give one of them.")
    if options["reference_size"] is not None:
        require_count("reference_size", options["reference_size"], 2, MAX_REFERENCE_SIZE)
    if is_adaptive(options) and not options["standardize"]:
        raise InputError("An adaptive reference is learnt from standardised residuals: drop --no-standardize.")
    if has_own_reference(options):
        reference = options["reference"]
        if isinstance(reference, str | os.PathLike) and not os.fspath(reference).lower().endswith(".npy"):
            raise InputError(f"reference must be {', '.join(REFERENCES)} or a .npy file, not {reference!r}.")
        if options["reference_size"] is not None or options["coupling"] == "pairs":
            raise InputError("Your own reference is used whole, as one joint term: drop reference_size and coupling.")
    return options


def is_adaptive(options: ModelOptions) -> bool:
    return isinstance(options["reference"], str) and options["reference"] == "adaptive"


def has_own_reference(options: ModelOptions) -> bool:
    reference = options["reference"]
    return reference is not None and not (isinstance(reference, str) and reference in REFERENCES)


def require_known(kind: type, given: Mapping[str, object], whose: str) -> None:
    if unknown := sorted(given.keys() - kind.__annotations__):
        raise InputError(f"Unknown option {unknown[0]!r}. {whose} options are {', '.join(kind.__annotations__)}.")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_level(level: object) -> None:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie strictly between 0 and 1, such as 0.95, not {level!r}.")


def require_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        span = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def require_seed(seed: object) -> None:
    require_count("seed", seed, 0, 2**63 - 1)


def require_wait(seconds: object) -> None:
    require_between("wait", seconds, 0, 1e7)


def require_shape(covariates: int, responses: int, wide: bool = False) -> None:
    """Refuse a model past the stated limits. `wide` says that its covariates are only candidates."""
    if responses < 1:
        raise InputError("The model has no responses; it needs at least one.")
    most_covariates, most_slopes = (
        (MAX_CANDIDATES, MAX_CANDIDATE_SLOPES) if wide else (MAX_COVARIATES, MAX_COEFFICIENTS)
    )
    for count, limit, what in (
        (covariates, most_covariates, "covariates"),
        (responses, MAX_RESPONSES, "responses"),
        (covariates * responses, most_slopes, "coefficients (responses × covariates)"),
    ):
        if count > limit:
            advice = "" if wide or what == "responses" else f" {SELECT_ADVICE}"
            raise InputError(f"The model has {count:,} {what}, and the limit is {limit:,}.{advice}")
    if not wide and covariates > (limit := covariate_limit(responses)):
        raise InputError(
            f"The model has {covariates:,} covariates, and with {responses} responses the limit is {limit:,}. "
            f"Fit fewer responses at a time. {SELECT_ADVICE}"
        )


def covariate_limit(responses: int) -> int:
    """A model at this limit is fitted to 10,000 rows within a minute (benchmarks/large_errors.py)."""
    most = MAX_COEFFICIENTS // responses
    return min(MAX_COVARIATES, most, max(_MANY_COVARIATES, most // 2))


def column_list(option: str, value: object) -> list[str]:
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
