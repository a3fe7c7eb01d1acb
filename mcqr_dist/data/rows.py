"""One partition of usable rows, and the description of a whole data set."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.options import require_shape
from mcqr_dist.randomness import mix

_PARTITION_BYTES = 2**24
_PARTITION_ROWS = (2**13, 2**17)  # and more on large data, where a cluster's scheduler would be kept too busy


@dataclass(frozen=True)
class Rows:
    x: Floats  # (n, p)
    y: Floats  # (n, d)
    index: Integers  # each row's 0-based position in the data
    weights: Floats | None = None
    groups: Integers | None = None  # equal numbers mark rows of one group
    n_dropped: int = 0
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)  # (column, reason): rows


class Piece(NamedTuple):
    """How to make one partition: call `load` on the results of `inputs`, which are Dask delayed objects."""

    load: Callable[..., Any]
    inputs: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Origin:
    """Where the rows came from: the columns behind their weights and groups and, for a table, how it was encoded."""

    weights: str | None = None
    groups: str | None = None
    encoding: dict[str, Any] | None = None
    n_dropped: int = 0  # while encoding
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        dropped = [{"column": c, "reason": reason, "rows": n} for (c, reason), n in sorted(self.reasons.items())]
        return {name: value for name, value in vars(self).items() if name != "reasons"} | {"dropped": dropped}

    @classmethod
    def from_dict(cls, saved: Any) -> "Origin":
        reasons = Counter({(item["column"], item["reason"]): item["rows"] for item in saved["dropped"]})
        return cls(saved["weights"], saved["groups"], saved["encoding"], saved["n_dropped"], reasons, saved["notes"])


@dataclass(frozen=True)
class Source:
    """A data set that has been opened but not read. Each piece loads to `Rows`."""

    name: str
    pieces: list[Piece]
    covariates: list[str]
    responses: list[str]
    n_rows: int  # before the pieces leave any out
    in_memory: bool = False
    probe: Callable[[], Any] | None = None  # gives the same answer wherever the same data is visible
    origin: Origin = Origin()


def usable_rows(
    names: Sequence[str], index: Integers, x: Any, y: Any, weights: Any = None, groups: Floats | None = None
) -> Rows:
    """Leave out and count the rows that hold a missing or infinite value.

    `names` labels x's columns and then y's. `groups` holds codes from `group_codes`.
    """
    x, y = (as_floats(block).reshape(len(block), np.prod(block.shape[1:], dtype=int)) for block in (x, y))
    weights = None if weights is None else as_floats(weights)
    columns = [*zip(names, [*x.T, *y.T], strict=True)]
    with np.errstate(over="ignore", invalid="ignore"):
        columns = [] if np.isfinite(x.sum() + y.sum()) else columns
    columns += [(name, values) for name, values in (("weights", weights), ("groups", groups)) if values is not None]
    keep, reasons = np.ones(len(x), bool), Counter[tuple[str, str]]()
    for name, values in columns:
        if not (finite := np.isfinite(values)).all():
            missing = int(np.isnan(values).sum())
            reasons.update({(name, "missing"): missing, (name, "infinite"): int((~finite).sum()) - missing})
            keep &= finite
    if weights is not None:
        if (negative := keep & (weights < 0)).any():
            at = int(negative.argmax())
            raise InputError(f"Row {index[at]:,} has weight {weights[at]:g}. Weights cannot be negative.")
        reasons["weights", "zero"] = int((weights == 0).sum())
        keep &= weights != 0
    kept: Any = slice(None) if keep.all() else keep
    return Rows(
        x[kept],
        y[kept],
        index[kept],
        None if weights is None else weights[kept],
        None if groups is None else groups[kept].astype(np.int64),
        int((~keep).sum()),
        +reasons,
    )


def as_floats(values: Any) -> Floats:
    return np.ma.filled(values.astype(float), np.nan) if np.ma.isMA(values) else np.asarray(values, float)


def label_of(value: Any) -> str:
    """3 and 3.0 are one label: a column may be integer in one partition and, with a gap, float in the next."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def group_codes(*columns: Any) -> Floats:
    """One whole number for each combination of values, the same in every partition; NaN if one is missing."""
    import pandas as pd

    factors = (pd.factorize(values.astype(object) if values.dtype.kind == "T" else values) for values in columns)
    return hash_labels(*((positions, [*map(label_of, levels.tolist())]) for positions, levels in factors))


