"""Telling what kind of data was given, without importing the libraries for the other kinds."""

import os
import zipfile
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mcqr_dist.errors import InputError
from mcqr_dist.options import ReadOptions, read_options

_TEXT = {".csv", ".tsv", ".txt", ".tab", ".dat"}
_PARQUET = {".parquet", ".parq", ".pq"}
_FOREIGN = {".xls", ".xlsx", ".ods", ".json", ".npy", ".npz", ".nc", ".h5", ".feather", ".rds", ".dta", ".sav", ".pkl"}


class Given(NamedTuple):
    kind: str  # pair, zarr, text, parquet, frame or dataset
    data: Any  # for zarr a Location, and for text and parquet an absolute path or a URL
    reading: ReadOptions


def identify(data: Any, options: ReadOptions) -> Given:
    reading = read_options(options)
    if isinstance(data, tuple | list) and len(data) == 2:
        return Given("pair", data, reading)
    if hasattr(data, "data_vars"):
        return Given("dataset", data, reading)
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        return Given("frame", data, reading)
    if isinstance(data, str | os.PathLike):
        data = absolute(data)
        if (kind := _kind_at(data)) != "zarr":
            return Given(kind, data, reading)
    elif not hasattr(data, "array_keys"):
        raise InputError(
            f"Expected a path, a zarr group, a DataFrame, a Dataset or a pair (X, Y), not {type(data).__name__}."
        )
    from mcqr_dist.data.location import Location

    return Given("zarr", Location.of(data, reading["allow_missing_chunks"]), reading)


def absolute(path: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path that exists, in a form that means the same on a worker."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return text
    local = Path(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100 (a link keeps its own suffix)
    if not local.exists():
        near = get_close_matches(local.name, [item.name for item in local.parent.glob("*")], 1)
        raise InputError(f"{text} does not exist." + (f" Did you mean {near[0]}?" if near else ""))
    if not (local.is_file() or local.is_dir()):
        raise InputError(f"{text} is a pipe or a device, but data is read more than once. Save it to a file first.")
    return str(local)


def _kind_at(url: str) -> str:
    suffixes = [suffix.lower() for suffix in PurePosixPath(url.rstrip("/").partition("?")[0]).suffixes] or [""]
    if suffixes[-1] == ".zarr":
        return "zarr"
    if suffixes[-1] in _PARQUET:
        return "parquet"
    if suffixes[-1] in _FOREIGN:
        raise InputError(f"{url} is not a kind of file that can be read. Save it as CSV, Parquet or zarr.")
    if suffixes[-1] == ".zip":
        if "://" in url or not zipfile.is_zipfile(url):
            return "text" if _TEXT & {*suffixes} else "zarr"
        with zipfile.ZipFile(url) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if any(name.endswith(("zarr.json", ".zgroup")) for name in names):
            return "zarr"
        if len(names) != 1:
            raise InputError(f"{url} holds {len(names)} files, and neither one table nor a zarr group.")
        return "text"
    import fsspec

    try:
        filesystem, path = fsspec.url_to_fs(url)
        if not filesystem.isdir(path):
            return "text"
        return "zarr" if any(filesystem.exists(f"{path}/{name}") for name in ("zarr.json", ".zgroup")) else "parquet"
    except Exception as error:  # each storage library has errors of its own
        raise InputError(f"{url} cannot be opened: {error}") from error
