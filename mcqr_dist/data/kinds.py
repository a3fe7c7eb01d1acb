"""Telling what kind of data was given, without importing the libraries for the other kinds."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import numpy as np

from mcqr_dist.data import storage
from mcqr_dist.data.rows import is_sparse
from mcqr_dist.data.tables.table import Table
from mcqr_dist.errors import InputError
from mcqr_dist.options import ReadOptions, read_options

_TABLES = {".csv", ".tsv", ".txt", ".tab", ".dat", ".parquet", ".parq", ".pq"}
_GROUP_FILES = ("zarr.json", ".zgroup")


class Given(NamedTuple):
    kind: Literal["pair", "zarr", "table", "frame", "dataset"]
    data: Any  # for zarr a Location, and for a table an absolute path or a URL
    reading: ReadOptions


def identify(data: Any, options: Mapping[str, object]) -> Given:
    reading = read_options(options)
    if isinstance(data, tuple | list) and len(data) == 2:
        return Given("pair", data, reading)
    if _is_dataset(data):
        return Given("dataset", data, reading)
    if is_frame(data) or isinstance(data, Table):
        return Given("frame", data, reading)
    if isinstance(data, str | os.PathLike):
        data = storage.absolute(data)
        if not _holds_a_group(data):
            return Given("table", data, reading)
    elif not _is_zarr_group(data):
        advice = " Call its collect() first." if hasattr(data, "collect") else ""
        raise InputError(
            "Expected a path, a zarr group, a DataFrame, an Arrow table, a Dataset or a pair (X, Y), "
            f"not {type(data).__name__}.{advice}"
        )
    from mcqr_dist.data.location import Location

    return Given("zarr", Location.of(data, reading["allow_missing_chunks"]), reading)


def is_frame(data: object) -> bool:
    """Whether this is a pandas or Dask DataFrame, or a table that streams as Arrow, such as a polars DataFrame."""
    kind = type(data)
    if hasattr(kind, "iloc"):
        return hasattr(kind, "columns")
    return hasattr(kind, "__arrow_c_stream__") and (hasattr(kind, "columns") or not hasattr(kind, "__array__"))


def is_array(data: object) -> bool:
    """Whether this is X alone, and not something that holds it."""
    if isinstance(data, list):  # rows, unless it is a pair
        return np.ndim(data[:1]) < 3
    if is_sparse(data):
        return True
    return hasattr(type(data), "__array__") and not (is_frame(data) or _is_dataset(data))


def is_collection(data: object) -> bool:
    """Whether this is a path, a zarr group or a Dataset, which hold their arrays or columns by name."""
    return isinstance(data, str | os.PathLike) or _is_zarr_group(data) or _is_dataset(data)


def _is_zarr_group(data: object) -> bool:
    return hasattr(data, "array_keys")


def _is_dataset(data: object) -> bool:
    return hasattr(type(data), "data_vars")


def _holds_a_group(url: str) -> bool:
    suffixes = [suffix.lower() for suffix in PurePosixPath(url.rstrip("/").partition("?")[0]).suffixes] or [""]
    if suffixes[-1] in (".zarr", ".parquet"):
        return suffixes[-1] == ".zarr"
    if suffixes[-1] == ".zip":
        if "://" in url or not zipfile.is_zipfile(url):
            return not _TABLES & {*suffixes}
        with zipfile.ZipFile(url) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        is_group = any(name.endswith(_GROUP_FILES) for name in names)
        if not is_group and len(names) != 1:
            raise InputError(f"{url} holds {len(names)} files, and neither one table nor a zarr group.")
        return is_group
    with storage.reading(f"{url} cannot be opened"):
        filesystem, path = storage.filesystem_at(url)
        return filesystem.isdir(path) and any(filesystem.exists(f"{path}/{name}") for name in _GROUP_FILES)