def hash_labels(*columns: tuple[Integers, list[str]]) -> Floats:
    """`group_codes` for columns given as positions in a list of labels, with -1 for missing."""
    from pandas.util import hash_array

    codes: Integers = np.zeros(len(columns[0][0]), np.uint64)
    for positions, labels in columns:
        codes = mix(codes, hash_array(np.array([*labels, ""], object), categorize=False)[positions])
    missing = np.any([positions < 0 for positions, _ in columns], axis=0)
    return np.where(missing, np.nan, codes >> np.uint64(12))


def too_few_rows(n_rows: int, p: int, n_dropped: int, reasons: Counter[tuple[str, str]]) -> InputError:
    causes = ", ".join(f"{column} is {reason} in {n:,}" for (column, reason), n in reasons.most_common(3))
    detail = f" after leaving out {n_dropped:,} ({causes})" if n_dropped else ""
    return RankError(
        f"Too few rows: {n_rows:,} are usable{detail}, but {p:,} covariates and an intercept need at least {p + 2:,}."
    )


def require_numbers(dtype: Any, what: str) -> None:
    if np.dtype(dtype).kind not in "fiub":
        raise InputError(f"{what} must hold real numbers, not {dtype}.")


def column_names(given: Any, count: int, letter: str) -> list[str]:
    """The names that an array gives its columns, or x1, x2 and so on."""
    if given is None:
        return [f"{letter.lower()}{number + 1}" for number in range(count)]
    if not isinstance(given, list | tuple) or len(given) != count:
        raise InputError(f"{letter} has {count:,} columns, so its `columns` must list {count:,} names, not {given!r}.")
    names = [str(name) for name in given]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"{letter} has more than one column named {repeated[0]!r}.")
    return names


def require_aligned(shapes: dict[str, tuple[int, ...]], where: str) -> int:
    """Check that arrays have the same number of rows, and return it. Only X and Y may have columns."""
    first = next(iter(shapes))
    for name, shape in shapes.items():
        if len(shape) not in ((1, 2) if name in ("X", "Y") else (1,)):
            raise InputError(f"{name} has shape {shape} ({where}), but it needs one row for each observation.")
        if shape[0] != shapes[first][0]:
            raise InputError(
                f"{name} has {shape[0]:,} rows but {first} has {shapes[first][0]:,} ({where}). "
                "They must match; was an append interrupted?"
            )
    return shapes[first][0]


def model_shape(shapes: dict[str, tuple[int, ...]], where: str) -> tuple[int, int, int]:
    """Check the shapes of X, Y and their companions against each other and the limits. Returns n, p and d."""
    n = require_aligned(shapes, where)
    p, d = ((*shapes[name], 1)[1] for name in ("X", "Y"))
    require_shape(p, d)
    return n, p, d


def row_ranges(n_rows: int, n_columns: int, chunk_rows: int = 1) -> list[tuple[int, int]]:
    """Cut the rows into partitions of whole chunks. The cuts never depend on the workers, so neither do sums."""
    low, high = _PARTITION_ROWS
    target = min(max(low, -(-n_rows // 4)), max(high, n_rows // 32), max(1024, _PARTITION_BYTES // (8 * n_columns)))
    size = max(1, round(target / chunk_rows)) * chunk_rows
    return [(start, min(start + size, n_rows)) for start in range(0, max(n_rows, 1), size)]
