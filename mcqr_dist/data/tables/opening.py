"""Opening any kind of table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from mcqr_dist.data.kinds import Given
from mcqr_dist.data.rows import require_aligned
from mcqr_dist.data.tables import text, typed
from mcqr_dist.data.tables.table import BATCH_ROWS, Table
from mcqr_dist.errors import InputError


def open_table(given: Given, wanted: Sequence[str]) -> Table:
    """`wanted` names columns that the caller will use. In a text file they show which line is the header."""
    match given.kind:
        case "text":
            return text.open_text(given.data, wanted)
        case "parquet":
            return typed.open_parquet(given.data)
        case "frame":
            return typed.open_frame(given.data)
        case "dataset":
            return typed.open_dataset(given.data)
        case "zarr":
            return _open_group(given.data)
    raise InputError("A formula names the columns of a table. A pair (X, Y) of arrays takes none.")


def _open_group(location: Any) -> Table:
    from mcqr_dist.data.members import Members

    members = Members(location)
    names = members.names()
    if {"X", "Y"} <= {*names} and len(members.shape("X")) > 1:
        raise InputError(f"{location} already holds arrays X and Y, so it takes no formula.")
    if names and all(map(members.from_xarray, names)):
        decoded = typed.open_dataset(members.dataset, str(location))

        def read_decoded(columns: list[str]) -> Iterator[dict[str, pa.Array]]:
            with members.reading(", ".join(columns)):
                for column in columns:
                    members.require_whole_shards(column)
                yield from decoded.read(columns)

        return replace(decoded, read=read_decoded)

    def read(columns: list[str]) -> Iterator[dict[str, pa.Array]]:
        n = require_aligned({column: members.shape(column) for column in columns}, str(location))
        step = max(1, BATCH_ROWS // members.chunk_rows(columns[0])) * members.chunk_rows(columns[0])
        for start in range(0, n, step):
            yield {column: typed.arrow(members.read(column, start, min(start + step, n))) for column in columns}

    return Table(str(location), names, read)
