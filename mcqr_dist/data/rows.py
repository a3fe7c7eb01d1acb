"""One partition of usable rows, and the description of a whole data set."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import DTypeLike

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.factors import Factor
from mcqr_dist.data.streams import NamedArrays
from mcqr_dist.errors import InputError, RankError
from mcqr_dist.options import SELECT_ADVICE, WhereOptions
from mcqr_dist.randomness import mix
from mcqr_dist.saved import SavedEncoding

if TYPE_CHECKING:
    from dask.delayed import Delayed
    from distributed import Client


MAX_CLASSES = 50
GROUPINGS = ("groups", "crossed")  # the arrays that hold the codes of A and B in A+B

_LARGEST = 1e300  # sums and differences of larger numbers overflow
_PARTITION_BYTES = 2**24
_PARTITION_ROWS = (2**13, 2**17)  # and more on large data, where a cluster's scheduler would be kept too busy


class Policy(NamedTuple):
    """What a kind of model needs of its rows."""

    labels: bool  # the response is one column of class labels, of which none may be missing, and not numbers
    keeps_gaps: bool  # a row with a missing covariate stays in, with NaN, and is not left out
    wide: bool = False  # the covariates are candidates to select from, and may be far more


REGRESSION = Policy(labels=False, keeps_gaps=False)
SELECTION = Policy(labels=False, keeps_gaps=False, wide=True)
CLASSIFICATION = Policy(labels=True, keeps_gaps=True)


@dataclass(frozen=True)
class Rows:
    x: Floats  # (n, p); under a wide policy it may be a SciPy CSR array
    y: Floats  # (n, d), or (n, 1) labels of any type if the policy says so
    index: Integers  # each row's 0-based position in the data
    weights: Floats | None = None
    groups: Integers | None = None  # equal numbers mark rows of one group
    n_dropped: int = 0
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)  # (column, reason): rows
    checksum: int = 0  # of the arrays as they were read, if reading them again could give others
    crossed: Integers | None = None  # the second grouping of two-way errors
    levels: Integers | None = None  # (n, factors): the numbers of the row's levels of the absorbed factors


class Piece(NamedTuple):
    """How to make one partition: call `load` on the results of `inputs`."""

    load: Callable[..., Any]
    inputs: tuple["Delayed", ...] = ()


@dataclass(frozen=True)
class Origin:
    """Where the rows came from: the columns behind their weights and groups and, for a table, how it was encoded."""

    weights: str | None = None
    groups: str | None = None
    encoding: SavedEncoding | None = None
    n_dropped: int = 0  # while encoding
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    two_way: bool = False  # a + in `groups` may also be part of a column's name
    factors: list[Factor] = field(default_factory=list)  # those that are absorbed

    def to_dict(self) -> dict[str, Any]:
        dropped = [{"column": c, "reason": reason, "rows": n} for (c, reason), n in sorted(self.reasons.items())]
        simple = {name: value for name, value in vars(self).items() if name not in ("reasons", "factors")}
        return simple | {"dropped": dropped}


@dataclass(frozen=True)
class Source:
    """A data set that has been opened but not read. Each piece loads to `Rows`."""

    name: str
    pieces: list[Piece]
    covariates: list[str]
    responses: list[str]
    n_rows: int  # before the pieces leave any out
    in_memory: bool = False
    probe: Callable[[], int] | None = None  # gives the same answer wherever the same data is visible
    origin: Origin = Origin()
    client: "Client | None" = None  # if the data is persisted on its workers
    classes: np.ndarray | None = None  # if set, the pieces' labels are positions in this array

    def place(self, where: WhereOptions) -> WhereOptions:
        """Where to run: as asked, but persisted data can only be reached on the cluster that holds it."""
        if self.client is None:
            return where
        address, client = self.client.scheduler.address, where["client"] or self.client
        if where["workers"] or where["cluster"] or where["scheduler"] or client.scheduler.address != address:
            raise InputError(
                f"The arrays are persisted on the cluster at {address}, and the work has to run there. "
                "Leave out client, workers, cluster and scheduler."
            )
        return where | {"client": client}


def checksum(rows: Rows) -> int:
    value = 0
    for values in (rows.index, rows.x, rows.y, rows.weights, rows.groups, rows.crossed, rows.levels):
        if values is not None:
            held = np.asarray(values.data) if is_sparse(values) else values
            value = google_crc32c.extend(value, held.ravel("K").view(np.uint8))
    return value


def noting_checksum[R](function: Callable[[Rows], R], rows: Rows) -> tuple[R, Counter[int]]:
    """For a first pass. Added over the partitions, the second result is what `require_unchanged` takes."""
    return function(rows), Counter([rows.checksum])


def require_unchanged(name: str, seen: Counter[int], rows: Rows) -> Rows:
    """For every later pass: a partition that was read again must be one that the first pass saw."""
    if rows.checksum not in seen:
        raise InputError(
            f"The values in {name} changed between two passes, so no result would describe them. "
            "Try again when nothing is writing there, or fit a copy."
        )
    return rows


def make_rows(run: NamedArrays, names: Sequence[str], policy: Policy) -> Rows:
    """The usable rows of `X`, `Y`, `rows` and perhaps `weights`, `levels` and `GROUPINGS`. Others are counted.

    `names` labels X's columns and then Y's. Each grouping holds codes from `group_codes`.
    """
    index, groups, crossed = run["rows"], run.get("groups"), run.get("crossed")
    x = run["X"] if policy.wide and is_sparse(run["X"]) else as_matrix(run["X"])
    y = _class_labels(run["Y"], names[-1], index) if policy.labels else as_matrix(run["Y"])
    weights = as_floats(run["weights"]) if "weights" in run else None
    columns: list[tuple[str, Floats]] = []
    if policy.keeps_gaps:
        require_moderate(names, index, x)
    elif not _is_finite(x):
        faulty = np.flatnonzero(~np.isfinite(_column_sums(x))).tolist()
        columns += zip((names[at] for at in faulty), as_matrix(x[:, faulty]).T, strict=True)
    if not (policy.labels or _is_finite(y)):
        columns += zip(names[x.shape[1] :], y.T, strict=True)
    extras = (("weights", weights), ("groups", groups), ("second groups", crossed))
    columns += [(name, values) for name, values in extras if values is not None]
    keep, reasons = np.ones(len(index), bool), Counter[tuple[str, str]]()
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
    kept: slice | np.ndarray = slice(None) if keep.all() else keep
    return Rows(
        x if keep.all() else x[keep],
        y[kept],
        index[kept],
        None if weights is None else weights[kept],
        None if groups is None else groups[kept].astype(np.int64),
        int((~keep).sum()),
        +reasons,
        crossed=None if crossed is None else crossed[kept].astype(np.int64),
        levels=run["levels"][kept].astype(np.int32, copy=False) if "levels" in run else None,
    )


def _is_finite(values: Floats) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(values.sum()))


def _column_sums(values: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.sum(axis=0)


def is_sparse(values: object) -> bool:
    """Whether this is one of SciPy's sparse matrices. Only selection works on them as they are."""
    return hasattr(type(values), "tocsr")


