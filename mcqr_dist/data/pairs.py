"""What a user's arrays mean, whichever library they come from: their values, column names, index and mask."""

import sys
from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal, Protocol

import dask
import numpy as np

from mcqr_dist.data.rows import column_names, is_sparse, label_of, require_numbers
from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import xarray
    from distributed import Client

Foreign = Any  # an array, Series or frame of any library, known only by the attributes that it has
Content = Literal["numbers", "labels", "identifiers"]


class Array(Protocol):
    """A NumPy array, a Dask array with known chunk sizes, or an array in storage."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def adopted(values: Foreign, allow_missing_chunks: bool = False) -> Foreign:
    """Arrow and polars data as pandas, a zarr array behind the check for lost chunks, and masked rows as one array."""
    kind = type(values)
    if is_zarr_array(values):
        from mcqr_dist.data.members import CheckedArray

        return CheckedArray.of(values, allow_missing_chunks)
    if isinstance(values, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in values):
        return np.ma.stack(values)
    is_arrow = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    if not is_arrow or hasattr(kind, "iloc") or hasattr(kind, "dims"):  # pandas and xarray speak Arrow too
        return values
    import pyarrow as pa

    column = pa.chunked_array(values)
    if pa.types.is_struct(column.type):
        return pa.Table.from_struct_array(column).to_pandas(integer_object_nulls=True, ignore_metadata=True)
    return column.to_pandas(integer_object_nulls=True).rename(getattr(values, "name", None) or None)


def is_zarr_array(values: object) -> bool:
    return hasattr(type(values), "store_path") and hasattr(type(values), "chunks")


def is_stored(values: object) -> bool:
    """Whether an adopted array is read from a store when it is sliced."""
    return hasattr(values, "location") and not hasattr(type(values), "__array__")


def as_array(name: str, values: Foreign, content: Content) -> Array:
    """An adopted array's values. A mask stays on, and identifiers keep every digit."""
    if isinstance(values, str):
        raise InputError(f"With arrays, {name} must be an array with a value for each row, not {values!r}.")
    if is_sparse(values):
        return _compressed(name, values)
    if hasattr(type(values), "dims"):  # an xarray DataArray
        values = values.data
    if content == "identifiers" and isinstance(values, list | tuple):
        values = np.array(values, object)
    elif content == "identifiers" and not isinstance(getattr(values, "dtype", np.dtype(object)), np.dtype):
        values = values.astype(object)  # with a gap, pandas would hand NumPy its whole numbers as floats
    if hasattr(type(values), "iloc") and content == "numbers":
        for dtype in np.atleast_1d(values.dtypes):
            require_numbers(dtype if dtype.kind in "mMc" else float, name)
    if hasattr(type(values), "to_dask_array"):
        values = (values.astype(float) if content == "numbers" else values).to_dask_array(lengths=True)
    if dask.is_dask_collection(values):
        values = values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
    elif not is_stored(values):
        values = _in_memory(name, values, content)
    if content == "numbers":
        require_numbers(values.dtype, name)
    return values


def _compressed(name: str, values: Foreign) -> Array:
    """A SciPy sparse matrix by rows, with each cell stored once. Only X stays sparse."""
    from scipy.sparse import csr_array

    require_numbers(values.dtype, name)
    if name != "X" or values.ndim != 2:
        return values.toarray()
    rows = csr_array(values, dtype=float)
    if not rows.has_canonical_format:
        rows = rows.copy()  # it may share the caller's arrays
        rows.sum_duplicates()
    return rows


def stored_width(x: Foreign) -> int:
    """How many numbers a row of X takes in memory."""
    return 2 * x.nnz // max(x.shape[0], 1) if is_sparse(x) else (*x.shape, 1)[1]


def _in_memory(name: str, values: Foreign, content: Content) -> np.ndarray:
    try:
        if hasattr(values, "iloc") and content == "numbers":
            values = values.mask(values.isna()) if np.any(values.dtypes == np.dtype(object)) else values  # pd.NA
            values = values.to_numpy(float, na_value=np.nan)
        values = values if isinstance(values, np.ma.MaskedArray | np.memmap) else np.asarray(values)
        return values.astype(float) if values.dtype == object and content == "numbers" else values
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} must be a dense array of numbers ({error}). For categories, use a formula."
        ) from error


def labels(values: Foreign) -> list[str] | None:
    """The names of an adopted array's columns, if it has any of its own."""
    kind = type(values)
    if hasattr(kind, "dims") and values.ndim == 2 and values.dims[1] in values.coords:
        return [label_of(name) for name in values[values.dims[1]].values.tolist()]
    if hasattr(kind, "dims") or is_stored(values):
        return values.attrs.get("columns")
    if hasattr(kind, "iloc") or hasattr(kind, "to_dask_array"):
        names = list(values.columns) if values.ndim == 2 else [values.name]
        return None if names == [None] else [str(name) for name in names]
    return None


