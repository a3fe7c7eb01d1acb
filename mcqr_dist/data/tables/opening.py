"""Opening any kind of table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from mcqr_dist.data import storage
from mcqr_dist.data.kinds import Given
from mcqr_dist.data.rows import require_aligned
from mcqr_dist.data.tables import text, typed
from mcqr_dist.data.tables.table import BATCH_ROWS, Run, Table
from mcqr_dist.errors import InputError

if TYPE_CHECKING:
    from mcqr_dist.data.location import Location

_FORMATS = {
    "parquet": (".parquet", ".parq", ".pq"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "stata": (".dta",),
    "foreign": (".json", ".npy", ".npz", ".nc", ".h5", ".feather", ".rds", ".sav", ".pkl"),
}
_APPLIES_TO = {  # for each option, the formats that take it and their name in an error
    **dict.fromkeys(("separator", "decimal", "encoding"), (("text",), "text files")),
    "columns": (("text", "workbook"), "text files and workbooks"),
    "sheet": (("workbook",), "workbooks"),
}


def open_table(given: Given, wanted: Sequence[str]) -> Table:
    """`wanted` names columns that the caller will use. In a text file they show which line is the header."""
    data, reading = given.data, given.reading
    if isinstance(data, Table):
        return data
    form = _format_at(data) if isinstance(data, str) else given.kind
    name = f"a {type(data).__name__}" if form in ("frame", "dataset", "pair") else str(data)
    for option, (forms, what) in _APPLIES_TO.items():
        if form not in forms and reading.get(option) not in (None, []):
            raise InputError(f"--{option} is for {what}, so it does not apply to {name}. Leave it out.")
    match form:
        case "text":
            table = text.open_text(data, wanted, reading)
        case "workbook":
            table = text.open_sheet(data, wanted, reading)
        case "parquet":
            table = typed.open_parquet(data)
        case "stata":
            table = typed.open_stata(data)
        case "frame":
            table = typed.open_frame(data) if hasattr(data, "iloc") else typed.open_stream(data)
        case "dataset":
            table = typed.open_dataset(data)
        case "zarr":
            table = _open_group(data)
        case "foreign":
            raise InputError(f"{data} is not a kind of file that can be read. Save it as CSV, Parquet or zarr.")
        case _:
            raise InputError("A formula names the columns of a table. A pair (X, Y) of arrays takes none.")
    missing = tuple(mark.strip() for mark in reading.get("missing", ()))
    return replace(table, notation=table.notation._replace(missing=missing))


def _format_at(url: str) -> str:
    suffix = PurePosixPath(url.partition("?")[0] if "://" in url else url).suffix.lower()
    for form, suffixes in _FORMATS.items():
        if suffix in suffixes:
            return form
    with storage.reading(f"{url} cannot be opened"):
        filesystem, path = storage.filesystem_at(url)
        return "parquet" if filesystem.isdir(path) else "text"


def _open_group(location: "Location") -> Table:
    from mcqr_dist.data.members import Members

    members = Members(location)
    names = members.names()
    if {"X", "Y"} <= {*names} and len(members.shape("X")) > 1:
        raise InputError(f"{location} already holds arrays X and Y, so it takes no formula.")
    if names and all(map(members.from_xarray, names)):
        return typed.open_dataset(members.dataset, str(location))

    def read(columns: list[str]) -> Iterator[Run]:
        n = require_aligned({column: members.shape(column) for column in columns}, str(location))
        step = max(1, BATCH_ROWS // members.chunk_rows(columns[0])) * members.chunk_rows(columns[0])
        for start in range(0, n, step):
            yield {column: typed.arrow(members.read(column, start, min(start + step, n))) for column in columns}

    return Table(str(location), names, read)