def require_moderate(names: Sequence[str], index: Integers, x: Floats) -> None:
    """Where rows with gaps stay in, an infinite covariate cannot be left out either."""
    if (huge := np.abs(x) > _LARGEST).any():
        row, column = np.argwhere(huge)[0]
        raise InputError(
            f"{names[column]} is {x[row, column]:g} in row {index[row]:,}. "
            f"Covariates must be missing, or finite and within ±{_LARGEST:g}."
        )


def _class_labels(values: np.ndarray, name: str, index: Integers) -> np.ndarray:
    import pandas as pd

    y = np.asarray(values).ravel()
    if y.dtype.kind in "OSTU":
        codes, levels = pd.factorize(y.astype(object))
        y = np.array([*map(label_of, levels), ""])[codes]
    else:
        require_numbers(y.dtype, name)
    missing = y == "" if y.dtype.kind == "U" else ~np.isfinite(y)
    require_labels(missing | np.ma.getmaskarray(values).ravel(), name, int(index[0]) if len(index) else 0)
    return y[:, None]


def require_labels(missing: np.ndarray, name: str, start: int = 0) -> None:
    if missing.any():
        raise InputError(
            f"{name} is missing in row {start + int(missing.argmax()):,} (counting the first row as 0). "
            "Every training row needs a label: leave out those without one."
        )


