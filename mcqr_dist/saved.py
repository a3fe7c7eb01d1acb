"""The declared types of the parts of saved JSON that several modules share."""

from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict

import msgspec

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
