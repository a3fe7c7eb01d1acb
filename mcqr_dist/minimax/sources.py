"""Labelled rows in partitions, from arrays or from a zarr group. Rows with missing covariates are kept."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mcqr_dist.arrays import Floats
from mcqr_dist.data import pairs
from mcqr_dist.data.rows import Piece, as_floats, column_names, label_of, model_shape, require_numbers, row_ranges
from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    from mcqr_dist.data.location import Location
    from mcqr_dist.data.stores import Arrays

_LARGEST = 1e300  # sums and differences of larger numbers overflow


class Labelled(NamedTuple):
    start: int  # the position of the first row in the data
    x: Floats  # (n, p), with NaN where a value is missing
    y: Any  # (n,) labels


@dataclass(frozen=True)
class Source:
    """A data set that has been opened but not read. Each piece loads to `Labelled`."""

    name: str
    pieces: list[Piece]
    covariates: list[str]
    label: str
    n_rows: int
    in_memory: bool = False
    probe: Callable[[], Any] | None = None  # gives the same answer wherever the same data is visible
    encoding: dict[str, Any] | None = None  # how a table's columns make the covariates
    classes: Any = None  # if set, the pieces' labels are positions in this array


def covariate_rows(names: list[str], start: int, x: Any) -> Floats:
    x = as_floats(x).reshape(len(x), len(names))
    if (huge := np.abs(x) > _LARGEST).any():
        row, column = np.argwhere(huge)[0]
        raise InputError(
            f"{names[column]} is {x[row, column]:g} in row {start + row:,}. "
            f"Covariates must be missing, or finite and within ±{_LARGEST:g}."
        )
    return x


def require_labels(missing: Any, label: str, start: int = 0) -> None:
    if missing.any():
        raise InputError(
            f"{label} is missing in row {start + int(missing.argmax()):,} (counting the first row as 0). "
            "Every training row needs a label: leave out those without one."
        )


def open_arrays(x: Any, y: Any) -> Source:
    """A pair of NumPy or Dask arrays."""
    # Labels may be of any type, as groups may.
    arrays = {"X": pairs.as_array("X", x), "Y": pairs.as_array("groups", y)}
    n, p = _shape({name: values.shape for name, values in arrays.items()}, "the arrays")
    covariates, [label] = column_names(pairs.labels(x), p, "X"), pairs.labels(y) or ["y"]
    pieces, in_memory = pairs.cut(partial(_labelled, covariates, label), arrays, p + 1)
    return Source("the arrays", pieces, covariates, label, n, in_memory)


def open_store(location: "Location") -> Source:
    """A zarr group with arrays X and Y."""
    from mcqr_dist.data.members import Members
    from mcqr_dist.data.stores import Arrays, stored_origin

    members = Members(location)
    shapes = {name: members.shape(name) for name in "XY"}
    n, p = _shape(shapes, str(location))
    require_numbers(members.dtype("X"), f"X in {location}")
    if (origin := stored_origin(members)) and origin.weights:
        raise InputError(f"{location} was converted with --weights, and the classifier takes none.")
    covariates, [label] = column_names(members.labels("X"), p, "X"), column_names(members.labels("Y") or ["Y"], 1, "Y")
    read = partial(_read, Arrays(location, shapes), covariates, label)
    pieces = [Piece(partial(read, *span)) for span in row_ranges(n, p + 1, members.chunk_rows("X"))]
    probe = partial(_checksum, partial(read, 0, min(64, n)))
    return Source(str(location), pieces, covariates, label, n, False, probe, origin.encoding if origin else None)


def _shape(shapes: dict[str, tuple[int, ...]], where: str) -> tuple[int, int]:
    if shapes["Y"][1:] not in ((), (1,)):
        raise InputError(f"Y has shape {shapes['Y']} ({where}), but the classifier takes one column of labels.")
    n, p, _ = model_shape(shapes, where)
    if n == 0:
        raise InputError(f"There are no rows in {where}.")
    return n, p


def _read(arrays: "Arrays", covariates: list[str], label: str, start: int, stop: int) -> Labelled:
    return _labelled(covariates, label, start, **arrays.read(start, stop))


def _checksum(read: Callable[[], Labelled]) -> int:
    rows = read()
    return zlib.crc32(repr(rows.y.tolist()).encode(), zlib.crc32(rows.x.tobytes()))


def _labelled(covariates: list[str], label: str, start: int, X: Any, Y: Any) -> Labelled:
    require_labels(np.ma.getmaskarray(Y).ravel(), label, start)
    y = np.asarray(Y).ravel()
    if y.dtype.kind in "OSTU":
        codes, names = pd.factorize(y.astype(object))
        y = np.array([*map(label_of, names), ""])[codes]
        require_labels(y == "", label, start)
    else:
        require_numbers(y.dtype, label)
        require_labels(~np.isfinite(y), label, start)
    return Labelled(start, covariate_rows(covariates, start, X), y)