def require_few_classes(count: int, name: str) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"{name} has at least {count:,} different values, and the limit is {MAX_CLASSES} classes. "
            "If it is a measurement, fit a regression; otherwise merge its classes."
        )


def as_floats(values: np.ndarray) -> Floats:
    return np.ma.filled(values.astype(float), np.nan) if np.ma.isMA(values) else np.asarray(values, float)


def as_matrix(values: np.ndarray) -> Floats:
    values = values.toarray() if hasattr(values, "toarray") else values
    return as_floats(values if values.ndim == 2 else values[:, None])


def label_of(value: object) -> str:
    """3 and 3.0 are one label: a column may be integer in one partition and, with a gap, float in the next."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def groupings(names: list[str], exists: Callable[[str], object]) -> list[list[str]]:
    """The columns of each grouping. A + parts two groupings, unless it belongs to the name of a column that exists."""
    found: list[list[str]] = [[]] if names else []
    for name in names:
        if "+" not in name or exists(name):
            found[-1].append(name)
            continue
        cuts = [(name[:at].strip(), name[at + 1 :].strip()) for at, mark in enumerate(name) if mark == "+"]
        first, *others = next((cut for cut in cuts if all(map(exists, cut))), [*map(str.strip, name.split("+"))])
        found[-1].append(first)
        found += [[other] for other in others]
    if len(found) > len(GROUPINGS):
        raise InputError(f"groups is {','.join(names)!r}, but at most two groupings can be crossed, as in firm+year.")
    return found


def group_codes(*columns: np.ndarray) -> Floats:
    """One whole number for each combination of values, the same in every partition; NaN if one is missing."""
    import pandas as pd

    factors = []
    for values in columns:
        positions, levels = pd.factorize(np.asarray(values, object if values.dtype.kind == "T" else None))
        factors.append((np.where(np.ma.getmaskarray(values), -1, positions), [*map(label_of, levels.tolist())]))
    return hash_labels(*factors)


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
        + (f" {SELECT_ADVICE}" if n_rows > 2 else "")
    )


def require_numbers(dtype: DTypeLike, what: str) -> None:
    if np.dtype(dtype).kind not in "fiub":
        raise InputError(f"{what} must hold real numbers, not {dtype}.")


def column_names(given: object, count: int, letter: str) -> list[str]:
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
    """Check that arrays have the same number of rows, and return it. Only X, Y and levels have columns."""
    first = next(iter(shapes))
    for name, shape in shapes.items():
        if len(shape) not in ((1, 2) if name in ("X", "Y", "levels") else (1,)):
            raise InputError(f"{name} has shape {shape} ({where}), but it needs one row for each observation.")
        if shape[0] != shapes[first][0]:
            raise InputError(
                f"{name} has {shape[0]:,} rows but {first} has {shapes[first][0]:,} ({where}). "
                "They must match; was an append interrupted?"
            )
    return shapes[first][0]


def row_ranges(n_rows: int, n_columns: int, chunk_rows: int = 1) -> list[tuple[int, int]]:
    """Cut the rows into partitions of whole chunks. The cuts never depend on the workers, so neither do sums."""
    low, high = _PARTITION_ROWS
    filling = _PARTITION_BYTES // (8 * max(n_columns, 1))
    target = min(max(low, -(-n_rows // 4)), max(high, n_rows // 32), max(min(1024, 3 * filling), filling))
    size = max(1, round(target / chunk_rows)) * chunk_rows
    return [(start, min(start + size, n_rows)) for start in range(0, max(n_rows, 1), size)]
