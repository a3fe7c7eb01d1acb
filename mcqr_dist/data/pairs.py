"""A pair (X, Y) of NumPy or Dask arrays."""

from functools import partial
from typing import Any

import dask
import numpy as np

from mcqr_dist.data.rows import (
    Origin,
    Piece,
    Rows,
    Source,
    column_names,
    group_codes,
    label_of,
    model_shape,
    require_numbers,
    row_ranges,
    usable_rows,
)
from mcqr_dist.errors import InputError


def open_pair(x: Any, y: Any, weights: Any, groups: Any) -> Source:
    given = {"X": x, "Y": y, "weights": weights, "groups": groups}
    arrays = {name: as_array(name, values) for name, values in given.items() if values is not None or name in "XY"}
    n, p, d = model_shape({name: values.shape for name, values in arrays.items()}, "the arrays")
    covariates, responses = column_names(labels(x), p, "X"), column_names(labels(y), d, "Y")
    origin = Origin(None if weights is None else "(array)", None if groups is None else "(array)")
    pieces, in_memory = cut(partial(_load, covariates + responses), arrays, p + d)
    return Source("the arrays", pieces, covariates, responses, n, in_memory, None, origin)


def cut(load: Any, arrays: dict[str, Any], width: int) -> tuple[list[Piece], bool]:
    """Pieces that call `load(start, **blocks)` on runs of the arrays' rows, and whether the arrays are in memory."""
    ranges = row_ranges(len(next(iter(arrays.values()))), width)
    lazy = {name: _blocks(values, ranges) for name, values in arrays.items() if dask.is_dask_collection(values)}
    pieces = []
    for number, (start, stop) in enumerate(ranges):
        held = {name: values[start:stop] for name, values in arrays.items() if name not in lazy}
        pieces.append(Piece(partial(_call, load, start, held, list(lazy)), tuple(b[number] for b in lazy.values())))
    return pieces, not lazy


def _call(load: Any, start: int, held: dict[str, Any], names: list[str], *blocks: Any) -> Any:
    return load(start, **held, **dict(zip(names, blocks, strict=True)))


def _load(names: list[str], start: int, X: Any, Y: Any, weights: Any = None, groups: Any = None) -> Rows:
    codes = None if groups is None else group_codes(groups)
    return usable_rows(names, np.arange(start, start + len(X)), X, Y, weights, codes)


def _blocks(values: Any, ranges: list[tuple[int, int]]) -> Any:
    chunks = (tuple(stop - start for start, stop in ranges), *values.shape[1:])
    return values.rechunk(chunks, method="tasks").to_delayed().ravel()


def labels(values: Any) -> list[Any] | None:
    """The column names of a DataFrame, Series or DataArray, if it has any of its own."""
    if hasattr(values, "dims"):
        if values.ndim == 2 and values.dims[1] in values.coords:
            return [label_of(name) for name in values[values.dims[1]].values.tolist()]
        return None if (names := values.attrs.get("columns")) is None else list(names)
    names = list(values.columns) if hasattr(values, "columns") else [getattr(values, "name", None)]
    return names if hasattr(values, "index") and all(isinstance(name, str) for name in names) else None


def rows_first(dataset: Any, name: str, where: str) -> Any:
    """A variable of an xarray Dataset, transposed so that the dimension which X and Y share comes first."""
    if name not in dataset.variables:
        raise InputError(f"{where} has no variable named {name}.")
    shared = (
        [dim for dim in dataset["X"].dims if "Y" not in dataset or dim in dataset["Y"].dims] if "X" in dataset else []
    )
    if "X" in dataset and "Y" in dataset and len(shared) != 1:
        raise InputError(
            f"In {where}, X has dimensions {dataset['X'].dims} and Y has {dataset['Y'].dims}. "
            "They must share exactly one, that of the rows."
        )
    rows = max(shared, key=dataset.sizes.get, default=None)
    return dataset[name].transpose(rows, ...) if rows in dataset[name].dims else dataset[name]


def as_array(name: str, values: Any) -> Any:
    """A NumPy array, or a Dask array with known chunk sizes."""
    if isinstance(values, str):
        raise InputError(f"With arrays, {name} must be an array with a value for each row, not {values!r}.")
    if hasattr(values, "to_dask_array"):
        values = (values if name == "groups" else values.astype(float)).to_dask_array(lengths=True)
    elif hasattr(values, "dims"):  # an xarray DataArray
        values = values.data
    if dask.is_dask_collection(values):
        values = values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values
    else:
        try:
            if hasattr(values, "iloc") and name != "groups":
                for dtype in np.atleast_1d(values.dtypes):
                    require_numbers(dtype if dtype.kind in "mMc" else float, name)
                values = values.to_numpy(float, na_value=np.nan)
            values = values if np.ma.isMA(values) else np.asarray(values)
            values = values.astype(float) if values.dtype == object and name != "groups" else values
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{name} must be a dense array of numbers ({error}). For categories, use a formula."
            ) from error
    if name != "groups":
        require_numbers(values.dtype, name)
    return values
