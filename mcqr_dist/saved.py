"""Reading saved JSON. Whatever was saved may have been damaged or edited, so it is checked against a declared type.

A declaration is a dataclass or a TypedDict. Its fields may also be `Floats`, `Number` or `Count`, and a ValueError
from a dataclass's `__post_init__` is reported like a wrong type.
"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict

import msgspec

from mcqr_dist.errors import InputError
from mcqr_dist.files import PathLike

if TYPE_CHECKING:
    Number = float
else:

    class Number(float):
        """A float that need not be finite. It is saved as null then, and read as NaN."""


Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Vector = Annotated[list[float], msgspec.Meta(min_length=1)]


class LeftOut(TypedDict):
    """How many rows one column cost, for one reason."""

    column: str
    reason: str
    rows: Count


class SavedVariable(TypedDict):
    text: str
    kind: Literal["numbers", "labels", "expression"]
    levels: list[str] | None
    learnt: list[list[float | list[float]]]


class SavedCovariate(TypedDict):
    name: str
    term: str
    parts: list[list[Count | None]]  # each a variable, and its level or column if it has several


class SavedEncoding(TypedDict):
    """A formula with its levels and learnt constants."""

    formula: str
    variables: list[SavedVariable]
    responses: list[Count]
    covariates: list[SavedCovariate]


class SavedFactor(TypedDict):
    """An absorbed factor."""

    name: str
    n_levels: Count
    levels: list[str]
    effects: str  # levels × responses little-endian doubles, in base 64


class SavedPilot(TypedDict):
    centre: Vector
    slopes: list[list[float]]
    whitener: list[Vector]


class SavedScreen(TypedDict):
    """What says which rows are set aside."""

    pilot: SavedPilot
    centres: list[float]
    scales: list[float | None]
    atoms: list[float | None]
    n: Annotated[float, msgspec.Meta(gt=0)]
    by_harm: Vector
    lost: Vector


class SavedCells(TypedDict):
    points: list[Vector]
    prices: Vector
    centres: list[Vector]
    slopes: list[list[Vector]]


class SavedRamp(TypedDict):
    """How one response's residuals change while a variable goes from `low` to `high`."""

    response: Count
    variable: str | Count  # a covariate's name, or the position of the response whose fitted value it is
    low: float
    high: float
    centre: float
    below: float  # in the logarithm of the scale on that side of the centre
    above: float


class SavedSpread(TypedDict):
    """How the residuals' centre and scales follow x."""

    shear: list[Vector]  # the curves describe shear·residual
    start: list[Vector]  # for each response, its centre and log scales before any ramp
    ramps: list[SavedRamp]


class SavedTransport(TypedDict):
    """What turns a residual into a rank, and a level into a region or intervals."""

    whitener: list[Vector]
    terms: list[SavedCells]
    levels: Vector
    radii: Vector
    lower: NotRequired[list[Vector]]
    upper: NotRequired[list[Vector]]
    spread: NotRequired[SavedSpread]
    interval_spread: NotRequired[SavedSpread]


def read_saved[T](path: PathLike, declared: type[T], what: str, newest_version: int) -> T:
    """Read a JSON file that should hold `what`, such as "a saved fit"."""
    try:
        saved = json.loads(Path(path).expanduser().read_bytes(), parse_constant=lambda _: None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {what}: it is not JSON ({error}).") from error
    return versioned(saved, declared, path, what, newest_version)


def versioned[T](saved: object, declared: type[T], where: object, what: str, newest_version: int) -> T:
    """As `checked`, for an object with a `format_version`, which this release must know."""
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{where} is not {what}: it has no format_version.")
    if version > newest_version:
        raise InputError(
            f"{where} has format version {version}, and this release reads up to {newest_version}. Upgrade mcqr-dist."
        )
    return checked(saved, declared, where, what)


def checked[T](saved: object, declared: type[T], where: object, what: str) -> T:
    """Parsed JSON as the declared type, or an error that names the field at fault."""
    try:
        return msgspec.convert(saved, declared, dec_hook=_numeric)
    except (msgspec.ValidationError, OverflowError) as error:
        cause = str(error).replace("`$.", "`").replace("`", "").rstrip(".")
        raise InputError(f"{where} is not {what}, or is damaged: {cause}.") from error


def _numeric(declared: type, value: object) -> object:
    """A `Number` or an array. NumPy alone would also take text and booleans for numbers."""
    import numpy as np

    cells = np.array(value, object)
    if {*map(type, cells.ravel())} - {int, float, type(None)} or (declared is Number and cells.ndim):
        raise ValueError("Expected a number" if declared is Number else "Expected numbers in rows of equal length")
    numbers = cells.astype(float)
    numbers[np.isinf(numbers)] = math.nan
    return Number(numbers) if declared is Number else numbers