def response_names(found: list[str] | None, count: int) -> list[str]:
    """pandas numbers the columns of X and Y alike when they have no names, so Y's become y1, y2 and so on."""
    return column_names(None if found == _numbered(count) else found, count, "Y")


def column_order(
    found: list[str] | None, count: int, wanted: list[str], letter: str, among: list[str] | None = None
) -> list[int] | slice:
    """Where an array holds a model's columns: by name if both have names, and otherwise by position.

    If they were selected from `among` others, an array without their names must have all of those.
    """
    if among is not None and among != wanted and not (found is not None and set(wanted) <= set(found)):
        places = dict(zip(among, np.arange(count)[column_order(found, count, among, letter)].tolist(), strict=True))
        return [places[name] for name in wanted]
    names, unnamed = column_names(found, count, letter), column_names(None, len(wanted), letter)
    for spelling in [wanted, _numbered(len(wanted))] if letter == "Y" and wanted == unnamed else [wanted]:
        if found is not None and set(spelling) <= set(names):
            places = {name: at for at, name in enumerate(names)}
            return slice(None) if names == spelling else [places[name] for name in spelling]
    if count == len(wanted) and (wanted == unnamed or names in (unnamed, _numbered(count))):
        return slice(None)
    raise InputError(f"{letter} has the columns {', '.join(names[:20])}, but the fit needs {', '.join(wanted[:20])}.")


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def rows_first(dataset: "xarray.Dataset", name: str) -> "xarray.DataArray":
    """A variable of a Dataset that holds X, transposed so that the dimension which X and Y share comes first."""
    if name not in dataset.variables:
        raise InputError(f"The Dataset has no variable named {name}.")
    shared = [dim for dim in dataset["X"].dims if "Y" not in dataset or dim in dataset["Y"].dims]
    if "Y" in dataset and len(shared) != 1:
        raise InputError(
            f"In the Dataset, X has dimensions {dataset['X'].dims} and Y has {dataset['Y'].dims}. "
            "They must share exactly one, that of the rows."
        )
    rows = max(shared, key=dataset.sizes.__getitem__, default=None)
    return dataset[name].transpose(rows, ...) if rows in dataset[name].dims else dataset[name]


def require_same_order(given: Mapping[str, object]) -> None:
    """Rows are paired by position, so refuse two indexes that hold the same labels in different orders.

    Aligning them would be a guess: after a shuffle, one of the two has often lost its index and been renumbered.
    """
    indexes = {name: index for name, values in given.items() if (index := _index(values)) is not None}
    lazy = any(map(dask.is_dask_collection, indexes.values()))
    if len(indexes) < 2 or not (lazy or any(not a.equals(b) for a, b in combinations(indexes.values(), 2))):
        return
    parts = {
        name: [*map(dask.delayed(_hash_sums), index.to_delayed())]
        if dask.is_dask_collection(index)
        else [_hash_sums(index)]
        for name, index in indexes.items()
    }
    sums = {name: _joined(runs) for name, runs in dask.compute(parts)[0].items()}
    for (one, (content, order)), (other, (other_content, other_order)) in combinations(sums.items(), 2):
        if content == other_content and order != other_order:
            raise InputError(
                f"{one} and {other} have the same index in different orders. Pass {other}.loc[{one}.index] to pair "
                f"their rows by label, or {other}.values to pair them by position."
            )


def _index(values: Foreign) -> "pd.Index | None":
    kind = type(values)
    if hasattr(kind, "dims"):
        return values.indexes.get(values.dims[0]) if values.ndim else None
    return values.index if hasattr(kind, "iloc") or hasattr(kind, "to_dask_array") else None


def _hash_sums(index: "pd.Index") -> tuple[int, int, int]:
    """The number of labels, the sum of their hashes, and the sum of each hash times its position."""
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(index).to_numpy()
    return len(hashes), int(hashes.sum()), int(hashes @ np.arange(len(hashes), dtype=np.uint64))


def _joined(runs: list[tuple[int, int, int]]) -> tuple[int, int]:
    """The two sums of a whole index, from those of its partitions."""
    start = content = order = 0
    for size, plain, weighted in runs:
        start, content, order = start + size, content + plain, order + weighted + start * plain
    return content % 2**64, order % 2**64


def holding_client(given: Mapping[str, object]) -> "Client | None":
    """The client on whose workers any of the arrays are persisted."""
    if "distributed" not in sys.modules:
        return None
    from distributed import futures_of

    futures = futures_of([values for values in given.values() if dask.is_dask_collection(values)])
    return futures[0].client if futures else None
